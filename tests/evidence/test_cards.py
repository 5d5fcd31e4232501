import re
from pathlib import Path

import av
import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

import counterprobe
from benchmarks.evidence_contest import write_video
from counterprobe.evidence import Evidence
from counterprobe.evidence.data.samples import Sample, Stream
from counterprobe.evidence.data.transcript import read_transcript
from counterprobe.evidence.data.video import video_of
from counterprobe.evidence.model.text_features import load_tokenizer
from counterprobe.evidence.report import gallery
from counterprobe.evidence.settings import TOKENIZER
from counterprobe.privacy import public
from counterprobe.report.style import CONTROL
from tests.evidence.cases import additive, save

quick = pytest.mark.usefixtures("without_report")

HOSTILE = ["<img src=x onerror=alert(1)>", "$\\frac{$ *a* | b", "=1+1", "../../外面", "中文 好"]


def spike(count, rows, at):
    values = np.full((count, rows, 1), 1e-3)
    values[:, at] = 1
    return values


def card_text(run, sample):
    return (run.path / run.table("predictions").card[sample]).read_text()


@quick
def test_real_clips_show_the_frames_and_words_of_the_evidences_time(tmp_path, real_data):
    clips = sorted((real_data / "grid/clips").glob("*.mp4"))
    with np.load(real_data / "grid/features.npz") as grid:
        chosen = np.flatnonzero(np.isin(grid["id"], [clip.stem for clip in clips]))
        arrays = {key: grid[key][chosen] for key in ("id", "words", "word_times")}
    # The evidence is planted in a different word of each clip.
    spoken = np.arange(len(clips)) % 2 * 3 + 1
    spans = arrays["word_times"][np.arange(len(clips)), spoken]
    moments = (np.arange(150) + 0.5) / 50
    bump = np.exp(-(((moments - spans.mean(axis=1, keepdims=True)) / 0.08) ** 2))
    np.savez(tmp_path / "d.npz", audio=bump[..., None] + 1e-6, audio_rate=50, **arrays)
    study = Evidence(tmp_path / "d.npz", additive, bins=50, videos=clips[0].parent, controls=1)
    run = counterprobe.run(study, tmp_path / "run")
    best = run.table("segments").query("output == 'class' and rank == 1")
    assert len(best) == 12
    for row, name, words, word, span in zip(
        best.itertuples(), arrays["id"], arrays["words"], spoken, spans, strict=True
    ):
        assert row.timing == "real"
        assert abs(row.peak_s - span.mean()) <= 0.06
        assert words[word] in row.words.split()
        assert f"**{row.words}**" in card_text(run, row.sample)
        with av.open(str(real_data / f"grid/clips/{name}.mp4")) as container:
            frames = np.array([f.to_ndarray(format="rgb24") for f in container.decode(video=0)])
        stored = np.asarray(Image.open(run.path / row.frame), np.int16)
        nearest = np.abs(frames[:, ::2, ::2] - stored[::2, ::2]).mean(axis=(1, 2, 3)).argmin()
        assert abs((nearest + 0.5) / 25 - row.peak_s) <= 0.06


@quick
def test_estimated_times_follow_each_modalitys_own_stream(tmp_path):
    (tmp_path / "film").mkdir()
    write_video(tmp_path / "film/7.mp4", picture_seconds=8, sound_seconds=4)
    rows = spike(1, 20, 14)
    data = save(tmp_path / "d.npz", text=None, audio=rows, vision=rows, id=["film$_$7"])
    run = counterprobe.run(Evidence(data, additive, videos=tmp_path), tmp_path / "run")
    best = run.table("segments").query("output == 'class' and rank == 1")
    assert best.peak_s.tolist() == pytest.approx([2.9, 5.8], abs=0.1)
    for row in best.itertuples():
        grey = np.asarray(Image.open(run.path / row.frame)).mean()
        assert grey / 30 == pytest.approx(row.peak_s, abs=0.2)
    assert "| about 2.80–3.00 s" in card_text(run, 0)


@quick
def test_a_bad_video_or_tokenizer_costs_only_its_part(tmp_path):
    write_video(tmp_path / "silent.mp4", 2, 0)
    write_video(tmp_path / "short.mp4", 1, 6)
    (tmp_path / "cut.mp4").write_bytes((tmp_path / "short.mp4").read_bytes()[:2000])
    data = save(
        tmp_path / "d.npz",
        4,
        id=["missing", "silent", "cut", "short"],
        audio=spike(4, 12, 9),
        vision_lengths=[0, 12, 12, 12],
        raw_text=["kept"] * 4,
        text_bert=np.ones((4, 3, 12)),
    )
    study = Evidence(data, additive, videos=tmp_path, tokenizer=str(tmp_path / "none"))
    run = counterprobe.run(study, tmp_path / "run")
    for sample, note in enumerate(["No video", "no sound", "cannot be read", "no picture at"]):
        text = card_text(run, sample)
        assert all(
            part in text for part in (note, "tokenizer", "kept", "source rows", "not causes")
        )
    assert any("a note on 4 cards" in warning for warning in run.summary["warnings"])
    assert "![frame]" in card_text(run, 1)
    assert "| vision | absent |" in card_text(run, 0)
    assert run.table("segments").query("sample == 0 and modality == 'vision'").empty


@quick
def test_a_pooled_modality_is_not_passed_off_as_a_moment(tmp_path):
    data = save(tmp_path / "d.npz", 1, audio=np.ones((1, 4)))
    run = counterprobe.run(
        Evidence(data, additive, modalities=["text", "audio"], bins=6), tmp_path / "run"
    )
    assert "only one row of audio" in card_text(run, 0)
    assert "only one row of text" not in card_text(run, 0)


