import itertools
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as hf
from transformers import audio_utils

from counterprobe import InputError, RunError
from counterprobe.evidence import Features, extract_features, read_dataset
from counterprobe.evidence.data.raw import read_raw
from counterprobe.evidence.data.transcript import read_transcript
from counterprobe.evidence.data.video import find_video
from counterprobe.evidence.features import encoders as rows
from counterprobe.evidence.features import speech, worker
from counterprobe.inputs.audio import read_sound
from counterprobe.inputs.video import Video
from counterprobe.models.hub import locate_model
from tests.evidence.recordings import RATE, beep, record, tiny_whisper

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


def test_a_linked_folder_is_read_once(folder):
    record(folder / "elsewhere/d.wav", beep(0, 0.1, seconds=0.2))
    (folder / "clips/more").symlink_to(folder / "elsewhere")
    (folder / "elsewhere/back").symlink_to(folder / "clips")
    ids = [sample.id for sample in read_raw(folder / "clips", "audio", None).samples]
    assert ids == ["a", "b", "c", "more/d"]


def test_mmsas_table_opens_as_published(tmp_path):
    lines = ["video_id,clip_id,text,label,label_T,annotation,mode"]
    for video, clip, label, mode in [
        ("v", "01", -1, "train"),
        ("v", "02", 2, "train"),
        ("w", "01", 0, "test"),
    ]:
        record(tmp_path / f"clips/{video}/{clip}.wav", beep(0, 0.1, seconds=0.2))
        lines.append(f"{video},{clip},a,{label},0,{'Negative' if label < 0 else 'Positive'},{mode}")
    done = extract(tmp_path, labels="\n".join(lines))
    assert "layout mmsa-table, in 2 clusters by video_id" in str(done)
    found = [
        (s.id, s.cluster, s.intensity, s.label, s.split) for s in read_dataset(done.path).samples
    ]
    assert found == [
        ("v$_$01", "v", -1, 0, "train"),
        ("v$_$02", "v", 2, 1, "train"),
        ("w$_$01", "w", 0, 1, "test"),
    ]


MELD = """Sr No.,Utterance,Speaker,Emotion,Sentiment,Dialogue_ID,Utterance_ID
1,good,Ann,joy,positive,0,0
2,bad,Ann,anger,negative,0,1
3,a film,Bo,fear,negative,1,0
"""


def test_meld_opens_as_published_and_says_which_labels_it_took(tmp_path):
    for name in ("dia0_utt0", "dia0_utt1", "dia1_utt0"):
        record(tmp_path / f"clips/{name}.wav", beep(0, 0.1, seconds=0.2))
    done = extract(tmp_path, labels=MELD)
    assert "give --column label=sentiment" in str(done)
    assert read_dataset(done.path).class_names == ("anger", "fear", "joy")
    other = read_dataset(done.path, columns={"label": "Sentiment"})
    assert [(s.label, s.cluster) for s in other.samples] == [(1, "0"), (0, "0"), (0, "1")]
    for classes, count in [(["joy", "anger"], 3), (["NEGATIVE", "POSITIVE"], 2)]:
        data = read_raw(tmp_path / "labels.csv", "text", None, classes=classes)
        assert (data.layout, len(data.class_names)) == ("meld", count)
        assert data.samples[2].transcript == "a film"
    with pytest.raises(InputError, match="sentiment and emotion could each be the label"):
        extract(tmp_path, labels=MELD, layout="table", columns={"id": "Sr No."})


def test_columns_of_a_table_are_named_also_inside_a_field(folder):
    line = '{{"clip": {{"name": "{}"}}, "y": [{}], "room": "{}", "duration": "1:00"}}'
    lines = "\n".join(line.format(*row) for row in [("a", 1, "r"), ("b", 2, "r"), ("c", 3, "s")])
    columns = ["file=clip.name", "label=y.0", "cluster=room"]
    data = read_dataset(extract(folder, labels=lines, columns=columns).path)
    assert [(s.label, s.cluster) for s in data.samples] == [(0, "r"), (1, "r"), (2, "s")]
    assert (data.class_names, data.classes_sorted) == (("1", "2", "3"), False)


