"""One task of a run: fit a tokenizer on a fold's training rows, and score its codes."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from counterprobe.arrays import Integers
from counterprobe.codes.data.arrays import from_file
from counterprobe.codes.method.design import Design
from counterprobe.codes.method.measuring import measure
from counterprobe.codes.method.scoring import Fold, combined, looks_backwards
from counterprobe.codes.settings import Training
from counterprobe.codes.tables import Candidate, Frames, joined
from counterprobe.inputs.text import reading
from counterprobe.runs import Result
from counterprobe.stats import random_stream


@dataclass(frozen=True, eq=False)
class Embeddings:
    x: Any
    """An array, or the path of a file, which each worker then maps for itself."""
    rows: Integers
    """The row of `x` for each row of the design."""
    layers: tuple[int, ...] = ()
    """Of an encoder's output, which the run keeps until it is complete: rows × layers × width."""

    def open(self, layer: int | None) -> Any:
        if not self.layers:
            return from_file(self.x, "x")[0] if isinstance(self.x, Path) else self.x
        with reading(self.x):
            x = np.memmap(self.x, np.float32, "r").reshape(len(self.rows), len(self.layers), -1)
        return x[:, 0 if layer is None else self.layers.index(layer)]


@dataclass(frozen=True)
class Fit:
    key: int
    fold: int
    candidate: Candidate
    training: Training
    tokenizer_file: str
    codes_file: str = ""
    """Only the main fits have one. They also get the tables for the figures."""


@dataclass(frozen=True, eq=False)
class Worker:
    """Does the fits of one source. It opens the embeddings itself, so that it can be sent."""

    source: Embeddings | Integers
    """Or the codes themselves, as rows × codebooks."""
    design: Design
    samples: Integers
    device: str
    untrained: int | None = None
    """Which of the untrained encoders the embeddings come from."""

    def __call__(self, fit: Fit) -> Iterator[Result]:
        if isinstance(self.source, Embeddings):
            yield self._fitted(fit, self.source.open(fit.candidate.layer), self.source.rows)
        else:
            codes = combined(self.source[:, fit.candidate.codebooks])
            yield Result(fit.key, _tables(measure(self.design, fit.fold, codes, explain=True)))

    def _fitted(self, fit: Fit, x: Any, rows: Integers) -> Result:
        from counterprobe.codes.method.probe import probe_bits
        from counterprobe.codes.model import quantisers

        design, seed, train = self.design, self.design.seed, rows[~self.design.held_out(fit.fold)]
        if self.untrained is not None:
            # The untrained encoders' spread has to include the luck of the fit.
            seed = int(random_stream(seed, "twin fit", self.untrained).integers(1 << 31))
        kind = fit.candidate.quantiser or "fsq"
        tokenizer = quantisers.fit(x, train, fit.training, kind, seed, self.device)
        codes = tokenizer.encode(x, rows)
        if self.untrained is not None:
            fold = Fold(design, fit.fold, looks_backwards(design, fit.fold, codes))
            return Result(fit.key, _tables(fold.untrained(codes, self.untrained)))

        frames = measure(design, fit.fold, codes, explain=bool(fit.codes_file))
        files = {fit.tokenizer_file: quantisers.as_bytes(tokenizer)}
        if fit.codes_file:
            saved, sid = io.BytesIO(), design.per_row(self.samples)
            np.savez_compressed(saved, codes=codes.astype(np.int32), sid=sid.astype(np.int32))
            files[fit.codes_file] = saved.getvalue()
            lost, stuck = quantisers.inspect_fit(tokenizer, x, train)
            about = {"codes": fit.candidate.name, "fold": fit.fold, "variance_lost": lost}
            frames["fits"] = pd.DataFrame([about | {"stuck": stuck}])
            frames |= joined(probe_bits(design, fit.fold, x, rows))
        facts = {"device": str(tokenizer.centre.device), "width": tokenizer.width}
        return Result(fit.key, _tables(frames), files=files, recorded=facts)


def _tables(frames: Frames) -> dict[str, pa.Table]:
    return {name: pa.Table.from_pandas(own, preserve_index=False) for name, own in frames.items()}
