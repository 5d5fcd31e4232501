import json
import re
import runpy
import sys
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from typer.testing import CliRunner

import counterprobe
from benchmarks.evidence_contest import generate
from counterprobe import InputError
from counterprobe.cli import app
from counterprobe.evidence import read_dataset
from counterprobe.evidence.model.text_features import load_tokenizer
from counterprobe.evidence.settings import TOKENIZER
from tests.evidence.cases import save

pytestmark = pytest.mark.usefixtures("without_report")

Q3_FILES = """
    attachment4_predictions.csv attachment4_modal_shapley.csv attachment4_pairwise_interactions.csv
    attachment4_local_evidence.csv attachment4_router_profiles.csv
    attachment4_router_local_evidence.csv attachment4_evidence_segments.csv
    faithfulness_by_sample.csv q3_method_comparison.csv validation_predictions.csv
    validation_errors.csv validation_error_attribution.csv explanation_cards/01.md
    typical_explanation_card.md evidence_profiles/03.png evidence_frames/02-1.jpg
"""


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def test_from_transcripts_to_findings(tmp_path):
    from transformers import BertConfig, BertModel

    tokenizer, encoder = load_tokenizer(TOKENIZER), tmp_path / "bert"
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = BertModel(BertConfig(intermediate_size=8, **sizes)).eval()
    model.save_pretrained(encoder)
    tokenizer.save_pretrained(encoder)
    texts = ["a fine film", "dull", "", "far too long for eight tokens by any count"] * 3
    data = save(tmp_path / "d.npz", 12, raw_text=texts, regression_labels=np.arange(12) % 3 - 1)
    made = tmp_path / "made.npz"
    said = command("text-features", data, "--out", made, "--encoder", encoder, "--tokens", 8)
    assert "cut to 8 tokens: 3" in said
    streams = [sample.streams["text"] for sample in read_dataset(made).samples]
    assert [stream.stop for stream in streams[:4]] == [5, 3, 0, 8]
    with torch.no_grad():
        alone = model(**tokenizer("dull", return_tensors="pt")).last_hidden_state[0]
    np.testing.assert_allclose(streams[1].rows[:3], alone, atol=1e-5)

    options = ["--modalities", "text, audio", "--epochs", 1, "--bins", 8]
    for name in ("early-concat", "mofe"):
        assert "MAE" in command("train", made, "--model", name, "--out", tmp_path / name, *options)
    mofe, few = tmp_path / "mofe", ["--limit", 2]
    said = command("evidence", made, "--predictor", mofe, "--out", tmp_path / "both/mofe", *few)
    assert "2 of 2 samples done" in said
    both = ["--early-concat", tmp_path / "early-concat", "--mofe", mofe]
    assert "router's weights" in command("methods", made, *both, "--out", tmp_path / "both", *few)
    command("router", made, "--predictor", mofe, "--sample", 0, "--hide", "text", "--out", tmp_path)
    assert len(pd.read_csv(tmp_path / "router_scores.csv")) == 16


def test_the_contest_commands_write_every_file(tmp_path, monkeypatch):
    # The figures are built and saved, but left blank: other tests render them, which is slow.
    monkeypatch.setattr(Figure, "draw", lambda *_: None)
    root, out = tmp_path / "数据", tmp_path / "输出"
    with pytest.raises(InputError, match="FINAL_DATA_DIR"):
        command("compat", "q3", "--output-dir", out)
    shapes = {"text": (12, 6), "audio": (40, 4), "vision": (40, 3)}
    generate(root, {"train": 8, "valid": 3}, 4, shapes)
    monkeypatch.setenv("FINAL_DATA_DIR", str(root))
    with pytest.raises(InputError, match="--checkpoints"):
        command("compat", "router-heatmaps", "--output-dir", out)
    assert "Validation, mofe" in command("compat", "q3", "--output-dir", out)
    listed = json.loads((out / "run_manifest.json").read_text())["files"]
    assert set(Q3_FILES.split()) <= set(listed)
    assert all((out / name).is_file() for name in listed)
    for card in (out / "typical_explanation_card.md", out / "explanation_cards/01.md"):
        links = re.findall(r"\]\((.+?)\)", card.read_text())
        assert len(links) > 1
        assert all((card.parent / unquote(link)).is_file() for link in links)
    assert "| vision | absent |" in (out / "explanation_cards/04.md").read_text()
    rows = pd.read_csv(out / "attachment4_predictions.csv", index_col="method")
    np.testing.assert_array_equal(*(rows.loc[m].select_dtypes("number") for m in ("E1", "E2")))
    assert rows.loc["E0"].intensity.tolist() != rows.loc["E2"].intensity.tolist()
    local = pd.read_csv(out / "attachment4_local_evidence.csv")
    assert {"delta_width_1", "delta_width_5", "first_row"} <= set(local)
    with pytest.raises(InputError, match="--resume"):
        command("compat", "q3", "--output-dir", out)

    lean, given = tmp_path / "lean", ["--checkpoints", out / "checkpoints"]
    command("compat", "q3", "--output-dir", lean, "--skip-validation", "--no-frames", *given)
    assert not [*lean.glob("validation_*"), *lean.rglob("*.jpg"), *lean.glob("checkpoints")]
    command("compat", "router-heatmaps", "--output-dir", lean)
    scores = pd.read_csv(lean / "mofe_router_heatmap_scores.csv")
    assert scores.filter(like="weight_").shape == (200, 7)
    assert (~scores.filter(like="visible_")).sum().tolist() == [15, 15, 15]
    assert len(list(lean.glob("mofe_router_heatmap_*"))) == 5


def test_the_example_finds_the_words_that_a_pretrained_model_uses(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["evidence.py", str(tmp_path)])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/evidence.py"), run_name="__main__")
    run = counterprobe.Run(tmp_path / "run")
    assert run.metrics["performance"]["text + title"]["accuracy"] == 1
    rates = run.metrics["known_spans"]["text"]
    assert rates["trained"] > 2 * max(rates["chance"], rates["untrained"])
