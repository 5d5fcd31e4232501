"""No opening, badge or sentence may disagree with the tables, whatever the model does."""

import base64
import functools
import html
import io
import re
import zlib
from itertools import product

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image, ImageCms, PngImagePlugin

import counterprobe
from counterprobe.grounding import Grounding, Question
from counterprobe.grounding.method.runner import Identity
from counterprobe.grounding.report.page import describe
from counterprobe.report import Plot, amount, percent
from tests.grounding import headed
from tests.grounding.mock_server import MockServer, completion
from tests.grounding.moving import write_clip
from tests.grounding.test_heads import planted
from tests.grounding.test_mentions import Writer, annotated
from tests.grounding.test_order import animals
from tests.grounding.test_repairs import distracted
from tests.grounding.test_several import Seeing, about_clips, is_red, moves_right, pairs
from tests.grounding.toy import MaskableToy, Toy, about_boxes, red_cells, scene

# The log-odds of yes, from whether a red box is in sight and from a coin.
MODELS = {
    "reads": lambda red, coin: 4 * red - 2 + coin / 4,
    "contrary": lambda red, coin: 2 - 4 * red,
    "agrees": lambda red, coin: 3,
    "ties": lambda red, coin: 0,
    "guesses": lambda red, coin: coin,
}
# Four images allow no test, and eighty can show that an effect is negligible.
DATA = {"few": (4, 2), "some": (16, 2), "many": (80, 2), "positive": (16, 1)}
CASES = [(*case, n % 3 > 0) for n, case in enumerate(product(MODELS, DATA))]
SIDES = {"above": "more|higher|hallucinates less", "below": "less|lower|hallucinates more"}
BADGES = {"? Untested", "? Not shown", "✓ Good news", "✗ Bad news", "• Neither good nor bad"}


class Named(Toy):
    def __init__(self, name, answers):
        super().__init__(answers)
        self.name = name

    def identify(self, settings):
        return Identity({"model": self.name}, {"model_name": self.name, "model_revision": "1"})


@pytest.fixture(scope="module", autouse=True)
def _undrawn():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Figure, "savefig", lambda self, target, **_: target.write(b"drawn"))
        patch.setattr("counterprobe.report.html.for_a_phone", lambda figure: None)
        yield


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generated")

    @functools.cache
    def run(model, data, has_scores):
        (count, classes), first = DATA[data], 100 * list(DATA).index(data)
        wanted = {f"Is {n} red?": n % classes == 0 for n in range(first, first + count)}
        questions = [
            Question(scene(first + n, (8, 8, 16, 16), red=red), text, "yes" if red else "no")
            for n, (text, red) in enumerate(wanted.items())
        ]

        def answers(image, prompt):
            seen = b"" if image is None else image.tobytes()
            coin = zlib.crc32(prompt.encode(), zlib.crc32(seen)) % 1000 / 250 - 2
            odds = MODELS[model](image is not None and red_cells(image).any(), coin)
            if has_scores:
                return odds if wanted[prompt.partition("\n")[0]] else -odds
            return "yes" if odds > 0 else "no" if odds else "perhaps"

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("counterprobe.grounding.job.model_of", lambda _: Named(model, answers))
            study, out = Grounding(questions, "toy", previews=2), f"{model}-{data}-{has_scores}"
            return counterprobe.run(study, folder / out, progress=False, report=False)

    return run


def text_of(markup):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", markup)).split())


