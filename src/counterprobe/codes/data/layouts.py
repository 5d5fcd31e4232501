"""The named layouts of a file of records, and how each is recognised."""

import io
import itertools
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from counterprobe.codes.data import fasta
from counterprobe.codes.settings import MOST_LETTERS
from counterprobe.errors import InputError
from counterprobe.inputs.records import MissingColumns, Record, read_records
from counterprobe.inputs.tables import parquet_files
from counterprobe.inputs.text import read_lines

GAPS = "-._~"

_LINES_OF_SIGNATURE = 50
_CHARACTERS_THAT_TELL = 200_000
_STRUCTURE = "secondary_structure"
_STOCKHOLM = re.compile(r"#\s*STOCKHOLM\b", re.IGNORECASE)
_CLUSTAL = re.compile(r"(?i)CLUSTAL|(MUSCLE|PROBCONS|MSAPROBS|Kalign|Biopython)\b.*\b(align|\d)")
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
    if _CLUSTAL.match(start) and "\n>" not in start and not header.match(head[0]):
        return "clustal"
    separator = None
    for line, below in itertools.pairwise([*start.splitlines(), ""]):
        if _STOCKHOLM.match(line) or line.startswith("#=G"):
            return "stockholm"
        # Names pasted into a spreadsheet often keep their >.
        if line.startswith(">") and not (separator and separator in line):
            return fasta.kind_of_fasta(path, head)
        if fasta.are_nucleotides(line) and fasta.is_structure(below):
            return "dot-bracket"
        if found := header.match(line):
            separator = found[1]
    return "table"


def table(path: Path, columns: Mapping[str, str], limit: int | None) -> Iterable[Record]:
    """JSON Lines, JSON, CSV or Parquet. `columns` has the column of each field that was named."""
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


def require_few_letters(count: int, place: str, unit: str = "letters") -> None:
    if count > MOST_LETTERS:
        raise InputError(
            f"{place}: past the limit of {MOST_LETTERS:,} {unit}. Use a sample, or --limit."
        )


def _by_biopython(layout: str, path: Path) -> Iterator[Record]:
    from Bio import SeqIO

    text = io.StringIO()
    for line in itertools.dropwhile(str.isspace, read_lines(path)):
        text.write(line.rstrip("\x1a\0"))
        if text.tell() > 4 * MOST_LETTERS:
            raise InputError(
                f"{path} is past the limit of {4 * MOST_LETTERS:,} characters for the {layout} "
                "layout. Use a sample of the sequences, or convert it to FASTA."
            )
    text.seek(0)
    try:
        for number, found in enumerate(SeqIO.parse(text, layout), 1):
            yield Record(f"record {number}", {"id": found.id, "sequence": str(found.seq)})
    except (ValueError, AssertionError, IndexError) as error:
        raise InputError(
            f"{path} cannot be read as {layout} ({str(error)[:200]}). Check that it is whole and "
            "holds the sequences, or name another --layout."
        ) from None


def _clustal(path: Path) -> Iterator[Record]:
    """Without their counts of letters and lines of conservation, its blocks are Stockholm's."""
    lines: list[tuple[int, str]] = []
    for number, line in itertools.dropwhile(lambda n: not n[1], enumerate(fasta.lines_of(path), 1)):
        # A row may be named after its aligner, but a title stands alone or goes on in words.
        if row := lines and re.fullmatch(r"(\S+\s+[A-Za-z.*~?-]+)(\s+\d+)?", line):
            lines.append((number, row[1] if line.strip("*:. \t") else ""))
        elif not lines or _CLUSTAL.match(line):
            yield from _alignment(path, lines, None)
            lines = [(number, "")]
        else:
            lines.append((number, line if line.strip("*:.+ \t") else ""))
    yield from _alignment(path, lines, None)


def _stockholm(path: Path) -> Iterator[Record]:
    lines: list[tuple[int, str]] = []
    about: dict[str, str] = {}
    begun = closed = False
    for number, line in enumerate(fasta.lines_of(path), 1):
        if line == "//" or _STOCKHOLM.match(line):
            # What precedes a header without a closing // is a title, or an alignment cut short.
            if line == "//" or begun:
                yield from _alignment(path, lines, about.get("AC") or about.get("ID", ""))
            lines, about, begun, closed = [], {}, line != "//", line == "//"
        elif tag := re.match(r"(?i)#=GF\s+(AC|ID)\s+(\S+)", line):
            about[tag[1].upper()] = tag[2]
        else:
            lines.append((number, line))
    if closed and (stray := [number for number, line in lines if line[:1] not in "#"]):
        raise InputError(
            f"{path}, line {stray[0]}: text below the last //. Remove it, or if it is an "
            "alignment, end it with // too."
        )
    yield from _alignment(path, lines, about.get("AC") or about.get("ID", ""))


def _alignment(path: Path, lines: list[tuple[int, str]], family: str | None) -> Iterator[Record]:
    """Biopython joins the blocks, once the tags have its spelling and each row has its own name."""
    from Bio import AlignIO

    tidy, places, seen = ["# STOCKHOLM 1.0"], dict[str, int](), Counter[str]()
    for number, line in lines:
        if not line:
            seen.clear()
        elif not line.startswith("#"):
            name, *columns = line.split()
            seen[name] += 1
            places.setdefault(f"{seen[name]}:{name}", number)
            tidy.append(f"{seen[name]}:{name} {''.join(columns)}")
        elif own := re.fullmatch(r"(?i)#=G(?:R\s+(\S+)\s+SS|C\s+SS_cons)\s+(\S+)", line):
            seen[tag := f"#=GR 1:{own[1]} SS" if own[1] else "#=GC SS_cons"] += 1
            tidy += [f"{tag} {own[2]}"] * (seen[tag] == 1)
    if not places:
        return
    where = f"alignment from line {min(places.values())}"
    try:
        aligned = AlignIO.read(io.StringIO("\n".join(tidy)), "stockholm")
    except (ValueError, TypeError):
        raise InputError(
            f"{path}, the {where}: its rows differ in length. Every row and structure needs a name "
            "and the same number of columns; check that the file is whole."
        ) from None
    letters: dict[str, str] = {}
    for row in aligned:
        name, place = row.id.partition(":")[2], f"line {places[row.id]}"
        fields = {"id": name, "sequence": str(row.seq)}
        # In Stockholm, a hit that was found twice may be aligned in two ways, and counts once.
        if family is not None:
            ungapped = re.sub(f"[{GAPS}]", "", fields["sequence"]).upper()
            if letters.setdefault(name, ungapped) != ungapped:
                raise InputError(
                    f"{path}, {place}: {name!r} names two different rows of one block. Rename "
                    "one, or put an empty line between the blocks."
                )
            fields["family"] = family or where
        if marks := {**aligned.column_annotations, **row.letter_annotations}.get(_STRUCTURE):
            fields["structure"] = marks
        if family is None or row.id.startswith("1:"):
            yield Record(place, fields)


READERS: dict[str, Callable[[Path], Iterator[Record]]] = {
    "fasta": fasta.fasta,
    "fasta-states": fasta.fasta_states,
    "dot-bracket": fasta.dot_bracket,
    "pdb-ss": fasta.pdb_ss,
    "stockholm": _stockholm,
    "clustal": _clustal,
} | {layout: partial(_by_biopython, layout) for layout in _SIGNATURES.values()}
"""Every layout but `table`."""
