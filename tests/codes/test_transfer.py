"""The study's claims, each found when planted and absent when not."""

from collections import Counter, defaultdict

import numpy as np
import pandas as pd
import pytest
import torch

from benchmarks import calibration_codes as known
from counterprobe import InputError
from counterprobe.codes import held_out, transfer
from counterprobe.codes.method import measuring
from counterprobe.codes.results.comparisons import compare, comparisons_of
from counterprobe.codes.results.findings import findings_of
from counterprobe.codes.results.summary import usual_rule
from counterprobe.stats import contrast
from tests.codes import generated

TRIVIAL = [known.noise, known.own_letter, known.letter_and_composition, known.family_and_position]


def outcome_of(make, texts, names, **settings):
    family = np.unique(names, return_inverse=True)[1]
    codes = make(generated.rna_rows(texts), family, np.random.default_rng(0))
    return transfer(codes, texts, families=names, **{"explain": False} | settings)


@pytest.mark.parametrize("make", TRIVIAL)
def test_trivial_codes_do_not_transfer(corpus, make):
    assert outcome_of(make, *corpus, k=3).findings["transfer"].verdict == "unclear"


def test_own_letter_passes_the_usual_rule_and_the_global_shuffle(corpus):
    outcome = outcome_of(known.own_letter, *corpus, k=3)
    assert (outcome.metrics["usual_rule"], outcome.metrics["direction"]) == ("transfers", "forward")
    assert outcome.findings["shuffle"].verdict == "above"
    assert (outcome.findings["transfer"].effect, outcome.findings["transfer"].p) == (0, 1)


def test_two_letters_transfer(corpus):
    found = outcome_of(known.first(2), *corpus, k=3).findings["transfer"]
    assert found.verdict == "above"
    assert 0 < found.low < found.effect < found.high


def test_a_memorising_hash_passes_a_random_split_which_warns(corpus):
    outcome = outcome_of(known.family_and_position, *corpus, split="random")
    assert outcome.findings["transfer"].verdict == "above"
    assert "share a 20-mer" in outcome.warnings[0]


@pytest.mark.parametrize(
    ("make", "verdict"),
    [
        *((make, "unclear") for make in TRIVIAL),
        (known.first(2), "above"),
        (known.first(3), "above"),
    ],
)
def test_on_rfam(rfam, make, verdict):
    entries = rfam.entries[::16]
    outcome = outcome_of(make, [e.text for e in entries], [e.family for e in entries], shuffles=8)
    assert outcome.findings["transfer"].verdict == verdict


def test_metrics_match_a_count_by_hand(corpus):
    texts, names = corpus
    texts = [text[:40] + "N" + text[41:] for text in texts]
    rng = np.random.default_rng(1)
    codes = generated.knowing(texts, 2) * 150 + rng.integers(150, size=sum(map(len, texts)))
    windows = [text[start : start + 3] for text in texts for start in range(len(text))]
    seen, test = defaultdict(Counter), []
    for code, window, out in zip(codes, windows, held_out(texts, families=names), strict=True):
        if len(window) == 3 and "N" not in window:
            test.append((code, window)) if out else seen[code].update([window])
    table = {code: max(sorted(tally), key=tally.get) for code, tally in seen.items()}
    hits = sum(table.get(code) == window for code, window in test)
    covered = sum(code in table for code, _ in test)
    overall = sum(seen.values(), Counter())
    commonest = max(sorted(overall), key=overall.get)

    outcome = transfer(codes, texts, families=names, k=3, explain=False)
    metrics = outcome.metrics
    assert covered < len(test)
    assert metrics["accuracy"] == hits / len(test)
    assert metrics["covered_accuracy"] == hits / covered
    assert metrics["coverage"] == covered / len(test)
    assert metrics["constant_accuracy"] == sum(w == commonest for _, w in test) / len(test)
    assert metrics["lift"] == metrics["accuracy"] / metrics["shuffled_accuracy"]
    assert metrics["ambiguous_windows"] == 3 * len(texts)
    assert dict(outcome.tables["codebook"][["code", "kmer"]].to_numpy()) == table


