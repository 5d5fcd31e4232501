"""Samples that are not independent: those of one speaker or video, and copies."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from scipy.cluster.hierarchy import DisjointSet

from counterprobe.evidence.data.samples import Sample
from counterprobe.report import listed

CLIP_MARK = "$_$"

# MMSA's `video$_$clip`, and the CMU Multimodal SDK's `video[clip]`.
_CLIP_OF_VIDEO = re.compile(rf"(.*?){re.escape(CLIP_MARK)}.*|(.+)\[\d+\]", re.DOTALL)
_TOGETHER = re.compile(
    r"(.+\.)?(video|vid|speaker|spk|talker|actor|subject|subj|participant|patient|person|user|client"
    r"|author|reviewer|signer|animal|meeting|session|dialog(ue)?|conversation|group|cluster)s?_?(ids?|name|no|num|number)?"
)
# A column with fewer values that cuts across another is a condition, such as session 1 and 2.
_FEWEST_LEVELS = 8


def find_clusters(
    fields: Mapping[str, Sequence[str]], ids: Sequence[str], notes: list[str]
) -> tuple[list[str], list[str]]:
    """Each sample's cluster, or nothing if it stands alone; and the columns that say so.

    Samples that share a value in any such column are joined, so the widest of nested columns wins.
    Crossed ones would join nearly all, and then the one with the largest clusters is used.
    """
    if "cluster" in fields:
        return _one_spelling(fields["cluster"]), ["cluster"] if any(fields["cluster"]) else []
    columns = {}
    for name in filter(_TOGETHER.fullmatch, fields):
        # One speaker for all ties no samples together more than others. One video does.
        values = _one_spelling(fields[name])
        if len(set(values) - {""}) >= (1 if "video" in name else 2):
            columns[name] = values
    # Beside its subjects, a group is a condition: patients and controls.
    columns = {name: own for name, own in columns.items() if "group" not in name} or columns
    videos = [
        "".join(clip.groups("")) if clip else "" for clip in map(_CLIP_OF_VIDEO.fullmatch, ids)
    ]
    if any(videos) and not all(columns.get("video_id", [""])):
        columns["id"] = videos
    if not columns:
        return [""] * len(ids), []
    sizes = {name: Counter(filter(None, own)).values() for name, own in columns.items()}
    names = sorted(sorted(columns), key=lambda name: -sum(size**2 for size in sizes[name]))
    joined = DisjointSet(range(len(ids)))
    for own in columns.values():
        first: dict[str, int] = {}
        for index, value in enumerate(own):
            joined.merge(index, first.setdefault(value, index) if value else index)
    if max(map(len, joined.subsets())) > max(len(ids) / 2, *map(max, sizes.values())):
        used = next((name for name in names if len(sizes[name]) >= _FEWEST_LEVELS), None)
        used = used or max(names, key=lambda name: len(sizes[name]))
        other = next(name for name in names if name != used)
        notes.append(
            f"{listed(names)} cut across one another, so the clusters are by {used} alone. To see "
            f"whether a finding also holds by {other}, give --column cluster={other}."
        )
        return list(columns[used]), [used]
    # A cluster takes its name from the widest column that has one for it.
    named: dict[int, str] = {}
    for name in names:
        for index, value in enumerate(columns[name]):
            if value:
                named.setdefault(joined[index], value if name == names[0] else f"{name} {value}")
    clusters = [named.get(joined[index], "") for index in range(len(ids))]
    return clusters, names[:1] if clusters == list(columns[names[0]]) else names


def _one_spelling(names: Sequence[str]) -> list[str]:
    first: dict[str, str] = {}
    return [first.setdefault(name.casefold(), name) for name in names]


def find_copies(samples: Sequence[Sample]) -> list[tuple[int, int]]:
    """Each sample that repeats an earlier one's features or its id, paired with that one."""
    first: dict[object, int] = {}
    pairs = set()
    for index, sample in enumerate(samples):
        if not sample.is_empty:
            for key in (sample.fingerprint, (sample.split, sample.cluster, sample.id)):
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
            f"{count:,} of {name} share a speaker or video with the training split (such as "
            f"{min(shared)!r}), {flatter}. Keep each within one split."
        )
    learnt = {sample.fingerprint for sample in train if not sample.is_empty}
    if copied := [sample.id for sample in held_out if sample.fingerprint in learnt]:
        notes.append(
            f"{len(copied):,} of {name} are identical to a training sample (such as "
            f"{copied[0]!r}), {flatter}. Remove the copies."
        )
    return notes
