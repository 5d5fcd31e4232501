import itertools
import shutil

import numpy as np
import pytest
import torch
import transformers as hf
from transformers import audio_utils

from counterprobe import InputError, RunError
from counterprobe.evidence import Features, extract_features, read_dataset
from counterprobe.evidence.data.transcript import read_transcript
from counterprobe.evidence.data.video import find_video
from counterprobe.evidence.features import encoders as rows
from counterprobe.evidence.features import speech, worker
from counterprobe.inputs.audio import read_sound
from counterprobe.inputs.video import Video
from counterprobe.models.hub import locate_model
from tests.evidence.recordings import RATE, beep, record

CPU = torch.device("cpu")


def extract(folder, out="data.npz", labels=None, workers=None, **settings):
    if labels is not None:
        (folder / "labels.csv").write_text(labels, encoding="utf-8")
        settings["labels"] = folder / "labels.csv"
    chosen = {"text": "none", "audio": "log-mel", "vision": "none"} | settings
    return extract_features(Features(folder / "clips", **chosen), folder / out, workers=workers)


@pytest.fixture
def folder(tmp_path):
    for number, name in enumerate("abc"):
        record(tmp_path / f"clips/{name}.wav", beep(0.2 * number, 1, seconds=1 + number))
    return tmp_path


@pytest.fixture
def encoded(monkeypatch):
    """The names of the files that were encoded."""
    names, encode = [], worker.Worker.encode

    def noting(self, path, text):
        names.append(path.name)
        return encode(self, path, text)

    monkeypatch.setattr(worker.Worker, "encode", noting)
    return names


@pytest.mark.parametrize(("sound_starts", "rate"), [(0, RATE), (0.5, 44_100)])
def test_a_beep_is_in_the_rows_at_its_time(tmp_path, sound_starts, rate):
    sound = beep(0.6, 0.9, rate=rate)
    record(tmp_path / "clips/a.mkv", sound, seconds=2, sound_starts=sound_starts, rate=rate)
    stream = read_dataset(extract(tmp_path).path).samples[0].streams["audio"]
    loud = stream.times[stream.values().max(axis=1) > 0]
    assert [loud.min(), loud.max()] == pytest.approx(np.add([0.6, 0.9], sound_starts), abs=0.015)


@pytest.mark.parametrize("rotation", [0, 90])
def test_each_frame_is_the_one_that_a_card_shows_at_its_time(tmp_path, rotation):
    video = Video.at(record(tmp_path / "a.mp4", seconds=2, rotation=rotation))
    frames = list(video.frames(5))
    assert [start for _, start, _ in frames] == pytest.approx(np.arange(10) / 5)
    for image, start, end in frames:
        assert image.size == ((32, 64) if rotation else (64, 32))
        assert np.median(np.sort(np.ravel(image))[-999:]) == pytest.approx(
            4 * int(25 * (start + end) / 2), abs=1.5
        )
        assert image == video.frame((start + end) / 2)
    assert len(list(video.frames(0.1))) == 1


def test_a_frame_is_found_in_a_file_without_an_index(tmp_path):
    video = Video.at(record(tmp_path / "a.ts", seconds=2))
    assert np.array(video.frame(1.5))[:8].mean() == pytest.approx(4 * 37, abs=1.5)


def test_log_mel_is_transformers_own():
    sound = np.random.default_rng(0).normal(size=RATE).astype("f4")
    bands = audio_utils.mel_filter_bank(201, 80, 0, 8000, RATE, "slaney", "slaney")
    options = {"power": 2, "center": False, "mel_filters": bands, "log_mel": "log"}
    expected = audio_utils.spectrogram(sound, audio_utils.window_function(400), 400, 160, **options)
    assert rows.log_mel(sound)[0] == pytest.approx(expected.T, abs=1e-4)


def test_the_rows_are_the_models_own(tmp_path, encoders):
    path = record(tmp_path / "clips/a.mkv", beep(0.5, 1), seconds=1)
    record(tmp_path / "clips/b.mp4", seconds=1)
    models = {name: encoders[name] for name in ("audio", "vision")}
    made = np.load(extract(tmp_path, **models).path)
    given = hf.AutoFeatureExtractor.from_pretrained(models["audio"])(
        read_sound(path, RATE), sampling_rate=RATE, return_tensors="pt"
    )
    pixels = hf.AutoImageProcessor.from_pretrained(models["vision"])(
        Video.at(path).frame(0.7), return_tensors="pt"
    )
    with torch.no_grad():
        sound = hf.AutoModel.from_pretrained(models["audio"])(**given).last_hidden_state[0]
        frame = hf.AutoModel.from_pretrained(models["vision"])(**pixels).pooler_output[0]
    assert made["audio"][0] == pytest.approx(sound.numpy(), abs=1e-5)
    assert made["vision"][0, 3] == pytest.approx(frame.numpy(), abs=1e-5)
    assert made["vision_times"][0, 3] == pytest.approx([0.6, 0.8])
    assert made["audio_lengths"].tolist() == [99, 0]


