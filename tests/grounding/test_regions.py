from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, spatial, stats

from counterprobe import InputError
from counterprobe.grounding import attention_scores, cosine_distance, relative_attention
from counterprobe.grounding.data.unusable import Unusable
from counterprobe.grounding.method.regions import Grid, matched_cells
from tests.grounding.scenes import picture

SIZE = (80, 40)
GRID = Grid.stretched(8, 8, SIZE)


@st.composite
def boxes(draw):
    left, top = draw(st.integers(0, 79)), draw(st.integers(0, 39))
    return left, top, draw(st.integers(left + 1, 80)), draw(st.integers(top + 1, 40))


def masks_for(found, grid=GRID, size=SIZE, cap=16):
    every, shifted = matched_cells(grid, grid.cells(found), size, cap, np.random.default_rng(0))
    return SimpleNamespace(all=every, target=every[0], controls=every[1:], shifted=shifted)


@given(st.lists(boxes(), min_size=1, max_size=3))
def test_cells_are_those_with_a_pixel_in_a_box(found):
    pixels = np.zeros(SIZE[::-1], dtype=bool)
    for left, top, right, bottom in found:
        pixels[top:bottom, left:right] = True
    assert np.array_equal(GRID.cells(found), pixels.reshape(8, 5, 8, 10).any(axis=(1, 3)))
    for grid in (GRID, Grid(3, 7, (-9.5, 4, 71, 50))):
        assert np.array_equal(grid.covered(pixels), grid.cells(found))


@given(st.lists(boxes(), min_size=1, max_size=2))
def test_controls_match_the_target_and_avoid_it(found):
    target = GRID.cells(found)
    try:
        masks = masks_for(found)
    except Unusable:
        assert np.bincount(ndimage.label(~target)[0].ravel())[1:].max(initial=0) < target.sum()
        return
    assert len(set(masks.all)) == len(masks.all) <= 17
    for control in masks.controls:
        assert len(set(control) - set(masks.target)) == len(masks.target)
        moves = np.subtract(np.divmod(control, 8), np.divmod(masks.target, 8))
        region = np.isin(np.arange(64), control).reshape(8, 8)
        assert (moves == moves[:, :1]).all() if masks.shifted else ndimage.label(region)[1] == 1


def test_every_shift_is_used_below_the_cap():
    assert len(masks_for([(0, 0, 10, 5)], cap=100).controls) == 63


def test_a_central_object_that_cannot_shift_gets_connected_controls():
    assert not masks_for([(20, 10, 60, 30)]).shifted


def test_controls_stay_off_the_padding(load):
    model = load("llava_med")
    grid = model.prompt(picture((200, 100)), "cat?", "").grid
    masks = masks_for([(0, 0, 25, 25)], grid, (200, 100), cap=100)
    assert masks.target == (16,)
    assert {c[0] for c in masks.controls} == set(range(17, 48))


def test_an_object_that_the_crop_removes_is_skipped_unless_the_image_is_padded(load):
    def masks(model):
        grid = model.prompt(picture((200, 100)), "cat?", "").grid
        return masks_for([(0, 0, 50, 100)], grid, (200, 100))

    with pytest.raises(Unusable, match="cropped_out"):
        masks(load("llava"))
    assert len(masks(load("llava", pad_square=True)).target) == 8


def test_cosine_distance_is_scipys_and_keeps_tiny_values():
    first, second = np.random.default_rng(0).normal(size=(2, 50))
    assert cosine_distance(first, second) == pytest.approx(spatial.distance.cosine(first, second))
    assert cosine_distance([1, 0], [1, 1e-10]) == pytest.approx(5e-21, rel=1e-6, abs=0)


def test_attention_scores_are_scipys():
    rng = np.random.default_rng(0)
    own, reference = rng.random((2, 16))
    p, g = relative_attention(own, reference), np.isin(np.arange(16), [2, 3]) / 2
    scores = attention_scores(p, [2, 3])
    assert scores.ratio == pytest.approx((own / reference)[2:4].mean() / (own / reference).mean())
    assert scores.kl == pytest.approx(stats.entropy(g, p))
    assert scores.js == pytest.approx(spatial.distance.jensenshannon(p, g) ** 2)


def test_attention_that_equals_the_reference_or_is_zero_scores_chance():
    for attention in (np.arange(1, 17) / 200, np.zeros(16)):
        assert attention_scores(relative_attention(attention, attention), [5]).ratio == 1


def test_measures_count_a_cell_once_and_check_their_arrays():
    assert attention_scores([0.5, 0.5], [0, 0]).ratio == 1
    assert attention_scores([0.25, 0.25, 0.5], [0, 0, 1]).ratio == pytest.approx(1.5)
    with pytest.raises(InputError, match="cells"):
        attention_scores([0.5, 0.5], [2])
    with pytest.raises(InputError, match="shapes"):
        cosine_distance([1, 2], [1, 2, 3])
    with pytest.raises(InputError, match="masked"):
        relative_attention(np.ma.masked_equal([1, 9], 9), [1, 1])
