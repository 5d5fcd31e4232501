"""Families that stretch the image to a square, and differ in nothing else that probes need."""

import math
from typing import Any

import numpy as np
from transformers.models.got_ocr2.image_processing_got_ocr2 import get_optimal_tiled_canvas

from counterprobe.grounding.method.regions import Grid
from counterprobe.grounding.model.families.base import Family, Inputs, View


class Square(Family):
    def fit_processor(self, config: Any) -> None:
        patch = config.vision_config.patch_size
        self._patch = patch if isinstance(patch, int) else patch[0]

    def grid(self, size: tuple[int, int], inputs: Inputs, tokens: int) -> Grid:
        *squares, _, _, side = inputs["pixel_values"].shape
        cells = math.isqrt(tokens // math.prod(squares))
        # Each cell is a whole number of patches. What is left, right and below, is never seen.
        seen = (side - side % (cells * self._patch)) / side
        return Grid(cells, cells, (0, 0, size[0] * seen, size[1] * seen))

    def views(self, grid: Grid, size: tuple[int, int], tokens: int) -> list[View]:
        """Tiles come in reading order, and the whole image last."""
        cells, tiled = grid.rows, tokens - grid.rows**2
        rows, columns = self.tiles(size)
        if not tiled or tiled != rows * columns * cells**2:
            return super().views(grid, size, tokens)
        numbers = np.arange(tiled).reshape(rows, columns, cells, cells).swapaxes(1, 2)
        edges = []
        for count, length, seen in zip((rows, columns), size[::-1], grid.view[:1:-1], strict=True):
            tile, cell = np.divmod(np.arange(count * cells + 1), cells)
            edges.append((tile * length + cell * seen / cells) / count)
        return [View.of(grid, tiled), View(numbers.reshape(rows * cells, -1), *edges)]

    def tiles(self, size: tuple[int, int]) -> tuple[int, int]:
        """The rows and columns into which the processor would cut an image."""
        return 0, 0


class SmolVLM(Square):
    title = "SmolVLM"
    model_types = ("idefics3", "smolvlm")
    plays_video = True

    @property
    def video_markup(self) -> str | None:
        # Its template has a space before anything but an image.
        return (markup := super().video_markup) and f" {markup}"

    def tile_encoder(self, network: Any) -> Any:
        return network.vision_model

    def tiles(self, size: tuple[int, int]) -> tuple[int, int]:
        images = self.processor.image_processor
        _, rows, columns = images.get_number_of_image_patches(size[1], size[0], {})
        return rows, columns


class InternVL(Square):
    title = "InternVL"
    model_types = ("internvl",)
    plays_video = True

    def tiles(self, size: tuple[int, int]) -> tuple[int, int]:
        images = self.processor.image_processor
        tile, bounds = (
            (images.size["height"], images.size["width"]),
            (images.min_patches, images.max_patches),
        )
        return get_optimal_tiled_canvas(size[::-1], tile, *bounds)[::-1]
