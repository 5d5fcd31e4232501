import dataclasses

import numpy as np
import pytest
from scipy import stats

from counterprobe import InputError
from counterprobe.stats import contrast, random_stream


def skewed(rng, clusters, *, columns=8, draws=6, per_cluster=3, shared=0.0):
    """Exchangeable, skewed values, correlated across columns and within clusters."""
    labels = np.repeat(np.arange(clusters), per_cluster)
    shape = (len(labels), draws + 1)
    noise = (
        0.6 * rng.normal(size=(clusters, draws + 1, 1))[labels]
        + 0.6 * rng.normal(size=(*shape, 1))
        + 0.5 * rng.normal(size=(*shape, columns))
    )
    noise[:, 0] += shared * rng.normal(size=(clusters, 1))[labels]
    values = np.exp(noise + rng.normal(size=(clusters, 1, 1))[labels] / 2)
    return values[:, 0], values[:, 1:], labels


@pytest.mark.parametrize("clusters", [12, 30, 100])
@pytest.mark.parametrize(("scale", "shared"), [("log", 1.0), ("linear", 0.0)])
def test_false_positives_stay_near_the_nominal_rate(clusters, scale, shared):
    rng = np.random.default_rng(clusters)
    alarms = 0
    for seed in range(400):
        target, controls, labels = skewed(rng, clusters, shared=shared)
        result = contrast(target, controls, clusters=labels, scale=scale, seed=seed, resamples=199)
        alarms += result.p.min() <= 0.05
    assert 4 <= alarms <= 28


@pytest.mark.parametrize(("factor", "verdict"), [(3.0, "above"), (1 / 3, "below")])
def test_a_planted_effect_is_found_in_its_column_alone(factor, verdict):
    target, controls, labels = skewed(np.random.default_rng(0), 30)
    target[:, 2] *= factor
    result = contrast(target, controls, clusters=labels)
    assert result.verdict == tuple(verdict if i == 2 else "unclear" for i in range(8))
    assert result.low[2] < factor < result.high[2]


@pytest.mark.parametrize("scale", ["log", "linear"])
def test_the_interval_excludes_no_effect_exactly_when_p_is_small(scale):
    rng = np.random.default_rng(1)
    for clusters in (6, 9, 20, 40):
        target, controls, labels = skewed(rng, clusters)
        target *= np.geomspace(0.2, 5, 8)
        result = contrast(target, controls, clusters=labels, scale=scale, resamples=999)
        nothing = 1 if scale == "log" else 0
        excludes = (result.low > nothing) | (result.high < nothing)
        assert (excludes == (result.p <= 0.05)).all()


def test_effects_are_the_geometric_mean_ratio_and_the_mean_difference():
    target, controls, _ = skewed(np.random.default_rng(2), 10)
    controls[::2, 1] = np.nan
    ratios = target / stats.gmean(controls, axis=1, nan_policy="omit")
    assert contrast(target, controls).effect == pytest.approx(stats.gmean(ratios))
    differences = target - np.nanmean(controls, axis=1)
    assert contrast(target, controls, scale="linear").effect == pytest.approx(differences.mean(0))


def test_normal_data_give_the_paired_t_test():
    rng = np.random.default_rng(3)
    target, control = rng.normal(0.2, 1, 200), rng.normal(0, 1, 200)
    result = contrast(target, control[:, None], scale="linear")
    oracle = stats.ttest_rel(target, control)
    assert result.p[0] == pytest.approx(oracle.pvalue, abs=0.01)
    assert (result.low[0], result.high[0]) == pytest.approx(oracle.confidence_interval(), abs=0.01)


def test_few_clusters_get_scipys_exact_sign_flip_p_value():
    target = np.array([1.1, 0.9, 1.3, 0.7, 1.0, 1.2, 0.8])
    oracle = stats.permutation_test((target,), np.mean, permutation_type="samples")
    assert contrast(target, np.zeros((7, 1)), scale="linear").p[0] == pytest.approx(oracle.pvalue)


def test_copies_of_a_sample_add_no_certainty_when_clustered():
    target, controls, _ = skewed(np.random.default_rng(4), 15, per_cluster=1)
    once = contrast(target, controls)
    copies = np.repeat(np.arange(15), 20)
    repeated = contrast(target[copies], controls[copies], clusters=copies)
    assert repeated.low == pytest.approx(once.low)
    assert repeated.p == pytest.approx(once.p)


