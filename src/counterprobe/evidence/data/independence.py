"""Samples that are not independent: copies of one another, or of the training data."""

from collections.abc import Sequence

import numpy as np
import xxhash

from counterprobe.evidence.data.samples import Sample


def find_copies(samples: Sequence[Sample]) -> list[tuple[int, int]]:
    """Each sample that repeats an earlier one's features or its id, paired with that one."""
    first: dict[object, int] = {}
    pairs = set()
    for index, sample in enumerate(samples):
        if not sample.is_empty:
            for key in (_content(sample), (sample.split, sample.cluster, sample.id)):
                if (earlier := first.setdefault(key, index)) != index:
                    pairs.add((index, earlier))
    return sorted(pairs)


def leak_notes(train: Sequence[Sample], held_out: Sequence[Sample], name: str) -> list[str]:
    """What `held_out`, which the notes call `name`, shares with the training samples."""
    if not train or not held_out:
        return []
    notes, flatter = [], "so the metrics flatter the predictor"
    shared = {s.cluster for s in train if s.cluster} & {s.cluster for s in held_out}
    if shared:
        count = sum(sample.cluster in shared for sample in held_out)
        notes.append(
            f"{count:,} of {name} come from a video that is in the training split too (such as "
            f"{min(shared)!r}), {flatter}. Keep each video within one split."
        )
    learnt = {_content(sample) for sample in train if not sample.is_empty}
    if copied := [sample.id for sample in held_out if _content(sample) in learnt]:
        notes.append(
            f"{len(copied):,} of {name} are identical to a training sample (such as "
            f"{copied[0]!r}), {flatter}. Remove the copies."
        )
    return notes


def _content(sample: Sample) -> bytes:
    """Of the observed rows alone, so that other padding does not hide a copy."""
    digest = xxhash.xxh3_128()
    for name, stream in sample.streams.items():
        rows = np.ascontiguousarray(stream.observed_rows())
        digest.update(f"{name} {rows.shape}".encode(errors="replace"))
        digest.update(rows.tobytes())
    return digest.digest()
