"""Linear attention over a batch of packed branches: each goes on from its prefix's state."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from counterprobe.arrays import Integers
from counterprobe.grounding.model.engine.tree import Branch
from counterprobe.grounding.model.families.base import State

Recur = Callable[[Any, torch.Tensor, State | None], tuple[torch.Tensor, State]]


class TreeRecurrence:
    """Stands in for the modules that carry a state from token to token.

    A state takes megabytes, so none is kept between batches. The kept branches' inputs are, in
    rows numbered as for `TreeAttention`, and each batch goes along them once.
    """

    def __init__(self, recur: Recur, capacity: int) -> None:
        self._recur, self._capacity = recur, capacity
        self._kept: dict[Any, torch.Tensor] = {}
        self._carried: dict[Any, State] = {}
        self._going: torch.Tensor | None = None

    def carry(self, going: Integers) -> None:
        """The next batch has one more token of each of these sequences of the last one.

        While generating, states are kept after all. The first such batch is planned by `begin`.
        """
        self._going = self._placed(going)

    def begin(self, batch: Sequence[Branch], device: torch.device) -> None:
        """Plan the steps along the branches' prefixes, and group branches of like length."""
        self._device = device
        kept = [branch.rows[branch.start :] for branch in batch if branch.kept]
        self._new_rows = self._placed(np.concatenate([np.arange(0), *kept]))
        self._steps: list[tuple[int, int | None, torch.Tensor]] = []
        """Each state's lowest layer, the number of the state before it, and the rows between."""
        path: list[tuple[list[int], int]] = []
        groups = defaultdict(list)
        offsets = np.cumsum([0, *(branch.size for branch in batch)]).tolist()
        prefixes = [branch.rows[: branch.start].tolist() for branch in batch]
        lowest: dict[int | None, int] = {}
        for index in sorted(range(len(batch)), key=prefixes.__getitem__):
            prefix, branch = prefixes[index], batch[index]
            while path and prefix[: len(path[-1][0])] != path[-1][0]:
                path.pop()
            done, state = path[-1] if path else ([], None)
            if len(prefix) > len(done):
                self._steps.append((0, state, self._placed(np.array(prefix[len(done) :]))))
                path.append((prefix, state := len(self._steps) - 1))
            for _, step in path:
                lowest[step] = min(lowest.get(step, branch.layer), branch.layer)
            kind = branch.layer, state is None, branch.size.bit_length()
            groups[kind].append((state, offsets[index], branch.size))
        self._steps = [(lowest[i], *step[1:]) for i, step in enumerate(self._steps)]
        self._groups: list[Any] = [
            (kind[0], *self._padded(sorted(own, key=lambda member: member[1])))
            for kind, own in groups.items()
        ]

    def __call__(self, module: Any, layer: int, hidden: torch.Tensor) -> torch.Tensor:
        if module in self._carried and self._going is not None:
            last = tuple(part[self._going.to(part.device)] for part in self._carried[module])
            found, self._carried[module] = self._recur(module, hidden.transpose(0, 1), last)
            return found.transpose(0, 1)
        if module not in self._kept:
            self._kept[module] = hidden.new_empty((self._capacity, hidden.shape[2]))
        fresh, here = hidden[0], hidden.device
        self._kept[module][self._new_rows.to(here)] = fresh[: len(self._new_rows)].detach()
        inputs = torch.cat([self._kept[module], fresh])
        states: dict[int | None, Any] = {None: None}
        for number, (lowest, before, rows) in enumerate(self._steps):
            if lowest <= layer:
                states[number] = self._recur(module, inputs[rows.to(here)][None], states[before])[1]
        output = torch.empty_like(fresh)
        for first_layer, starts, tokens, real in self._groups:
            if first_layer <= layer:
                parts = None if starts[0] is None else zip(*map(states.get, starts), strict=True)
                state = tuple(torch.cat(part) for part in parts) if parts else None
                tokens, real = tokens.to(here), real.to(here)
                found, after = self._recur(module, fresh[tokens], state)
                output[tokens.flatten()[real]] = found.to(here).flatten(0, 1)[real]
                if self._going is not None:
                    self._carried[module] = after
        return output[None]

    def _padded(self, members: Sequence[tuple[int | None, int, int]]) -> tuple[Any, ...]:
        """Their states, their tokens padded at the end, and which of those are not padding."""
        starts, offsets, sizes = zip(*members, strict=True)
        real = np.arange(max(sizes)) < np.array(sizes)[:, None]
        tokens = np.array(offsets)[:, None] + np.arange(max(sizes)) * real
        return starts, self._placed(tokens), self._placed(np.flatnonzero(real))

    def _placed(self, array: Integers) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device)
