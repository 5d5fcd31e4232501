"""The letters of RNA, DNA and protein."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from counterprobe.arrays import Integers
from counterprobe.codes.limits import MOST_KMERS
from counterprobe.errors import InputError

# Random protein is about 35 % A, C, G, T and N; real nucleotides are nearly 100 %.
_NUCLEOTIDE_SHARE = 0.85


@dataclass(frozen=True)
class Alphabet:
    name: str
    letters: str
    """In alphabetical order, so that k-mer numbers sort as their spellings do."""
    ambiguous: str
    default_k: int
    telling_k: int
    """Unrelated sequences rarely share a k-mer this long."""

    @property
    def size(self) -> int:
        return len(self.letters)

    @property
    def longest_k(self) -> int:
        return int(math.log(MOST_KMERS, self.size) + 1e-9)

    def normalise(self, text: str) -> str:
        """Upper-case `text` with this alphabet's choice of T or U."""
        if self.name == "protein":
            return text
        return text.replace("T", "U") if self.name == "rna" else text.replace("U", "T")

    def numbers(self, text: str) -> NDArray[np.int8]:
        """Each letter's place in the alphabet, and −1 for an ambiguous one."""
        lookup = np.full(128, -1, dtype=np.int8)
        lookup[list(self.letters.encode())] = range(self.size)
        return lookup[np.frombuffer(text.encode("ascii"), dtype=np.uint8)]

    def spell(self, kmers: Integers, k: int) -> list[str]:
        digits = kmers[:, None] // self.size ** np.arange(k - 1, -1, -1) % self.size
        letters = np.frombuffer(self.letters.encode(), dtype=np.uint8)
        return letters[digits].view(f"S{k}").ravel().astype(str).tolist()


ALPHABETS = {
    "rna": Alphabet("rna", "ACGU", "BDHIKMNRSVWXY", default_k=6, telling_k=20),
    "dna": Alphabet("dna", "ACGT", "BDHIKMNRSVWXY", default_k=6, telling_k=20),
    "protein": Alphabet("protein", "ACDEFGHIKLMNPQRSTVWY", "BJOUXZ*", default_k=3, telling_k=10),
}


def choose_alphabet(name: str, texts: Sequence[str]) -> Alphabet:
    """The alphabet called `name`; `auto` takes what most of the upper-case `texts` look like.

    Nucleotides count as RNA however they are spelt, so that T and U give identical results.
    """
    if name == "auto":
        votes = [looks_like_nucleotides(text) for text in texts]
        name = "rna" if 2 * sum(votes) >= len(votes) else "protein"
    if name not in ALPHABETS:
        raise InputError(f"alphabet must be one of auto, {', '.join(ALPHABETS)}, not {name!r}.")
    return ALPHABETS[name]


def looks_like_nucleotides(text: str) -> bool:
    return sum(map(text.count, "ACGTUN")) >= _NUCLEOTIDE_SHARE * len(text)
