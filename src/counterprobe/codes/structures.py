"""From an RNA secondary structure, in dot-bracket or WUSS notation, to paired or unpaired."""

import string
from collections import defaultdict
from collections.abc import Sequence

_OPENER_OF = dict(
    zip(")]}>" + string.ascii_lowercase, "([{<" + string.ascii_uppercase, strict=True)
)
_OPENERS = frozenset(_OPENER_OF.values())


def pairing(structure: str, present: Sequence[bool]) -> list[str]:
    """`paired` or `unpaired` for each column. `present` is false where the sequence has a gap.

    A consensus pair whose other half this sequence lacks is no pair.
    """
    if -1 < structure.find(">") < structure.find("<"):
        # Older files write a stem as >>..<<.
        structure = structure.translate(str.maketrans("<>", "><"))
    paired = [mark in _OPENERS or mark in _OPENER_OF for mark in structure]
    waiting: dict[str, list[int]] = defaultdict(list)
    for column, mark in enumerate(structure):
        if mark in _OPENERS:
            waiting[mark].append(column)
        elif mark in _OPENER_OF and waiting[_OPENER_OF[mark]]:
            partner = waiting[_OPENER_OF[mark]].pop()
            paired[column] = paired[partner] = present[column] and present[partner]
    return ["paired" if is_paired else "unpaired" for is_paired in paired]
