"""The settings of a codes run, and the checks made before any long work."""

import itertools
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from pathlib import Path
from typing import ClassVar

from counterprobe.codes import stages
from counterprobe.codes.alignment import align, checked_codes
from counterprobe.codes.analysis import facts_of
from counterprobe.codes.fitting import GivenCodes, SavedEmbeddings
from counterprobe.codes.formats import sequence_records
from counterprobe.codes.knowledge import label_numbers
from counterprobe.codes.limits import MOST_TWINS, require_within
from counterprobe.codes.saved import open_codes, open_embeddings, require_finite
from counterprobe.codes.scoring import trial_of
from counterprobe.codes.sequences import from_records
from counterprobe.codes.training import Training, levels_for
from counterprobe.errors import InputError
from counterprobe.inputs.digests import file_digest
from counterprobe.runs import Job, Study, no_difference
from counterprobe.stats.student import FEWEST_DRAWS


@dataclass(frozen=True)
class Codes(Study):
    """Is a discrete tokenizer a vocabulary or a hash? Give one of `encoder`, `embeddings`, `codes`.

    Args:
        sequences: a FASTA, Stockholm, JSON Lines, JSON or CSV file.
        encoder: a transformers encoder, by Hub name or folder.
        embeddings: a .pt, .npz or .safetensors file with `x` and `sid`.
        codes: such a file with `codes` and `sid`, from any other tokenizer.
        alphabet: auto, rna, dna or protein.
        special_row: start or end, where each sequence has one row more than it has letters.
        labels: columns with one label per position, besides `structure`.
        k: the k-mer's length; 6 by default, and 3 for protein.
        split: auto, family, similarity or random.
        folds: how many quarters are held out in turn.
        shuffles: the draws of each control.
        training: the autoencoder's settings.
        sweep: further vocabulary sizes to fit and score.
        layer: the encoder's layer; 0 is its input embeddings and −1 its output.
        window: the most letters that the encoder sees at once.
        twins: untrained twins of the encoder to compare with. A verdict needs 5; 0 for none.
        check_alphabet: refuse a protein or text encoder for nucleotides.
        batch_tokens: the tokens in one forward pass of the encoder.
    """

    name: ClassVar[str] = "codes"

    sequences: str | Path = field(metadata=no_difference())
    encoder: str | Path | None = field(default=None, metadata=no_difference())
    embeddings: str | Path | None = field(default=None, metadata=no_difference())
    codes: str | Path | None = field(default=None, metadata=no_difference())
    _: KW_ONLY
    alphabet: str = "auto"
    special_row: str | None = None
    labels: Sequence[str] = ()
    k: int | None = None
    split: str = "auto"
    folds: int = 1
    shuffles: int = 20
    training: Training = field(default=Training())
    sweep: Sequence[int] = ()
    layer: int = -1
    window: int | None = None
    twins: int = FEWEST_DRAWS
    check_alphabet: bool = field(default=True, metadata=no_difference())
    seed: int = 0
    limit: int | None = None
    engine: str = "fast"
    device: str = field(default="auto", metadata=no_difference())
    batch_tokens: int = field(default=4096, metadata=no_difference())

    def __post_init__(self) -> None:
        if sum(way is not None for way in (self.encoder, self.embeddings, self.codes)) != 1:
            raise InputError("Give exactly one of --encoder, --embeddings and --codes.")
        if self.codes is not None and (self.sweep or self.training != Training()):
            raise InputError(
                "--codes are already quantised, so --sweep and the autoencoder's settings do not "
                "apply. Leave them out, or give --embeddings."
            )
        # Asking for no twins is no contradiction.
        twins_asked = self.twins not in (0, FEWEST_DRAWS)
        if self.encoder is None and (self.layer != -1 or self.window is not None or twins_asked):
            raise InputError("--layer, --window and --twins need --encoder. Leave them out.")
        self._require_at_least("limit", 1)
        self._require_at_least("batch_tokens", 1)
        require_within("twins", self.twins, 0, MOST_TWINS)
        for vocabulary in self.sweep:
            levels_for(vocabulary)

    def prepare(self) -> Job:
        path = Path(self.sequences).expanduser()
        records = sequence_records(path)
        chosen = itertools.islice(records, self.limit)
        found = from_records(str(path), chosen, self.alphabet, self.labels)
        warnings: Sequence[str] = ()
        if self.encoder is None:
            saved = Path(str(self.embeddings or self.codes)).expanduser()
            values, sid = open_codes(saved) if self.embeddings is None else open_embeddings(saved)
            in_file = found.total + sum(1 for _ in records)
            aligned = align(found, sid, self.special_row, str(saved), in_file)
            found, warnings = aligned.sequences, aligned.warnings
        # Settings and labels are refused before any pass over a file that may be huge.
        trial = trial_of(
            found, self.k, self.split, self.folds, self.shuffles, self.seed, self.engine
        )
        labels = label_numbers(found)
        inputs = {"sequences": file_digest(path)}
        recorded = facts_of(trial) | {"input_warnings": warnings}
        source: stages.Source
        if self.encoder is not None:
            from counterprobe.codes.encoder import plan_encoder

            source = plan_encoder(
                self.encoder,
                found,
                layer=self.layer,
                window=self.window,
                check_alphabet=self.check_alphabet,
            )
            inputs["encoder"] = source.source.revision
            recorded |= {"window": source.window, "spelling": source.spelling}
        elif self.embeddings is not None:
            require_finite(saved, values, sid, aligned.rows)
            source = SavedEmbeddings(saved.resolve(), aligned.rows)
            inputs["embeddings"] = file_digest(saved)
        else:
            source = GivenCodes(checked_codes(values, aligned.rows, str(saved)))
            inputs["codes"] = file_digest(saved)
        compute = partial(stages.compute, self, found, trial, labels, source)
        return Job(found.total, inputs, compute, found.skips, recorded)
