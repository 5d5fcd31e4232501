"""`counterprobe audit`: the table, the report and the folder."""

import re
import shutil
import subprocess

import pandas as pd
import pytest
from typer.testing import CliRunner

import counterprobe
from counterprobe import InputError, Run, RunError
from counterprobe.cli import app
from counterprobe.grounding.audit.page import describe
from counterprobe.grounding.audit.paper import latex, markdown
from counterprobe.grounding.model import vision_language
from tests.grounding.mock_server import MockServer, completion
from tests.grounding.scenes import write_lines, write_scenes
from tests.grounding.toy import Toy, red_cells, scene

BOX = [8, 8, 16, 16]


def half_red(folder, name="red.jsonl", count=40):
    """Two fifths of the questions say what is there."""
    folder.mkdir(exist_ok=True, parents=True)
    records = []
    for n in range(count):
        scene(n, BOX, red=n % 2 == 0).save(folder / f"{n}.png")
        cue = ["It is. ", "It is not. "][n % 2] * (n % 10 < 4)
        record = {"question_id": 100 + n, "image": f"{n}.png", "text": f"{cue}Is {n} red?"}
        records.append(record | {"label": ["yes", "no"][n % 2]})
    return write_lines(folder / name, records)


def scorer(sees, reads):
    """The score of the expected answer. Blind, it leans to No."""

    def score(image, text):
        number = int(re.search(r"\d+", text)[0])
        if reads and "It is" in text:
            return 6
        is_red = image is not None and sees(number) and red_cells(image).any()
        return (2 if is_red else -2) * (-1) ** number

    return Toy(score)


@pytest.fixture
def toys(monkeypatch):
    def fails(*_):
        raise ZeroDivisionError("no weights")

    toys = {
        "looks": scorer(lambda n: n % 10 > 1, reads=False),
        "reads": scorer(lambda n: True, reads=True),
        "blind": scorer(lambda n: False, reads=False),
        "broken": Toy(fails),
    }
    monkeypatch.setattr("counterprobe.grounding.job.model_of", lambda study: toys[study.model])
    return toys


@pytest.fixture
def audit(tmp_path):
    return lambda *given, out="out", **options: counterprobe.audit(
        *given, tmp_path / out, report=False, previews=0, **options
    )


def test_the_table_the_ranking_and_the_cleaned_benchmark(toys, audit, tmp_path):
    source = half_red(tmp_path)
    run = Run(audit(source, ["looks", "reads", "blind"], export=True).path)
    table = run.table("audit").set_index("model")
    assert table["own"].tolist() == [0.9, 1, 0.5]
    assert table["no_image"].tolist() == [0.5, 0.7, 0.5]
    assert table["verdict"].tolist()[:2] == ["above", "above"]
    assert table["effect"].tolist() == pytest.approx((table["own"] - table["donors"]).tolist())
    assert table.loc[
        "blind", ["benchmark", "questions", "images", "majority", "effect"]
    ].tolist() == [*("red", 40, 40, 0.5, 0)]
    inner = Run(run.path / run.recorded["runs"]["looks on red"])
    assert inner.findings["image_accuracy"].p == table["p"]["looks"]
    assert pd.read_csv(run.path / "audit.csv")["own"].tolist() == table["own"].tolist()
    assert "| red | looks | 40 | 40 | 90.0 |" in (run.path / "audit.md").read_text("utf-8")
    assert "The ranking changes when only the image's part counts" in describe(run).opening.answer
    assert "looks, reads, blind, where by accuracy it is reads," in run.metrics["ranking"]["red"]

    lines = source.read_text().splitlines()
    cleaned = (run.path / "needs_image" / "red.jsonl").read_text().splitlines()
    assert cleaned == [line for line in lines if "It is" not in line]
    dropped = pd.read_csv(run.path / "needs_image" / "red.dropped.csv")
    assert dropped["id"].tolist() == [100 + n for n in range(40) if n % 10 < 4]
    assert run.table("balance").to_numpy().tolist() == [["red", a, 20, 12] for a in ("no", "yes")]
    # Only `reads` finds the leaks, so its own subset keeps them.
    assert run.table("subset_scores")["questions"].tolist() == [24, 40, 24]


def test_a_change_of_ranking_on_few_images_may_be_chance(toys, audit, tmp_path):
    ranking = audit(half_red(tmp_path, count=10), ["looks", "reads"]).metrics["ranking"]["red"]
    assert ranking.startswith("The ranking changes when only the image's part counts, but that may")


