"""Findings on distances with a known answer."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import precision_recall_fscore_support

from counterprobe.grounding.results import findings
from counterprobe.grounding.results.answers import answer_check
from counterprobe.grounding.results.effects import effects
from counterprobe.grounding.results.findings import route_summary
from counterprobe.grounding.results.series import layer_ranges
from tests.grounding.series import curve, series_of


def planted(sizes, scale=1e-3, probe="words", count=40, **recorded):
    values = scale * np.random.default_rng(0).lognormal(0, 0.4, (count, 7, len(sizes)))
    values[:, 0] *= sizes
    series = curve(values, np.arange(count) // 2, probe, **recorded)
    return series, effects(series, 0, resamples=999)


def test_the_finding_names_the_ranges_and_quotes_the_peak():
    found = findings.finding(*planted([0.2, 0.3, 1, 2, 4, 3]))
    assert found.verdict == "above"
    assert found.low < 4 < found.high
    assert "more than masking other words of the question in layers 4–6" in found.text
    assert "less in layers 1–2" in found.text
    assert (found.where, found.unit, found.clusters) == ("layer 5", "×", 20)


def test_without_an_above_layer_the_clearest_one_speaks():
    found = findings.finding(*planted([1, 0.2, 0.5, 1], probe="regions"))
    assert found.verdict == "below"
    assert "in layer 2 " in found.text


def test_nothing_planted_is_not_shown_and_with_many_images_negligible():
    few, many = (findings.finding(*planted([1] * 6, probe="attention", count=n)) for n in (40, 800))
    assert few.verdict == "unclear" and "not shown" in few.text and "more images" in few.text
    assert many.verdict == "negligible" and "at most 1.0" in many.text
    one_layer = findings.finding(*planted([1, 1, 0.8], count=800))
    assert (one_layer.verdict, one_layer.where) == ("below", "layer 3")


def test_layers_at_the_noise_floor_have_no_verdict():
    layers = planted([3, 3], scale=np.array([1e-6, 1e-3]), dtype="bfloat16")[1]
    assert layers["at_noise_floor"].tolist() == [True, False]
    assert layers["verdict"].tolist() == ["unclear", "above"]


def test_a_layer_is_flagged_if_rounding_swamps_any_of_its_distances():
    means = {"control_vs_control": np.array([1e-3, 4e-5, 1e-3, np.nan])}
    scale = np.array([4e-5, 1e-3, 1e-3, 1e-3])
    layers = planted([3] * 4, scale, means=means, noise=[1e-5] * 4)[1]
    assert layers["at_noise_floor"].tolist() == [True, True, False, False]


def test_layer_ranges():
    assert layer_ranges([3]) == "layer 3"
    assert layer_ranges([1, 2, 3, 8, 20, 21]) == "layers 1–3, 8 and 20–21"


def checked(expected, said, kind="yes_no"):
    rows = pd.DataFrame({"answer": expected, "generated": said, "kind": kind, "on_candidates": 1})
    return answer_check(rows.assign(correct=rows["answer"] == rows["generated"]))


def test_yes_or_no_questions_get_scikit_learns_figures_and_others_none():
    expected, said = np.random.default_rng(0).choice(["yes", "no"], (2, 50))
    metrics, _ = checked(expected, said)
    theirs = precision_recall_fscore_support(expected, said, average="binary", pos_label="yes")
    assert [metrics[key] for key in ("precision", "recall", "f1")] == pytest.approx(theirs[:3])
    assert metrics["yes_rate"] == np.mean(said == "yes")
    assert not {"yes_rate", "f1"} & checked(["A", "B"], ["A", "no"], "choice")[0].keys()


@pytest.mark.parametrize(
    ("answers", "kind"), [(["yes", "no"], "yes_no"), ("BA", "choice"), (["red", "two"], "open")]
)
def test_a_model_with_one_answer_is_told_so_and_a_right_one_is_not(answers, kind):
    metrics, warnings = checked([*answers] * 5, [answers[1]] * 10, kind)
    assert warnings[0].startswith(f"The model gives the same answer, “{answers[1]}”, to all 10")
    metrics, warnings = checked([*answers] * 5, [*answers] * 5, kind)
    assert "notice" not in metrics and not warnings
    assert "only 0 %" in checked([*answers] * 5, [*answers[::-1]] * 5, kind)[1][0]


def audit(own, with_donors):
    """The finding on right answers, with one question on each image and blocks of four."""
    images = np.arange(len(own))
    shown = np.stack([images // 4 * 4 + (images + step) % 4 for step in range(4)], axis=1)
    right = np.c_[own, with_donors][..., None] * 1.0
    fields = {"edits_target": False, "correct": right, "donors": shown.astype(str)}
    series = series_of("image", "answer", right * np.nan, images, **fields).of_right_answers(0.05)
    assert series.finding == "image_accuracy"
    return findings.finding(series, effects(series, 0, resamples=999))


def test_the_image_is_used_or_not_needed_or_neither_is_shown():
    coins = np.random.default_rng(0).random((200, 3)) < 0.5
    used = audit(np.ones(24), coins[:24])
    assert (used.verdict, used.effect) == ("above", pytest.approx(1 - coins[:24].mean()))
    many, few = (audit(coins[:n, 0], coins[:n, [0, 0, 0]]) for n in (200, 24))
    assert many.verdict == "negligible" and "not needed" in many.text and "1.83 p" in many.text
    assert few.verdict == "unclear" and "About 160 more images" in few.text


def drops(path, sizes):
    """Scores of 30 questions along one path of flow, whose windows of 4 layers cost so much."""
    scores = np.random.default_rng(len(path)).normal(3, 0.01, (30, 3, len(sizes)))
    scores[:, 0] -= sizes
    first = 4 * np.arange(len(sizes)) + 1
    windows = {"first_layer": first, "last_layer": first + 3}
    fields = {"path": path, "correct": (scores > 1) * 1.0}
    series = series_of("flow", "answer", scores, range(30), windows, **fields)
    return series, effects(series, 0, resamples=999)


def test_flow_names_the_windows_and_does_not_word_a_tiny_effect_like_a_large_one():
    paths = [drops("object>text", [0, 2.3, 1.5, 0.03]), drops("image>answer", [0.05, 0, 0, 0])]
    found = findings.finding(*paths[0], largest=findings.largest_effect(paths))
    assert (found.verdict, round(found.effect, 1)) == ("above", 2.3)
    assert "elsewhere in layers 5–12, and only slightly more in layers 13–16" in found.text
    assert "turns 100 % of the 30 right answers wrong, and the controls 0 %" in found.text
    summary = route_summary(paths)
    assert "The question's tokens read the object in layers 5–12" in summary
    assert "reads the image directly, but only slightly" in summary
    assert "After layer 12, nothing" in summary


def doubted(path, window):
    """The same effects, with one window's interval across zero."""
    series, table = path
    table.loc[window, "low"] = -1
    return series, table