def test_a_video_with_an_empty_sound_track_keeps_its_picture(tmp_path, encoders):
    record(tmp_path / "clips/a.mkv", np.zeros(0), seconds=1)
    assert Video.at(tmp_path / "clips/a.mkv").has_sound
    assert list(extract(tmp_path, vision=encoders["vision"]).shapes) == ["vision"]


def test_a_long_sound_loses_no_row(encoders):
    encoder = rows.SoundEncoder(locate_model(encoders["audio"]), CPU)
    states, times = encoder(beep(1, 2, seconds=41.013))
    assert len(states) == len(times) == (round(41.013 * RATE) - 400) // 320 + 1
    assert times[-1, 1] == pytest.approx(41.013, abs=0.025)


def test_a_words_row_is_the_mean_of_its_tokens_and_no_word_is_cut(tmp_path, encoders):
    for name in "ab":
        record(tmp_path / f"clips/{name}.mp4", seconds=1)
    labels = f'id,text\na,"Good films, 好好"\nb,{"bad " * 25}'
    done = extract(tmp_path, labels=labels, text=encoders["text"], speech=encoders["speech"])
    first, second = read_dataset(done.path).samples
    given = hf.AutoTokenizer.from_pretrained(encoders["text"])("Good films, 好好")
    with torch.no_grad():
        model = hf.AutoModel.from_pretrained(encoders["text"])
        states = model(torch.tensor([given.input_ids])).last_hidden_state[0].numpy()
    expected = [states[1], states[2:5].mean(axis=0), states[5], states[6]]
    assert first.streams["text"].observed_rows() == pytest.approx(np.array(expected), abs=1e-5)
    assert first.streams["text"].times is None
    assert read_transcript(first, None).at_rows(np.array([1])) == (5, 11)
    assert second.streams["text"].observed.sum() == 25
    assert "b: It has no sound" in str(done)
    assert "limit of 12 tokens" in str(done)


def test_labels_as_a_spreadsheet_saves_them(folder):
    record(folder / "clips/day 2/D.WAV", beep(0, 1))
    labels = (
        "\ufeffMy labels\r\nID;Label;Split;Speaker\r\n"
        "c.wav;Sad;Test;x\r\nA;glad;train;y\r\n\r\nclips/b;;train;y\r\nd;Sad;val;z\r\n"
    )
    data = read_dataset(extract(folder, labels=labels).path)
    found = [(s.id, s.label, s.split, s.cluster) for s in data.samples]
    assert found == [
        ("c.wav", 0, "test", "x"),
        ("a", 1, "train", "y"),
        ("b", None, "train", "y"),
        ("day 2/D", 0, "valid", "z"),
    ]
    assert all(find_video(folder / "clips", sample.id) for sample in data.samples)
    assert (data.class_names, data.classes_sorted, data.notes) == (("Sad", "glad"), True, [])
    data = read_dataset(extract(folder, labels="id;label;speaker\na;0,5;x\nb;-2;x").path)
    assert [(s.intensity, s.cluster) for s in data.samples] == [(0.5, ""), (-2, "")]


def test_what_cannot_be_used_is_listed_and_the_rest_go_on(folder):
    (folder / "clips/broken.mp4").write_bytes(b"not a video")
    record(folder / "clips/silent.wav", np.zeros(RATE))
    record(folder / "clips/b.mkv", beep(0, 1))
    whole = (folder / "clips/c.wav").read_bytes()
    (folder / "clips/stray.wav").write_bytes(whole)
    done = extract(folder, labels="id\na\nb\nbroken\ngone\nsilent\nc\n")
    assert done.ids == ["a", "c"]
    assert [(skip.place, skip.reason) for skip in done.left_out] == [
        ("b", "several_files"),
        ("broken", "undecodable"),
        ("gone", "no_file"),
        ("silent", "empty"),
        ("stray.wav", "no_row"),
    ]
    assert all(f"Left out {skip.place}: " in str(done) for skip in done.left_out)
    assert len(np.load(done.path)["left_out"]) == 5
    with pytest.raises(RunError, match="broken: "):
        extract(folder, "other.npz", labels="id\nbroken\n")


def test_bad_input_is_named_before_any_work(folder, encoders, encoded):
    for settings, message in [
        ({"labels": "name\na"}, "column 'id'"),
        ({"labels": "id\nx\ny"}, "No recording was found"),
        ({"labels": "id\na\na.wav"}, "several rows for a.wav"),
        ({"labels": "id,label\na,-1\nb,0\nc,1\nd,2"}, "could be a class or mean unknown"),
        ({"vision": encoders["text"]}, "--vision takes an image encoder.* It suits --text"),
        ({"audio": "none"}, "all none"),
        ({"frame_rate": 0}, "frame_rate must be"),
        ({"out": "data.pkl"}, r"ends in \.npz"),
        (
            {"language": "Klingon", "text": encoders["text"], "speech": encoders["speech"]},
            "Klingon",
        ),
    ]:
        with pytest.raises(InputError, match=message):
            extract(folder, **settings)
    (folder / "data.npz").write_bytes(b"mine")
    with pytest.raises(InputError, match=r"data\.npz was not written by this command"):
        extract(folder)
    assert (folder / "data.npz").read_bytes() == b"mine"
    assert not encoded


