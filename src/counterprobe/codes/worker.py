"""One task of a run: fit a tokenizer on a fold's training rows, and score its codes."""

import io
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from counterprobe.arrays import Integers
from counterprobe.codes.data.arrays import open_embeddings
from counterprobe.codes.data.sequences import Label
from counterprobe.codes.method.knowledge import measure
from counterprobe.codes.method.scoring import Design, Fold, combined
from counterprobe.codes.settings import Training
from counterprobe.codes.tables import ENDING, Candidate
from counterprobe.inputs.text import reading
from counterprobe.runs import Result
from counterprobe.stats import random_stream


@dataclass(frozen=True, eq=False)
class GivenCodes:
    codes: Integers
    """Rows × codebooks."""


@dataclass(frozen=True, eq=False)
class GivenEmbeddings:
    x: Any
    """An array, or the path of a file, which each worker then maps for itself."""
    rows: Integers

    def open(self, layer: int | None) -> tuple[Any, Integers]:
        return open_embeddings(self.x)[0] if isinstance(self.x, Path) else self.x, self.rows


@dataclass(frozen=True)
class RawEmbeddings:
    """The encoder's output, as the run keeps it until it is complete: rows × layers × width."""

    path: Path
    count: int
    layers: tuple[int, ...]

    def open(self, layer: int | None) -> tuple[Any, Integers]:
        with reading(self.path):
            x = np.memmap(self.path, np.float32, "r").reshape(self.count, len(self.layers), -1)
        return x[:, 0 if layer is None else self.layers.index(layer)], np.arange(self.count)


@dataclass(frozen=True)
class Fit:
    key: int
    fold: int
    candidate: Candidate
    training: Training
    saved_as: str | None = None
    """Where its files go, with `{}` for `codes` or `tokenizer`. A size in a sweep has none."""
    untrained: int | None = None
    """Which of the untrained encoders the embeddings come from."""


@dataclass(frozen=True, eq=False)
class Worker:
    """Does the fits of one source. It opens the embeddings itself, so that it can be sent."""

    source: GivenCodes | GivenEmbeddings | RawEmbeddings
    design: Design
    samples: Integers
    device: str
    labels: Mapping[str, Label] = field(default_factory=dict)
    explain: bool = False

    def __call__(self, fit: Fit) -> Iterator[Result]:
        design, frames = self.design, {}
        if isinstance(self.source, GivenCodes):
            codes, fitted = combined(self.source.codes[:, fit.candidate.codebooks]), Result(fit.key)
        else:
            from counterprobe.codes.method.probe import probe_bits

            x, rows = self.source.open(fit.candidate.layer)
            codes, fitted = self._quantise(fit, x, rows)
            frames = probe_bits(design, fit.fold, self.labels, x, rows) if self.explain else {}
        if fit.untrained is None:
            frames |= measure(design, fit.fold, codes, self.labels, explain=self.explain)
        else:
            for backwards in design.directions:
                fold = Fold(design, fit.fold, backwards)
                frames["controls" + ENDING * backwards] = fold.untrained(codes, fit.untrained)
        tables = {name: _table(frame) for name, frame in frames.items()}
        yield replace(fitted, tables={**fitted.tables, **tables})

    def _quantise(self, fit: Fit, x: Any, rows: Integers) -> tuple[Integers, Result]:
        from counterprobe.codes.model import quantisers

        train, seed = rows[~self.design.held_out(fit.fold)], self.design.seed
        if fit.untrained is not None:
            # The untrained encoders' spread has to include the luck of the fit.
            seed = int(random_stream(seed, "twin fit", fit.untrained).integers(1 << 31))
        kind = fit.candidate.quantiser or "fsq"
        tokenizer = quantisers.fit(x, train, fit.training, kind, seed, self.device)
        codes = tokenizer.encode(x, rows)
        suffix = f"-fold{fit.fold}" if fit.fold else ""
        files, tables = {}, {}
        if fit.saved_as:
            saved = io.BytesIO()
            sid = self.design.per_row(self.samples)
            np.savez_compressed(saved, codes=codes.astype(np.int32), sid=sid.astype(np.int32))
            files[f"{fit.saved_as.format('codes')}{suffix}.npz"] = saved.getvalue()
            name = fit.saved_as.format("tokenizer")
            lost, stuck = quantisers.inspect_fit(tokenizer, x, train)
            about = {"codes": fit.candidate.name, "fold": fit.fold, "variance_lost": lost}
            tables["fits"] = _table(pd.DataFrame([about | {"stuck": stuck}]))
        else:
            name = f"sweep/tokenizer-{math.prod(fit.training.levels)}"
        if fit.untrained is None:
            files[f"{name}{suffix}.safetensors"] = quantisers.as_bytes(tokenizer)
        facts = {"device": str(tokenizer.centre.device), "width": tokenizer.width}
        return codes, Result(fit.key, tables, files=files, recorded=facts)


def _table(frame: pd.DataFrame) -> pa.Table:
    return pa.Table.from_pandas(frame, preserve_index=False)
