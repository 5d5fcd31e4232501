import numpy as np
import pytest
from scipy import stats

from counterprobe.stats import contrast
from counterprobe.stats.student import no_surer_than, unpaired


def test_without_clusters_the_statistic_is_scipys_welch_t_or_a_little_more_cautious():
    rng = np.random.default_rng(0)
    a, b = np.linspace(-1, 5, 9)[:, None], rng.normal(0, 0.5, (30, 1))
    found = unpaired(a, range(9), b, range(30))
    t = stats.ttest_ind(a, b, equal_var=False).statistic
    assert 1 <= round(found.p[0] / (2 * stats.t.sf(abs(t[0]), 8)), 6) < 2
    low, high = stats.t.interval(0.95, 8, found.effect, found.effect / t)
    np.testing.assert_allclose(found.low, low, atol=0.2)
    assert high <= found.high < high + 1


def test_a_small_side_with_little_spread_gets_scipys_pooled_test():
    rng = np.random.default_rng(0)
    a, b = np.ones((8, 1)), 1.0 - (rng.random((200, 1)) < 0.1)
    found = unpaired(a, range(8), b, range(200))
    assert found.verdict == ("unclear",)
    pooled = stats.ttest_ind_from_stats(1, 0, 8, b.mean(), b.std(ddof=1), 200)
    np.testing.assert_allclose(found.p, pooled.pvalue)


def test_copies_of_a_sample_in_its_cluster_add_nothing():
    rng = np.random.default_rng(1)
    a, b = rng.normal(size=(2, 8, 3))
    once = unpaired(a, range(8), b, range(8))
    copied = unpaired(a.repeat(5, axis=0), np.arange(8).repeat(5), b, range(8))
    np.testing.assert_allclose([copied.p, copied.low], [once.p, once.low])


def test_a_planted_difference_is_found_and_none_is_not():
    rng = np.random.default_rng(2)
    alarms = 0
    for _ in range(400):
        a, b = rng.normal(0, 3, (8, 10)), rng.normal(size=(40, 10))
        alarms += unpaired(a, range(8), b, range(40)).p.min() <= 0.05
    assert alarms <= 28
    a[:, 4] += 20
    assert unpaired(a, range(8), b, range(40)).verdict[4] == "above"


@pytest.mark.parametrize(("count", "reason"), [(1, "too few"), (5, "too few"), (9, "constant")])
def test_data_that_cannot_be_tested_are_unclear(count, reason):
    found = unpaired(np.full((count, 1), 0.1), range(count), np.full((9, 1), 0.7), range(9))
    assert (found.verdict, found.p[0], found.high[0]) == (("unclear",), 1, np.inf)
    assert reason in found.reason[0]


def test_shared_noise_takes_a_verdict_away_only_when_it_is_large():
    target = np.random.default_rng(3).normal(1, 0.1, 30)
    found = contrast(target, np.zeros((30, 1)), scale="linear")
    assert no_surer_than(found, np.array([0.01]), 20).verdict == ("above",)
    widened = no_surer_than(found, np.array([1.0]), 20)
    assert widened.verdict == ("unclear",)
    assert widened.low < 0 < widened.high
    assert no_surer_than(found, np.array([0.01]), 4).verdict == ("unclear",)
