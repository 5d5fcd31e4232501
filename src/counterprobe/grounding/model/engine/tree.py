"""Many sequences with shared beginnings, laid out so that nothing is computed twice.

Nothing before an edit's first token changes, and nothing below its first layer. So a branch
computes only its tokens from `start` on, in the layers from `layer` up. Keys and values are
numbered by row, and a branch lists the row of each of its positions: those before its `start`
belong to its parent. Layers are counted from 0 here.
"""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from counterprobe.arrays import Integers
from counterprobe.grounding.method.edits import Ablate, Knockout, Patch
from counterprobe.grounding.model.engine.passes import Pass, TokenEdit, TokenIds
from counterprobe.grounding.model.prompt import Prompt
from counterprobe.grounding.model.remembering import same


@dataclass(eq=False)
class Branch:
    prompt: Prompt
    ids: Integers
    start: int
    parent: "Branch | None"
    clean: "Branch | None" = None
    """For an edited branch, the same tokens with no edit."""
    edits: Sequence[TokenEdit] = ()
    donors: dict[Any, "Branch"] = field(default_factory=dict)
    layer: int = 0
    kept: bool = True
    """Whether later batches may need its keys and values."""
    attributed: Pass | None = None
    """The pass whose score is differentiated through it."""
    rows: Integers = field(init=False)

    @property
    def length(self) -> int:
        return len(self.ids)

    @property
    def size(self) -> int:
        return self.length - self.start

    def owner(self, position: int) -> "Branch":
        """The branch that computes this position."""
        branch = self
        while position < branch.start and branch.parent:
            branch = branch.parent
        return branch

    def number_rows(self, first: int) -> None:
        inherited = self.parent.rows[: self.start] if self.parent else np.arange(0)
        self.rows = np.concatenate([inherited, np.arange(first, first + self.size)])


