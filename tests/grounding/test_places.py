"""An object's effect is found, and that of its mere position is not."""

import zlib

import numpy as np
import pytest

from counterprobe.grounding import Knockout, Question, Trial, Variant
from counterprobe.grounding.method.regions import Grid, matched_cells
from tests.grounding.toy import CELLS, SIDE, MaskableToy, Toy, about_boxes, red_cells, scene

RNG = np.random.default_rng(0)
CORNER = [[48, 48, 16, 16]] * 12
NEAR_CORNER = [[*map(int, RNG.integers(28, 53, 2)), 12, 12] for _ in range(16)]
TOWARD_CORNER = np.add.outer(np.arange(CELLS), np.arange(CELLS)).ravel() ** 2 / 50


def jitter(image):
    return np.asarray(image)[:: SIDE // CELLS, :: SIDE // CELLS, 2].ravel() / 400


def by_cells(image, words):
    """A cell counts for its position, and for any red in it."""
    return np.r_[TOWARD_CORNER + jitter(image) + 8 * red_cells(image), np.zeros(len(words))]


def by_pixels(image, text):
    blocks = (np.asarray(image) != 128).any(axis=2).reshape(CELLS, -1, CELLS, SIDE // CELLS)
    return blocks.mean(axis=(1, 3)).ravel() @ by_cells(image, [])


class Own:
    name, needs, readouts = "own", ("boxes",), ("answer",)

    def trials(self, sample, rng):
        region, others = sample.matched_regions(rng, 8)
        yield Trial(Variant(Knockout(region)), [Variant(Knockout(other)) for other in others])


@pytest.mark.parametrize(
    ("boxes", "red", "verdict"),
    [
        (NEAR_CORNER, False, "unclear"),
        (NEAR_CORNER, True, "above"),
        # The object is real, but nothing in these data tells it from its corner.
        (CORNER, True, "unclear"),
    ],
)
def test_position_alone_gives_an_object_no_verdict(play, boxes, red, verdict):
    questions, probes = about_boxes(boxes, red=red), ["regions", "flow", Own()]
    masked = play(MaskableToy(by_cells), questions, probes=probes, flow_paths=["object>text"])
    findings = masked.findings | play(Toy(by_pixels), questions, "paint", probes="pixels").findings
    for name in ("regions", "regions_answer", "flow_object", "own", "pixels"):
        found = findings[name]
        assert found.low > (found.unit == "×"), "against its matched controls alone it would pass"
        assert found.verdict == verdict
        assert ("position" in found.text) == (verdict == "unclear")


def test_a_name_that_always_points_one_way_is_no_object(play):
    def by_name(image, words):
        weights = TOWARD_CORNER if "right" in words else TOWARD_CORNER[::-1]
        return np.r_[weights + jitter(image), np.zeros(len(words))]

    boxes = [[0, 0, 16, 16], [48, 48, 16, 16]] * 12
    run = play(MaskableToy(by_name), about_boxes(boxes, ("left", "right")), probes="regions")
    assert run.findings["regions_answer"].low > 0
    assert run.findings["regions_answer"].verdict == "unclear"


@pytest.mark.parametrize(("planted", "verdict"), [(0, "unclear"), (5, "above")])
def test_position_alone_gives_a_word_no_verdict(play, planted, verdict):
    def by_words(image, words):
        own = [zlib.crc32(w.encode()) % 100 / 100 + planted * w.startswith("x") for w in words]
        return np.r_[np.zeros(CELLS**2), own + np.arange(len(words))]

    questions = [
        Question(scene(n), f"a{n} b{n} c{n} d{n} x{n}", "yes", label=f"x{n}") for n in range(24)
    ]
    run = play(MaskableToy(by_words), questions, probes="words")
    for name in ("words", "words_answer", "words_before"):
        assert run.findings[name].low > (run.findings[name].unit == "×")
        assert run.findings[name].verdict == verdict


def test_controls_prefer_free_cells_to_the_objects_shape_and_few_taken_cells_to_many():
    grid = Grid.stretched(4, 4, (4, 4))
    target = grid.cells([(0, 0, 2, 2)])

    def controls(*others):
        rng = np.random.default_rng(0)
        regions, shifted = matched_cells(grid, target, (4, 4), 16, rng, grid.cells(others))
        return regions[1:], shifted

    assert controls((0, 2, 4, 4)) == ([(2, 3, 6, 7)], True)
    assert controls((2, 0, 4, 3), (0, 2, 2, 3)) == ([(12, 13, 14, 15)], False)
    assert controls((2, 0, 4, 4), (0, 2, 2, 3)) == ([(8, 9, 12, 13)], True)
