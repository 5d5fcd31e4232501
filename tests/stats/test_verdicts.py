import numpy as np
import pytest
from scipy import stats

from counterprobe.report import stated
from counterprobe.runs import Finding
from counterprobe.stats import contrast
from counterprobe.stats.donors import donor_contrast
from counterprobe.stats.student import unpaired

CLAIMS = {"above": "Up.", "below": "Down.", "negligible": "Flat.", "unclear": "Not shown."}


def paired(gains, **options):
    controls = np.zeros((len(gains), 1))
    return contrast(gains, controls, scale="linear", resamples=199, **options)


def with_donors(gains, **options):
    own = np.arange(len(gains))
    shown = np.stack([own // 4 * 4 + (own + step) % 4 for step in range(4)], axis=1)
    return donor_contrast(np.c_[gains, np.zeros((len(gains), 3))], shown, resamples=199, **options)


def two_groups(gains, **options):
    own = np.arange(len(gains))
    return unpaired(gains[:, None], own, np.zeros((len(gains), 1)), own, **options)


each_test = pytest.mark.parametrize("test", [paired, with_donors, two_groups])


@each_test
def test_constant_data_are_judged_by_the_exact_bound(test):
    many, few = (test(np.zeros(count), margin=0.05) for count in (200, 24))
    assert (many.verdict, few.verdict, few.reason) == (("negligible",), ("unclear",), (None,))
    assert many.high[0] == pytest.approx(stats.binomtest(0, 200).proportion_ci().high)
    enough = 4 * -(-(24 + few.more[0]) // 4)
    assert enough < 300 and test(np.zeros(enough), margin=0.05).verdict == ("negligible",)
    assert test(np.zeros(200)).reason == ("the data are constant",)


@each_test
def test_negligible_wins_over_above_only_with_a_margin(test):
    gains = np.random.default_rng(0).normal(0.01, 0.01, 200)
    assert test(gains).verdict == ("above",)
    assert test(gains, margin=0.05).verdict == ("negligible",)
    assert test(gains + 0.1, margin=0.05).verdict == ("above",)
    assert test(np.ones(12), margin=0.05).verdict == ("above",)


@each_test
@pytest.mark.parametrize("count", [40, 100])
def test_rare_large_effects_at_the_margin_are_seldom_negligible(test, count):
    chance = 0.0
    for hits in range(8):
        found = test(np.r_[np.ones(hits), np.zeros(count - hits)], margin=0.05)
        chance += stats.binom.pmf(hits, count, 0.05) * (found.verdict == ("negligible",))
    assert chance <= 0.05


def test_the_margin_of_a_ratio():
    ratios = np.random.default_rng(0).lognormal(0.03, 0.02, 200)
    verdicts = [contrast(ratios, np.ones((200, 1)), margin=m).verdict for m in (0.1, 0.02)]
    assert verdicts == [("negligible",), ("above",)]


@pytest.mark.parametrize(
    ("count", "words"),
    [
        (200, "at most 1.83 points either way"),
        (24, "About 160 more families would probably settle it."),
        (4, "untested: too few independent clusters: 4, where a test needs 6."),
    ],
)
def test_the_sentence_is_made_from_the_fields(count, words):
    found = Finding.of(paired(np.zeros(count), margin=0.05), 0, unit="points", noun="family")
    assert words in stated(found, CLAIMS).text


@each_test
def test_intervals_cover_a_skewed_effect_on_eight_clusters_and_agree_with_p(test):
    rng = np.random.default_rng(0)
    studies = [test(rng.lognormal(size=8)) for _ in range(150)]
    assert np.mean([s.low[0] <= np.exp(0.5) <= s.high[0] for s in studies]) >= 0.88
    assert all((s.low[0] > 0) == (s.p[0] <= 0.05) for s in studies)
    assert np.mean([s.verdict == ("above",) for s in studies]) > 0.7


@pytest.mark.parametrize("signs", [np.ones(8), np.tile([1, -1], 4)])
def test_intervals_cover_skewed_effects_in_all_windows_at_once(signs):
    rng, covered, truth = np.random.default_rng(0), [], signs * np.exp(0.5)
    for _ in range(60):
        gains = signs * rng.lognormal(size=(8, 8))
        found = contrast(gains, np.zeros((8, 1, 8)), scale="linear", resamples=399)
        covered.append((found.low <= truth).all() and (found.high >= truth).all())
    assert np.mean(covered) >= 0.9


@each_test
@pytest.mark.parametrize(("hits", "count"), [(9, 12), (13, 16), (8, 24)])
def test_tied_values_keep_their_verdict_and_their_bounds(test, hits, count):
    found = test(np.r_[np.ones(hits), np.zeros(count - hits)], margin=0.05)
    assert found.verdict == ("above",) and found.low[0] > 0 and found.high[0] < 1.1


@each_test
def test_constant_data_ask_for_one_total_however_many_there_are(test):
    totals = {count + test(np.zeros(count), margin=0.05).more[0] for count in (8, 12, 24, 60)}
    assert len(totals) == 1


@pytest.mark.parametrize(("helped", "harmed"), [(0.02, 0.02), (0.2, 0.1)])
def test_the_clusters_that_are_asked_for_mostly_settle_it(helped, harmed):
    rng, settled = np.random.default_rng(0), []
    for gains in rng.choice([1.0, 0, -1], (30, 4000), p=[helped, 1 - helped - harmed, harmed]):
        if more := paired(gains[:24], margin=0.05).more[0]:
            settled.append(paired(gains[: 24 + more], margin=0.05).verdict != ("unclear",))
    assert np.mean(settled) > 0.6


@each_test
def test_skewed_effects_that_cancel_seldom_get_a_verdict(test):
    rng = np.random.default_rng(0)
    studies = [test(rng.lognormal(size=24) - np.exp(0.5)) for _ in range(100)]
    assert np.mean([s.verdict != ("unclear",) for s in studies]) <= 0.09


def test_a_clear_effect_in_correlated_layers_is_found_on_eight_clusters():
    rng, found = np.random.default_rng(0), []
    for _ in range(30):
        gains = rng.normal(1.6, 0.9, (8, 1)) + rng.normal(0, 0.4, (8, 32))
        result = contrast(gains, np.zeros((8, 1, 32)), scale="linear", resamples=199)
        found.append("above" in result.verdict)
    assert np.mean(found) > 0.75


@pytest.mark.parametrize("test", [paired, with_donors])
def test_one_dissenter_in_twelve_does_not_undo_a_large_effect(test):
    gains = np.r_[-1.8, np.linspace(2.2, 3.7, 11)]
    assert (test(gains).verdict, test(-gains).verdict) == (("above",), ("below",))