def test_spelling_engine_and_layout_change_nothing():
    texts, names = generated.families(members=1, length=40)
    codes = generated.knowing(texts, 2)
    settings = {"families": names, "k": 2, "shuffles": 5}
    expected = transfer(codes, texts, **settings)
    pieces = np.split(codes, np.cumsum([len(text) for text in texts])[:-1])
    for other in (
        transfer(codes, [text.replace("U", "T").lower() for text in texts], **settings),
        transfer(codes, texts, engine="plain", **settings),
        transfer([np.r_[-1, piece, -1] for piece in pieces], texts, **settings),
        transfer([np.r_[piece, -1] for piece in pieces], texts, special_row="end", **settings),
        transfer([np.r_[-1, piece] for piece in pieces], texts, special_row="start", **settings),
    ):
        assert (other.findings, other.metrics) == (expected.findings, expected.metrics)
        for name, table in expected.tables.items():
            pd.testing.assert_frame_equal(other.tables[name], table)


def test_bits_find_a_code_that_looks_backwards(corpus):
    texts, names = corpus
    rows = generated.rna_rows(texts)
    codes = (rows.letters_at(-1) + 1) * 5 + rows.letters_at(-2) + 1
    outcome = transfer(codes, texts, families=names, k=3, shuffles=10)
    offsets = outcome.tables["offsets"].set_index("offset")
    assert offsets.index[offsets["verdict"] == "above"].tolist() == [-2, -1]
    assert offsets.loc[[-2, -1], "bits"].tolist() == pytest.approx([2, 2], abs=0.05)
    assert offsets.loc[0, "effect"] == 0
    assert outcome.metrics["direction"] == "backward"


def test_causal_codes_transfer_as_their_mirror_image_does(corpus):
    texts, names = corpus
    settings = {"families": names, "k": 4, "shuffles": 5}
    behind = transfer(np.roll(generated.knowing(texts, 3), 2), texts, **settings)
    mirrored = [text[::-1] for text in texts]
    ahead = transfer(generated.knowing(mirrored, 3), mirrored, explain=False, **settings)
    assert (behind.findings["transfer"].verdict, ahead.metrics["direction"]) == ("above", "forward")
    assert "4-mer that ends at it" in behind.findings["transfer"].text
    assert behind.metrics["accuracy"] == pytest.approx(ahead.metrics["accuracy"], abs=0.01)
    assert behind.metrics["letters_known"] == pytest.approx(3)


def test_training_rows_alone_choose_the_direction(corpus):
    """The codes look back where they are held out, and ahead elsewhere, or the other way round."""
    texts, names = corpus
    ahead, test = generated.knowing(texts, 3), held_out(texts, families=names)
    behind, settings = np.roll(ahead, 2), {"families": names, "k": 3, "explain": False}
    for learnt, other, direction in ((ahead, behind, "forward"), (behind, ahead, "backward")):
        outcome = transfer(np.where(test, other, learnt), texts, shuffles=1, **settings)
        assert outcome.metrics["direction"] == direction


def test_folds_that_differ_in_direction_are_said_to(corpus, monkeypatch):
    monkeypatch.setattr(measuring, "looks_backwards", lambda design, fold, codes: fold == 1)
    outcome = outcome_of(known.first(2), *corpus, k=3, folds=2, shuffles=1)
    assert outcome.metrics["direction"] == "mixed"
    assert "3-mer that starts or ends at it" in outcome.findings["transfer"].text


