"""The fast engine: each variant starts from the clean pass, at its first changed token and layer.

The model's own code builds the decoder's inputs. The branches of a `Tree` then go through the
decoder packed together, and a branch joins the others at its first layer. The engine keeps its own
keys and values, since transformers' caches change when they are read.
"""

import gc
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch

from counterprobe.arrays import Integers
from counterprobe.grounding.method.runner import Reading
from counterprobe.grounding.model.engine.attention import Place, TreeAttention
from counterprobe.grounding.model.engine.decoder_input import DecoderInput, decoder_input
from counterprobe.grounding.model.engine.kernels import (
    attending_with,
    computing,
    float32_head,
    quick_products,
    running,
)
from counterprobe.grounding.model.engine.passes import (
    NoAttention,
    Pass,
    ablated,
    feature_arguments,
    require_attention,
)
from counterprobe.grounding.model.engine.readings import Readings
from counterprobe.grounding.model.engine.recurrence import TreeRecurrence
from counterprobe.grounding.model.engine.tree import Branch, Tree, batches
from counterprobe.grounding.model.vision_language import VisionLanguageModel
from counterprobe.models.devices import is_out_of_memory, release_freed_memory
from counterprobe.models.overriding import overriding

# Tokens per batch and queries per attention call. A CPU gains from small blocks, which skip most
# of the other branches' keys; a GPU gains from few calls.
_ON_CPU = (1024, 96)
_ON_GPU = (8192, 1024)
_LARGE_BATCH = 256
# Where the tokens lie in what a decoder layer is given by name.
_TOKEN_AXES = {"position_embeddings": -2, "position_ids": -1, "per_layer_input": 1}


class FastEngine:
    def __init__(self, model: VisionLanguageModel, batch_size: int | None = None) -> None:
        self._model = model
        budget, self._block_size = _ON_CPU if model.device.type == "cpu" else _ON_GPU
        self.batch_size = self._largest = batch_size or budget

    def read(self, passes: Sequence[Pass]) -> list[Reading]:
        model, differentiated = self._model, any(one.attribute for one in passes)
        require_attention(model, passes)
        # What one large image needed must not slow the rest of the run.
        size = min(2 * self.batch_size, self._largest)
        while True:
            walk = _Walk(model, passes, self._block_size)
            sizes = [sum(branch.size for branch in group) for group in walk.groups]
            try:
                with running(model, differentiated=differentiated), quick_products(model):
                    readings = walk.read(size)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or size <= min(sizes):
                    raise
            else:
                self.batch_size = size
                return readings
            size = min(size, sum(sizes)) // 2 or 1
            del walk
            gc.collect()
            torch.cuda.empty_cache()


