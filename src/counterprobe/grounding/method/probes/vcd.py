"""Visual contrastive decoding, against a bias that shifts the answers as much.

Leng et al. 2024, "Mitigating Object Hallucinations in Large Vision-Language Models through Visual
Contrastive Decoding".
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from string import ascii_uppercase

import numpy as np
from numpy.typing import NDArray

from counterprobe.grounding import Bias, Contrast, NoiseImage, Sample, Trial, Variant

_ANSWERS = ("yes", "no", *ascii_uppercase)
_SWEEPS = 50


def matching_bias(
    scores: NDArray[np.floating], wanted: NDArray[np.integer]
) -> NDArray[np.floating]:
    """What to add to questions × answers, so that each answer wins as often as in `wanted`.

    An answer that a question does not offer has the score minus infinity.
    """
    bias = np.zeros(scores.shape[1])
    for answer in np.tile(np.flatnonzero(np.isfinite(scores).any(axis=0)), _SWEEPS):
        own, count = scores[np.isfinite(scores[:, answer])], (wanted == answer).sum()
        behind = np.sort(np.delete(own + bias, answer, axis=1).max(axis=1) - own[:, answer])
        low, high = np.r_[behind[0] - 1, behind, behind[-1] + 1][count : count + 2]
        if (behind < bias[answer]).sum() != count:
            bias[answer] = (low + high) / 2
    return bias


@dataclass(frozen=True)
class Vcd:
    alpha: float = 1.0
    beta: float = 0.1
    step: int = 500

    name, version, repair = "vcd", 1, True
    readouts, edits, chooses_by_result = ("answer",), (Contrast, NoiseImage), False
    target, control = "contrastive decoding", "a constant bias that shifts the answers as much"
    title = "Visual contrastive decoding (VCD)"

    @property
    def method(self) -> str:
        return (
            f"VCD (Leng et al. 2024) answers by {1 + self.alpha:g} · logits − {self.alpha:g} · the "
            f"logits under an image with the noise of step {self.step} of 1,000, among tokens with "
            f"at least {self.beta:g} of the top probability. Its control adds a constant to the "
            "score of yes or of each letter, fitted on the other half of the images to give each "
            "answer as often as VCD does. For an open question the control is the plain model."
        )

    def repaired(self, sample: Sample) -> Variant:
        noised = Variant(NoiseImage(self.step, sample.image_seed))
        return Variant(Contrast(noised, self.alpha, self.beta))

    while_writing = repaired

    def survey(self, sample: Sample) -> dict[str, list[float]] | None:
        if sample.kind == "open":
            return None
        found = {"plain": sample.scores(), "repaired": sample.scores(self.repaired(sample))}
        return {name: [own.get(a, -np.inf) for a in _ANSWERS] for name, own in found.items()}

    def choose(self, surveyed: Mapping[str, NDArray[np.floating]]) -> Bias:
        bias = matching_bias(surveyed["plain"], surveyed["repaired"].argmax(axis=1))
        return Bias(dict(zip(_ANSWERS, bias.tolist(), strict=True)))

    def trials(self, sample: Sample, rng: np.random.Generator) -> Iterator[Trial]:
        control = Variant() if sample.kind == "open" else Variant(sample.chosen)
        yield Trial(self.repaired(sample), [control])
