"""The named layouts of a file of records, and how each is recognised."""

import io
import itertools
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from counterprobe.codes.data import alignments, fasta
from counterprobe.codes.data.alignments import CLUSTAL, STOCKHOLM
from counterprobe.codes.settings import MOST_LETTERS, require_few_letters
from counterprobe.errors import InputError
from counterprobe.inputs.records import MissingColumns, Record, read_records
from counterprobe.inputs.tables import parquet_files
from counterprobe.inputs.text import read_lines

_LINES_OF_SIGNATURE = 50
_CHARACTERS_THAT_TELL = 200_000
_ALIGNMENTS = {"stockholm": alignments.stockholm, "clustal": alignments.clustal}
# How a file starts, and the name that we and Biopython have for its layout.
_SIGNATURES = {
    r"@.*\n[A-Za-z.\n-]+\n\+": "fastq",
    r">(P1|F1|D[1LC]|R[LC]|N[13]|XX);": "pir",
    r"LOCUS {2,}\S": "genbank",
    r"ID   .* AA\.\n": "swiss",
    r"ID   \S": "embl",
}
_TO_FASTA = "Convert it to FASTA, for example with Biopython's SeqIO.convert."
_DOT_BRACKET = "Convert it to dot-bracket, for example with RNAstructure's ct2dot."
_INTERVALS = "Put its intervals in a JSON Lines record, as [start, end, label] in seconds."
# How a file that is not read starts, what it is, and the way out.
_NOT_READ = {
    r"(?i)#NEXUS": ("a NEXUS file", _TO_FASTA),
    r"(?i)#mega": ("a MEGA alignment", "Export it as FASTA."),
    r"\d+\s+\d+( +[IS])?\n\S+\s*[A-Za-z.?-]{3}": ("a PHYLIP alignment", _TO_FASTA),
    r"!![AN]A_|PileUp|.*\bMSF: *\d+": ("a GCG or MSF alignment", _TO_FASTA),
    r"##maf": ("a MAF alignment", _TO_FASTA),
    r"(.*\n)*1\s+[A-Za-z]\s+0\s+2([ \t]+-?\d+){2,}$": ("a connectivity table (CT)", _DOT_BRACKET),
    r"(.*\n)*1\s+[A-Za-z]([ \t]+[-\d.]+)+\n2\s+[A-Za-z]([ \t]+[-\d.]+)+$": (
        "a BPSEQ file",
        "Write it as a >name line, the sequence, and its dot-bracket structure.",
    ),
    r"@(HD|SQ)\t": ("a SAM file", "Convert it with `samtools fasta`."),
    r"##fileformat=VCF": ("a VCF file of variants", "Apply them with `bcftools consensus`."),
    r"HMMER\d|HHsearch \d|INFERNAL": ("a profile", "Give the alignment that it was built from."),
    r"T?BLAST[NPX] \d|# (hmm|cm|nhmm|phmm|jackhmm)\w+ ::|Query +\S+.*\nMatch_columns": (
        "a search report",
        "Give the hits as an alignment: FASTA, A3M or Stockholm.",
    ),
    r"HEADER {4}|ATOM +\d+ |data_\w+\n(#|_|loop_)": ("a PDB or mmCIF structure", _TO_FASTA),
    r'File type = "ooTextFile': ("a Praat TextGrid", _INTERVALS),
}