def test_rs_na_is_no_speaker_and_no_absolute_path_is_stored(folder, encoders):
    lines = [
        f"{folder}/clips/{name}.wav,{who}"
        for name, who in zip("abcd", ["NA", "x", "y", "NA"], strict=True)
    ]
    done = extract(folder, labels="\n".join(["path,speaker", *lines]), audio=encoders["audio"])
    assert [s.cluster for s in read_dataset(done.path).samples] == ["", "x", "y"]
    assert done.left_out[0].place == "d.wav"
    stored = str(
        [array.tolist() for array in np.load(done.path).values() if array.dtype.kind == "U"]
    )
    assert str(folder.parent) not in stored


def test_a_recording_that_changes_while_it_is_encoded_is_no_result(folder, monkeypatch):
    fresh, encode = extract(folder, "fresh.npz").path.read_bytes(), worker.Worker.encode

    def tampering(self, path, text):
        original = path.read_bytes()
        record(path, beep(0.5, 0.6))
        arrays = encode(self, path, text)
        path.write_bytes(original)
        return arrays

    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"a\.wav has changed"):
        patch.setattr(worker.Worker, "encode", tampering)
        extract(folder)
    assert extract(folder).path.read_bytes() == fresh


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


class Scripted:
    """A `generate` that writes `rate` tokens a second, each with the log-probability `sure`."""

    def __init__(self, whisper, monkeypatch, rate, sure=0.0, no_speech=False):
        self.token, self.end = whisper._words("a")[0][0], whisper._tokenizer.eos_token_id
        self.rate, self.sure, start = rate, sure, speech._Window.__init__

        def noting(window, *arguments):
            start(window, *arguments)
            self.seconds, window._may_be_silent = window.seconds, no_speech

        monkeypatch.setattr(speech._Window, "__init__", noting)
        monkeypatch.setattr(whisper.model, "generate", self)

    def __call__(self, max_new_tokens, **_):
        tokens = torch.tensor([*[self.token] * int(self.rate * self.seconds), self.end])
        tokens = tokens[:max_new_tokens]
        chances = torch.full((len(tokens), self.end + 1), (1 - np.exp(self.sure)) / self.end)
        chances[torch.arange(len(tokens)), tokens] = float(np.exp(self.sure))
        return SimpleNamespace(sequences=tokens[None], scores=chances.log().split(1))


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return speech.Whisper(locate_model(tiny_whisper(tmp_path_factory.mktemp("whisper"))), None, CPU)


@pytest.mark.parametrize(
    ("no_speech", "sure", "words"), [(True, -0.9, 4), (True, -1.1, 0), (False, -1.1, 4)]
)
def test_a_window_is_dropped_only_if_whisper_is_unsure_too(
    whisper, monkeypatch, no_speech, sure, words
):
    Scripted(whisper, monkeypatch, 2, sure, no_speech)
    assert len(whisper(beep(0, 2))[1]) == words


def test_a_script_of_many_tokens_is_neither_cut_nor_refused(whisper, monkeypatch):
    Scripted(whisper, monkeypatch, 24)
    sound = beep(0, 28, seconds=28)
    assert len(whisper(sound)[1]) == pytest.approx(24 * 28, abs=2)
    times = whisper(sound, "a " * 24 * 28)[1]
    assert len(times) == 24 * 28
    assert (np.diff(times[:, 0]) >= 0).all()
    with pytest.raises(speech.Unalignable, match="more than anyone can say"):
        whisper(sound, "a " * 10**6)


def test_a_loop_of_whispers_gives_no_words_but_a_note(whisper, monkeypatch):
    Scripted(whisper, monkeypatch, 1000)
    notes = []
    assert whisper(beep(0, 2), "", notes)[0] == ""
    assert "more words than 2.0 s can hold" in notes[0]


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
