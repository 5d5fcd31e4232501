"""A text or audio classifier from the Hub as a predictor, with the data that it is given.

A bin is a word or a slice of time. It is hidden in the input itself, which is then encoded again:
a word is deleted, and a slice is silenced. So a sample's rows hold no features, only the number of
its text or recording.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import compress, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from counterprobe.arrays import Bools, Floats
from counterprobe.errors import InputError
from counterprobe.evidence.data.layouts import some
from counterprobe.evidence.data.raw import in_classes_of_model, read_raw
from counterprobe.evidence.data.samples import Dataset, Sample, Stream
from counterprobe.evidence.data.transcript import word_ranges
from counterprobe.evidence.method.selection import in_split
from counterprobe.evidence.model.checkpoint import DESCRIPTION
from counterprobe.evidence.model.predictor import split_reference
from counterprobe.evidence.settings import MOST_BINS, Evidence
from counterprobe.inputs.audio import TooLong, read_sound
from counterprobe.inputs.digests import content_digest, object_digest
from counterprobe.models.devices import resolve_device
from counterprobe.models.hub import ModelSource, locate_model
from counterprobe.models.pretrained import load_model, load_processor, most_tokens, quietly

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?(@.+)?")
_SLICE_SECONDS = 0.1
_MOST_SLICES = 50
# For a model that states no limit. Attention's memory grows with the square of the length.
_LONGEST_SOUND = 120
_MOST_CHARACTERS = 100 * MOST_BINS
_TOKENS_AT_ONCE = 4096
_SECONDS_AT_ONCE = 30


@dataclass(frozen=True)
class Classification:
    """A study of a Hub classifier, in the terms of any other predictor."""

    study: Evidence
    data: Dataset
    """With the samples of all splits."""
    data_digest: str
    recordings: Sequence[Path | None]
    """For each sample to explain, the file that is read while it is."""


def classifier_source(predictor: object) -> ModelSource | None:
    """`None` unless the predictor is a Hub name, or the folder of a transformers model."""
    if not isinstance(predictor, str | Path) or split_reference(predictor):
        return None
    path = Path(predictor).expanduser()
    if (path / "config.json").is_file() and not (path / DESCRIPTION).is_file():
        return locate_model(path)
    if isinstance(predictor, Path) or path.exists() or not _HUB_NAME.fullmatch(predictor):
        return None
    try:
        return locate_model(predictor)
    except InputError as error:
        raise InputError(f"{predictor} is not a checkpoint of `train`. {error}") from error


def classification(study: Evidence, source: ModelSource) -> Classification:
    kind = _kind_of(source)
    _require_settings(study, source, kind)
    names, reading = _class_names(source), (study.videos, study.columns, study.layout)
    data, inputs = read_raw(study.data, kind.modality, *reading, names)
    data = in_classes_of_model(data, names, source.name)
    explained = {id(sample) for sample in in_split(data, study.split)[: study.limit]}
    # Texts are cheap to read, and those of other splits show a leak.
    given = {
        n: content
        for n, (sample, content) in enumerate(zip(data.samples, inputs, strict=True))
        if content and (kind is TextClassifier or id(sample) in explained)
    }
    predictor = kind(source, study.device)
    contents = predictor.take(given, study.bins)
    rows = max((len(own.times) for own in contents.values() if not own.fault), default=1)
    samples = [
        _with_stream(sample, kind.modality, contents.get(n), rows)
        for n, sample in enumerate(data.samples)
    ]
    chosen = [n for n, sample in enumerate(data.samples) if id(sample) in explained]
    lost = [samples[n] for n in chosen if samples[n].is_empty]
    if len(lost) == len(explained):
        raise InputError(f"{data.path}: no sample can be used. {lost[0].id}: {lost[0].fault[1]}")
    notes = [*data.notes, *_notes_on(lost)]
    if source.config.get("problem_type") == "multi_label_classification":
        notes.append(
            f"{source.name} judges each class on its own, but is read here as choosing one. Its "
            "highest logit is explained. The confidences and probabilities are a softmax over the "
            "classes, and not the model's own."
        )
    digests = [content.digest for content in contents.values()]
    # Not the file's bytes, since the recordings lie outside it.
    described = [(s.id, s.cluster, s.split, s.label, s.intensity, s.transcript) for s in samples]
    return Classification(
        replace(study, predictor=predictor, bins=None),
        replace(data, samples=samples, dimensions={kind.modality: 1}, notes=notes),
        object_digest([described, digests]),
        [inputs[n] if kind is SoundClassifier else None for n in chosen],
    )


def _kind_of(source: ModelSource) -> "type[TextClassifier | SoundClassifier]":
    from transformers.models.auto import modeling_auto as auto

    stated = source.config.get("architectures") or ["none"]
    if set(stated) & set(auto.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES.values()):
        return SoundClassifier
    if stated[0].endswith("ForSequenceClassification"):
        return TextClassifier
    raise InputError(
        f"{source.name} is not a text or audio classifier: its architecture is {stated[0]}. Name "
        "a model that was fine-tuned for text-classification or audio-classification. To use an "
        "encoder, make features with `counterprobe features`, and `train` on them."
    )


def _require_settings(study: Evidence, source: ModelSource, kind: Any) -> None:
    unfit = {
        "--fill": study.fill == "donor",
        "--scale": study.scale,
        "--bins": study.bins is not None and kind is TextClassifier,
        "--modalities": tuple(study.modalities or [kind.modality]) != (kind.modality,),
    }
    if flags := [flag for flag, given in unfit.items() if given]:
        raise InputError(
            f"{source.name} takes the {kind.modality} itself, in which words are deleted or "
            f"slices silenced, so {flags[0]} does not apply. Leave it out."
        )


def _class_names(source: ModelSource) -> list[str]:
    """Empty for a model with one output, which is taken as an intensity."""
    stated = source.config.get("id2label") or {}
    count = len(stated) or source.config.get("num_labels", 2)
    return [str(stated.get(str(n), f"LABEL_{n}")) for n in range(count)] if count > 1 else []


@dataclass(frozen=True)
class _Content:
    """One text or recording, as the classifier has taken it."""

    digest: str = ""
    number: int = 0
    """From 1, and equal for copies."""
    times: Any = ()
    """One entry for each bin: in a recording its start and end."""
    fault: tuple[str, str] | None = None


def _with_stream(sample: Sample, name: str, content: _Content | None, rows: int) -> Sample:
    content = content or _Content(fault=sample.fault)
    count, times = len(content.times), None
    if isinstance(content.times, np.ndarray):
        times = np.pad(content.times, ((0, rows - count), (0, 0)), mode="edge")
    values = np.broadcast_to(np.float32(content.number), (rows, 1))
    stream = Stream(values, np.arange(rows) < count, 0, count, times)
    return replace(sample, streams={name: stream}, fault=content.fault or sample.fault)


def _notes_on(lost: Sequence[Sample]) -> Iterator[str]:
    by_reason = defaultdict(list)
    for sample in lost:
        by_reason[sample.fault[0]].append(sample)
    for reason, samples in by_reason.items():
        ids = some([repr(sample.id) for sample in samples])
        yield f"Left out as {reason}: {ids}. For {samples[0].id!r}: {samples[0].fault[1]}"


class _Classifier(nn.Module):
    modality: str
    auto_class: str
    obeys_visible = encodes_again = True

    def __init__(self, source: ModelSource, device: str, inputs: Sequence[Any] = ()) -> None:
        import transformers

        super().__init__()
        self._made_from, self._inputs = (source, device), list(inputs)
        model = load_model(source, getattr(transformers, self.auto_class), whole=True)
        self.model = model.to(resolve_device(device))
        self.eval()

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker loads the weights itself, onto its own device."""
        return type(self), (*self._made_from, self._inputs)

    def forward(self, features: Mapping[str, Tensor], visible: Mapping[str, Tensor]) -> Any:
        numbers = features[self.modality][..., 0].amax(dim=1).round().clamp(1, len(self._inputs))
        masks = visible[self.modality].cpu().numpy()
        inputs = [self._inputs[int(number) - 1] for number in numbers.tolist()]
        outputs = self._outputs(inputs, masks)
        return {"logits": outputs} if outputs.shape[1] > 1 else {"intensity": outputs[:, 0]}

    def _outputs(self, inputs: Sequence[Any], masks: Bools) -> Tensor:
        raise NotImplementedError

    def _by_length(self, lengths: Sequence[int], most: int, run: Any) -> Tensor:
        """Inputs of one length go together, since padding is wasted and can change an output."""
        alike, outputs = defaultdict(list), dict[int, Tensor]()
        for index, length in enumerate(lengths):
            alike[length].append(index)
        for length, indices in alike.items():
            step = max(most // max(length, 1), 1)
            for batch in (indices[start : start + step] for start in range(0, len(indices), step)):
                given = {key: values.to(self.model.device) for key, values in run(batch).items()}
                outputs |= dict(zip(batch, self.model(**given).logits, strict=True))
        return torch.stack([outputs[index] for index in range(len(lengths))])


class TextClassifier(_Classifier):
    modality, auto_class = "text", "AutoModelForSequenceClassification"

    def __init__(self, source: ModelSource, device: str, inputs: Sequence[Any] = ()) -> None:
        super().__init__(source, device, inputs)
        self._tokenizer = load_processor(source, "AutoTokenizer")
        self._limit = most_tokens(source, self._tokenizer)
        # GPT-2's relatives refuse a batch without a padding token, although none is ever used.
        self._batch = _TOKENS_AT_ONCE if self.model.config.pad_token_id is not None else 1

    def take(self, texts: Mapping[int, str], bins: int | None) -> dict[int, _Content]:
        contents: dict[str, _Content] = {}
        for text in dict.fromkeys(texts.values()):
            if excess := self._excess(text):
                detail = f"The text has {excess}. Shorten it, or split it into several."
                contents[text] = _Content(text, fault=("too_long", detail))
            else:
                self._inputs.append(text)
                contents[text] = _Content(text, len(self._inputs), range(len(word_ranges(text))))
        return {index: contents[text] for index, text in texts.items()}

    def _excess(self, text: str) -> str:
        if len(text) > _MOST_CHARACTERS:
            return f"{len(text):,} characters, past the limit of {_MOST_CHARACTERS:,}"
        with quietly():
            tokens, words = len(self._tokenizer(text).input_ids), len(word_ranges(text))
        if tokens > self._limit:
            return f"{tokens:,} tokens, past the model's limit of {self._limit:,}"
        return f"{words:,} words, past the limit of {MOST_BINS:,}" * (words > MOST_BINS)

    def _outputs(self, inputs: Sequence[Any], masks: Bools) -> Tensor:
        shown = [without_words(text, mask) for text, mask in zip(inputs, masks, strict=True)]
        distinct = {text: index for index, text in enumerate(dict.fromkeys(shown))}
        # A tokenizer that adds no tokens of its own would leave the model with nothing.
        blank = "" if self._tokenizer("").input_ids else self._tokenizer.eos_token or " "
        encoded = self._tokenizer([text or blank for text in distinct])

        def run(batch: Sequence[int]) -> dict[str, Tensor]:
            return {key: torch.tensor([rows[n] for n in batch]) for key, rows in encoded.items()}

        outputs = self._by_length([len(ids) for ids in encoded.input_ids], self._batch, run)
        return outputs[[distinct[text] for text in shown]]


def without_words(text: str, shown: Bools) -> str:
    """The text less its hidden words. Each word keeps the space that follows it."""
    starts = [*word_ranges(text)[:, 0], len(text)]
    return "".join(compress((text[a:b] for a, b in pairwise(starts)), shown)).strip()


class SoundClassifier(_Classifier):
    modality, auto_class = "audio", "AutoModelForAudioClassification"

    def __init__(self, source: ModelSource, device: str, inputs: Sequence[Any] = ()) -> None:
        super().__init__(source, device, inputs)
        self._extractor = extractor = load_processor(source, "AutoFeatureExtractor")
        self._rate = extractor.sampling_rate
        # Whisper's and the spectrogram transformer's extractors cut a longer sound in silence.
        self._limit = getattr(extractor, "chunk_length", _LONGEST_SOUND)
        if source.config.get("model_type") == "audio-spectrogram-transformer":
            self._limit = extractor.max_length / 100 + 0.025
        self._sound = lru_cache(16)(partial(read_sound, rate=self._rate, longest=self._limit))

    def take(self, paths: Mapping[int, Path], bins: int | None) -> dict[int, _Content]:
        digests, contents = {index: content_digest(path) for index, path in paths.items()}, {}
        for index, digest in digests.items():
            if digest not in contents:
                contents[digest] = replace(self._content(paths[index], bins), digest=digest)
        return {index: contents[digest] for index, digest in digests.items()}

    def _content(self, path: Path, bins: int | None) -> _Content:
        try:
            seconds = len(self._sound(path)) / self._rate
        except InputError as error:
            reason = "too_long" if isinstance(error, TooLong) else "undecodable"
            return _Content(fault=(reason, str(error)))
        if seconds < _SLICE_SECONDS:
            return _Content(fault=("too_short", f"It lasts less than {_SLICE_SECONDS} s."))
        slices = bins or min(math.ceil(seconds / _SLICE_SECONDS - 0.5), _MOST_SLICES)
        self._inputs.append((path.resolve(), slices))
        edges = np.linspace(0, seconds, slices + 1)
        return _Content("", len(self._inputs), np.stack([edges[:-1], edges[1:]], axis=1))

    def _outputs(self, inputs: Sequence[Any], masks: Bools) -> Tensor:
        def silenced(index: int) -> Floats:
            sound, slices = self._sound(inputs[index][0]), inputs[index][1]
            return sound * masks[index][np.arange(len(sound)) * slices // len(sound)]

        def run(batch: Sequence[int]) -> Any:
            sounds = [silenced(index) for index in batch]
            return self._extractor(sounds, sampling_rate=self._rate, return_tensors="pt")

        lengths = [len(self._sound(path)) for path, _ in inputs]
        return self._by_length(lengths, _SECONDS_AT_ONCE * self._rate, run)