def test_a_repeat_encodes_only_what_is_new_and_equals_a_fresh_run(folder, encoded, monkeypatch):
    def same_as_fresh(**settings):
        before = len(encoded)
        repeated, again = extract(folder, **settings).path.read_bytes(), encoded[before:]
        fresh = extract(folder, f"fresh-{before}.npz", **settings).path.read_bytes()
        assert repeated == fresh
        return again

    def stopped(sound):
        if len(encoded) == 3:
            raise KeyboardInterrupt
        return rows.log_mel(sound)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(worker, "log_mel", stopped)
        extract(folder)
    (folder / "data.npz.unfinished/mine.txt").write_text("mine")
    assert same_as_fresh() == ["c.wav"]
    assert (folder / "data.npz.unfinished/mine.txt").read_text() == "mine"
    assert not list(folder.glob("fresh*unfinished"))
    assert same_as_fresh(labels="id,label\nc,x\nb,y\na,x") == []
    record(folder / "clips/b.wav", beep(0.1, 0.3))
    assert same_as_fresh() == ["b.wav"]
    assert len(same_as_fresh(frame_rate=2)) == 3


def test_changed_weights_are_encoded_again(folder, encoders, encoded):
    model = shutil.copytree(encoders["audio"], folder / "model")
    before = np.load(extract(folder, audio=model).path)["audio"]
    changed = hf.AutoModel.from_pretrained(model)
    changed.encoder.layer_norm.bias.data += 1
    changed.save_pretrained(model)
    assert not np.allclose(np.load(extract(folder, audio=model).path)["audio"], before)


def test_workers_write_the_same_file(folder):
    pytest.importorskip("distributed")
    alone = extract(folder).path.read_bytes()
    assert extract(folder, "shared.npz", workers=1).path.read_bytes() == alone


def test_the_alignment_is_the_best_of_all():
    rng = np.random.default_rng(0)
    for tokens, length in ((3, 1), (4, 6), (5, 7)):
        scores = rng.normal(size=(tokens, length))

        def total(starts, scores=scores):
            bounds = itertools.pairwise([0, *starts, None])
            return sum(own[a:b].sum() for own, (a, b) in zip(scores, bounds, strict=True))

        best = max(itertools.combinations(range(length + 1), tokens - 1), key=total)
        assert speech.monotonic_starts(scores).tolist() == [0, *best]


def test_a_pause_is_taken_off_a_word_also_with_a_breath_in_it():
    loudness = np.full(200, -60.0)
    loudness[[0, 1, 30, 199]] = -40
    loudness[80:100] = loudness[100:110] = loudness[125:140] = -20
    trimmed = speech._without_pauses(np.array([[0, 100], [100, 200]]), loudness)
    assert trimmed.tolist() == [[80, 100], [100, 140]]


def test_a_given_text_is_shared_out_among_the_windows():
    text = "One two, three four. Five six seven"
    heard = ["", "one too three", "", "for five uh six", "seven", ""]
    expected = ["", "One two, three", "", "four. Five six", "seven", ""]
    assert speech._shared_out(text, heard) == expected
    digits = list(map(str, np.random.default_rng(0).integers(10, size=300)))
    parts = speech._shared_out(
        " ".join(digits), [" ".join(digits[50:150]), " ".join(digits[150:-9])]
    )
    assert [len(part.split()) for part in parts] == [150, 150]


def test_a_transcript_that_whisper_ran_away_with_costs_only_the_text(folder, encoders, monkeypatch):
    def loop(self, sound, text):
        raise speech.Unalignable("too many")

    monkeypatch.setattr(worker.Worker, "speech", loop)
    models = {name: encoders[name] for name in ("text", "speech")}
    done = extract(folder, labels="id,text\na,\nb,good", **models)
    assert (done.ids, list(done.shapes), done.left_out[0].reason) == (
        ["a"],
        ["audio"],
        "text_too_long",
    )
    assert "a: Whisper wrote more words" in done.notes[0]


def test_whisper_times_real_words_also_past_its_window(real_data):
    clip = real_data / "grid/clips/pbbj1a"
    whisper = speech.Whisper(locate_model("openai/whisper-tiny"), "en", CPU)
    lines = [line.split() for line in clip.with_suffix(".align").read_text().splitlines()[1:-1]]
    truth = np.array([line[:2] for line in lines], float) / 25_000
    sound = read_sound(clip.with_suffix(".mp4"), RATE)
    late = np.concatenate([np.zeros(31 * RATE, "f4"), sound])
    text, times = whisper(late, " ".join(line[2] for line in lines))
    assert np.median(np.abs(times - 31 - truth)) < 0.1
    text, times = whisper(sound)
    assert "blue" in text.lower()
    assert times[1] == pytest.approx(truth[1], abs=0.15)
    assert whisper(np.random.default_rng(0).normal(0, 0.01, RATE).astype("f4"))[0] == ""
