"""False positives and power of an object's or a word's verdict, when position matters by itself.

    python -m benchmarks.calibration_places [--draws 200] [--images 24]

Boxes are generated, and get their controls and places as in a study. Masking a cell costs its
position's weight and some noise. The planted effect doubles the cost of the object's own cells.
"""

import argparse
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np

from counterprobe.grounding import Question, Unusable
from counterprobe.grounding.method.places import MOST_PLACES, borrowed_places
from counterprobe.grounding.method.regions import Grid, matched_cells
from counterprobe.grounding.results.effects import effects
from tests.grounding.series import series_of

SIZE, CONTROLS = (512, 512), 16
GRID = Grid.stretched(8, 8, SIZE)
ROWS, COLUMNS = np.indices((8, 8))
CENTRE = np.exp(-((ROWS - 3.5) ** 2 + (COLUMNS - 3.5) ** 2) / 8).ravel() * 2 + 0.3
CORNER = ((ROWS + COLUMNS) / 7).ravel() ** 2 + 0.3
# The cells' weights, and where a box of this side lies within its room.
CASES = {
    "anywhere": (CENTRE, lambda rng, side: rng.uniform(size=2)),
    "near the centre": (CENTRE, lambda rng, side: rng.beta(4, 4, 2)),
    "larger ones nearer it": (CENTRE, lambda rng, side: rng.beta(side / 30, side / 30, 2)),
    "near one corner": (CORNER, lambda rng, side: rng.beta(6, 1, 2)),
}


def study(weights, placed, images, rng):
    """For no effect and the planted one: each image's target, controls and places, as costs."""
    sides = rng.uniform(40, 200, images)
    boxes = [[*(placed(rng, side) * (512 - side)).tolist(), side, side] for side in sides.tolist()]
    questions = [Question(label="cat", boxes=box, sample=n) for n, box in enumerate(boxes)]
    moves = borrowed_places(
        SimpleNamespace(samples=[SimpleNamespace(question=q)], size=SIZE, digest=n, cluster=n)
        for n, q in enumerate(questions)
    )
    costs = np.full((2, images, 1 + CONTROLS + MOST_PLACES, 1), np.nan)
    for n, (x, y, side, _) in enumerate(boxes):
        target, *places = (
            GRID.cells([(x + a, y + b, x + a + side, y + b + side)]) for a, b in [(0, 0), *moves[n]]
        )
        try:
            regions, _ = matched_cells(GRID, target, SIZE, CONTROLS, rng)
        except Unusable:
            continue
        cells = weights * rng.lognormal(0, 0.5, 64)
        for planted, own in enumerate((cells, cells * (1 + target.ravel()))):
            costs[planted, n, : len(regions), 0] = [own[list(r)].sum() for r in regions]
            costs[planted, n, -len(places) :, 0] = [own[p.ravel()].sum() for p in places]
    return costs


def verdicts(probe, costs, places, planted, seed):
    """Whether there is a verdict against the controls alone, and with the places."""
    series = series_of(probe, "answer", -costs, range(len(costs)))
    rows = effects(replace(series, places={"score": -places}), seed, resamples=499)
    found = rows["verdict"].isin(("above",) if planted else ("above", "below"))
    alone = found | (rows["by_position"] & ((rows["effect"] > 0) | (not planted)))
    return alone.any(), found.any()


def of_boxes(case, images, rng):
    for costs in study(*case, images, rng):
        yield "regions", costs[:, :-MOST_PLACES], costs[:, -MOST_PLACES:]


def of_windows(position, images, rng, windows=8):
    """Position adds so many errors to the target and its one place, in every window."""
    for planted in (0, 1):
        costs = rng.normal(size=(images, 6, windows))
        costs[:, [0, -1]] += position / images**0.5
        costs[:, 0, : 2 * planted] += 1
        yield "regions", costs[:, :-1], costs[:, -1:]


def of_words(controls, images, rng):
    """A word costs more the later it comes. The label comes last, and its place is one control."""
    for planted in (0, 1):
        words = rng.lognormal(0, 0.5, (images, 1 + controls))
        words[:, 0] *= 1 + planted
        weights = np.linspace(2, 1, 1 + controls)
        costs = words * weights + rng.normal(0, 0.2, words.shape)
        place = words[:, 1:2] * weights[0] + rng.normal(0, 0.2, (images, 1))
        yield "words", costs[..., None], place[..., None]


STUDIES = {f"objects lie {name}": partial(of_boxes, case) for name, case in CASES.items()}
STUDIES |= {f"8 windows, position worth {n} errors": partial(of_windows, n) for n in (2, 3, 4, 8)}
STUDIES |= {"the label comes last": partial(of_words, 4)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--images", type=int, default=24)
    parser.add_argument("--only", default="", help="the cases with this in their name")
    options, rng = parser.parse_args(), np.random.default_rng(0)
    print("case | false, controls alone | with places | power, controls alone | with places")
    for name in (name for name in STUDIES if options.only in name):
        found = [
            [
                verdicts(*each, planted, draw)
                for planted, each in enumerate(STUDIES[name](options.images, rng))
            ]
            for draw in range(options.draws)
        ]
        shares = (f"{share:.1%}" for share in np.mean(found, axis=0).ravel())
        print(name, *shares, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