@pytest.mark.parametrize("letters", ["ACGU", "ACDEFGHIKLMNPQRSTVWY"])
def test_position_alone_neither_transfers_nor_carries_a_label(letters):
    """Unrelated sequences mostly follow one motif, and the label is the place in a codon."""
    rng = np.random.default_rng(0)
    numbers = rng.integers(len(letters), size=(48, 60))
    numbers = np.where(rng.random(numbers.shape) < 0.45, numbers[0], numbers)
    texts, places = ["".join(letters[n] for n in row) for row in numbers], 0 * numbers + range(60)
    settings = {"labels": {"frame": places % 3}, "k": 2, "explain": False, "split": "random"}
    for codes in (places, places * len(letters) + numbers):
        findings = transfer(codes, texts, **settings).findings
        assert "above" not in (findings["transfer"].verdict, findings["label_frame"].verdict)
    pairs = numbers * len(letters) + np.roll(numbers, -1, axis=1)
    assert transfer(pairs, texts, **settings).findings["transfer"].verdict == "above"


def test_position_alone_knows_no_letter_at_any_offset():
    rng = np.random.default_rng(0)
    numbers = rng.integers(4, size=(96, 60))
    numbers = np.where(rng.random(numbers.shape) < 0.6, numbers[0], numbers)
    texts = ["".join("ACGU"[n] for n in row) for row in numbers]
    for codes, known_at in ((numbers * 60 + range(60), []), (np.roll(numbers, -1, axis=1), [1])):
        offsets = transfer(codes, texts, k=2, split="random", shuffles=5).tables["offsets"]
        assert offsets["offset"][offsets["verdict"] == "above"].tolist() == known_at


