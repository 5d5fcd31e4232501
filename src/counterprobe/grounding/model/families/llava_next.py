"""LLaVA-NeXT and LLaVA-OneVision: an overview stretched to a square, and then always tiles."""

import math
from typing import Any, ClassVar

import numpy as np
from transformers.image_processing_utils import get_patch_output_size, select_best_resolution
from transformers.models.llava_next.modeling_llava_next import unpad_image

from counterprobe.grounding.method.regions import Grid
from counterprobe.grounding.model.families.base import Family, Inputs, View


class LlavaNext(Family):
    title: ClassVar[str] = "LLaVA-NeXT"
    model_types: ClassVar[tuple[str, ...]] = ("llava_next",)

    def fit_processor(self, config: Any) -> None:
        self._config = config
        self._side, self._patch = config.vision_config.image_size, config.vision_config.patch_size
        self._cells = self._side // self._patch

    def grid(self, size: tuple[int, int], inputs: Inputs, tokens: int) -> Grid:
        # A strip narrower than a patch, at the right and the bottom, is never seen.
        seen = self._cells * self._patch / self._side
        return Grid(self._cells, self._cells, (0, 0, size[0] * seen, size[1] * seen))

    def views(self, grid: Grid, size: tuple[int, int], tokens: int) -> list[View]:
        """The image is scaled into a canvas of tiles, and tokens that show only padding go."""
        shape = size[::-1]
        canvas = select_best_resolution(shape, self._config.image_grid_pinpoints)
        scaled = get_patch_output_size(np.empty((0, *shape)), canvas, "channels_first")
        counts = [pixels // self._side * self._cells for pixels in canvas]
        kept = unpad_image(np.indices(counts), shape)
        rows, columns = self._pooled(*kept.shape[1:])
        edges = []
        for axis, count in enumerate((rows, columns)):
            before = np.arange(kept[axis].min(), kept[axis].max() + 2)
            tile, cell = np.divmod(before, self._cells)
            pixels = tile * self._side + cell * self._patch - (canvas[axis] - scaled[axis]) // 2
            pooled = np.interp(np.linspace(before[0], before[-1], count + 1), before, pixels)
            edges.append(pooled * shape[axis] / scaled[axis])
        # Each row ends in a token that stands for a line break, and shows nothing.
        numbers = self._cells**2 + np.arange(rows * (columns + 1)).reshape(rows, -1)
        tiles = View(numbers[:, :-1], *edges)
        return [View.of(grid), tiles] if numbers[-1, -1] == tokens - 1 else []

    def _pooled(self, rows: int, columns: int) -> tuple[int, int]:
        return rows, columns


class LlavaOneVision(LlavaNext):
    title = "LLaVA-OneVision"
    model_types = ("llava_onevision",)
    plays_video = True

    def _pooled(self, rows: int, columns: int) -> tuple[int, int]:
        """Tiles that hold too many tokens are scaled down."""
        most = int(self._config.vision_aspect_ratio.removeprefix("anyres_max_")) * self._cells**2
        ratio = math.sqrt(rows * columns / most)
        return (int(rows // ratio), int(columns // ratio)) if ratio > 1.1 else (rows, columns)
