"""`counterprobe features` on GRID's clips, and memory as a data set grows.

    python benchmarks/evidence_recordings.py speed DATA FOLDER
    python benchmarks/evidence_recordings.py words DATA FOLDER
    python benchmarks/evidence_recordings.py memory FOLDER

DATA holds grid/clips. `words` reads the FOLDER/heard.npz that `speed` wrote, or makes it.
"""

import multiprocessing
import re
import sys
import time
import wave
from concurrent.futures import ProcessPoolExecutor
from difflib import SequenceMatcher
from pathlib import Path
from unittest.mock import patch

import av
import numpy as np
import torch

import counterprobe
from counterprobe.evidence import Evidence, Features, extract_features, read_dataset
from counterprobe.evidence.features.worker import Worker
from counterprobe.inputs.video import Video, spaced_frames

RATE = 16_000
COUNTS = (10, 100)
# GRID's alignments count in these.
TICKS_PER_SECOND = 25_000
DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


class EncodersAlone:
    """transformers' own calls on input that is decoded and prepared outside the clock.

    Whisper is told the language and only transcribes, so it neither detects nor aligns.
    """

    def __init__(self):
        import transformers as hf

        start = time.process_time()
        self.whisper = hf.WhisperForConditionalGeneration.from_pretrained(Features.speech)
        self.bert = hf.AutoModel.from_pretrained(Features.text)
        self.wav2vec = hf.AutoModel.from_pretrained(Features.audio)
        self.dino = hf.AutoModel.from_pretrained(Features.vision)
        self.speech = hf.AutoProcessor.from_pretrained(Features.speech)
        self.tokenizer = hf.AutoTokenizer.from_pretrained(Features.text)
        self.sound = hf.AutoFeatureExtractor.from_pretrained(Features.audio)
        self.pixels = hf.AutoImageProcessor.from_pretrained(Features.vision)
        self.loading, self.encoding = time.process_time() - start, 0.0

    @torch.inference_mode()
    def encode(self, path):
        video, options = Video.at(path), {"sampling_rate": RATE, "return_tensors": "pt"}
        sound, frames = video.sound(RATE), video.frames(Features.frame_rate)
        mel, samples = self.speech(sound, **options), self.sound(sound, **options)
        pixels = self.pixels([image for image, *_ in frames], return_tensors="pt")
        start = time.process_time()
        tokens = self.whisper.generate(mel.input_features, language="en")
        text = self.speech.decode(tokens[0], skip_special_tokens=True)
        self.bert(**self.tokenizer(text, return_tensors="pt"))
        self.wav2vec(samples.input_values)
        self.dino(**pixels)
        self.encoding += time.process_time() - start


def speed(data, folder):
    """The encoders alone take each clip just before `features` does."""
    (folder / "heard.npz").unlink(missing_ok=True)
    alone, encode, theirs = EncodersAlone(), Worker.encode, [0.0]

    def in_turn(worker, path, text):
        start = time.process_time()
        alone.encode(path)
        theirs[0] += time.process_time() - start
        return encode(worker, path, text)

    start = time.process_time()
    with patch.object(Worker, "encode", in_turn):
        done = extract_features(Features(data / "grid/clips"), folder / "heard.npz")
    ours = time.process_time() - start - theirs[0]
    print(f"{len(done.ids)} clips, CPU seconds. features, from its call to the file: {ours:.1f}")
    print(f"Encoders alone: {alone.encoding:.1f}, and {alone.loading:.1f} to load them")
    print(f"Ratio: {ours / alone.encoding:.2f} to the passes alone")


def alignment(path):
    lines = [line.split() for line in path.read_text().splitlines()]
    spoken = [line for line in lines if line[2] not in ("sil", "sp")]
    times = np.array([line[:2] for line in spoken], float) / TICKS_PER_SECOND
    return [line[2] for line in spoken], times