def checked_page(run):
    """Hold every finding against its figures. Returns the page, and the opening's answer."""
    page = run.report().read_text()
    words = text_of(re.sub(r"(?s)<(style|script)>.*?</\1>", "", page))
    opening = text_of(re.search(r'(?s)<dl class="opening">.*?</dl>', page)[0])
    answer = text_of(re.search(r'(?s)<dd class="answer">.*?</dd>', page)[0])
    blocks = re.findall(r'(?s)<div class="(?:headline|finding)">.*?</div>', page)
    shown = {html.unescape(re.search("<code>(.*?)</code>", b)[1]): text_of(b) for b in blocks}
    assert len(blocks) == len(shown) and shown.keys() == run.findings.keys()
    for name, found in run.findings.items():
        text, none = shown[name], int(found.unit == "×")
        (badge,) = (badge for badge in BADGES if badge in text)
        assert (badge == "? Untested") == bool(found.untested) == ("This is untested: " in text)
        assert ("not shown" in found.claim) == (found.verdict == "unclear"), text
        if found.untested:
            assert found.verdict == "unclear" and " p =" not in text
            continue
        assert f"is {amount(found.effect, found.unit)}" in text
        assert found.low <= found.effect <= found.high
        assert (badge == "? Not shown") == (found.verdict == "unclear")
        assert (badge == "✓ Good news") == (found.verdict == found.good)
        if found.verdict == "negligible":
            assert (
                re.search("hardly|about", found.claim) and found.high - none <= found.margin + 1e-9
            )
        elif found.verdict != "unclear":
            assert found.p <= 0.05
            assert found.low >= none if found.verdict == "above" else found.high <= none
            assert re.search(SIDES[found.verdict], found.claim), text
    assert not re.search(
        r"\b(nan|inf|None)\b|<NA>|\de[−-]\d|(less|more) by −", " ".join([opening, *shown.values()])
    )
    # A run's own warning may name the table to look in.
    warnings = run.summary["warnings"] if run.study == "compare" else []
    assert not re.search("[a-z]_[a-z]", " ".join([opening, *(w for w in warnings if "`" not in w)]))
    assert not re.search(r"unbounded|∞ 1 unclear", words)
    assert ("Nats measure" in answer) == (" nats" in answer)
    assert "Nats measure" in words or not any(" nats" in text for text in shown.values())
    return page, answer


@pytest.mark.parametrize(("model", "data", "has_scores"), CASES)
def test_an_audit_says_what_its_tables_hold(generated, model, data, has_scores):
    run = generated(model, data, has_scores)
    page, answer = checked_page(run)
    found, rows = run.findings["image_accuracy"], run.table("answer_scores")
    right = rows["correct"].astype(float).groupby([rows["variant"], rows["sample"]]).mean()
    own, lent = right["target"].mean(), right["control"].mean()
    assert found.effect == pytest.approx(own - lent)
    assert f"{percent(own)} of the time with its own image, {percent(lent)} with some" in answer
    assert ("image" in run.findings) == has_scores
    assert bool(found.untested) == (data == "few") == ("untested" in answer)
    assert ("? Untested" in answer) == (data == "few")
    is_used = model == "reads" and data in ("some", "many")
    assert ("Good news" in answer) == is_used == ("so the image is used" in answer)
    assert ("not needed" in answer) == (found.verdict == "negligible")
    if "same answer" in answer:
        assert model != "guesses" and "Bad news" in answer
    cards = re.findall(r'(?s)<div class="preview">.*?Question (\d+)(.*?)</div>\s*</div>', page)
    assert len(cards) == 2
    for sample, card in cards:
        donor = rows.query(f"sample == {sample} and draw == 0")["correct"].item()
        said = re.search("Someone else's. The model's answer is “.*?”, (right|✗)", text_of(card))
        assert (said[1] == "right") == donor


@pytest.mark.parametrize("seed", range(10))
def test_a_comparison_says_what_its_tables_hold(generated, seed, tmp_path):
    rng = np.random.default_rng(seed)
    cases = [CASES[n] for n in rng.choice(len(CASES), 2, replace=False)]
    if seed % 2:
        cases[1] = next(
            c
            for c in rng.permutation(np.array(CASES, object))
            if c[1] == cases[0][1] and c[0] != cases[0][0]
        )
    if seed == 0:
        cases = [CASES[3], CASES[5]]
    runs = dict(zip(("one", "other"), (generated(*case) for case in cases), strict=True))
    comparison = counterprobe.compare(list(runs.values()), tmp_path, names=list(runs))
    page, answer = checked_page(comparison)
    table = text_of(re.search(r"(?s)<table.*?</table>", page)[0])
    right = {name: run.metrics["accuracy"] for name, run in runs.items()}
    for (name, share), (model, data, _) in zip(right.items(), cases, strict=True):
        assert re.search(rf"{name} {model} .*? {DATA[data][0]} {amount(share, '%')[:-2]} ", table)
    found = comparison.findings["accuracy_unmasked:other"]
    assert found.effect == pytest.approx(right["other"] - right["one"])
    low, high = sorted(right, key=right.get)
    sizes = f"with {amount(right[high], '%')} against {amount(right[low], '%')}."
    is_clear = found.verdict in ("above", "below")
    assert (f"Right answers: {high} is better than {low}, {sizes}" in answer) == is_clear
    assert is_clear or seed > 0
    assert (
        answer.count("Right answers: ") == 1 and " nats" not in answer.split("Right answers: ")[0]
    )
    assert ("? Untested" in answer) == ("few" in (cases[0][1], cases[1][1]))
    is_same = [mine == theirs for mine, theirs in zip(*cases, strict=True)]
    assert ("Both the model and the data differ" in answer) == (not any(is_same[:2]))
    assert ("can be narrower than either run's own" in text_of(page)) == is_same[1]
    if not any(f.verdict in ("above", "below") for f in comparison.findings.values()):
        assert not re.search("Yes|Perhaps| than ", answer)


