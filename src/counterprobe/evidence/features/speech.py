"""Words and their times, from Whisper (Radford et al. 2023).

Some of Whisper's cross-attention heads follow the sound as it writes. A transcript, given or
recognised, is fed to the decoder, and each token gets the stretch that those heads attend to.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from difflib import SequenceMatcher
from itertools import pairwise
from string import punctuation
from typing import Any

import numpy as np
import torch
from scipy.ndimage import median_filter, uniform_filter1d

from counterprobe.arrays import Floats, Integers
from counterprobe.errors import InputError
from counterprobe.evidence.data.transcript import word_ranges
from counterprobe.evidence.features.settings import SOUND_RATE
from counterprobe.inputs.audio import Undecodable
from counterprobe.models.hub import ModelSource
from counterprobe.models.pretrained import load_model, load_processor, quietly

# Samples in one of the encoder's rows, and in the most that it hears at once.
_HOP = 320
_WINDOW, _SHORTEST_WINDOW = 30 * SOUND_RATE, 4 * SOUND_RATE
# Whisper's own thresholds and smoothing.
_NO_SPEECH, _UNSURE = 0.6, -1
_SMOOTHED_ROWS = 7
# Bengali takes 24. More than this is one of the loops into which Whisper can fall.
_TOKENS_PER_SECOND = 40
_PAUSE_ROWS = 10
# In decibels: how far a pause lies below speech, and a breath or a click below its word.
_QUIET, _STRAY = 25, 10


class Unalignable(Undecodable):
    """The transcript cannot be that of the recording."""

    reason = "text_too_long"


def language_code(language: str | None) -> str | None:
    """`English`, `en-GB` and `EN` are all `en`."""
    from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

    if language is None or (typed := language.strip().lower()) == "auto":
        return None
    code = TO_LANGUAGE_CODE.get(typed, typed.replace("_", "-").partition("-")[0])
    if code not in LANGUAGES:
        raise InputError(f"Whisper knows no language {language!r}. Give a code, such as en or zh.")
    return code


class Whisper:
    def __init__(self, source: ModelSource, language: str | None, device: torch.device) -> None:
        from transformers import WhisperForConditionalGeneration

        self.model = load_model(source, WhisperForConditionalGeneration).to(device)
        processor = load_processor(source, "AutoProcessor")
        self._extractor, self._tokenizer = processor.feature_extractor, processor.tokenizer
        self._languages = getattr(self.model.generation_config, "lang_to_id", None) or {}
        if not getattr(self.model.generation_config, "is_multilingual", bool(self._languages)):
            self._languages = {}
        self._language = language
        if language and f"<|{language}|>" not in (self._languages or ["<|en|>"]):
            raise InputError(f"{source.name} does not know the language {language!r}. Use another.")
        config = self.model.config
        # The prompt takes up to four of the decoder's positions.
        self._room = config.max_target_positions - 4
        late = range(config.decoder_layers // 2, config.decoder_layers)
        stated = getattr(self.model.generation_config, "alignment_heads", None) or ()
        # A distilled model may list the heads of its teacher, which has more layers.
        fit = stated and max(layer for layer, _ in stated) < config.decoder_layers
        heads = range(config.decoder_attention_heads)
        self._heads = stated if fit else [(layer, head) for layer in late for head in heads]

    @torch.inference_mode()
    def __call__(
        self, sound: Floats, text: str = "", notes: list[str] | None = None
    ) -> tuple[str, Floats]:
        """The transcript, and the start and end in seconds of each of its `word_ranges`."""
        loudness, seconds = _loudness(sound), len(sound) / SOUND_RATE
        # Each token needs a row. The first test spares a huge text the tokenizer.
        most = len(loudness)
        if len(text) > 10 * most or (count := sum(map(len, self._words(text)))) > most:
            raise _too_many_words(text, seconds)
        if text and count <= self._room and len(sound) <= _WINDOW:
            windows, pieces = [_Window(self, sound, 0)], [text]
        else:
            # In some scripts 30 s do not fit in the decoder. Half is spared for uneven speech.
            longest = min(_WINDOW, len(sound) * self._room // max(2 * count, 1))
            windows = list(self._heard(sound, loudness, 0, len(sound), longest))
            pieces = [window.text if window.ended else "" for window in windows]
            if text:
                pieces = _shared_out(text, [window.text for window in windows])
            elif notes is not None and (lost := sum(w.seconds for w in windows if not w.ended)):
                notes.append(
                    f"Whisper wrote more words than {lost:.1f} s can hold, so they have none."
                )
        times = [np.empty((0, 2))]
        for window, piece in zip(windows, pieces, strict=True):
            if piece:
                rows = window.align(self._words(piece), piece) + window.start // _HOP
                times.append(_without_pauses(rows, loudness) * _HOP / SOUND_RATE)
        return text or " ".join(filter(None, pieces)), np.minimum(np.concatenate(times), seconds)

    def _heard(
        self, sound: Floats, loudness: Floats, start: int, end: int, longest: int
    ) -> Iterator["_Window"]:
        """Transcribed windows. One that fills the decoder is heard again in shorter ones."""
        for first, last in pairwise(_cuts(start, end, loudness, max(longest, _SHORTEST_WINDOW))):
            window = _Window(self, sound[first:last], first)
            window.transcribe()
            is_full = not window.ended and window.seconds * _TOKENS_PER_SECOND > self._room
            if is_full and last - first > _SHORTEST_WINDOW:
                yield from self._heard(sound, loudness, first, last, (last - first) * 3 // 5)
            else:
                yield window

    def _words(self, text: str) -> list[list[int]]:
        """Each word's tokens. Whisper writes a word with the space before it."""
        text = f" {text}"
        spaced = [
            f" {text[a:b]}" if text[a - 1].isspace() else text[a:b] for a, b in word_ranges(text)
        ]
        options = {"add_special_tokens": False, "split_special_tokens": True}
        return self._tokenizer(spaced, **options).input_ids if spaced else []


