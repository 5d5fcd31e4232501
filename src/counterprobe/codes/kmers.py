"""All positions of all sequences as flat rows, and the k-mer that starts at each."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from counterprobe.arrays import Bools, Integers
from counterprobe.codes.alphabets import Alphabet


@dataclass(frozen=True, eq=False)
class Rows:
    """One row per letter, sequence after sequence."""

    alphabet: Alphabet
    letters: NDArray[np.int8]
    """−1 where the letter is ambiguous."""
    lengths: Integers

    @classmethod
    def of(cls, texts: Sequence[str], alphabet: Alphabet) -> "Rows":
        lengths = np.array([len(text) for text in texts], dtype=np.int64)
        return cls(alphabet, alphabet.numbers("".join(texts)), lengths)

    def __len__(self) -> int:
        return len(self.letters)

    @property
    def sequence(self) -> Integers:
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @property
    def position(self) -> Integers:
        return positions(self.lengths)

    def letters_at(self, offset: int) -> NDArray[np.int8]:
        """The letter `offset` places on from each row, and −1 beyond the sequence's ends."""
        reach = self.position + offset
        inside = (reach >= 0) & (reach < np.repeat(self.lengths, self.lengths))
        return np.where(inside, np.roll(self.letters, -offset), np.int8(-1))

    def kmers(self, k: int) -> Integers:
        """The number of the k-mer that starts at each row, and −1 where there is none."""
        numbers, whole = self.windows(k, self.alphabet.size)
        return np.where(whole, numbers, -1)

    def windows(self, k: int, base: int) -> tuple[Integers, Bools]:
        """Each window read as a number, and whether it is unambiguous and inside its sequence."""
        numbers = np.zeros(len(self), dtype=np.int64)
        whole = self.position + k <= np.repeat(self.lengths, self.lengths)
        for offset in range(k):
            letters = np.roll(self.letters, -offset)
            numbers *= base
            numbers += letters
            whole &= letters >= 0
        return numbers, whole


def positions(lengths: Integers) -> Integers:
    """0, 1, … within each of the consecutive runs of these lengths."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
