"""Put one question to a model, and score its answer under each edit of a look."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from counterprobe.arrays import Floats
from counterprobe.errors import InputError, RunError
from counterprobe.grounding.data.labels import find_label
from counterprobe.grounding.method.answers import Expected, shared_lead_in
from counterprobe.grounding.method.dependence import word_scores
from counterprobe.grounding.method.edits import CLEAN, Ablate, Knockout, Variant, grey
from counterprobe.grounding.method.looking import (
    Measures,
    Pooling,
    alone_on_grey,
    painted_tiles,
    words_of,
)
from counterprobe.grounding.method.matching import said_first
from counterprobe.grounding.method.probes.flow import windows_of
from counterprobe.grounding.method.runner import Reading
from counterprobe.grounding.model.answering import Candidates, Speller
from counterprobe.grounding.model.engine.choice import choose_engine
from counterprobe.grounding.model.engine.passes import Engine, Pass, prompt_length
from counterprobe.grounding.model.engine.plain import PlainEngine
from counterprobe.grounding.model.vision_language import VisionLanguageModel
from counterprobe.grounding.model.wording import Prompts, Wording
from counterprobe.grounding.settings import LookSettings

# An answer of more words is too unlikely as a whole for its probability to say anything.
_MOST_WORDS_AS_ONE = 8
_BESIDE_A_GIVEN_ANSWER = 24
# The keys and values of every image in one call are in memory together.
_TILES_AT_ONCE = 4


class Viewing:
    """One image and one question before a model. Use it inside `model.reusing_image_work(2)`."""

    def __init__(
        self, model: VisionLanguageModel, image: Image.Image, question: str, settings: LookSettings
    ) -> None:
        self._model, self._image, self._settings = model, image, settings
        self._speller = Speller(model)
        self.prompt = prompt = model.prompt(image, question, settings.instruction or "")
        if prompt.grid is None:
            raise InputError(
                "This model's tokens for the image form no grid that counterprobe knows, so no "
                "map can be drawn. Run `counterprobe check` on the model."
            )
        self._grid, self.pooling = prompt.grid, Pooling.of(prompt.grid, image.size)
        self._layers = range(1, len(model.decoder.layers) + 1)
        self._attends_throughout = len(model.attention_layers) == len(self._layers)
        if settings.method == "tokens" and not self._attends_throughout:
            raise InputError(
                "Some of this model's layers have no attention, so one cell's tokens cannot be "
                "shown alone. Use --method pixels."
            )
        self._wording = Wording(question, settings.instruction or "", prompt)
        self._lead_in = ""
        self._word: Candidates | None = None
        self.engine: Engine = PlainEngine(model)

    def measure(self) -> Measures:
        question, method = self.prompt.tokens.question, self._settings.method
        stretches = words_of(question)
        words = [Variant(Ablate(self.prompt.tokens.touching([word]))) for word in stretches]
        cells = self.cells_alone() if method == "tokens" else {}
        windows = windows_of(self._layers) if self._attends_throughout else []
        if self._settings.engine == "fast":
            self._try_fast_engine([*cells.values()][:1], words[-1], windows[len(windows) // 2 :])
        generated, answer, attention = self.ask()
        expected, answer_words = self._expected(answer), None
        if self._is_long(answer):
            expected, answer_words = Expected("open", answer), self._word_by_word(answer)
            attention = self._attention(*self.engine.read(self._passes([CLEAN], attention=True)))

        blocks = [self._blocking(window, expected) for window in windows]
        variants = [CLEAN, grey(self._image), *words, *blocks, *cells.values()]
        scores = dict(zip(variants, self.scores(variants, expected).tolist(), strict=True))
        clean, on_grey = scores[CLEAN], scores[variants[1]]
        if method == "tokens":
            found = np.zeros(self.pooling.shape)
            found.flat[list(cells)] = [scores[cell] - on_grey for cell in cells.values()]
        else:
            found = clean - self._painted_scores(expected)
        lost = {
            "first_layer": [window[0] for window in windows],
            "last_layer": [window[-1] for window in windows],
            "lost": [clean - scores[block] for block in blocks],
        }
        return Measures(
            model=self._model.family.source.name,
            image=self._image,
            view=self._grid.view,
            question=question,
            generated=generated,
            answer=answer,
            is_own_answer=self._settings.answer is None,
            is_yes_no=expected.kind == "yes_no",
            score=clean,
            grey_score=on_grey,
            method=method,
            cells=found,
            attention=attention,
            words=pd.Series(
                [clean - scores[word] for word in words], [question[a:b] for a, b in stretches]
            ),
            layers=pd.DataFrame(lost),
            answer_words=answer_words,
        )

    def cells_alone(self) -> Mapping[int, Variant]:
        every = self.prompt.image_tokens.tolist()
        return {
            cell: alone_on_grey(self.prompt.cell_tokens(members), every, self._image)
            for cell, members in self.pooling.members.items()
        }

    def scores(self, variants: Sequence[Variant], expected: Expected) -> Floats:
        candidates = self._candidates(expected)
        # A margin between single tokens needs no other logit.
        is_margin = expected.kind == "yes_no" and max(map(len, candidates.tokens)) == 1
        passes = self._passes(variants, candidates=candidates.tokens, among_candidates=is_margin)
        readings = self.engine.read(passes)
        if not all(reading.is_finite for reading in readings):
            raise RunError(
                f"The model's scores are not finite in {self._model.dtype}. Use --dtype bfloat16 "
                "or float32, and run `counterprobe check` on the model."
            )
        return np.array(
            [expected.score(r.log_p, r.likeliest, candidates.right)[0] for r in readings]
        )

    def _passes(self, variants: Sequence[Variant], **wanted: Any) -> list[Pass]:
        prompts = Prompts(self._model)
        return [prompts.pass_of(variant, self._wording, **wanted) for variant in variants]

    def _try_fast_engine(
        self, cells: Sequence[Variant], word: Variant, windows: Sequence[Sequence[int]]
    ) -> None:
        """All kinds of edit go into one pass, since each plain pass is much of a look's time."""
        blocked = [Knockout(self.prompt.image_tokens.tolist()[::2], None, w) for w in windows[:1]]
        edited = Variant(*(edit for one in (*cells, word) for edit in one.edits), *blocked)
        # Two tokens, so that a teacher-forced one is tested too.
        forced = [tuple(self.prompt.inputs["input_ids"][0, -2:].tolist())]
        passes = self._passes([edited], states=True, attention=True, candidates=forced)
        if choice := choose_engine(self._model, passes, self.engine.read(passes)):
            self.engine = choice.engine

    def ask(self) -> tuple[str, str, Floats]:
        """What the model writes, the answer to explain, and the attention map."""
        given = self._settings.answer
        most = _BESIDE_A_GIVEN_ANSWER if given else self._settings.max_new_tokens
        (reading,) = self.engine.read([Pass(self.prompt, attention=True, generate=most)])
        generated = self._speller.text(reading.generated)
        if self._is_long(given or generated) and (whole := (given or generated).strip()):
            return generated, whole, self._attention(reading)
        self._lead_in = shared_lead_in("open", [generated])
        self._wording = replace(self._wording, lead_in=self._speller.lead_in(self._lead_in))
        own = generated.removeprefix(self._lead_in).strip().removesuffix(".")
        if not (answer := (self._settings.answer or own).strip()):
            raise InputError(
                "The model writes no answer to this question. Word it differently, or name the "
                "answer to explain with --answer."
            )
        return generated, answer, self._attention(reading)

    def _attention(self, reading: Reading) -> Floats:
        return self.pooling.shares(self.prompt.by_cell(reading.attention.mean(axis=(0, 1))))

    def _is_long(self, answer: str) -> bool:
        """A yes or a no is explained as that, whatever follows it."""
        is_closed = said_first(answer, "yes_no")
        return bool(self._settings.word) or (
            len(words_of(answer)) > _MOST_WORDS_AS_ONE and not is_closed
        )

    def _word_by_word(self, answer: str) -> pd.DataFrame:
        """From here on, the answer is one of its words, and the text before it the lead-in."""
        (tokens,) = self._speller.candidates(Expected("description", answer), "").tokens
        passes = self._passes([CLEAN, grey(self._image)], candidates=[tokens])
        own, on_grey = (reading.token_log_p[0] for reading in self.engine.read(passes))
        words = word_scores(answer, self._speller.pieces(tokens), own, on_grey[None])
        if (word := self._settings.word) is None:
            best = words["dependence"].where(words["word"].map(str.isalnum), -np.inf)
            found = [tuple(words.loc[best.idxmax(), ["start", "end"]])]
        elif not (found := find_label(answer, word)):
            raise InputError(f"{word!r} is not a word of the answer, which is: {answer}")
        before, mapped = words["end"] <= found[0][0], words["start"] < found[0][1]
        first, last = (words["tokens"][chosen].sum() for chosen in (before, mapped))
        self._wording = replace(self._wording, lead_in=tokens[:first])
        self._word = Candidates((tokens[first:last],), 1)
        return words.assign(mapped=mapped & ~before)

    def _candidates(self, expected: Expected) -> Candidates:
        return self._word or self._speller.candidates(expected, self._lead_in)

    def _expected(self, answer: str) -> Expected:
        self._model.require_plain_text(answer)
        if (yes := Expected("yes_no", "yes").judge(answer)) is not None:
            return Expected("yes_no", "yes" if yes else "no")
        return Expected("open", " ".join(answer.split()))

    def _blocking(self, window: Sequence[int], expected: Expected) -> Variant:
        """The image>text path of the flow probe."""
        longest = max(map(len, self._candidates(expected).tokens))
        end = prompt_length(self.prompt) + len(self._wording.lead_in) + longest - 1
        image = self.prompt.image_tokens.tolist()
        return Variant(Knockout(image, range(image[-1] + 1, end), window))

    def _painted_scores(self, expected: Expected) -> Floats:
        side = self._settings.tiles
        tiles = painted_tiles(self._image, side)
        parts = (tiles[at : at + _TILES_AT_ONCE] for at in range(0, len(tiles), _TILES_AT_ONCE))
        return np.concatenate([self.scores(part, expected) for part in parts]).reshape(side, side)