def test_thousands_of_clusters_give_the_normal_interval():
    rng = np.random.default_rng(5)
    target, controls = rng.normal(size=5000), rng.normal(size=(5000, 3))
    result = contrast(target, controls, scale="linear", resamples=1999)
    half = 1.96 * stats.sem(target - controls.mean(axis=1))
    assert (result.high[0] - result.low[0]) / 2 == pytest.approx(half, rel=0.1)


@pytest.mark.parametrize(
    ("target", "controls", "why"),
    [
        (np.zeros((20, 2)), np.zeros((20, 3, 2)), "constant"),
        (np.full((20, 2), 0.3), np.full((20, 3, 2), 0.1), "constant"),
        (np.arange(1, 21) / 7, np.tile(np.arange(1, 21)[:, None] / 7, 3), "constant"),
        (np.arange(5.0) + 50, np.ones((5, 3)), "too few"),
        (np.ones(1), np.ones((1, 1)), "too few"),
    ],
)
def test_untestable_data_are_unclear_with_the_reason(target, controls, why):
    result = contrast(target, controls)
    assert set(result.verdict) == {"unclear"}
    assert all(why in reason for reason in result.reason)
    assert not np.isnan([result.effect, result.low, result.high, result.p]).any()


def test_zeros_are_raised_to_the_floor():
    assert contrast(np.zeros(8), np.ones((8, 2)), floor=1e-3).effect[0] == pytest.approx(1e-3)


def test_samples_without_a_control_are_counted():
    target, controls, _ = skewed(np.random.default_rng(6), 10)
    controls[:4] = np.nan
    result = contrast(target, controls)
    assert (result.samples, result.without_controls) == (26, 4)
    assert result.effect == pytest.approx(contrast(target[4:], controls[4:]).effect)
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.p = None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scale": "ratio"}, "'log' or 'linear'"),
        ({"target": np.ones((7, 2))}, "shapes"),
        ({"target": np.full((8, 2), np.nan)}, "target is not finite"),
        ({"target": -np.ones((8, 2))}, "negative"),
        ({"controls": np.full((8, 3, 2), np.inf)}, "controls is not finite"),
        ({"clusters": [1, 2]}, "one label per sample"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        contrast(**{"target": np.ones((8, 2)), "controls": np.ones((8, 3, 2))} | arguments)


def test_a_random_stream_depends_on_seed_and_identity_alone():
    draw = random_stream(1, "cat", 2).random()
    assert draw == random_stream(1, "cat", np.int64(2)).random()
    assert draw not in (random_stream(2, "cat", 2).random(), random_stream(1, "cat2").random())


def test_masked_draws_are_missing_and_tensors_are_read():
    import torch

    target, controls = np.full(12, 2.0), 1 + np.random.default_rng(0).random((12, 3))
    right = contrast(target, controls[:, :2]).effect
    controls[:, 2] = 999
    masked = np.ma.masked_equal(controls, 999)
    tensor = torch.tensor(target, dtype=torch.bfloat16, requires_grad=True)
    for given in (masked, list(masked), [[*row[:2], None] for row in controls]):
        for targets in (target, tensor, list(tensor)):
            found = contrast(targets, given, clusters=torch.arange(12), seed=np.int64(0))
            assert found.effect == pytest.approx(right)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"target": np.ma.masked_equal([1.0, 2.0], 2)}, "target is a masked array"),
        ({"target": ["1", "2"]}, "real numbers"),
        ({"target": [1j, 2]}, "real numbers"),
        ({"target": {"a": 1}}, "not a dict"),
        ({"controls": [[1, 2], [1]]}, "equally long"),
        ({"clusters": [1, np.nan]}, "no label for sample 1"),
        ({"clusters": np.ma.masked_equal([1, 2], 2)}, "clusters is a masked array"),
        ({"seed": None}, "seed must be a whole number"),
        ({"resamples": "999"}, "resamples must be a whole number"),
    ],
)
def test_a_wrong_type_is_an_input_error(wrong, message):
    with pytest.raises(InputError, match=message):
        contrast(**{"target": [1, 2], "controls": [[1], [2]]} | wrong)


def test_an_interval_that_the_resamples_cannot_bound_is_unbounded():
    """Six values of ±1 are all alike in one resample of 32, and then t is infinite."""
    found = contrast([1, -1, -1, 1, 1, 1], np.zeros((6, 1)), scale="linear")
    assert found.verdict == ("unclear",)
    assert (found.low[0], found.high[0]) == (-np.inf, np.inf)