def _too_many_words(text: str, seconds: float) -> Unalignable:
    return Unalignable(
        f"Its text has {len(text):,} characters for {seconds:.1f} s of sound, more than anyone can "
        "say. Check that the text is this recording's."
    )


class _Window:
    """Up to 30 seconds of sound, encoded once for recognition and alignment alike."""

    def __init__(self, whisper: Whisper, sound: Floats, start: int) -> None:
        self.start, self.seconds, self._room = start, len(sound) / SOUND_RATE, whisper._room
        self.text, self.ended = "", True
        self._model, self._tokenizer = whisper.model, whisper._tokenizer
        self._heads, self._rows = whisper._heads, max(len(sound) // _HOP, 1)
        mel = whisper._extractor(sound, sampling_rate=SOUND_RATE, return_tensors="pt")
        self._encoded = self._model.model.encoder(mel.input_features.to(self._model.device))
        token = self._tokenizer.convert_tokens_to_ids
        first, untimed = token("<|startoftranscript|>"), token("<|notimestamps|>")
        # After the first token Whisper says which language it hears, or that it hears no speech.
        chances = self._model(**self._given([first]), use_cache=False).logits[0, 0].softmax(-1)
        self._may_be_silent = bool(chances[untimed - 1] > _NO_SPEECH)
        self._prompt, self._task = [first, untimed], {}
        if languages := whisper._languages:
            heard = list(languages)[int(chances[list(languages.values())].argmax())]
            language = f"<|{whisper._language}|>" if whisper._language else heard
            self._prompt[1:1] = [languages[language], token("<|transcribe|>")]
            self._task = {"language": language, "task": "transcribe"}

    def transcribe(self) -> None:
        """Set `text`, and whether Whisper `ended` it before it ran out of tokens."""
        most = min(8 + round(_TOKENS_PER_SECOND * self.seconds), self._rows, self._room)
        with quietly():
            output = self._model.generate(
                encoder_outputs=self._encoded,
                max_new_tokens=most,
                force_unique_generate_call=True,
                return_timestamps=False,
                return_dict_in_generate=True,
                output_scores=True,
                **self._task,
            )
            tokens = output.sequences[0, -len(output.scores) :]
            text = self._tokenizer.decode(tokens, skip_special_tokens=True).strip()
        sureness = torch.cat(output.scores).log_softmax(-1).gather(1, tokens[:, None]).mean()
        # Quiet speech passes for none, unless the words are heard clearly.
        if not (self._may_be_silent and sureness < _UNSURE):
            self.text = text if any(map(str.isalnum, text)) else ""
            self.ended = bool(tokens[-1] == self._tokenizer.eos_token_id)

    def align(self, words: Sequence[Sequence[int]], text: str) -> Integers:
        """Each word's first row, and the row after its last."""
        tokens = [token for word in words for token in word]
        if len(tokens) > min(self._room, self._rows):
            raise _too_many_words(text, self.seconds)
        attention = self._attention([*self._prompt, *tokens])
        # A token is heard where the one before it attends, and silence lies before and after.
        lead = attention[: len(self._prompt) - 1].max(axis=0, keepdims=True)
        starts = monotonic_starts(np.concatenate([lead, attention[len(self._prompt) - 1 :]]))[1:]
        first = np.cumsum([0, *map(len, words)])[:-1]
        spoken = [self._spoken(word) for word in words]
        return np.stack([starts[first], starts[first + spoken]], axis=1)

    def _spoken(self, word: Sequence[int]) -> int:
        """How many tokens come before a word's closing punctuation, which takes the pause."""
        tokens = self._tokenizer.convert_ids_to_tokens(list(word))
        return max((n for n, token in enumerate(tokens, 1) if token.strip(punctuation)), default=1)

    def _given(self, tokens: Sequence[int]) -> dict[str, Any]:
        ids = torch.tensor([tokens], device=self._model.device)
        return {"encoder_outputs": self._encoded, "decoder_input_ids": ids}

    def _attention(self, tokens: Sequence[int]) -> Floats:
        """Tokens × rows. The weights are computed anew, since fast kernels never form them."""
        layers, seen = self._model.model.decoder.layers, dict[torch.nn.Module, torch.Tensor]()
        with ExitStack() as stack:
            for layer in {layer for layer, _ in self._heads}:
                for part in (layers[layer].encoder_attn.q_proj, layers[layer].encoder_attn.k_proj):
                    hook = part.register_forward_hook(lambda part, _, out: seen.update({part: out}))
                    stack.enter_context(hook)
            self._model.model(**self._given(tokens), use_cache=False)
        weights = []
        for layer, head in self._heads:
            own = layers[layer].encoder_attn
            part = slice(head * own.head_dim, (head + 1) * own.head_dim)
            queries, keys = seen[own.q_proj][0, :, part], seen[own.k_proj][0, : self._rows, part]
            weights.append((queries @ keys.T * own.head_dim**-0.5).softmax(-1))
        stacked = torch.stack(weights).cpu().double().numpy()
        spread = np.maximum(stacked.std(axis=1, keepdims=True), 1e-30)
        scores = (stacked - stacked.mean(axis=1, keepdims=True)) / spread
        return median_filter(scores, (1, 1, _SMOOTHED_ROWS), mode="mirror").mean(axis=0)


def monotonic_starts(scores: Floats) -> Integers:
    """Where each token starts, if the tokens share out the rows in order for the highest sum.

    `scores` is tokens × rows. The first and the last token may go without rows, and every other
    gets at least one.
    """
    count, rows = scores.shape
    sums = np.concatenate([np.zeros((count, 1)), scores.cumsum(axis=1)], axis=1)
    # gains[i][k]: the best sum of the tokens before i if they end at row k, less token i's up to k.
    gains, best = [], sums[0]
    for own in sums[1:]:
        gains.append(best - own)
        best = own + np.concatenate([[-np.inf], np.maximum.accumulate(gains[-1])[:-1]])
    starts, before = np.zeros(count, int), rows + 1
    for token in range(count - 1, 0, -1):
        before = starts[token] = gains[token - 1][:before].argmax()
    return starts


def _loudness(sound: Floats) -> Floats:
    """Of each row, in decibels."""
    rows = np.pad(sound, (0, -len(sound) % _HOP)).reshape(-1, _HOP)
    return 10 * np.log10(rows.var(axis=1) + 1e-10)


def _cuts(start: int, end: int, loudness: Floats, longest: int) -> list[int]:
    """Windows end at the quietest moment of their last third, so that no word is cut."""
    smooth, cuts = uniform_filter1d(loudness, _PAUSE_ROWS), [start]
    while end - cuts[-1] > longest:
        first = (cuts[-1] + 2 * longest // 3) // _HOP
        last = min(cuts[-1] + longest, end - SOUND_RATE) // _HOP
        cuts.append(_HOP * (first + int(smooth[first:last].argmin())))
    return [*cuts, end]


def _without_pauses(words: Integers, loudness: Floats) -> Integers:
    """Attention gives a pause to the word beside it. Take off what is far quieter than speech.

    A faint sound inside the pause, such as a breath, goes with it.
    """
    speech = np.percentile(loudness[words[0, 0] : words[-1, 1]], 90)
    trimmed = words.copy()
    for index, (start, end) in enumerate(words):
        own = loudness[start:end]
        if len(rows := np.flatnonzero(own > speech - _QUIET)):
            sounds = np.split(rows, np.flatnonzero(np.diff(rows) > _PAUSE_ROWS) + 1)
            rows = np.concatenate([s for s in sounds if own[s].max() >= own.max() - _STRAY])
            if rows[0] >= _PAUSE_ROWS:
                trimmed[index, 0] += rows[0]
            if end - start - rows[-1] > _PAUSE_ROWS:
                trimmed[index, 1] = start + rows[-1] + 1
    return trimmed


def _shared_out(text: str, heard: Sequence[str]) -> list[str]:
    """The part of a given text that belongs to each window, going by what was heard there."""

    def plain(line: str) -> list[str]:
        return ["".join(filter(str.isalnum, line[a:b])).casefold() for a, b in word_ranges(line)]

    given, parts = plain(text), [plain(line) for line in heard]
    recognised = [word for part in parts for word in part]
    if not recognised:
        raise Unalignable("No speech was heard, so its text cannot be timed. Check the sound.")
    # Its junk is any common word, and in a list of digits or commands all of them are.
    changes = SequenceMatcher(None, recognised, given, autojunk=False).get_opcodes()
    matched = np.array([(0, 0), *((end, own_end) for _, _, end, _, own_end in changes)])
    ends = np.cumsum([len(part) for part in parts])
    counts = np.interp(ends, *matched.T).round().astype(int)
    counts[ends == 0], counts[ends == ends[-1]] = 0, len(given)
    starts = [*word_ranges(text)[:, 0], len(text)]
    return [text[starts[a] : starts[b]].strip() for a, b in pairwise([0, *counts])]