class Tree:
    """Grows as it is asked for sequences, and answers from a branch that it has where it can."""

    def __init__(self, depth: int, last_start: int) -> None:
        self._depth, self._last_start = depth, last_start
        self._lasting: list[Branch] = []
        self._by_image: list[tuple[Any, list[Branch]]] = []
        self._of_prompt: dict[Prompt, tuple[Integers, list[Branch]]] = {}
        self._edited: dict[Any, list[Branch]] = defaultdict(list)

    def groups(self, continued: Container[Branch]) -> list[list[Branch]]:
        """Every branch in the order of computing. Each list must stay in one batch.

        A branch is kept only if another grows from it, or it is to be `continued` later.
        """
        edited = [family for family in self._edited.values() if family and not family[0].kept]
        every = [*self._lasting, *(branch for family in edited for branch in family)]
        needed = {other for b in every for other in (b.parent, b.clean, *b.donors.values())}
        for branch in self._lasting:
            branch.kept = branch in needed or branch in continued
        # Neighbours on one image share their keys, which makes attention cheaper.
        rank = {branch: index for index, branch in enumerate(self._lasting)}
        order = sorted(self._lasting, key=lambda b: (not b.kept, bool(b.donors), rank[b.owner(0)]))
        edited.sort(key=lambda family: (bool(family[0].attributed), family[0].layer))
        return [*([branch] for branch in order), *edited]

    def sequence(self, one: Pass, tail: TokenIds, *, as_donor_of: int | None = None) -> Branch:
        """A branch that begins with the pass's prompt and `tail`, under its edits.

        A donor is needed only as far as the last position that is taken from it.
        """
        prompt_ids, relatives = self._relatives(one.prompt)
        ids = np.concatenate([prompt_ids, np.array(tail, dtype=prompt_ids.dtype)])
        kept = as_donor_of is not None or bool(one.generate)
        if as_donor_of is not None:
            # The mean that fills an image token is that of all of them.
            means = any(isinstance(edit, Ablate) and edit.fill == "mean" for edit in one.edits)
            last = one.prompt.image_tokens.max(initial=as_donor_of) if means else as_donor_of
            ids = ids[: one.prompt.stretch(last).stop]
        clean = self._grown(Branch(one.prompt, ids, 0, None), relatives)
        if not (one.edits or one.attribute):
            return clean
        attributed = one if one.attribute else None
        layer = 0 if kept or attributed else min(self._first_layer(one.edits), self._last_start)
        start = self._first_token(one, layer, len(ids), len(prompt_ids))
        if start >= len(ids):
            return clean
        if one.generate and start < len(ids) / 2:
            # With all of its keys in rows of its own, no step has to gather them.
            start = 0
        last_taken: dict[Any, int] = defaultdict(int)
        for edit in (edit for edit in one.edits if isinstance(edit, Patch)):
            last_taken[edit.donor] = max([last_taken[edit.donor], *edit.tokens])
        donors = {
            donor: self.sequence(one.donors[donor], tail, as_donor_of=last)
            for donor, last in last_taken.items()
        }
        branch = Branch(
            one.prompt, ids, start, clean, clean, one.edits, donors, layer, kept, attributed
        )
        return self._grown(branch, self._edited[one.prompt, one.edits, kept, attributed])

    def _grown(self, branch: Branch, relatives: list[Branch]) -> Branch:
        """Let the branch start where it parts from its closest relative."""
        for other in relatives:
            common = min(branch.length, other.length)
            shared = int(np.append(branch.ids[:common] != other.ids[:common], True).argmax())
            if shared == branch.length:
                return other
            shared = branch.prompt.stretch(shared).start
            if shared > branch.start:
                branch.start, branch.parent = shared, other
        relatives.append(branch)
        if branch.kept:
            self._lasting.append(branch)
        return branch

    def _relatives(self, prompt: Prompt) -> tuple[Integers, list[Branch]]:
        """The prompt's token ids, and the clean branches on the same image."""
        if prompt not in self._of_prompt:
            shown = {
                name: value
                for name, value in prompt.inputs.items()
                if name not in ("input_ids", "attention_mask") and not name.endswith("type_ids")
            }
            image = [shown, prompt.two_way]
            relatives = next((found for seen, found in self._by_image if same(seen, image)), None)
            if relatives is None:
                self._by_image.append((image, relatives := []))
            self._of_prompt[prompt] = prompt.inputs["input_ids"][0].cpu().numpy(), relatives
        return self._of_prompt[prompt]

    def _first_layer(self, edits: Sequence[TokenEdit]) -> int:
        return min(min(getattr(edit, "layers", None) or [1]) for edit in edits) - 1

    def _first_token(self, one: Pass, layer: int, length: int, prompt_length: int) -> int:
        first = one.last if one.attribute else length
        replaced: set[int] = set()
        for edit in filter(None, (*one.edits, one.attribute)):
            named = edit.source if isinstance(edit, Knockout) else edit.tokens
            reached = one.prompt.stretch(min(named, default=length // 2)).start
            if isinstance(edit, Knockout) and edit.destination is not None:
                reached = min((d for d in edit.destination if d >= reached), default=length)
            elif isinstance(edit, Patch) and len(edit.layers or ()) in (0, self._depth - layer):
                replaced.update(edit.tokens)
            first = min(first, reached)
        # A change anywhere in a two-way stretch reaches back to its first token.
        first = one.prompt.stretch(first).start
        # Nothing reads a token whose keys and values come from a donor all the way up.
        while first in replaced and first < prompt_length - 1:
            first += 1
        return first


def batches(groups: Sequence[Sequence[Branch]], budget: int) -> Iterator[list[Branch]]:
    """Consecutive groups of about equal total size, within `budget` unless one exceeds it.

    A group that is differentiated goes alone, so that memory holds only its own activations.
    """
    alone = [list(group) for group in groups if group[0].attributed]
    groups = groups[: len(groups) - len(alone)]
    sizes = [sum(branch.size for branch in group) for group in groups]
    even = sum(sizes) / -(-sum(sizes) // budget)
    batch: list[Branch] = []
    total = 0
    for group, size in zip(groups, sizes, strict=True):
        if batch and (total >= even or total + size > budget):
            yield batch
            batch, total = [], 0
        batch += group
        total += size
    yield from (batch, *alone)
