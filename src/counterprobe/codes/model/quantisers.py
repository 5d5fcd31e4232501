"""Embeddings to codes: by finite scalar quantisation (FSQ, Mentzer et al. 2023), or k-means."""

import json
import math
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from counterprobe.arrays import Floats, Integers, as_array
from counterprobe.codes.data.arrays import as_matrix, finite_blocks, take_rows
from counterprobe.codes.settings import Quantiser, Training, require_centres, require_levels
from counterprobe.codes.tables import STUCK
from counterprobe.errors import InputError, RunError
from counterprobe.inputs.text import reading
from counterprobe.models.devices import resolve_device
from counterprobe.models.overriding import own_precision
from counterprobe.options import Device, Seed, checked
from counterprobe.runs.files import write_bytes
from counterprobe.stats import random_stream

FORMAT = 2
"""The newest that is read. k-means needs it, and an FSQ tokenizer is still written as 1."""
_METADATA = "counterprobe.tokenizer"
_MOST_STARTS = 6
_ROWS_INSPECTED = 8192
_ROWS_PER_CENTRE = 256
_VALUES_CLUSTERED = 1 << 27
_DISTANCES_AT_ONCE = 1 << 24


def quantise(latent: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest of evenly spaced levels in [−1, 1] to tanh(latent), and that level's digit."""
    squashed = torch.tanh(latent)
    half = (levels - 1) / 2
    digits = torch.floor((squashed.detach() + 1) * half + 0.5)
    # The second term is zero, and carries the straight-through gradient.
    return digits / half - 1 + (squashed - squashed.detach()), digits.long()


class Tokenizer(nn.Module):
    """Turns embeddings into codes. Get one from `fit_tokenizer` or `Tokenizer.load`."""

    centre: Tensor
    scale: Tensor
    _levels: Tensor

    def __init__(self, width: int, levels: Sequence[int], hidden: int) -> None:
        super().__init__()
        require_levels(levels)
        self.width, self.levels = width, tuple(int(level) for level in levels)
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("_levels", torch.tensor(self.levels), persistent=False)
        self.encoder = nn.Linear(width, len(levels))
        self.decoder = nn.Sequential(
            nn.Linear(len(levels), hidden),
            nn.GELU(),
            nn.Linear(hidden, hidden),
            nn.GELU(),
            nn.Linear(hidden, width),
        )

    @property
    def vocabulary(self) -> int:
        return math.prod(self.levels)

    def forward(self, x: Tensor) -> Tensor:
        """The reconstruction of `x` from its code."""
        return self.decoder(self._quantise(x)[0]) * self.scale + self.centre

    @own_precision()
    @torch.no_grad()
    def encode(self, x: Any, rows: Any = None) -> Integers:
        """The code of each row of `x` (rows × width), or of the listed `rows` only."""
        x = as_matrix(x)
        if x.shape[1] != self.width:
            raise InputError(
                f"These embeddings are {x.shape[1]} wide, and the tokenizer was fitted on "
                f"{self.width}. Use the same encoder and layer."
            )
        blocks = (block.to(self.centre.device) for block in _blocks(x, _row_numbers(x, rows)))
        return np.concatenate([np.empty(0, dtype=np.int64), *map(self._codes, blocks)])

    def save(self, path: str | Path) -> None:
        """Write the tokenizer as one safetensors file."""
        write_bytes(Path(path).expanduser(), as_bytes(self))

    @classmethod
    def load(cls, path: str | Path, *, device: str = "cpu") -> "Tokenizer":
        """Read what `save` or a run wrote."""
        path, where = Path(path).expanduser(), resolve_device(device)
        try:
            with reading(path), safe_open(path, "pt") as file:
                stored = json.loads((file.metadata() or {})[_METADATA])
                if stored["format"] > FORMAT:
                    raise InputError(
                        f"{path} has format {stored['format']}, and this counterprobe reads up "
                        f"to {FORMAT}. Upgrade counterprobe."
                    )
                weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if stored.get("quantiser") == "kmeans":
                return KMeansTokenizer(weights["centre"], weights["centroids"]).to(where)
            width, hidden = weights["decoder.4.weight"].shape
            tokenizer = _seeded(0, width, stored["levels"], hidden)
            tokenizer.load_state_dict(weights)
        except (SafetensorError, KeyError, RuntimeError, TypeError, json.JSONDecodeError) as error:
            raise InputError(
                f"{path} is damaged or is not a counterprobe tokenizer ({error}). Name the "
                "tokenizer.safetensors of a run folder."
            ) from None
        return tokenizer.to(where)

    def _codes(self, x: Tensor) -> Integers:
        digits = self._quantise(x)[1].cpu().numpy()
        # The first dimension is the most significant digit.
        return np.asarray(np.ravel_multi_index(tuple(digits.T), self.levels))

    def _quantise(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return quantise(self.encoder((x - self.centre) / self.scale), self._levels)


class KMeansTokenizer(Tokenizer):
    """A code is the number of the nearest centroid, as for HuBERT's units (Hsu et al. 2021)."""

    centroids: Tensor

    def __init__(self, centre: Tensor, centroids: Tensor) -> None:
        nn.Module.__init__(self)
        self.width, self.levels = len(centre), (len(centroids),)
        # Measured from the rows' mean, distances lose no digits to an offset.
        self.register_buffer("centre", centre)
        self.register_buffer("centroids", centroids)

    def forward(self, x: Tensor) -> Tensor:
        return self.centroids[torch.from_numpy(self._codes(x))] + self.centre

    def _codes(self, x: Tensor) -> Integers:
        lengths = self.centroids.square().sum(dim=1)
        blocks = (x - self.centre).split(_DISTANCES_AT_ONCE // len(lengths))
        nearest = [torch.addmm(lengths, b, self.centroids.T, alpha=-2).argmin(1) for b in blocks]
        return torch.cat(nearest).cpu().numpy()


def as_bytes(tokenizer: Tokenizer) -> bytes:
    weights = {name: value.cpu() for name, value in tokenizer.state_dict().items()}
    described: dict[str, Any] = {"format": 1, "levels": tokenizer.levels}
    if isinstance(tokenizer, KMeansTokenizer):
        described = {"format": FORMAT, "quantiser": "kmeans"}
    return safetensors.torch.save(weights, {_METADATA: json.dumps(described)})


@checked
def fit_tokenizer(
    x: Any,
    training: Training | None = None,
    *,
    quantiser: Quantiser = "fsq",
    rows: Any = None,
    seed: Seed = 0,
    device: Device = "auto",
) -> Tokenizer:
    """Fit an FSQ autoencoder or k-means to embeddings. A fit that is stuck starts again.

    Args:
        x: rows × width, an array or a tensor. A memory-mapped one is read a batch at a time.
        training: the levels, the decoder's size and the optimiser's settings.
        quantiser: fsq or kmeans. Both have the product of the levels as their vocabulary.
        rows: fit on these rows only, given as numbers or as a mask.
        seed: fixes the first weights and the batches.
        device: auto, cpu, cuda, cuda:N or mps.
    """
    x = as_matrix(x)
    chosen = _row_numbers(x, rows)
    tokenizer = fit(x, chosen, training or Training(), quantiser, seed, device)
    if inspect_fit(tokenizer, x, chosen)[1]:
        warnings.warn(STUCK.format(""), stacklevel=3)
    return tokenizer


@own_precision()
def fit(
    x: Any, rows: Integers, training: Training, quantiser: str, seed: int, device: str
) -> Tokenizer:
    where = resolve_device(device)
    if not len(rows):
        raise InputError("There are no rows to fit the tokenizer on.")
    more = (training.starts or _MOST_STARTS) - 1
    one_fit, fits = _fit_kmeans if quantiser == "kmeans" else _fit_fsq, []
    # A caller's inference mode would leave no gradients to follow.
    with torch.inference_mode(False):
        for each in (seed, *random_stream(seed, "starts").integers(1 << 31, size=more)):
            fits.append(one_fit(x, rows, training, int(each), where))
            if training.starts is None and not inspect_fit(fits[-1], x, rows)[1]:
                break
    return min(fits, key=lambda each: _errors(each, x, rows).sum()) if len(fits) > 1 else fits[0]


@torch.no_grad()
def _errors(tokenizer: Tokenizer, x: Any, rows: Integers) -> Floats:
    """Each row's squared distance from its reconstruction."""
    blocks = (block.to(tokenizer.centre.device) for block in _blocks(x, rows))
    return torch.cat([(tokenizer(own) - own).square().sum(dim=1) for own in blocks]).cpu().numpy()


def inspect_fit(tokenizer: Tokenizer, x: Any, rows: Integers) -> tuple[float, bool]:
    """The share of the rows' variance that their codes lose, and whether the fit looks stuck.

    A quantiser that is simply too small misses all rows by about as much. One in a local optimum
    gives most kinds of row a code of their own, and lets the others collide.
    """
    sample = rows[:: -(-len(rows) // _ROWS_INSPECTED)]
    errors = _errors(tokenizer, x, sample)
    lost = float(errors.mean() / (take_rows(x, sample).var(axis=0, dtype=float).sum() or 1))
    uneven = bool(errors.mean() > 3 * np.quantile(errors, 0.25))
    return lost, uneven and lost > 0.02 and not isinstance(tokenizer, KMeansTokenizer)


def _fit_kmeans(
    x: Any, rows: Integers, training: Training, seed: int, where: torch.device
) -> Tokenizer:
    from sklearn.cluster import MiniBatchKMeans

    require_centres(vocabulary := math.prod(training.levels))
    rng = random_stream(seed, "kmeans")
    most = max(2 * vocabulary, min(_ROWS_PER_CENTRE * vocabulary, _VALUES_CLUSTERED // x.shape[1]))
    sample = np.concatenate(list(finite_blocks(x, np.sort(rng.permutation(rows)[:most]))))
    centre = sample.mean(axis=0, dtype=np.float64).astype(np.float32)
    sample -= centre
    # Two centroids on one point would divide its rows by rounding error.
    fingerprints = sample @ rng.normal(size=len(centre)).astype(np.float32)
    firsts = np.unique(fingerprints, return_index=True)[1]
    centroids = np.unique(sample[firsts], axis=0) if len(firsts) <= 4 * vocabulary else sample
    if len(centroids) > vocabulary:
        kmeans = MiniBatchKMeans(
            vocabulary,
            batch_size=max(4096, 4 * vocabulary),
            init_size=min(len(sample), max(4096, 4 * vocabulary)),
            n_init=1,
            reassignment_ratio=0,
            compute_labels=False,
            random_state=int(rng.integers(1 << 31)),
        )
        centroids = kmeans.fit(sample).cluster_centers_
    return KMeansTokenizer(torch.from_numpy(centre), torch.tensor(centroids)).to(where)


def _fit_fsq(
    x: Any, chosen: Integers, training: Training, seed: int, where: torch.device
) -> Tokenizer:
    rng = random_stream(seed, "autoencoder")
    tokenizer = _seeded(seed, x.shape[1], training.levels, training.hidden)
    if training.standardise:
        tokenizer.centre, tokenizer.scale = _centre_and_scale(x, chosen)
    tokenizer.to(where)
    optimiser = torch.optim.AdamW(tokenizer.parameters(), lr=training.learning_rate, fused=True)
    with torch.enable_grad():
        for _ in range(training.steps):
            drawn = chosen[rng.integers(len(chosen), size=training.batch_rows)]
            batch = torch.from_numpy(take_rows(x, drawn)).to(where)
            rebuilt = tokenizer.decoder(tokenizer._quantise(batch)[0])
            loss = nn.functional.mse_loss(rebuilt, (batch - tokenizer.centre) / tokenizer.scale)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
    if not all(weights.isfinite().all() for weights in tokenizer.parameters()):
        raise RunError(
            "The autoencoder diverged. Lower the learning rate, and check that the embeddings "
            "are finite."
        )
    return tokenizer


def _blocks(x: Any, rows: Integers) -> Iterator[Tensor]:
    return map(torch.from_numpy, finite_blocks(x, rows))


def _centre_and_scale(x: Any, rows: Integers) -> tuple[Tensor, Tensor]:
    """One scale for all columns: it keeps tanh from saturating, and the loss as it was."""
    centre = sum(block.sum(dim=0).double() for block in _blocks(x, rows)) / len(rows)
    centre = torch.as_tensor(centre).float()
    squares = sum(float((block - centre).square().sum()) for block in _blocks(x, rows))
    return centre, torch.tensor(math.sqrt(squares / len(rows) / len(centre)) or 1.0)


def _seeded(seed: int, width: int, levels: Sequence[int], hidden: int) -> Tokenizer:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return Tokenizer(width, levels, hidden)


def _row_numbers(x: Any, rows: Any) -> Integers:
    if rows is None:
        return np.arange(len(x))
    chosen = as_array(rows, "rows")
    # Read as row numbers, a mask of 0 and 1 would pick the first two rows over and over.
    is_binary = chosen.dtype == bool or (len(x) > 2 and np.isin(chosen, (0, 1)).all())
    if (is_binary and chosen.shape == (len(x),)) or chosen.shape == (0,):
        return np.flatnonzero(chosen)
    # ~ turns a mask of 0 and 1 into −1 and −2.
    are_numbers = chosen.ndim == 1 and chosen.dtype.kind in "iu"
    if not are_numbers or chosen.min() < 0 or chosen.max() >= len(x):
        raise InputError(
            f"rows must be row numbers from 0, or True or False for each of these {len(x):,} rows. "
            "held_out gives one value per letter, so drop the embeddings' special rows first."
        )
    return chosen.astype(np.int64)