def layout_of(path: Path, heading: str | None = None) -> str:
    """The layout that the file's first lines show. `heading` is that of a table's sequences."""
    if parquet_files(path):
        return "table"
    head, size = [], 0
    for line in filter(None, fasta.lines_of(path)):
        # The head ends with a whole record, unless that is very long.
        if size > _CHARACTERS_THAT_TELL * (1 if line.startswith(">") else 2):
            break
        head.append(line[:_CHARACTERS_THAT_TELL])
        size += len(line)
    start = "".join(f"{line[:2000]}\n" for line in head[:_LINES_OF_SIGNATURE])
    for signature, layout in _SIGNATURES.items():
        if re.match(signature, start):
            return layout
    for signature, (kind, way_out) in _NOT_READ.items():
        if re.match(signature, start, re.MULTILINE):
            raise InputError(f"{path} is {kind}, which is not read. {way_out}")
    name = re.escape(heading or "sequence")
    header = re.compile(rf'(?i)(?![#;]).*([,;\t])\s*"?{name}"? *($|\1)')
    if CLUSTAL.match(start) and "\n>" not in start and not header.match(head[0]):
        return "clustal"
    separator = None
    for line, below in itertools.pairwise([*start.splitlines(), ""]):
        if STOCKHOLM.match(line) or line.startswith("#=G"):
            return "stockholm"
        # Names pasted into a spreadsheet often keep their >.
        if line.startswith(">") and not (separator and separator in line):
            return fasta.kind_of_fasta(path, head)
        if fasta.are_nucleotides(line) and fasta.is_structure(below):
            return "dot-bracket"
        if found := header.match(line):
            separator = found[1]
    return "table"


def records_of(
    path: Path, layout: str, columns: Mapping[str, str], limit: int | None
) -> Iterator[Record]:
    """At least the first `limit`. `columns` has the column of each field that was named."""
    if layout == "table":
        return iter(_table(path, columns, limit))
    if layout in _ALIGNMENTS:
        return _ALIGNMENTS[layout](path, limit)
    return fasta.READERS[layout](path) if layout in fasta.READERS else _by_biopython(path, layout)


def _table(path: Path, columns: Mapping[str, str], limit: int | None) -> list[Record]:
    """JSON Lines, JSON, CSV or Parquet."""
    heading, sizes = columns.get("sequence", "sequence"), Counter[str]()

    def keep(name: str, value: Any) -> Any:
        if name == heading and isinstance(value, str):
            sizes[name] += len(value) - value.count("-") - value.count(".")
            require_few_letters(sizes[name], str(path))
        elif type(value) is list and name != "audio" and (not columns or name in columns.values()):
            # Beside letters, a list may be anything else, and the letters' limit holds for labels.
            sizes[name] += len(value) * (not sizes[heading])
            require_few_letters(sizes[name], f"{path}, column {name!r}", "rows")
        # A string for each row's label would take more memory than the whole study.
        if type(value) is list:
            return [sys.intern(item) if type(item) is str else item for item in value]
        return value

    # A spreadsheet's header has to be found by a name, while the others show their own lists.
    named = [*columns.values()][:1]
    if not named and not parquet_files(path):
        start = "".join(line[:2000] for line in itertools.islice(read_lines(path), 50))
        named = [] if re.match(r'(?s)\s*[\[{].*": *\[', start) else [heading]
    try:
        return read_records(path, named, keep, nested=columns.values(), most=limit)
    except MissingColumns as error:
        raise InputError(
            f"{error} Name another column with --column sequence=NAME, or for records without "
            "letters with --label. For FASTA, Stockholm and others, see --layout."
        ) from None


class _OpenFile(io.TextIOBase):
    """A file's lines as Biopython wants them. `held` counts the characters of one record."""

    def __init__(self, path: Path) -> None:
        self._path, self.held = path, 0
        self._lines = itertools.dropwhile(str.isspace, read_lines(path))

    def read(self, size: int | None = 0) -> str:
        """Biopython reads nothing, to learn whether the file is text."""
        return ""

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        line = next(self._lines, "").rstrip("\x1a\0")
        self.held += len(line)
        if self.held > 4 * MOST_LETTERS:
            raise InputError(
                f"{self._path} has a record past the limit of {4 * MOST_LETTERS:,} characters. Cut "
                "it into shorter sequences, and use a sample of them."
            )
        return line


def _by_biopython(path: Path, layout: str) -> Iterator[Record]:
    from Bio import SeqIO

    file = _OpenFile(path)
    try:
        for number, record in enumerate(SeqIO.parse(file, layout), 1):
            file.held = 0
            yield Record(f"record {number}", {"id": record.id, "sequence": str(record.seq)})
    except InputError:
        raise
    except (ValueError, AssertionError, IndexError) as error:
        raise InputError(
            f"{path} cannot be read as {layout} ({str(error)[:200]}). Check that it is whole and "
            "holds the sequences, or name another --layout."
        ) from None