@pytest.mark.parametrize(("count", "worth"), [(3, 5), (12, 5), (12, 0), (12, -5)])
def test_masks_are_judged_and_their_cards_have_the_answers(play, count, worth):
    def worths(image, words):
        return np.r_[worth * red_cells(image) / 4, [0.1] * len(words), 0.5]

    places = np.random.default_rng(count).integers(7, size=(count, 2)) * 8
    questions = about_boxes([(x, y, 16, 16) for x, y in places.tolist()])
    run = play(MaskableToy(worths), questions, probes=["regions", "words"], controls=2)
    page, answer = checked_page(run)
    assert "Good news" not in answer or (count, worth) == (12, 5)
    if worth > 0 and count > 3:
        assert "0 % of the 12 right answers wrong" in answer
    assert re.search(
        "orange the answer is “yes”, right \\(71 % for “yes”\\). With blue", text_of(page)
    )
    assert text_of(page).count("→ the answer is ") == 2
    for plot in (b for s in describe(run).sections for b in s.blocks if isinstance(b, Plot)):
        assert plot.figure.get_suptitle().endswith(f"({plot.name.partition('_')[0]})")


def repaired(name, answers):
    return lambda count: (headed.Headed(answers), headed.questions(count), [name])


# For a number of images: a model, its questions and its probes. The first of each has an effect.
FEATURES = {
    "fastv": repaired("fastv", distracted),
    "any mask": repaired("vgrefine", lambda asked: asked.noise() + 5 * asked.hidden.any()),
    "harm": repaired("vcd", lambda asked: asked.noise() + 2 - 6 * asked.contrasted),
    "no change": repaired("vcd", lambda asked: 2.0),
    "heads": lambda n: (headed.Headed(worth=planted), headed.questions(n), ["heads"]),
    "idle heads": lambda n: (headed.Headed(), headed.questions(n), ["heads"]),
    "mentions": lambda n: (Writer(lambda true, _: 3 * true), annotated(n), ["mentions"]),
    "all mentions": lambda n: (Writer(lambda *_: 3), annotated(n), ["mentions"]),
    "pairs": lambda n: (Seeing(lambda images: is_red(images[1])), pairs(n), ["image"]),
    "first letter": lambda n: (Toy(lambda *_: "A"), animals(2 * n), ["order"]),
}


@pytest.mark.parametrize(("feature", "count"), list(product(FEATURES, (4, 16))))
def test_every_other_probe_says_what_its_tables_hold(play, feature, count, tmp_path):
    toy, questions, probes = FEATURES[feature](count)
    run = play(toy, questions, probes=probes)
    _, answer = checked_page(run)
    is_planted = feature in ("fastv", "heads", "mentions", "pairs") and count > 4
    assert ("Good news" in answer) == (is_planted and feature != "mentions")
    assert count > 4 or "This is untested: " in answer
    assert not is_planted or f"; {count} image" in answer or feature != "mentions"
    assert ("CHAIR per sentence" in answer) == ("mentions" in feature)
    assert (" helps" in answer, "does harm" in answer) == (
        is_planted and feature == "fastv",
        count > 4 and feature == "harm",
    )
    if count > 4 and feature in ("fastv", "heads", "pairs", "first letter"):
        other = play(*FEATURES[feature](12)[:2], "other", probes=probes)
        checked_page(counterprobe.compare([run, other], tmp_path / "both"))


@pytest.mark.parametrize(("model", "count"), [("follows", 4), ("follows", 16), ("agrees", 16)])
def test_clips_are_judged_and_their_cards_have_the_answers(play, model, count, tmp_path):
    clips = [write_clip(tmp_path / f"{n}.mp4", n, rightwards=n % 2) for n in range(count)]
    toy = Seeing(moves_right if model == "follows" else lambda _: True)
    run = play(toy, about_clips(clips), frames=3)
    page, answer = checked_page(run)
    assert {"video_order_accuracy", "video_frames_accuracy"} <= run.findings.keys()
    assert ("so the clip is used" in answer) == (model == "follows" and count > 4)
    assert ("Bad news" in answer) == (model == "agrees")
    words = text_of(page)
    assert "other questions' clips" in words and "own image" not in answer
    frames = run.table("answer_scores").query("sample == 0 and path == 'video_frames'")
    said = re.search("middle frame repeated. The model's answer is “.*?”, (right|✗)", words)
    assert (said[1] == "right") == frames["correct"].iloc[-1]
    for found in (found for found in run.findings.values() if found.unit == "points"):
        shares = re.search(r"right (\d+) % of the time, against (\d+) %", found.text)
        assert int(shares[1]) - int(shares[2]) == pytest.approx(100 * found.effect, abs=1)


