"""The evidence that the masks were the right ones: what is stored of them, and their pictures."""

import io
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from string import ascii_uppercase
from typing import Any

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from counterprobe.arrays import Floats
from counterprobe.errors import InputError
from counterprobe.grounding.data.question import Question
from counterprobe.grounding.data.shown import Shown, images_of, in_one_picture
from counterprobe.grounding.method.edits import Trial
from counterprobe.grounding.method.readouts import cells_of
from counterprobe.grounding.method.regions import Grid
from counterprobe.grounding.method.runner import Layout
from counterprobe.report.style import CONTROL, TARGET

_SIDE = 448


@dataclass(frozen=True)
class Preview:
    """In `words` and `cells` the target comes first, and then each control."""

    question: str
    size: Sequence[int]
    words: Sequence[Sequence[Sequence[int]]]
    """For each mask, the stretches of the question that it covers."""
    cells: Sequence[Sequence[int]]
    shifted: bool
    grid: Grid | None
    attention: Sequence[Sequence[float]] | None
    """Layers × cells, relative to an even spread."""
    shown: Sequence[Mapping[str, Any]] = field(default_factory=list)
    """For each `probe` and `path`: `words`, `cells`, `shifted`, the files of its `pictures`, and
    the sample that is its `partner`, if any."""
    choices: Sequence[str] = ()
    sheet: str = ""
    """The file that has all the images or frames, if there are several."""

    @property
    def is_cropped(self) -> bool:
        left, top, right, bottom = self._grid.view
        return max(left, top, self.size[0] - right, self.size[1] - bottom) > 1

    @property
    def lettered(self) -> dict[str, str]:
        return dict(zip(ascii_uppercase, self.choices, strict=False))

    def of_one(self, shown: Mapping[str, Any]) -> "Preview":
        return replace(self, **{key: shown[key] for key in ("words", "cells", "shifted")})

    def to_json(self) -> bytes:
        return json.dumps(asdict(self), separators=(",", ":")).encode()

    def pieces(self, mask: int) -> Iterator[tuple[str, bool]]:
        """The question in pieces, each with whether this mask covers it."""
        edges = [0, *(edge for stretch in self.words[mask] for edge in stretch), len(self.question)]
        for index, (start, end) in enumerate(pairwise(edges)):
            yield self.question[start:end], index % 2 == 1

    def with_regions(self, image: Image.Image) -> Image.Image:
        """The target's cells and the first control's, on what the model sees of the image."""
        canvas = self._dim_unseen(image)
        for cells, colour in zip(self.cells, (TARGET, CONTROL), strict=False):
            self._paint(canvas, dict.fromkeys(cells, (*ImageColor.getrgb(colour), 115)))
            self._outline(canvas, cells, colour)
        return canvas

    def with_attention(self, image: Image.Image, layer: int) -> Image.Image:
        from matplotlib import colormaps

        canvas = self._dim_unseen(image.convert("L").convert("RGB"))
        weights = np.asarray((self.attention or [])[layer - 1])
        colours = colormaps["viridis"](weights / weights.max(), alpha=0.65, bytes=True)
        self._paint(canvas, dict(enumerate(map(tuple, colours.tolist()))))
        self._outline(canvas, self.cells[0], TARGET)
        return canvas

    def _pixels(self, canvas: Image.Image, box: Sequence[float]) -> list[int]:
        scales = (canvas.width / self.size[0], canvas.height / self.size[1]) * 2
        return [round(edge * scale) for edge, scale in zip(box, scales, strict=True)]

    def _dim_unseen(self, image: Image.Image) -> Image.Image:
        canvas = image.point(lambda level: level // 4)
        left, top, right, bottom = self._pixels(image, self._grid.view)
        canvas.paste(image.crop((left, top, right, bottom)), (left, top))
        return canvas

    def _paint(self, canvas: Image.Image, colours: Mapping[int, tuple[int, ...]]) -> None:
        pen = ImageDraw.Draw(canvas, "RGBA")
        for cell, colour in colours.items():
            left, top, right, bottom = self._pixels(canvas, self._grid.box(cell))
            pen.rectangle((left, top, max(left, right - 1), max(top, bottom - 1)), fill=colour)

    def _outline(self, canvas: Image.Image, cells: Sequence[int], colour: str) -> None:
        pen, columns = ImageDraw.Draw(canvas), self._grid.columns
        inside = {divmod(cell, columns) for cell in cells}
        lines = []
        for row, column in inside:
            left, top, right, bottom = self._pixels(canvas, self._grid.box(row * columns + column))
            sides = {
                (row - 1, column): (left, top, right, top),
                (row + 1, column): (left, bottom - 1, right, bottom - 1),
                (row, column - 1): (left, top, left, bottom),
                (row, column + 1): (right - 1, top, right - 1, bottom),
            }
            for neighbour, line in sides.items():
                if neighbour not in inside:
                    lines.append(line)
        # Between black and white, the colour shows on any picture.
        for fill, width in (("black", 8), ("white", 6), (colour, 4)):
            for line in lines:
                pen.line(line, fill=fill, width=width)

    @property
    def _grid(self) -> Grid:
        if self.grid is None:
            raise ValueError("This preview has no grid to draw on.")
        return self.grid


def preview_files(
    question: Question,
    own_images: Shown,
    layout: Layout | None,
    trials: Mapping[str, Sequence[Trial]],
    attention: Floats | None,
) -> dict[str, bytes]:
    """What each probe's first trial along each path did."""
    sample, images, focus = question.sample, images_of(own_images), question.focus
    image = in_one_picture(own_images) if focus is None else images[focus]
    files = {preview_file(sample, "jpg"): thumbnail(own_images if focus is None else image)}
    sheet = ""
    if len(images) > 1:
        sheet = preview_file(sample, "jpg" if focus is None else "all.jpg")
        files[sheet] = thumbnail(own_images)
    shown: list[dict[str, Any]] = []
    for probe, own in trials.items():
        firsts = {trial.at.get("path"): trial for trial in own[::-1]}
        for path, trial in sorted(firsts.items(), key=lambda item: own.index(item[1])):
            chosen = [variant.selection for variant in (trial.target, *trial.controls)]
            pictures = {}
            for name, variant in (("target", trial.target), ("control", trial.controls[0])):
                if other := variant.replacement and variant.replacement.pixels():
                    pictures[name] = preview_file(sample, f"{len(files)}.jpg")
                    files[pictures[name]] = thumbnail(other)
            words, cells = [], []
            if layout and all(c and set(c).issubset(layout.tokens.offsets) for c in chosen):
                words = [layout.tokens.characters(tokens) for tokens in chosen]
            if (
                layout
                and layout.grid
                and all(c and np.isin(c, layout.image_tokens).all() for c in chosen)
            ):
                cells = [cells_of(tokens, layout) for tokens in chosen]
            marks = {"words": words, "cells": cells, "shifted": chosen[0].shifted}
            # Where the controls differ only in their heads, there is no region to show.
            if (words or cells or pictures) and (pictures or len(set(chosen)) > 1):
                about = {"probe": probe, "path": path, "partner": trial.partner}
                shown.append(about | {"pictures": pictures} | marks)
    in_words, in_cells = (next((s for s in shown if s[key]), {}) for key in ("words", "cells"))
    preview = Preview(
        layout.tokens.question if layout else question.text,
        image.size,
        in_words.get("words", []),
        in_cells.get("cells", []),
        in_cells.get("shifted", True),
        layout.grid if layout else None,
        None if attention is None else (attention * attention.shape[1]).round(2).tolist(),
        shown,
        question.choices,
        sheet,
    )
    return files | {preview_file(sample, "json"): preview.to_json()}


def preview_file(sample: int, suffix: str) -> str:
    return f"previews/{sample:06d}.{suffix}"


def stored_previews(
    folder: Path, samples: Iterable[int]
) -> Iterator[tuple[int, Preview, Image.Image]]:
    """Those of `samples` that have a preview, each with its small image."""
    stored = {path.name for path in (folder / "previews").glob("*.json")}
    for sample in samples:
        path = folder / preview_file(sample, "json")
        if path.name not in stored:
            continue
        try:
            fields = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"{path} is damaged ({error}). Delete it.") from None
        image = stored_picture(folder, sample, preview_file(sample, "jpg"))
        yield sample, Preview(**fields | {"grid": fields["grid"] and Grid(**fields["grid"])}), image


def stored_picture(folder: Path, sample: int, name: str) -> Image.Image:
    path = folder / "previews" / Path(name).name
    try:
        with Image.open(path) as file:
            return file.convert("RGB")
    except (OSError, ValueError) as error:
        own = folder / preview_file(sample, "json")
        raise InputError(f"{path} is damaged ({error}). Delete {own}.") from None


def thumbnail(shown: Shown) -> bytes:
    image = in_one_picture(shown).convert("RGB")
    if len(images_of(shown)) > 1:
        return to_jpeg(image)
    scale = _SIDE / max(image.size)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return to_jpeg(image.resize(size, reducing_gap=2))


def to_jpeg(image: Image.Image, quality: int = 85) -> bytes:
    buffer = io.BytesIO()
    # Pillow would copy the original's comment, which may name a patient.
    image.save(buffer, "JPEG", quality=quality, comment=b"")
    return buffer.getvalue()
