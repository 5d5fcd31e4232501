import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax
from scipy.stats import spearmanr

from counterprobe import InputError
from counterprobe.evidence import explain, occlusion
from counterprobe.evidence.method.occlusion import Cells, scale_stability, spearman
from counterprobe.evidence.method.routing import expert_names, exposure_shares, router_utility
from counterprobe.evidence.model.game import Game
from tests.evidence.cases import SIZES, additive, network, noise

MODELS = pytest.mark.parametrize("model", ["early-concat", "mofe"])


@MODELS
def test_width_one_equals_captum(model):
    from captum.attr import Occlusion

    predictor, features = network(model), noise()
    found = occlusion(predictor, features, widths=[1])

    def forward(*parts):
        shown = dict(zip(SIZES, parts, strict=True))
        result = predictor(shown, {name: rows.any(dim=-1) for name, rows in shown.items()})
        centred = result["logits"] - result["logits"].mean(dim=1, keepdim=True)
        return torch.column_stack([centred, result["intensity"]])

    inputs = tuple(torch.tensor(rows)[None] for rows in features.values())
    windows = tuple((1, size) for size in SIZES.values())
    for column, target in enumerate([int(forward(*inputs)[0, :3].argmax()), 3]):
        oracle = Occlusion(forward).attribute(inputs, windows, target=target)
        for name, scores in zip(SIZES, oracle, strict=True):
            assert scores.abs().max() > 1e-3
            np.testing.assert_allclose(found[name][0, :, column], scores[0, :, 0], atol=1e-5)


@MODELS
@settings(max_examples=12)
@given(modalities=st.integers(2, 5), bins=st.integers(1, 9), seed=st.integers(0, 99))
def test_the_fast_engines_equal_the_plain_one_under_any_masks(model, modalities, bins, seed):
    sizes, rng = {f"m{n}": 2 + n for n in range(modalities)}, np.random.default_rng(seed)
    predictor, features = network(model, sizes), noise(sizes, bins, seed)
    visible = {name: rng.random(bins) < 0.8 for name in sizes}
    masks = rng.random((12, modalities * bins)) < np.linspace(0, 1, 12)[:, None]
    masks &= Cells(visible).visible
    plain = Game(predictor, features, visible, engine="plain").respond(masks)
    for fast in (predictor, predictor.__call__):
        for key, values in Game(fast, features, visible, batch_size=5).respond(masks).items():
            np.testing.assert_allclose(values, plain[key], atol=1e-6)


def test_windows_are_centred_and_clipped_within_their_modality():
    features = noise()
    found = occlusion(additive, features)
    for name, rows in features.items():
        for deltas, width in zip(found[name], (1, 3, 5), strict=True):
            sums = np.convolve(rows[:, 0], np.ones(width), "same")
            np.testing.assert_allclose(deltas[:, 1], sums, atol=1e-5)


@settings(max_examples=10)
@given(left=st.integers(0, 6), right=st.integers(0, 6))
def test_padding_scores_nothing_and_changes_nothing(left, right):
    features = noise()
    padded = {
        n: np.pad(x, ((left, right), (0, 0)), constant_values=np.nan) for n, x in features.items()
    }
    visible = dict.fromkeys(SIZES, np.pad(np.ones(12, bool), (left, right)))
    bare, found = explain(additive, features), explain(additive, padded, visible)
    np.testing.assert_allclose(found.shapley.values, bare.shapley.values, atol=1e-5)
    np.testing.assert_allclose(
        found.faithfulness["class"].curve, bare.faithfulness["class"].curve, atol=1e-5
    )
    for name in SIZES:
        assert not found.local[name][:, ~visible[name]].any()
        np.testing.assert_allclose(found.local[name][:, visible[name]], bare.local[name], atol=1e-5)


@pytest.mark.parametrize(
    ("value", "expected"),
    [("logit", 3), ("margin", 6), ("probability", softmax([2, -2])[0] - softmax([-1, 1])[0])],
)
def test_the_class_stays_fixed_when_a_mask_flips_the_prediction(value, expected):
    found = occlusion(additive, {"m": [[3.0], [-1.0]]}, widths=[1], value=value)
    assert found["m"][0, 0, 0] == pytest.approx(expected)


def test_a_negative_intensity_is_supported_by_what_lowers_it():
    found = explain(additive, {"m": np.r_[np.zeros(10), -5, np.zeros(9)][:, None]})
    (segment,) = found.segments["intensity"]
    assert (segment.peak, segment.direction) == (10, "supporting")
    assert found.faithfulness["intensity"].comprehensiveness[0] == 5


def test_stability_on_noise_sits_at_its_floor():
    cells, rng = Cells({"m": np.ones(400, bool)}), np.random.default_rng(0)
    on_noise = occlusion(additive, noise({"m": 1}, 400))["m"][..., 1]
    alike, floor = scale_stability(on_noise, cells, rng, (1, 3, 5)).T
    np.testing.assert_allclose(alike, floor, atol=0.1)
    np.testing.assert_allclose(floor, [0.56, 0.43, 0.76], atol=0.05)
    smooth = occlusion(additive, {"m": np.sin(np.arange(400) / 9)[:, None]})["m"][..., 1]
    assert (scale_stability(smooth, cells, rng, (1, 3, 5))[:, 0] > 0.95).all()
    tied = rng.integers(4, size=(2, 30))
    assert spearman(*tied) == pytest.approx(spearmanr(*tied).statistic)


def test_the_router_uses_only_experts_whose_modalities_are_visible():
    visible = {name: np.arange(8) >> bit & 1 == 1 for bit, name in enumerate(SIZES)}
    weights = Game(network("mofe"), noise(bins=8), visible).router
    names = expert_names(list(SIZES))
    assert names == ["T", "A", "V", "TA", "TV", "AV", "TAV"]
    for place, row in enumerate(weights):
        shown = {name[0].upper() for name in SIZES if visible[name][place]}
        assert (row > 0).tolist() == [set(name) <= shown for name in names]
    np.testing.assert_allclose(weights.sum(axis=1), [0] + [1] * 7, atol=1e-6)
    mixed = np.array([[0.1, 0, 0, 0.6, 0, 0, 0.3]])
    np.testing.assert_allclose(router_utility(mixed)[:, 0], [0.5, 0.4, 0.1])
    np.testing.assert_allclose(exposure_shares(2 * router_utility(mixed)), [0.5, 0.4, 0.1])


@pytest.mark.parametrize(
    ("features", "message"),
    [({"m": np.ones((2, 3, 4))}, "Give one sample"), ({"m": [[-np.inf]]}, "not finite")],
)
def test_bad_arrays_are_refused(features, message):
    with pytest.raises(InputError, match=message):
        explain(additive, features)


def test_occlusion_alone_takes_any_number_of_widths():
    assert occlusion(additive, noise(), widths=range(1, 41, 2))["text"].shape == (20, 12, 2)