def test_a_hash_does_not_pass_on_families_that_are_near_copies():
    texts, _ = generated.families(members=2)
    places = [np.arange(len(text)) + 100 * (n // 2) for n, text in enumerate(texts)]
    outcome = transfer(places, texts, families=range(64), explain=False, shuffles=5)
    assert outcome.findings["transfer"].verdict != "above"
    assert (outcome.metrics["held_out_groups"], outcome.metrics["leakage"]) == (8, 0)


def test_with_enough_data_codes_that_know_only_their_letter_are_negligible():
    texts, names = generated.families(count=120, members=1, length=30)
    found = outcome_of(known.own_letter, texts, names, k=2, folds=4, shuffles=5).findings[
        "transfer"
    ]
    assert (found.verdict, found.margin) == ("negligible", 0.01)
    assert -0.01 < found.low < 0 < found.high < 0.01


def test_noise_gains_no_bits_however_large_its_vocabulary(corpus):
    offsets = outcome_of(known.noise, *corpus, k=3, explain=True).tables["offsets"]
    assert offsets["bits"].abs().max() < 0.01
    assert set(offsets["verdict"]) == {"unclear"}


def test_a_label_counts_only_beyond_the_letter(corpus):
    texts, names = corpus
    rng = np.random.default_rng(0)
    structures = ["".join(rng.choice(list(".("), len(text))) for text in texts]
    paired = np.array([mark == "(" for mark in "".join(structures)])
    codes = generated.knowing(texts, 1) * 2 + paired
    labels = {"structure": structures, "purine": [[c in "AG" for c in text] for text in texts]}
    table = transfer(codes, texts, families=names, labels=labels, k=2).tables["labels"]
    assert table["bits"].tolist() == pytest.approx([1, 1], abs=0.03)
    assert dict(table[["label", "verdict"]].to_numpy()) == {
        "purine": "unclear",
        "structure": "above",
    }


def test_the_ladder_places_codes_on_their_own_rung(corpus):
    texts, names = corpus
    outcome = transfer(generated.knowing(texts, 2), texts, families=names, k=4, shuffles=2)
    assert outcome.metrics["letters_known"] == pytest.approx(2)
    assert outcome.tables["ladder"]["accuracy"].iloc[[0, -1]].tolist() == [
        outcome.metrics["constant_accuracy"],
        1,
    ]
    logos = outcome.tables["logos"].query("offset == 1 and rows > 0")
    assert logos.groupby("code").size().eq(1).all()


def test_luck_that_all_groups_share_is_no_effect():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(30, 21, 1)) + np.r_[1.0, rng.normal(size=20)][:, None]
    assert contrast(values[:, 0], values[:, 1:], scale="linear").verdict == ("above",)
    guarded = compare(values[:, 0], values[:, 1:], 0)
    assert guarded.verdict == ("unclear",)
    assert guarded.low[0] < 0 < guarded.high[0]
    assert compare(values[:, 0] + 4, values[:, 1:], 0).verdict == ("above",)


def pretraining(target, twins):
    """The finding where each fit's accuracy is given, and 30 groups scatter a little around it."""
    hits = np.random.default_rng(0).binomial(5000, [[share] * 30 for share in (target, *twins)])
    groups = pd.DataFrame({"group": range(30), "rows": 5000, "hits": hits[0], "covered": 5000})
    controls = pd.concat(
        groups.assign(control=name, draw=draw, hits=own)
        for draw, own in enumerate(hits[1:])
        for name in ("pretraining", "transfer")
    )
    facts = {"k": 3, "unit": "family", "alphabet": "rna", "labels": {}, "candidates": [{}]}
    found = comparisons_of([{"groups": groups, "controls": controls}], facts, seed=0)
    return findings_of(found, facts, {}, "forward")["pretraining"]


def test_pretraining_must_exceed_the_luck_of_the_twins():
    twins = [0.10, 0.14, 0.12, 0.08, 0.11]
    verdicts = [pretraining(target, twins).verdict for target in (0.02, 0.15, 0.25)]
    assert verdicts == ["below", "unclear", "above"]


@pytest.mark.parametrize("twins", [1, 4])
def test_too_few_twins_give_the_effect_and_no_verdict(twins):
    found = pretraining(0.5, [0.1] * twins)
    assert (found.verdict, found.p, found.low, found.high) == ("unclear", 1, -np.inf, np.inf)
    assert found.effect == pytest.approx(0.4, abs=0.01)
    assert "needs --twins 5" in found.text


def test_too_few_shuffles_give_no_verdict(corpus):
    found = outcome_of(known.first(3), *corpus, k=3, shuffles=1).findings["transfer"]
    assert found.verdict == "unclear"
    assert "needs --shuffles 5" in found.text


@pytest.mark.parametrize(
    ("accuracy", "constant", "answer"),
    [(1.6, 1, "transfers"), (1.6, 1.3, "weak"), (1.5, 0, "weak"), (1.15, 0, "none")],
)
def test_the_usual_rule(accuracy, constant, answer):
    assert usual_rule(accuracy, 1, constant) == answer


def test_few_families_are_each_held_out_in_turn():
    few, settings = generated.families(count=8), {"k": 3, "shuffles": 5}
    assert outcome_of(known.first(3), *few, **settings).findings["transfer"].verdict == "above"
    outcome = outcome_of(known.first(3), *few, folds=1, **settings)
    assert "at least 4 more held-out families" in outcome.findings["transfer"].text


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda codes: codes, {"k": 17}, "k must be from 1 to the limit of 16"),
        (lambda codes: codes + (1 << 24), {}, "past the vocabulary limit"),
        (lambda codes: codes - 1, {}, "negative"),
        (lambda codes: codes + 0.5, {}, "no whole number"),
        (lambda codes: codes[1:], {}, "codes for .* letters"),
        (lambda codes: codes, {"shuffles": 0}, "shuffles must be"),
    ],
)
def test_bad_input(corpus, change, settings, message):
    texts, names = corpus
    with pytest.raises(InputError, match=message):
        transfer(change(generated.knowing(texts, 2)), texts, families=names, **settings)


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA])
def test_an_empty_cell_is_not_read_as_letters(corpus, missing):
    with pytest.raises(InputError, match="item 0: The record has no sequence"):
        held_out([missing, *corpus[0]])


def test_only_codes_that_know_more_beat_the_letter(corpus):
    found = {
        name: outcome_of(make, *corpus, k=3, shuffles=5).findings
        for name, make in [
            ("letter", known.own_letter),
            ("two", known.first(2)),
            ("noise", known.noise),
        ]
    }
    assert [each["over_letter"].verdict for each in found.values()] == ["unclear", "above", "below"]
    assert found["letter"]["over_letter"].effect == 0
    assert "beat a code that stores only the current letter" in found["two"]["transfer"].text