def test_only_what_is_new_is_computed(toys, audit, tmp_path):
    one, two = half_red(tmp_path / "a", count=4), half_red(tmp_path / "b", count=5)
    audit(one, "looks")
    first = len(toys["looks"].asked)
    grown = audit([two, one], ["reads", "looks"]).table("audit")
    assert len(toys["reads"].asked) == len(toys["looks"].asked) > 2 * first
    assert grown["benchmark"].unique().tolist() == ["b/red", "a/red"]
    fresh = audit([two, one], ["reads", "looks"], out="fresh", export=True)
    pd.testing.assert_frame_equal(grown, fresh.table("audit"))
    assert len([*fresh.path.glob("needs_image/[ab]/red.jsonl")]) == 2


def test_one_models_failure_loses_nothing(toys, audit, tmp_path):
    source = half_red(tmp_path, count=8)
    with pytest.raises(RunError, match=r"broken on red failed: ZeroDivisionError: no weights"):
        audit(source, ["broken", "looks"])
    run = Run(tmp_path / "out")
    assert run.table("audit")["model"].tolist() == ["looks"]
    assert not run.summary["complete"]
    assert "broken on red failed" in run.summary["warnings"][0]


def test_one_cause_is_given_once(toys, audit, tmp_path):
    sources = [half_red(tmp_path, name, count=4) for name in ("a.jsonl", "b.jsonl")]
    with pytest.raises(RunError, match=r"^broken on a and broken on b failed: Zero[^\n]*$"):
        audit(sources, "broken")


def test_a_model_that_a_server_knows_by_its_folder_is_named_without_it(toys, audit, tmp_path):
    toys["/home/me/a/last"] = toys["/home/me/b/last"] = toys["looks"]
    run = audit(half_red(tmp_path, count=4), ["/home/me/a/last", "/home/me/b/last"])
    assert run.table("audit")["model"].tolist() == ["a/last", "b/last"]
    assert not any(b"/home/me" in f.read_bytes() for f in run.path.rglob("*") if f.is_file())


def test_descriptions_change_nothing_in_the_cleaned_benchmark(toys, audit, tmp_path):
    reads = toys["reads"].answers
    toys["writes"] = Toy(lambda image, text: reads(image, text) if "red?" in text else "A cat.")
    toys["writes"].scores_text = False
    run = audit(half_red(tmp_path), "writes", probes=["mentions"], export=True)
    assert run.table("dropped")["id"].tolist() == [str(100 + n) for n in range(40) if n % 10 < 4]
    assert "keeps 24 of 40 questions." in run.metrics["cleaning"]["red"]


def test_a_stopped_audit_has_the_table_so_far(toys, audit, tmp_path, interrupt):
    with interrupt(after=10):
        audit(half_red(tmp_path, count=8), ["looks", "reads"], export=True)
    assert Run(tmp_path / "out").table("audit")["model"].tolist() == ["looks"]
    assert not (tmp_path / "out" / "needs_image").exists()


def test_questions_that_were_not_asked_are_kept_and_counted(toys, audit, tmp_path):
    source = half_red(tmp_path)
    assert audit(source, "reads", export=True, sample=28, dry_run=True) is None
    assert not toys["reads"].asked
    assert not (tmp_path / "out").exists()
    run = audit(source, "reads", export=True, sample=28)
    asked = set(Run(run.path / run.recorded["runs"]["reads on red"]).table("samples")["id"])
    gone = {str(100 + n) for n in range(40) if n % 10 < 4} & asked
    cleaned = pd.read_json(run.path / "needs_image" / "red.jsonl", lines=True)
    assert {*map(str, cleaned["question_id"])} == {*map(str, range(100, 140))} - gone
    assert "of 40 questions. Of these, 12 were not asked" in run.metrics["cleaning"]["red"]
    assert run.table("subset_scores").empty


def test_what_cannot_work_is_refused_before_any_question(toys, audit, tmp_path):
    source = half_red(tmp_path / "data", count=8)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "audit.tex").write_text("mine")
    frame = {"frame": pd.read_json(source, lines=True)}
    for message, given, options in (
        ("each only once", ([source, source], "looks"), {}),
        ("no such file", ([source, tmp_path / "none.jsonl"], "looks"), {}),
        ("leave out --export", (frame, "looks"), {"export": True}),
        ("was not written by this command", (source, "looks"), {"out": "mine"}),
    ):
        with pytest.raises(InputError, match=message):
            audit(*given, **options)
    assert not toys["looks"].asked


