"""Generated recordings whose content tells the time, and tiny random models to encode them."""

from fractions import Fraction

import av
import numpy as np
import pytest
import torch
import transformers as hf

RATE = 16_000
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "good", "bad", "film", "##s", ",", "好"]


def beep(start, end, seconds=2.0, rate=RATE):
    time = np.arange(round(seconds * rate)) / rate
    return (0.5 * np.sin(2 * np.pi * 1000 * time) * ((time >= start) & (time < end))).astype("f4")


def record(path, sound=None, *, seconds=0, sound_starts=0, rate=RATE, rotation=0):
    """Frame n, of 25 a second, has the brightness 4 n in its upper half."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as file:
        if seconds:
            picture = file.add_stream("libx264", 25, {"qp": "0"}, width=64, height=32)
            if rotation:
                if not hasattr(picture, "set_display_rotation"):
                    pytest.skip("this av reads a rotation, but cannot write one")
                picture.set_display_rotation(rotation)
        if sound is not None:
            track = file.add_stream("pcm_s16le", rate, layout="mono")
        if sound is not None and len(sound):
            frame = av.AudioFrame.from_ndarray((sound[None] * 32767).astype("i2"), "s16", "mono")
            frame.sample_rate, frame.time_base = rate, Fraction(1, rate)
            frame.pts = round(sound_starts * rate)
            file.mux([*track.encode(frame), *track.encode()])
        for number in range(round(25 * seconds)):
            pixels = np.zeros((32, 64, 3), np.uint8)
            pixels[:16] = 4 * number
            file.mux(picture.encode(av.VideoFrame.from_ndarray(pixels)))
        if seconds:
            file.mux(picture.encode())
    return path


def tiny_models(folder):
    """By name, the folders of a text, a sound and an image encoder, and of two classifiers."""
    small = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    small |= {"intermediate_size": 8, "initializer_range": 0.5}
    text = hf.BertConfig(vocab_size=len(WORDS), max_position_embeddings=12, **small)
    sound = hf.Wav2Vec2Config(
        conv_dim=[4] * 7,
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=1,
        classifier_proj_size=4,
        **small,
    )
    text.id2label, sound.id2label = {0: "POSITIVE", 1: "NEGATIVE"}, {0: "early", 1: "late"}
    tokenizer = hf.BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)})
    square = {"height": 28, "width": 28}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        built = {
            "text": (hf.BertModel(text), tokenizer),
            "audio": (hf.Wav2Vec2Model(sound), hf.Wav2Vec2FeatureExtractor()),
            "vision": (
                hf.Dinov2Model(hf.Dinov2Config(image_size=28, **small)),
                hf.BitImageProcessor(size=square, crop_size=square),
            ),
            # Only its config is read where no recording has sound and text.
            "speech": (hf.WhisperConfig(),),
            "text classifier": (hf.BertForSequenceClassification(text), tokenizer),
            "audio classifier": (
                hf.Wav2Vec2ForSequenceClassification(sound),
                hf.Wav2Vec2FeatureExtractor(),
            ),
        }
    for name, parts in built.items():
        for part in parts:
            part.save_pretrained(folder / name)
    return {name: folder / name for name in built}


def tiny_whisper(folder):
    """A random Whisper that knows the one word `a`."""
    marks = ["<|endoftext|>", "<|startoftranscript|>", "<|nospeech|>", "<|notimestamps|>"]
    vocabulary = {token: n for n, token in enumerate(["Ġ", "a", "Ġa", *marks])}
    tokenizer = hf.WhisperTokenizer(vocabulary, [("Ġ", "a")], extra_special_tokens=marks[1:])
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 4}
    config = hf.WhisperConfig(
        vocab_size=len(vocabulary),
        d_model=4,
        **{f"{part}_{name}": n for part in ("encoder", "decoder") for name, n in sizes.items()},
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 3),
        decoder_start_token_id=4,
        begin_suppress_tokens=None,
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        hf.WhisperForConditionalGeneration(config).save_pretrained(folder)
    hf.WhisperProcessor(hf.WhisperFeatureExtractor(), tokenizer).save_pretrained(folder)
    return folder
