"""Stockholm and Clustal. Biopython joins their blocks, once the lines have its spelling."""

import io
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from counterprobe.codes.data.alphabets import NO_GAPS
from counterprobe.codes.data.fasta import lines_of
from counterprobe.codes.settings import require_few_letters
from counterprobe.errors import InputError
from counterprobe.inputs.records import Record

STOCKHOLM = re.compile(r"#\s*STOCKHOLM\b", re.IGNORECASE)
CLUSTAL = re.compile(r"(?i)CLUSTAL|(MUSCLE|PROBCONS|MSAPROBS|Kalign|Biopython)\b.*\b(align|\d)")
_STRUCTURE_LINE = re.compile(r"(?i)#=G(?:R\s+(\S+)\s+SS|C\s+SS_cons)\s+(\S+)")


def stockholm(path: Path, limit: int | None) -> Iterator[Record]:
    alignment, begun, closed = _Alignment(path, limit), False, False
    for number, line in enumerate(lines_of(path), 1):
        if line == "//" or STOCKHOLM.match(line):
            # What precedes a header without a closing // is a title, or an alignment cut short.
            if line == "//" or begun:
                yield from alignment.family()
            alignment, begun, closed = _Alignment(path, limit), line != "//", line == "//"
        else:
            alignment.add(number, line)
    if closed and alignment.starts:
        raise InputError(
            f"{path}, line {min(alignment.starts.values())}: text below the last //. Remove it, or "
            "if it is an alignment, end it with // too."
        )
    yield from alignment.family()


def clustal(path: Path, limit: int | None) -> Iterator[Record]:
    """Without their counts of letters and lines of conservation, its blocks are Stockholm's."""
    alignment, titled = _Alignment(path, limit), False
    for number, line in enumerate(lines_of(path), 1):
        if not line.strip("*:.+ \t"):
            alignment.add(number, "")
        # A row may be named after its aligner, but a title stands alone or goes on in words.
        elif titled and (row := re.fullmatch(r"(\S+\s+[A-Za-z.*~?-]+)(\s+\d+)?", line)):
            alignment.add(number, row[1])
        elif not titled or CLUSTAL.match(line):
            yield from alignment.rows()
            alignment, titled = _Alignment(path, limit), True
        else:
            alignment.add(number, line)
    yield from alignment.rows()


class _Alignment:
    """Gathers the lines of the first `limit` rows. Each row gets a name of its own, `N:NAME`."""

    def __init__(self, path: Path, limit: int | None) -> None:
        self.starts: dict[str, int] = {}
        self._path, self._limit, self._letters = path, limit, 0
        self._lines, self._tags = ["# STOCKHOLM 1.0"], dict[str, str]()
        self._names, self._in_block = set[str](), Counter[str]()

    def add(self, number: int, line: str) -> None:
        if not line:
            self._in_block.clear()
        elif not line.startswith("#"):
            name, *pieces = line.split()
            if self._keeps(name):
                self._names.add(name)
                self._in_block[name] += 1
                own_name, columns = f"{self._in_block[name]}:{name}", "".join(pieces)
                self.starts.setdefault(own_name, number)
                self._lines.append(f"{own_name} {columns}")
                self._letters += len(columns.translate(NO_GAPS))
                require_few_letters(self._letters, f"{self._path}, line {number}")
        elif tag := re.match(r"(?i)#=GF\s+(AC|ID)\s+(\S+)", line):
            self._tags[tag[1].upper()] = tag[2]
        elif (marks := _STRUCTURE_LINE.fullmatch(line)) and (not marks[1] or self._keeps(marks[1])):
            heading = f"#=GR 1:{marks[1]} SS" if marks[1] else "#=GC SS_cons"
            self._in_block[heading] += 1
            if self._in_block[heading] == 1:
                self._lines.append(f"{heading} {marks[2]}")

    def _keeps(self, name: str) -> bool:
        return name in self._names or len(self._names) != self._limit

    def rows(self, family: str | None = None) -> Iterator[Record]:
        from Bio import AlignIO

        if not self.starts:
            return
        try:
            aligned = AlignIO.read(io.StringIO("\n".join(self._lines)), "stockholm")
        except (ValueError, TypeError):
            raise InputError(
                f"{self._path}, the alignment from line {min(self.starts.values())}: its rows "
                "differ in length. Every row and structure needs a name and the same number of "
                "columns; check that the file is whole."
            ) from None
        for row in aligned:
            marks = {**aligned.column_annotations, **row.letter_annotations}
            fields = {"id": row.id.partition(":")[2], "sequence": str(row.seq), "family": family}
            fields["structure"] = marks.get("secondary_structure")
            yield Record(f"line {self.starts[row.id]}", fields)

    def family(self) -> Iterator[Record]:
        """In Stockholm, a hit that was found twice may be aligned in two ways, and counts once."""
        unnamed = f"alignment from line {min(self.starts.values(), default=0)}"
        letters: dict[str, str] = {}
        for row in self.rows(self._tags.get("AC") or self._tags.get("ID") or unnamed):
            name, ungapped = row.fields["id"], row.fields["sequence"].translate(NO_GAPS).upper()
            if name not in letters:
                letters[name] = ungapped
                yield row
            elif letters[name] != ungapped:
                raise InputError(
                    f"{self._path}, {row.place}: {name!r} names two different rows of one block. "
                    "Rename one, or put an empty line between the blocks."
                )
