from itertools import permutations, product

import numpy as np
import pytest

from counterprobe import InputError
from counterprobe.stats.donors import donor_blocks, donor_contrast


def study(rng, images, effect=0.0, donors=3, spread=0.0):
    """Questions and images have levels of their own, and images have 1 to 3 questions."""
    names = [f"image {index}" for index in range(images)]
    blocks = donor_blocks(dict.fromkeys(names), donors, seed=int(rng.integers(1000)))
    level = dict(zip(names, rng.normal(0, 2, images), strict=True))
    width, scores, shown = max(map(len, blocks)), [], []
    for block in blocks:
        for own in block:
            order, gain = [own, *(n for n in block if n != own)], rng.normal(effect, spread)
            for _ in range(rng.integers(1, 4)):
                row = rng.normal(0, 3) + rng.exponential(1, len(block)) + [level[n] for n in order]
                row[0] += gain
                scores.append([*row, *[np.nan] * (width - len(block))])
                shown.append([*order, *[""] * (width - len(block))])
    return np.array(scores), np.array(shown)


def test_blocks_stay_inside_groups_and_a_remainder_joins_one():
    groups = {f"{g}{i}": g for g, count in (("a", 9), ("b", 4), ("c", 3)) for i in range(count)}
    blocks = donor_blocks(groups, 3, seed=0)
    assert [("".join({name[0] for name in b}), len(b)) for b in blocks] == [
        ("a", 5),
        ("a", 4),
        ("b", 4),
    ]
    assert blocks == donor_blocks(dict(reversed(groups.items())), 3, seed=0)
    assert blocks != donor_blocks(groups, 3, seed=1)


def test_p_equals_a_count_over_every_pairing():
    rng = np.random.default_rng(0)
    tables = rng.normal(size=(2, 4, 4)) + 0.7 * np.eye(4)
    orders = [[own, *(j for j in range(4) if j != own)] for own in range(4)]
    scores = [table[order[0], order] for table in tables for order in orders]
    shown = [[f"{block}{j}" for j in order] for block in "ab" for order in orders]
    t = [
        sum(table[range(4), p].sum() for table, p in zip(tables, pairings, strict=True))
        for pairings in product(permutations(range(4)), repeat=2)
    ]
    assert donor_contrast(scores, shown).p[0] == pytest.approx(2 * np.mean(np.array(t) >= t[0]))


@pytest.mark.parametrize("images", [6, 24])
def test_nothing_planted_is_rarely_found_and_the_interval_agrees(images):
    rng = np.random.default_rng(images)
    found = [donor_contrast(*study(rng, images), resamples=199) for _ in range(150)]
    assert np.mean([f.verdict[0] != "unclear" for f in found]) < 0.09
    assert all((f.low[0] <= 0 <= f.high[0]) == (f.verdict[0] == "unclear") for f in found)


def test_a_planted_effect_is_found_and_covered_although_it_varies():
    rng = np.random.default_rng(1)
    found = [donor_contrast(*study(rng, 24, 5, spread=3), resamples=199) for _ in range(100)]
    assert {f.verdict[0] for f in found} == {"above"}
    assert np.mean([f.low[0] < 5 < f.high[0] for f in found]) > 0.88
    assert donor_contrast(*study(rng, 6, 8)).verdict == ("above",)
    assert donor_contrast(*study(rng, 6, -8)).verdict == ("below",)


def test_right_answers_that_the_own_input_gains_and_loses_alike_get_no_verdict():
    own = np.arange(24)
    shown = np.stack([own // 4 * 4 + (own + step) % 4 for step in range(4)], axis=1)
    helped, harmed = [1, 0, 0, 0], [0, 1, 1, 1]
    found = donor_contrast([helped] * 16 + [harmed] * 8, shown, margin=0.05)
    assert found.verdict == ("unclear",) and found.low[0] < 0
    assert donor_contrast([helped] * 21 + [harmed] * 3, shown, margin=0.05).verdict == ("above",)


def test_too_little_data_gives_no_test():
    rng = np.random.default_rng(2)
    assert "too few independent" in donor_contrast(*study(rng, 5, 9)).reason[0]
    assert "too few ways" in donor_contrast(*study(rng, 6, 9, donors=1)).reason[0]
    scores, shown = study(rng, 8)
    assert "constant" in donor_contrast(np.ones_like(scores), shown).reason[0]


def test_one_question_for_every_image_gives_no_test():
    rng = np.random.default_rng(4)
    _, shown = study(rng, 24)
    shown = np.unique(shown, axis=0)
    level = {name: rng.normal() for name in np.unique(shown)}
    assert "constant" in donor_contrast(np.vectorize(level.get)(shown), shown).reason[0]


def test_an_incomplete_block_is_refused():
    scores, shown = study(np.random.default_rng(3), 8)
    scores[0, 2] = np.nan
    with pytest.raises(InputError, match="every input of its block"):
        donor_contrast(scores, shown)
