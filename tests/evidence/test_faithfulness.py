from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from counterprobe.evidence.method.faithfulness import (
    deletion_tests,
    find_segments,
    matched_spans,
    runs_of,
    top_cells,
)
from counterprobe.evidence.method.learnt import map_similarity, top_bins
from counterprobe.evidence.method.occlusion import Cells
from counterprobe.evidence.results import tester as results
from counterprobe.evidence.results.findings import (
    agreement_findings,
    router_sentence,
    span_findings,
)
from counterprobe.runs import Finding

MASKS = st.lists(st.tuples(st.booleans(), st.booleans()), min_size=2, max_size=40).map(np.array)


def all_visible(bins):
    return Cells({"m": np.ones(bins, bool)})


@pytest.mark.parametrize(("bins", "count"), [(1, 1), (10, 1), (11, 2), (30, 3), (50, 5)])
def test_the_top_tenth_is_rounded_up_with_ties_by_position(bins, count):
    chosen = top_cells(np.ones(bins), all_visible(bins), "absolute")
    assert np.flatnonzero(chosen).tolist() == list(range(count))


def test_segments_merge_neighbours_and_signed_keeps_support_only():
    scores = np.zeros(30)
    scores[[4, 5, 20]] = 1, 2, -9

    def found(rank):
        segments = find_segments(lambda masks: ~masks @ scores, all_visible(30), scores, rank)
        return [(s.first, s.last, s.direction) for s in segments]

    assert found("absolute") == [(20, 20, "opposing"), (4, 5, "supporting")]
    assert found("signed") == [(4, 5, "supporting")]


@given(MASKS)
def test_random_spans_have_the_same_modalities_and_lengths(pairs):
    visible, half = pairs[:, 0], len(pairs) // 2
    cells, chosen = Cells({"a": visible[:half], "b": visible[half:]}), pairs.all(axis=1)
    for mask in matched_spans(chosen, cells, 5, np.random.default_rng(0)):
        assert not (mask & ~visible).any()
        for seen in cells.seen.values():
            lengths = [sorted(np.diff(runs_of(m[seen])).ravel()) for m in (mask, chosen)]
            assert lengths[0] == lengths[1]


def test_every_arrangement_is_equally_likely():
    chosen = np.array([1, 1, 0, 1, 0, 0], bool)
    masks = matched_spans(chosen, all_visible(6), 6000, np.random.default_rng(0))
    counts = Counter(map(bytes, masks))
    assert len(counts) == 12
    assert chisquare(list(counts.values())).pvalue > 0.01


def test_the_measures_on_an_additive_game():
    worth = np.arange(10.0, 0, -1)
    found = deletion_tests(
        lambda masks: ~masks @ worth,
        all_visible(10),
        worth,
        "absolute",
        3,
        np.random.default_rng(0),
    )
    assert found.curve[0].tolist() == [10, 19, 27, 34, 40, 45, 49]
    assert (found.comprehensiveness[0], found.sufficiency[0]) == (10, 45)
    assert found.deletion_auc[0] == pytest.approx((10 + 19 + 27 + 34 + 40 + 45 + 49 / 2) / 7)
    np.testing.assert_allclose(found.comprehensiveness + found.sufficiency, 55)


def test_similarity_is_found_between_like_maps_and_not_between_unlike():
    rng, cells = np.random.default_rng(0), all_visible(400)
    first, second = rng.normal(size=(2, 400))
    alike, *rotated = map_similarity(first, -first, cells, 5, rng)
    assert alike == pytest.approx(1)
    assert np.abs([*rotated, *map_similarity(first, second, cells, 5, rng)]).max() < 0.2


@pytest.mark.parametrize("place", ["start", "end", "middle", "same", "anywhere"])
def test_known_spans_are_found_only_where_position_alone_would_not_find_them(place):
    rng, parts = np.random.default_rng(0), []
    for sample, size in enumerate(rng.integers(20, 60, size=48)):
        places = {"start": 5, "end": size - 6, "middle": size // 2, "anywhere": rng.integers(size)}
        bins = np.arange(30 if place == "same" else size)
        centre = places.get(place, 9)
        shift = rng.integers(-2, 3) * (place not in ("same", "anywhere"))
        columns = {"inside": abs(bins - centre - shift) <= 1, "top": 1.0 * (bins == centre)}
        parts.append(pd.DataFrame(columns).assign(sample=sample, modality="m"))
    bins = pd.concat(parts)
    each = bins.assign(hit=bins.inside * bins.top).groupby(["sample", "modality"])
    rates = each.agg(hit=("hit", "sum"), chance=("inside", "mean")).reset_index()
    tester = results.Tester(pd.Series(range(48)).astype(str), 0)
    finding = span_findings(rates.assign(predictor="trained"), bins, tester)[0]["known_spans_m"]
    assert rates.hit.mean() > 4 * rates.chance.mean()
    assert finding.verdict == ("above" if place == "anywhere" else "unclear")
    assert ("one position" in finding.text) == (place in ("same", "start", "end"))


def test_a_flat_map_hits_a_span_only_by_chance():
    assert top_bins(np.zeros(10), np.arange(10), "signed") @ (np.arange(10) < 2) == 0.2


@pytest.mark.parametrize(
    ("router", "verdict"), [("true", "above"), ("constant", "negligible"), ("random", "unclear")]
)
def test_agreement_needs_more_than_naming_the_commonest_modality(router, verdict):
    rng = np.random.default_rng(0)
    shares, unrelated = rng.dirichlet([3, 1, 1], size=(2, 80))
    exposure = {"true": shares, "constant": np.tile([0.5, 0.3, 0.2], 80), "random": unrelated}
    keys = pd.DataFrame({"sample": np.arange(80).repeat(3), "modality": list("tav") * 80})
    findings, _ = agreement_findings(
        keys.assign(share=shares.ravel(), present=True),
        keys.assign(exposure=exposure[router].ravel()),
        results.Tester(pd.Series(range(80)), 0),
    )
    assert findings["router_correlation"].verdict == findings["router_agreement"].verdict == verdict
    assert (findings["router_over_commonest"].verdict == "above") == (verdict == "above")
    sentence = router_sentence(findings | {"router_deletion_auc": Finding(verdict, 0, 0, 0, 0, "")})
    assert ("not shown" in sentence) == (verdict != "above")


def test_the_commonest_modality_is_not_credited_with_the_luck_that_picked_it():
    dominant, named = np.repeat([0, 1, 2], [18, 14, 8]), np.full(40, 2)
    keys = pd.DataFrame({"sample": np.arange(40).repeat(3), "modality": list("tav") * 40})
    shares, exposure = np.eye(3)[dominant], np.eye(3)[named]
    tester = results.Tester(pd.Series(range(40)), 0)
    alone = tester.compare(pd.RangeIndex(40), shares[:, 2:], shares[:, None, :1]).result
    finding = agreement_findings(
        keys.assign(share=shares.ravel(), present=True),
        keys.assign(exposure=exposure.ravel()),
        tester,
    )[0]["router_over_commonest"]
    assert finding.effect == pytest.approx(alone.effect[0])
    assert finding.p > 1.3 * alone.p[0]
    assert finding.high > alone.high[0]