def test_the_summary_does_not_take_an_unclear_effect_for_a_small_one():
    summary = route_summary([doubted(drops("image>text", [2, 0.05]), 0)])
    assert "at most" not in summary
    assert "a larger effect in layers 1–4 is not clear" in summary
    summary = route_summary([doubted(drops("grey_from", [3, 3, 2.9]), 2)])
    assert summary.startswith("The image is still needed somewhere in layers 5–12.")
    summary = route_summary([drops("grey_from", [3, 3, 0])])
    assert "needed in layers 5–8, and much less or not at all later" in summary


def test_the_summary_claims_no_route_that_its_position_may_explain():
    series, table = drops("object>text", [0, 2])
    table = table.assign(verdict="unclear", by_position=[False, True])
    assert route_summary([(series, table)]).startswith("There is no clear sign")


def test_what_cannot_be_tested_does_not_speak_for_the_rest():
    series, table = drops("label>answer", [0, -1])
    table[["p", "verdict"]] = 1.0, "unclear"
    table.loc[1, "untested"] = "too few"
    assert findings.finding(series, table).untested is None
    paths = [drops("image>text", [2, 0]), (series, table.assign(untested="too few"))]
    assert route_summary(paths).startswith("The question's tokens read the image in")


def test_flow_finds_nothing_where_nothing_is_planted():
    paths = [drops("object>text", [0] * 4)]
    assert findings.finding(*paths[0]).verdict == "unclear"
    assert route_summary(paths).startswith("There is no clear sign")
