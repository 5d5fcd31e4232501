"""Attention over a batch of packed branches, in which each token sees only its own sequence."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch

from counterprobe.arrays import Bools, Integers
from counterprobe.grounding.method.edits import Knockout, Patch
from counterprobe.grounding.model.engine.kernels import attend, attention_row, gated
from counterprobe.grounding.model.engine.tree import Branch
from counterprobe.grounding.model.families.base import Family
from counterprobe.grounding.model.vision_language import VisionLanguageModel

Place = tuple[Branch, int]
"""A position, and the branch that computes it."""

# Past this many entries a batch's masks are rebuilt at each layer, so that memory stays linear.
_MOST_MASK_ENTRIES = 1 << 25
_DENSE = 0.8


class TreeAttention:
    """Stands in for the decoder's attention, and carries keys and values from batch to batch.

    Rows below `capacity` are those of kept branches, and the others belong to the present batch.
    """

    def __init__(self, model: VisionLanguageModel, capacity: int, block_size: int) -> None:
        self._model, self.capacity, self._block_size = model, capacity, block_size
        self._depth = len(model.decoder.layers)
        self._kept: dict[int, tuple[torch.Tensor, ...]] = {}
        self.maps: dict[Place, list[torch.Tensor]] = defaultdict(list)
        """For each watched token, its attention to the image in each layer that it went through."""
        self.layer = 0
        self.calls = 0

    def begin(
        self, batch: Sequence[Branch], watched: set[Place], read: Integers, gates: Any
    ) -> None:
        """Kept branches come first in a batch, and then the others by their first layer.

        `read` numbers the batch's tokens whose output from the last layer is needed.
        """
        device, self._gates = self._model.device, gates
        kept = [branch.rows[branch.start :] for branch in batch if branch.kept]
        self._new_rows = torch.from_numpy(np.concatenate([np.arange(0), *kept])).to(device)
        self._blocks = [
            _Block(pieces, offset, self._model, self.capacity, watched)
            for offset, pieces in _cut(batch, self._block_size, by_image=device.type == "cpu")
        ]
        self._read = [
            torch.from_numpy(read[(read >= own.start) & (read < own.stop)] - own.start).to(device)
            for own in (block.queries for block in self._blocks)
        ]
        self._keeps_masks = sum(block.entries for block in self._blocks) <= _MOST_MASK_ENTRIES

    def __call__(self, _: Any, *tensors: Any, **options: Any) -> tuple[torch.Tensor, None]:
        query, *fresh = tensors[:3]
        self.calls += 1
        if self.layer not in self._kept:
            # Rows that are yet to be written may lie among those that a block attends to in vain.
            empty = (t.new_zeros((*t.shape[:2], self.capacity, t.shape[3])) for t in fresh)
            self._kept[self.layer] = tuple(empty)
        kept, rows = self._kept[self.layer], self._new_rows.to(query.device)
        for store, new in zip(kept, fresh, strict=True) if len(rows) else ():
            store.index_copy_(2, rows, new[:, :, : len(rows)])
        window, family = options.get("sliding_window"), self._model.family
        output = query.new_zeros((1, query.shape[2], query.shape[1], fresh[1].shape[3]))
        for block, read in zip(self._blocks, self._read, strict=True):
            if block.layer > self.layer:
                break
            key, value = (block.gathered(*pair) for pair in zip(kept, fresh, strict=True))
            visible = block.visible(self.layer, window, family, self._keeps_masks)
            visible, queries = visible.to(query.device), query[:, :, block.queries]
            for place, (index, to_image) in block.watched.items():
                row = attention_row(queries, key, visible, index, options).detach()
                whole = row.new_zeros((len(row), len(place[0].prompt.image_tokens) + 1))
                self.maps[place].append(whole.index_add_(1, to_image.to(row.device), row)[:, :-1])
            chosen = read.to(query.device) if self.layer == self._depth - 1 else slice(None)
            if isinstance(chosen, slice) or len(chosen):
                parts = queries[:, :, chosen], key, value
                found = attend(*parts, visible[..., chosen, :], options)
                if self._gates is not None:
                    blocked = (visible & block.unblocked.to(query.device))[..., chosen, :]
                    with torch.no_grad():
                        without = attend(*parts, blocked, options)
                    found = gated(found, without, self._gates[self.layer])
                output[:, block.queries][:, chosen] = found
        return output, None


Piece = tuple[Branch, Integers]


def _cut(batch: Sequence[Branch], size: int, by_image: bool) -> Iterator[tuple[int, list[Piece]]]:
    """Blocks of about `size` queries with one first layer, each with its offset in the batch."""
    offset = 0
    for _, branches in groupby(batch, lambda b: (b.layer, by_image and b.owner(0))):
        pieces: list[Piece] = []
        filled = 0
        for branch in branches:
            positions = np.arange(branch.start, branch.length)
            for part in np.array_split(positions, -(-branch.size // size)):
                if filled + len(part) > size:
                    yield offset, pieces
                    offset, pieces, filled = offset + filled, [], 0
                pieces.append((branch, part))
                filled += len(part)
        yield offset, pieces
        offset += filled


class _Block:
    """Neighbouring queries, with only the keys that some of them can see."""

    def __init__(
        self,
        pieces: Sequence[Piece],
        offset: int,
        model: VisionLanguageModel,
        capacity: int,
        watched: set[Place],
    ) -> None:
        def placed(array: Any) -> torch.Tensor:
            return torch.from_numpy(np.asarray(array)).to(model.device)

        depth, every_head = len(model.decoder.layers), np.arange(model.heads)
        positions = np.concatenate([part for _, part in pieces])
        owners = np.repeat(np.arange(len(pieces)), [len(part) for _, part in pieces])
        ends = [_two_way_ends(branch, part) for branch, part in pieces]
        reaches = [np.maximum(end, part) for end, (_, part) in zip(ends, pieces, strict=True)]
        seen = [_seen(b, reach.max() + 1) for (b, _), reach in zip(pieces, reaches, strict=True)]
        every = np.concatenate(seen, axis=1)
        kept = np.unique(every[0, every[0] < capacity])
        span = np.arange(kept[0], kept[-1] + 1) if len(kept) else kept
        # Attending to a few keys in vain costs less than copying all the others.
        self._span = slice(span[0], span[-1] + 1) if len(kept) > _DENSE * len(span) else None
        if self._span:
            every = np.concatenate([every, np.stack([span, np.zeros_like(span)])], axis=1)
        rows, first = np.unique(every[0], return_index=True)
        key_positions = every[1, first]
        owned = np.zeros((len(pieces), len(rows)), dtype=bool)
        rules = []
        for index, ((branch, _), (own, _)) in enumerate(zip(pieces, seen, strict=True)):
            owned[index, np.searchsorted(rows, own)] = True
            for layers, heads, readers, hidden in _rules(
                branch, positions, rows, key_positions, depth
            ):
                in_heads = np.isin(every_head, every_head if heads is None else heads)
                rules.append((layers, in_heads, readers & (owners == index), hidden))

        self.layer, self.entries = pieces[0][0].layer, len(positions) * len(rows)
        self.queries = slice(offset, offset + len(positions))
        self._kept_rows = placed(rows[rows < capacity])
        self._fresh_rows = placed(rows[rows >= capacity] - capacity)
        self._positions, self._key_positions = placed(positions), placed(key_positions)
        self._reaches = placed(np.concatenate(reaches))
        self._in_two_way = placed(np.concatenate(ends) >= 0)
        self._owners, self._owned = placed(owners), placed(owned)
        self._rule_layers = np.array([rule[0] for rule in rules]).reshape(len(rules), depth)
        self._names_heads = np.array([not rule[1].all() for rule in rules], bool)
        self._rules = [placed(np.array(part, np.float32)) for part in zip(*rules, strict=True)]
        self._masks: dict[int | None, tuple[bytes, torch.Tensor]] = {}
        if (one := pieces[0][0].attributed) and one.attribute:
            self.unblocked = placed(~np.outer(*_blocked(one.attribute, positions, key_positions)))
        self.watched: dict[Place, tuple[int, torch.Tensor]] = {}
        for index, place in enumerate((b, int(p)) for b, part in pieces for p in part):
            if place in watched:
                image = place[0].prompt.image_tokens
                # Keys that are not the image's go to one more column, which is dropped.
                column = np.full(key_positions.max() + 1, len(image))
                column[image] = np.arange(len(image))
                self.watched[place] = index, placed(column[key_positions])

    def gathered(self, kept: torch.Tensor, fresh: torch.Tensor) -> torch.Tensor:
        rows = self._kept_rows.to(kept.device)
        found = kept[:, :, self._span] if self._span else kept.index_select(2, rows)
        if not len(self._fresh_rows):
            return found
        return torch.cat([found, fresh.index_select(2, self._fresh_rows.to(fresh.device))], dim=2)

    def visible(self, layer: int, window: int | None, family: Family, keep: bool) -> torch.Tensor:
        """Queries × keys, for each head where they differ."""
        in_force = self._rule_layers[:, layer].tobytes()
        if window in self._masks and self._masks[window][0] == in_force:
            return self._masks[window][1]
        causal = family.two_way_in_windows_only and window is None
        reaches = self._positions if causal else self._reaches
        visible = self._owned[self._owners] & (self._key_positions <= reaches[:, None])
        if window is not None:
            near = self._key_positions > self._positions[:, None] - window
            visible &= near | self._in_two_way[:, None] if family.two_way_beyond_windows else near
        if self._rule_layers[:, layer].any():
            layers, heads, readers, hidden = self._rules
            readers = (readers * layers[:, layer, None]).T
            if self._rule_layers[self._names_heads, layer].any():
                readers, keep = readers * heads.T[:, None], False
            visible = visible & (readers @ hidden == 0)
        if keep:
            self._masks[window] = in_force, visible
        return visible


def _two_way_ends(branch: Branch, positions: Integers) -> Integers:
    """For each of these, the last position of its two-way stretch, or else -1."""
    ends = np.full(len(positions), -1)
    for stretch in branch.prompt.two_way:
        ends[(positions >= stretch.start) & (positions < stretch.stop)] = stretch.stop - 1
    return ends


def _blocked(edit: Knockout, positions: Integers, key_positions: Integers) -> tuple[Bools, Bools]:
    readers = positions if edit.destination is None else edit.destination
    return np.isin(positions, readers), np.isin(key_positions, edit.source)


def _seen(branch: Branch, count: int) -> Integers:
    """The rows behind a branch's first positions, its donors' too, above those positions."""
    parts = [np.stack([branch.rows[:count], np.arange(count)])]
    for edit in branch.edits:
        if isinstance(edit, Patch):
            tokens = np.array([token for token in edit.tokens if token < count], dtype=int)
            parts.append(np.stack([branch.donors[edit.donor].rows[tokens], tokens]))
    return np.concatenate(parts, axis=1)


def _rules(
    branch: Branch, positions: Integers, rows: Integers, key_positions: Integers, depth: int
) -> Iterator[tuple[Bools, Sequence[int] | None, Bools, Bools]]:
    """In these layers and heads, these queries do not see these keys."""
    numbers, everyone = np.arange(1, depth + 1), np.ones(len(positions), dtype=bool)
    patches = [edit for edit in branch.edits if isinstance(edit, Patch)]
    for edit in branch.edits:
        if isinstance(edit, Knockout):
            in_layers = np.isin(numbers, edit.layers or numbers)
            yield in_layers, edit.heads, *_blocked(edit, positions, key_positions)
    # In each layer a position has one row, its own or a donor's, and the others are hidden.
    by_patches: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for layer in range(branch.layer + 1, depth + 1) if patches else ():
        key = tuple(i for i, patch in enumerate(patches) if layer in (patch.layers or [layer]))
        by_patches[key].append(layer)
    for indices, layers in by_patches.items():
        chosen = branch.rows.copy()
        for patch in (patches[index] for index in indices):
            tokens = [token for token in patch.tokens if token < branch.length]
            chosen[tokens] = branch.donors[patch.donor].rows[tokens]
        yield np.isin(numbers, layers), None, everyone, ~np.isin(rows, chosen)