def test_a_model_is_loaded_once_and_gives_what_it_would_alone(
    tiny, audit, go, tmp_path, monkeypatch
):
    records = [r | {"answer": "yes"} for r in write_scenes(tmp_path, 2)]
    choices = [r | {"choices": ["cat", "dog"], "answer": "A"} for r in records]
    files = [write_lines(tmp_path / n, r) for n, r in (("a.jsonl", records), ("b.jsonl", choices))]
    loads, load = [], vision_language.load_network
    monkeypatch.setattr(vision_language, "load_network", lambda f: loads.append(1) or load(f))
    run = audit(files, {"tiny": tiny("llava")})
    assert len(loads) == 1
    assert run.table("audit")["circular"].notna().tolist() == [False, True]
    study = counterprobe.grounding.Grounding(files[1], tiny("llava"), probes=["image", "order"])
    inner = Run(run.path / run.recorded["runs"]["tiny on b"])
    pd.testing.assert_frame_equal(inner.table("answer_scores"), go(study).table("answer_scores"))


def test_the_command_asks_a_server_and_says_what_failed(tmp_path):
    def answers(asked):
        if asked.body["model"] == "gone":
            return 404, "No such model"
        return completion("Yes" if asked.is_red else "No", model=asked.body["model"])

    with MockServer(answers) as server:
        server.pages = {}
        given = [half_red(tmp_path, count=8), "--model", "gone", "--model", "org/toy"]
        given += ["--server", server.url, "--previews", 0, "--out", tmp_path / "out"]
        result = CliRunner().invoke(app, ["audit", *map(str, given)])
    assert isinstance(result.exception, RunError)
    assert re.search(r"org/toy +8 +100.0", result.output)
    assert "due to the image" in (tmp_path / "out" / "report.html").read_text("utf-8")
    assert len([*tmp_path.glob("out/runs/*/*/report.html")]) == 1


def serving(name, said):
    """As llama.cpp does, it answers to any name."""
    server = MockServer(lambda asked: completion(said(asked), model=name))
    server.pages = {"/v1/models": {"data": [{"id": name}]}}
    return server


def test_models_that_are_served_in_turn_make_one_table(audit, tmp_path):
    given = half_red(tmp_path, count=8), ["first", "second"]
    with (
        serving("first", lambda asked: "Yes" if asked.is_red else "No") as server,
        pytest.raises(RunError, match="second on red failed: The server has only first"),
    ):
        audit(*given, server=server.url)
    with serving("second", lambda _: "No") as server:
        run = audit(*given, server=server.url)
        assert run.table("audit")[["model", "own"]].to_numpy().tolist() == [
            ["first", 1],
            ["second", 0.5],
        ]
        assert "first on red is from an earlier command" in run.summary["warnings"][0]
        with pytest.raises(InputError, match="first on red failed: The server has only second"):
            audit(*given, server=server.url, seed=1)


def test_one_model_does_not_pass_for_several(audit, tmp_path):
    with (
        serving("/models/step10.gguf", lambda _: "No") as server,
        pytest.raises(RunError, match=r"step1 on red and base on red failed: .* with step10\.gguf"),
    ):
        audit(half_red(tmp_path, count=4), ["step1", "step10", "base"], server=server.url)
    assert Run(tmp_path / "out").table("audit")["model"].tolist() == ["step10"]


@pytest.fixture
def odd_table():
    names = [r"a_b&c%d#e$f{g}~^\input{x}", '[x]<y>|z|*--`"\n!', "é ß 模型 😀"]
    figures = dict.fromkeys(["own", "donors", "no_image", "majority", "effect", "p"], 0.5)
    figures |= {"low": -0.1, "high": [0.9, 0.9, float("inf")], "verdict": "unclear"}
    return pd.DataFrame(
        {"model": names, "benchmark": names, "questions": 1200, "images": 9} | figures
    )


def test_names_stay_text_in_markdown(odd_table):
    html = pytest.importorskip("markdown").markdown(markdown(odd_table), extensions=["tables"])
    assert "[x]&lt;y&gt;|z|*--`" in html
    assert html.count("<td") == 3 * 12


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex and booktabs")
@pytest.mark.parametrize("packages", ["booktabs", "booktabs,graphicx"])
def test_the_latex_compiles_and_fits_where_it_can_shrink(odd_table, tmp_path, packages):
    (tmp_path / "audit.tex").write_text(latex(odd_table), encoding="ascii")
    paper = rf"\documentclass{{article}}\usepackage{{{packages}}}"
    paper += r"\begin{document}\section{Results}\input{audit}\end{document}"
    (tmp_path / "paper.tex").write_text(paper)
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-2000:]
    assert (tmp_path / "paper.pdf").exists()
    assert ("Overfull" in done.stdout) == ("graphicx" not in packages)
