import numpy as np
import pandas as pd
import pytest
from scipy import stats

from counterprobe.stats.intervals import accuracy_interval, mean_interval


@pytest.mark.parametrize("hits", [0, 7, 20])
def test_independent_samples_get_scipys_exact_interval(hits):
    correct = pd.Series(np.arange(20) < hits, dtype=float)
    exact = stats.binomtest(hits, 20).proportion_ci()
    np.testing.assert_allclose(
        accuracy_interval(correct, pd.Series(range(20))), [hits / 20, *exact]
    )


def test_independent_values_get_at_least_scipys_t_interval_and_missing_ones_are_left_out():
    values = np.random.default_rng(0).normal(size=12)
    found = mean_interval(pd.Series([np.nan, *values]), pd.Series(range(13)))
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    np.testing.assert_allclose(found[:2], [values.mean(), expected.low])
    assert expected.high <= found[2] < expected.high + 0.15


def test_copies_in_a_cluster_never_narrow_an_interval():
    correct, clusters = pd.Series([1.0, 1, 0, 1, 0, 1, 1, 1]), pd.Series(range(8))
    _, low, high = accuracy_interval(correct, clusters)
    copies = (each.repeat(10).reset_index(drop=True) for each in (correct, clusters))
    _, copied_low, copied_high = accuracy_interval(*copies)
    assert copied_low <= low and high <= copied_high


@pytest.mark.parametrize("count", [6, 24])
def test_it_covers_the_accuracy_when_uneven_clusters_mostly_agree(count):
    rng, covered = np.random.default_rng(0), []
    for _ in range(400):
        clusters = pd.Series(np.repeat(np.arange(count), rng.geometric(0.2, count)))
        chances = rng.beta(0.6, 0.4, count)[clusters]
        _, low, high = accuracy_interval(pd.Series(rng.random(len(chances)) < chances), clusters)
        covered.append(low <= 0.6 <= high)
    assert np.mean(covered) > 0.92