def plain(word):
    word = re.sub(r"\W", "", word.lower())
    return DIGITS[int(word)] if len(word) == 1 and word.isdigit() else word


def words(data, folder):
    clips = data / "grid/clips"
    truth = {path.stem: alignment(path) for path in sorted(clips.glob("*.align"))}
    lines = [f"{name},{' '.join(spoken)}" for name, (spoken, _) in truth.items()]
    (folder / "given.csv").write_text("\n".join(["id,text", *lines]))
    given = Features(clips, labels=folder / "given.csv", audio="none", vision="none")
    for name, settings in (("heard", Features(clips)), ("given", given)):
        found, true = [], []
        for sample in read_dataset(extract_features(settings, folder / f"{name}.npz").path).samples:
            spoken, times = truth[sample.id]
            matcher = SequenceMatcher(None, [plain(word) for word in sample.words], spoken)
            for ours, theirs, count in matcher.get_matching_blocks():
                found += list(sample.word_times[ours : ours + count])
                true += list(times[theirs : theirs + count])
        found, true = np.array(found), np.array(true)
        errors, middles = 1000 * np.abs(found - true), found.mean(axis=1)
        inside = (true[:, 0] <= middles) & (middles <= true[:, 1])
        start, end = np.median(errors, axis=0)
        print(
            f"{name}: {len(errors)} of {sum(len(spoken) for spoken, _ in truth.values())} words. "
            f"Median error {np.median(errors):.0f} ms (start {start:.0f}, end {end:.0f}), 90th "
            f"percentile {np.percentile(errors, 90):.0f} ms. Middle in the word: {inside.sum()}"
        )


def peak():
    """On Linux, with the pages of mapped files. `getrusage` would include the parent's peak."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def write_arrays(path, count):
    rng = np.random.default_rng(0)
    arrays = {name: rng.random((count, 4, 1 << 16), "f4") for name in ("text", "audio")}
    np.savez(path, labels=rng.integers(2, size=count), **arrays)


def predict(text, audio):
    return (text[..., :2] + audio[..., :2]).sum(dim=1)


def explain(folder, count):
    path = folder / f"arrays-{count}.npz"
    counterprobe.run(Evidence(path, predict, controls=2), path.with_suffix(""), progress=False)
    return path


def encode(folder, count):
    (clips := folder / f"clips-{count}").mkdir()
    for index in range(count):
        with wave.open(str(clips / f"{index}.wav"), "wb") as file:
            file.setparams((1, 2, RATE, 0, "NONE", ""))
            file.writeframes(np.random.default_rng(index).bytes(2 * 30 * RATE))
    settings = Features(clips, text="none", audio="log-mel", vision="none")
    return extract_features(settings, clips.with_suffix(".npz"), progress=False).path


def frames(folder, count):
    """Eight frames of a generated clip of `count` seconds."""
    with av.open(str(path := folder / f"clip-{count}.mp4"), "w") as file:
        stream = file.add_stream("mpeg4", 25, width=320, height=240)
        for number in range(25 * count):
            pixels = np.full((240, 320, 3), number % 256, np.uint8)
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        file.mux(stream.encode())
    spaced_frames(path, 8)
    return path


def peaks(step, folder):
    for count in COUNTS:
        size = step(folder, count).stat().st_size / 2**20
        print(
            f"{step.__name__}, {count} samples, {size:.0f} MiB: peak {peak():.0f} MiB", flush=True
        )


def memory(folder):
    """Each step has a process of its own, which takes the small data set and then the large."""
    for count in COUNTS:
        write_arrays(folder / f"arrays-{count}.npz", count)
    for step in (explain, encode, frames):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(peaks, step, folder).result()


if __name__ == "__main__":
    torch.set_num_threads(1)
    paths = [Path(argument) for argument in sys.argv[2:]]
    paths[-1].mkdir(parents=True, exist_ok=True)
    {"speed": speed, "words": words, "memory": memory}[sys.argv[1]](*paths)
