"""False positives and power of an object's verdict, when position matters by itself.

    python -m benchmarks.calibration_places [--draws 200] [--images 24]

Boxes are generated, and get their controls and places as in a study. Masking a cell costs its
position's weight and some noise. The planted effect doubles the cost of the object's own cells.
"""

import argparse
from collections import Counter
from dataclasses import replace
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--images", type=int, default=24)
    arguments, rng = parser.parse_args(), np.random.default_rng(0)
    print(f"{'objects lie':<24}{'false, controls alone':>24}{'with places':>13}", end="")
    print(f"{'power, controls alone':>24}{'with places':>13}")
    for name, case in CASES.items():
        tally = Counter()
        for draw in range(arguments.draws):
            for planted, costs in enumerate(study(*case, arguments.images, rng)):
                series = series_of("regions", "answer", -costs[:, :-MOST_PLACES], range(len(costs)))
                series = replace(series, places={"score": -costs[:, -MOST_PLACES:]})
                row = effects(series, draw, resamples=499).iloc[0]
                found = row["verdict"] in (("above",) if planted else ("above", "below"))
                alone = found or (row["by_position"] and (row["effect"] > 0 or not planted))
                tally.update({(planted, False): int(alone), (planted, True): int(found)})
        shares = [tally[key] / arguments.draws for key in sorted(tally)]
        print("{:<24}{:>24.1%}{:>13.1%}{:>24.1%}{:>13.1%}".format(name, *shares), flush=True)


if __name__ == "__main__":
    main()