@pytest.mark.parametrize("settings", [{"split": "random"}, {"families": range(60)}, {}])
def test_copies_of_a_sequence_count_once(corpus, settings):
    texts = corpus[0][:6:3] * 30
    with pytest.raises(InputError, match=r"too few \w+: 2"):
        transfer(generated.knowing(texts, 2), texts, **settings)


def test_copies_stay_on_one_side_of_the_split(corpus):
    texts = corpus[0][::3] * 3
    outcome = transfer(generated.knowing(texts, 2), texts, split="random", k=2, explain=False)
    assert (outcome.metrics["held_out_groups"], outcome.metrics["leakage"]) == (8, 0)
    assert "64 fewer" in outcome.warnings[0]


class OnAnotherDevice(torch.Tensor):
    """Like a tensor on a GPU, NumPy can read it only after `cpu`."""

    def numpy(self):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")

    __array__ = numpy

    def cpu(self):
        return self.as_subclass(torch.Tensor)


def test_tensors_on_any_device_and_of_any_type(corpus):
    texts, names = corpus
    codes, settings = generated.knowing(texts, 2), {"k": 2, "shuffles": 5, "explain": False}
    expected = transfer(codes, texts, families=names, **settings).metrics
    far = torch.tensor(codes).as_subclass(OnAnotherDevice)
    sid = torch.tensor(generated.rna_rows(texts).sequence).as_subclass(OnAnotherDevice)
    for given, more in (
        (far, {"sid": sid}),
        (far.split([len(text) for text in texts]), {}),
        (torch.tensor(codes).bfloat16().requires_grad_(), {}),
        (pd.Series(codes, index=range(5, len(codes) + 5)), {}),
    ):
        assert (
            transfer(given, pd.Series(texts), families=names, **settings, **more).metrics
            == expected
        )


def test_sequences_of_other_types_and_a_first_one_without_codes(corpus):
    from Bio.Seq import Seq

    texts, settings = corpus[0], {"k": 2, "shuffles": 1, "explain": False}
    codes = np.split(generated.knowing(texts, 2), np.cumsum([len(text) for text in texts])[:-1])
    expected = transfer(codes[1:], texts[1:], **settings).metrics
    for kind in (list, str.encode, Seq):
        records = [{"sequence": kind(text)} for text in texts]
        outcome = transfer([[], *codes[1:]], records, **settings)
        assert outcome.metrics == expected
        assert "item 0" in outcome.warnings[-1]


def test_padding_does_not_pass_for_special_rows():
    with pytest.raises(InputError, match="Leave out the padding"):
        transfer(np.zeros((3, 8), int), ["ACGUACGU", "GGCAUUCA", "ACGGAU"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c, t: {"sequences": list(enumerate(t))}, "Give the sequence as text"),
        (lambda c, t: {"codes": np.ma.masked_equal(c, 3)}, "masked array"),
        (lambda c, t: {"codes": None}, "codes must be an array"),
        (lambda c, t: {"codes": "codes.npz"}, "codes must be an array"),
        (lambda c, t: {"codes": np.stack([c, c])}, "transpose"),
        (lambda c, t: {"sequences": set(t)}, "in the order of their codes"),
        (lambda c, t: {"families": dict.fromkeys(range(len(t)), "a")}, "family must be a list"),
        (lambda c, t: {"labels": {"sequence": t}}, "cannot be a label"),
        (lambda c, t: {"labels": [t]}, "labels must be a dictionary"),
        (lambda c, t: {"k": "3"}, "k must be a whole number"),
        (lambda c, t: {"seed": None}, "seed must be a whole number"),
        (lambda c, t: {"rate": 50}, "--rate is for timed labels"),
    ],
)
def test_careless_arguments(corpus, change, message):
    codes, texts = generated.knowing(corpus[0], 2), corpus[0]
    with pytest.raises(InputError, match=message):
        transfer(**{"codes": codes, "sequences": texts} | change(codes, texts))