class _Walk:
    """One attempt at some passes: their tree, and what its batches hand on."""

    def __init__(self, model: VisionLanguageModel, passes: Sequence[Pass], block: int) -> None:
        self._model, self._passes = model, passes
        depth = len(model.decoder.layers)
        tree = Tree(depth, model.family.last_start_layer(depth))
        every = list(dict.fromkeys([*passes, *(one.opponent for one in passes if one.contrast)]))
        # The longest first, so that a shorter one finds itself there already.
        wanted = sorted(((one, t) for one in every for t in one.tails), key=lambda w: -len(w[1]))
        self._branches = {(one, tail): tree.sequence(one, tail) for one, tail in wanted}
        self._readings = Readings(model, self._branches)
        self._continued: dict[Branch, list[Pass]] = defaultdict(list)
        for one in (one for one in every if one.generate):
            self._continued[self._readings.last_place(one)[0]].append(one)
        self.groups = tree.groups(self._continued)

        # What is generated lies right after its prompt, so that its keys need not be gathered.
        capacity, self._first_generated = 0, {}
        for branch in (branch for branch, *_ in self.groups if branch.kept):
            branch.number_rows(capacity)
            capacity += branch.size
            for one in self._continued.get(branch, ()):
                self._first_generated[one] = capacity
                capacity += one.generate - 1
        self._attention = TreeAttention(model, capacity, block)
        self._recurrence = TreeRecurrence(model.family.recur, capacity)
        self._recurs = len(model.attention_layers) < depth
        self._inputs: dict[Branch, DecoderInput] = {}
        starting = defaultdict(list)
        for branch in (branch for group in self.groups for branch in group if branch.layer):
            starting[branch.layer].append(_clean_rows(branch))
        self._starting = {k: np.unique(np.concatenate(rows)) for k, rows in starting.items()}
        """For each layer at which a branch starts, the clean rows that branches start from."""
        self._start_states: dict[int, list[torch.Tensor]] = defaultdict(list)

    def read(self, budget: int) -> list[Reading]:
        for batch in batches(self.groups, budget):
            self._run(batch)
        generated = self._generate()
        maps = self._attention.maps
        return [self._readings.of(one, maps, generated.get(one, [])) for one in self._passes]

    def _generate(self) -> dict[Pass, list[int]]:
        """One token a step, for all the passes at once."""
        readings, generated = self._readings, defaultdict[Pass, list[int]](list)
        going = {one: readings.last_place(one) for one in self._first_generated}
        if not going:
            return {}
        inputs = {
            one: self._whole_input(branch.clean or branch, position + 1)[position:]
            for one, (branch, position) in going.items()
        }
        while tokens := readings.next_tokens(going):
            steps = {}
            for one, token in tokens.items():
                generated[one].append(token)
                if len(generated[one]) < one.generate:
                    steps[one] = step = self._step(one, going[one], token)
                    inputs[one] = inputs[one].followed_by(self._model, step.ids[-1:])
            if not steps:
                break
            if self._recurs:
                self._recurrence.carry(np.flatnonzero([one in steps for one in going]))
            going = {one: (step, step.start) for one, step in steps.items()}
            readings.ask_next(going)
            self._run(list(steps.values()), DecoderInput.joined([inputs[one] for one in steps]))
        return generated

    def _step(self, one: Pass, after: Place, token: int) -> Branch:
        (before, position), own = after, self._branches[one, one.tails[0]]
        ids = np.append(before.ids[: position + 1], token)
        step = Branch(one.prompt, ids, position + 1, own, edits=one.edits, donors=own.donors)
        row = self._first_generated[one] + position - one.last
        step.rows = np.append(before.rows[: position + 1], row)
        return step

    def _whole_input(self, clean: Branch, length: int) -> DecoderInput:
        parts = []
        while length:
            clean = clean.owner(length - 1)
            parts.append(self._inputs[clean][: length - clean.start])
            length = clean.start
        return DecoderInput.joined(parts[::-1]) if parts[1:] else parts[0]

    def _input(self, branch: Branch) -> DecoderInput:
        """Only the clean branches' own tokens are stored, so memory does not grow with edits."""
        model, prompt, start = self._model, branch.prompt, branch.start
        if branch.clean:
            whole = self._whole_input(branch.clean, branch.length)
            features = ablated(model, prompt, branch.edits, whole.features, start)
            return DecoderInput(features, whole.positions[..., start:])
        if branch.parent and len(prompt.image_tokens) and start > prompt.image_tokens[-1] + 1:
            before = branch.parent.owner(start - 1)
            own = self._inputs[before][: start - before.start].followed_by(
                model, branch.ids[start:]
            )
        else:
            own = decoder_input(model, prompt)
            if len(tail := branch.ids[own.features.shape[1] :]):
                own = DecoderInput.joined([own, own.followed_by(model, tail)])
            own = own[start : branch.length]
        self._inputs[branch] = own
        return own

    def _run(self, batch: Sequence[Branch], packed: DecoderInput | None = None) -> None:
        model, attention, readings = self._model, self._attention, self._readings
        offsets = np.cumsum([0, *(branch.size for branch in batch)]).tolist()
        if model.device.type == "cpu" and offsets[-1] > _LARGE_BATCH:
            release_freed_memory()
        first = {branch: at - branch.start for branch, at in zip(batch, offsets, strict=False)}
        for branch in (branch for branch in batch if not branch.kept):
            branch.number_rows(attention.capacity + first[branch] + branch.start)
        packed = packed or DecoderInput.joined([self._input(branch) for branch in batch])
        if self._recurs:
            self._recurrence.begin(batch, model.device)
        scored, read = readings.places_in(first)
        scored_at, read_at = (
            np.array([first[b] + at for b, at in own], int) for own in (scored, read)
        )
        needed, gates = np.union1d(scored_at, read_at), None
        if attributed := batch[0].attributed:
            shape = len(model.decoder.layers), model.heads
            gates = torch.zeros(shape, device=model.device, requires_grad=True)
        attention.begin(batch, readings.watched, needed, gates)
        with torch.set_grad_enabled(gates is not None), float32_head(model):
            final, states = self._decode(batch, packed, needed, read_at)
            hidden = final[torch.from_numpy(scored_at).to(model.device)]
            if attributed:
                readings.attribute(attributed, scored, hidden, gates)
            readings.take(scored, hidden.detach(), read, states)

    def _decode(
        self, batch: Sequence[Branch], packed: DecoderInput, needed: Integers, read: Integers
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """The final states, right at least where `needed`, and each layer's of those `read`."""
        model, attention = self._model, self._attention
        read_at, states = torch.from_numpy(read).to(model.device), []

        def keep(_: Any, __: Any, output: Any) -> None:
            hidden = output[0] if isinstance(output, tuple) else output
            states.append(hidden[0, read_at.to(hidden.device)].to(model.device))

        with ExitStack() as stack:
            stack.enter_context(attending_with(model.decoder, attention, own_masks=True))
            for index, layer in enumerate(model.decoder.layers):
                forward = partial(self._layer, layer.forward, index, *self._moves(batch, index))
                stack.enter_context(overriding(layer, "forward", forward))
                if (part := model.family.recurrent_part(layer)) is not None:
                    stack.enter_context(computing(part, partial(self._recur, part, index)))
                if len(read):
                    stack.enter_context(layer.register_forward_hook(keep))
            mlp: Any = getattr(model.decoder.layers[-1], "mlp", None)
            if hasattr(mlp, "down_proj"):
                rows = torch.from_numpy(needed).to(model.device)
                stack.enter_context(
                    overriding(mlp, "forward", partial(_on_rows, mlp.forward, rows))
                )
            arguments = feature_arguments(model, packed.features)
            output = model.decoder(**arguments, position_ids=packed.positions, use_cache=False)
        final = output.last_hidden_state[0].to(model.device)
        # As transformers reports it, the last state is after the final norm.
        return final, [*states[:-1], final[read_at]]

    def _moves(self, batch: Sequence[Branch], layer: int) -> tuple[int, Any, Any]:
        """At this layer: how many tokens run, which to store, and which stored ones join."""
        started = sum(branch.size for branch in batch if branch.layer <= layer)
        if (needed := self._starting.get(layer)) is None or batch[0].attributed:
            return started, None, None
        kept = np.concatenate([[], *(b.rows[b.start :] for b in batch if b.kept)])
        joining = np.concatenate([[], *(_clean_rows(b) for b in batch if b.layer == layer)])
        found = np.flatnonzero(np.isin(kept, needed)), np.searchsorted(needed, joining)
        store, join = (torch.from_numpy(part).to(self._model.device) for part in found)
        return started, store, join

    def _layer(
        self,
        forward: Callable[..., Any],
        index: int,
        started: int,
        store: torch.Tensor | None,
        join: torch.Tensor | None,
        hidden: torch.Tensor,
        *args: Any,
        **named: Any,
    ) -> Any:
        """One decoder layer, on the tokens whose branches have started. They come first."""
        if store is not None and join is not None:
            stored = self._start_states[index]
            stored[:] = [torch.cat([*stored, hidden[0, store.to(hidden.device)]])]
            hidden[0, started - len(join) : started] = stored[0][join.to(hidden.device)]
        if not started:
            return (hidden,) if self._in_tuples else hidden
        waiting = hidden[:, started:]
        if waiting.shape[1]:
            args = tuple(_first(value, started, 1) for value in args)
            named = {k: _first(v, started, _TOKEN_AXES.get(k)) for k, v in named.items()}
        self._attention.layer, self._attention.calls = index, 0
        output = forward(hidden[:, :started], *args, **named)
        # In half precision, a layer that mixes the packed tokens could pass for rounding.
        if self._attention.calls != 1:
            raise NoAttention(index + 1)
        self._in_tuples: bool = isinstance(output, tuple)
        if waiting.shape[1]:
            ran = output[0] if self._in_tuples else output
            whole = torch.cat([ran, waiting.to(ran.device)], dim=1)
            return (whole, *output[1:]) if self._in_tuples else whole
        return output

    def _recur(self, module: Any, layer: int, hidden_states: torch.Tensor, **_: Any) -> Any:
        self._attention.calls += 1
        return self._recurrence(module, layer, hidden_states)


def _on_rows(forward: Callable[..., Any], rows: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
    """In the last layer, only the tokens that are read need more than their keys and values."""
    output, rows = torch.zeros_like(hidden), rows.to(hidden.device)
    if len(rows):
        output[:, rows] = forward(hidden[:, rows]).to(output)
    return output


def _clean_rows(branch: Branch) -> Integers:
    assert branch.clean is not None
    return branch.clean.rows[branch.start : branch.length]


def _first(value: Any, count: int, axis: int | None) -> Any:
    if isinstance(value, tuple) and axis is not None:
        return tuple(_first(part, count, -2) for part in value)
    if isinstance(value, torch.Tensor) and axis is not None:
        return value.narrow(axis, 0, count)
    return value