@quick
def test_a_card_names_no_folder_and_no_secret_and_says_which_modality_opposes(tmp_path):
    ids, texts = ["/home/ada/clips/one.wav"], ["see https://example.org/a?token=sesame"]
    arrays = {"text": np.ones((1, 2, 1)), "audio": np.array([[[-1], [0.5]]])}
    study = Evidence(arrays | {"id": ids, "raw_text": texts}, additive, fill="zero")
    run = counterprobe.run(study, tmp_path)
    cards = " ".join(path.name + path.read_text() for path in (tmp_path / "cards").iterdir())
    assert not re.search("ada|sesame|real|BERT", cards + str(run.table("drivers").word.tolist()))
    assert f'audio <tspan fill="{CONTROL}">▼</tspan> speaks against it' in cards


def test_a_video_with_many_streams_and_one_outside_the_folder(real_data):
    video = video_of(real_data / "clips", "nasa_13013")
    assert video.frame(6.5) is not None
    assert video.picture_length == pytest.approx(13, abs=0.1)
    assert np.nanmax(video.sound(8000)) > 0
    assert "2 video streams" in video.notes[0]
    assert video_of(real_data / "grid", "../clips/nasa_13013").path is None


def test_tokens_mark_whole_words_but_only_with_the_right_tokenizer():
    tokenizer, text = load_tokenizer(TOKENIZER), "An UNWATCHABLE film, 真的"
    ids = np.array(tokenizer(text)["input_ids"])
    streams = {"text": Stream(np.ones((len(ids), 1)), np.ones(len(ids), bool), 0, len(ids))}
    found = read_transcript(Sample("", streams, transcript=text, token_ids=ids), tokenizer)
    assert text[slice(*found.at_rows(np.array([3])))] == "UNWATCHABLE"
    assert text[slice(*found.at_rows(np.array([len(ids) - 2])))] == "的"
    assert found.at_rows(np.array([0])) == (0, 0)
    other = read_transcript(Sample("", streams, transcript=text, token_ids=ids + 7), tokenizer)
    assert other.at_rows(np.array([3])) == (0, 0)
    assert "--tokenizer" in other.note


@pytest.mark.filterwarnings("error:Glyph")
def test_users_text_stays_text_everywhere(tmp_path, browser_page):
    data = save(
        tmp_path / "数据.npz",
        5,
        id=HOSTILE,
        raw_text=HOSTILE,
        class_names=HOSTILE[:2],
        classification_labels=[0, 1, 0, 1, 0],
    )
    run = counterprobe.run(Evidence(data, additive), tmp_path / "结果/run")
    assert {path.parent.name for path in tmp_path.rglob("*.md")} == {"cards"}
    assert all(re.fullmatch(r"[\w-]+", Path(p).stem) for p in run.table("predictions").card)
    assert "<img" not in card_text(run, 0)
    assert r"\$\\frac\{\$ \*a\* \| b" in card_text(run, 1)
    assert "中文 好" in card_text(run, 4)
    browser_page.goto((run.path / "report.html").as_uri())
    assert browser_page.locator("#samples td:nth-child(2)").all_inner_texts() == public(HOSTILE)
    for sample, text in enumerate(HOSTILE):
        browser_page.click(f"[data-card='{sample}']")
        assert browser_page.inner_text("dialog blockquote") == public(text)
        assert browser_page.locator("img[src=x]").count() == 0
        browser_page.keyboard.press("Escape")


def test_the_list_sorts_filters_and_opens_a_card(tmp_path, browser_page, monkeypatch):
    monkeypatch.setattr(gallery, "MOST_CARDS", 8)
    # Drawing is most of a report's time, and the list does not need it.
    monkeypatch.setattr(Figure, "savefig", lambda self, target, **_: target.write(b"drawn"))
    data = save(tmp_path / "d.npz", 12, labels=np.arange(12) % 2, raw_text=["a"] * 11 + ["a zebra"])
    run = counterprobe.run(Evidence(data, additive, controls=2), tmp_path / "run")
    rows, page, requests = run.table("predictions"), browser_page, []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((run.path / "report.html").as_uri())

    def shown():
        return [
            int(n) for n in page.locator("#samples tr:visible td:first-child").all_inner_texts()
        ]

    assert "full cards of 8 of the 12 samples" in page.inner_text("#card-limit")
    page.click("#samples th:has-text('intensity')")
    assert shown() == rows.sort_values("intensity")["sample"].tolist()
    page.click("#samples th:has-text('intensity')")
    assert shown() == rows.sort_values("intensity", ascending=False)["sample"].tolist()
    page.fill("[name=search]", "Zebra")
    assert shown() == [11]
    page.fill("[name=search]", "")
    page.check("[name=unsure]")
    assert set(shown()) == set(rows.nsmallest(3, "confidence")["sample"])
    page.uncheck("[name=unsure]")
    page.check("[name=wrong]")
    wrong = rows[rows.label != rows.predicted]
    assert set(shown()) == set(wrong["sample"])
    first = wrong.iloc[0]
    page.select_option("[name=dominant]", first.dominant)
    assert set(shown()) == set(wrong["sample"][wrong.dominant == first.dominant])
    page.click(f"[data-card='{first['sample']}']")
    assert page.inner_text("dialog h3") == f"Sample {first.id}"
    assert page.locator("dialog svg").is_visible()
    assert all(url.startswith(("file:", "data:")) for url in requests)