def test_a_mask_that_overlaps_its_control_gets_a_picture_of_its_own(play):
    page, _ = checked_page(play(*FEATURES["fastv"](4)[:2], probes=["fastv"]))
    captions = re.findall("<figcaption>([^<]*?)\\. The model&#39;s answer", page)
    assert len(captions) == 2 and "With orange" not in page


def test_a_served_model_that_only_writes_is_judged_as_a_local_one(tmp_path):
    questions = about_boxes([(8, 8, 16, 16)] * 8)
    with MockServer(lambda *_: completion("I cannot tell.")) as server:
        run = counterprobe.run(Grounding(questions, "toy", server=server.url), tmp_path / "run")
    page, answer = checked_page(run)
    assert "Bad news" in answer and "answer is “I cannot tell.”, ✗ wrong" in text_of(page)
    assert "whatever it goes on to write" not in page


@pytest.mark.parametrize("count", [4, 12])
def test_an_audit_of_several_models_says_what_its_table_holds(count, tmp_path, monkeypatch):
    def sees(image, _):
        return "yes" if image is not None and is_red(image) else "no"

    toys = {"sees": Named("sees", sees), "agrees": Named("agrees", lambda *_: "yes")}
    monkeypatch.setattr("counterprobe.grounding.job.model_of", lambda own: toys[own.model])
    questions = [
        Question(scene(n, (8, 8, 16, 16), red=n % 2), "Is it red?", ("no", "yes")[n % 2])
        for n in range(count)
    ]
    run = counterprobe.audit({"red": questions}, list(toys), tmp_path, progress=False)
    page = (run.path / "report.html").read_text()
    answer = text_of(re.search(r'(?s)<dd class="answer">.*?</dd>', page)[0])
    for row in run.table("audit").itertuples():
        doubt = " (untested" if count == 4 else " (not shown)" * (row.model == "agrees")
        assert f"{100 * row.effect:.0f} points of {row.model}'s {percent(row.own)}{doubt}" in answer
    assert ("| untested |" in (run.path / "audit.md").read_text("utf-8")) == (count == 4)
    assert "cleaned benchmark" not in text_of(page) + run.metrics["summaries"]["red"]
    assert ("not shown" in answer.partition(". ")[0]) == (count > 4)


def test_no_file_of_a_run_holds_an_images_metadata(tmp_path):
    pydicom = pytest.importorskip("pydicom")
    secret, exif, text = b"Doe^Jane", Image.Exif(), PngImagePlugin.PngInfo()
    exif[0x013B] = secret.decode()
    text.add_text("comment", secret.decode())
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes() + secret
    marks = {
        "exif": exif,
        "icc_profile": profile,
        "comment": secret,
        "xmp": secret,
        "pnginfo": text,
    }
    paths = [tmp_path / f"{n}.{end}" for n, end in enumerate(["jpg", "png", "webp", "tiff", "dcm"])]
    for n, path in enumerate(paths[:-1]):
        scene(n, (8, 8, 16, 16)).save(path, **marks)
    scan = pydicom.Dataset()
    scan.set_pixel_data(np.asarray(scene(9).convert("L")), "MONOCHROME2", 8)
    scan.PatientName, scan.SOPClassUID = secret.decode(), pydicom.uid.SecondaryCaptureImageStorage
    scan.save_as(paths[-1], enforce_file_format=True)
    assert all(secret in path.read_bytes() for path in paths)
    questions = [
        Question(path, "Is a cat here", "yes", label="cat", boxes=(8, 8, 16, 16)) for path in paths
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("counterprobe.grounding.job.model_of", lambda _: Toy(lambda *_: 1.0))
        study = Grounding(questions, "toy", probes=["image", "pixels"], controls=1)
        page = counterprobe.run(study, tmp_path / "run").path.joinpath("report.html").read_text()
    inside = [base64.b64decode(own) for own in re.findall('image/jpeg;base64,([^"]*)', page)]
    files = [path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert len(inside) > 3 * len(paths) and not any(secret in own for own in inside + files)
    for picture in (own for own in inside + files if own.startswith(b"\xff\xd8")):
        assert all(key.startswith("jfif") for key in Image.open(io.BytesIO(picture)).info)
