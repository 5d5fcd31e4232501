"""FASTA, and the three layouts that put a structure beside each of its sequences."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from counterprobe.codes.data.alphabets import looks_like_nucleotides
from counterprobe.codes.settings import MOST_LETTERS
from counterprobe.errors import InputError
from counterprobe.inputs.records import Record
from counterprobe.inputs.text import read_lines

# Records of an alignment that describe its columns: HH-suite's, the PDB's and Stockholm's.
_ANNOTATION = re.compile(
    r"(?i)(ss|sa|aa)_(pred|conf|dssp|cons)\w*$|.*:(secstr|disorder)$|#=G[CR]|(pp|seq)_cons$"
)
_ENERGY = re.compile(r"\s|[(\[{]\s*[-+]?\d")
_ENERGIES = r"(\s+-?\d+\.\d+)+$"
_STRUCTURE = re.compile(r"[.,:_~|&+()\[\]{}<>A-Za-z-]+")
# DSSP's states, a membrane topology or a signal peptide's. Half of all amino acids are none.
_STATES = re.compile(r"(?i)[HECLGITSBPMOXU.~-]+")
_FEWEST_STATES = 10


def lines_of(path: Path, blanks: str | None = None) -> Iterator[str]:
    for line in read_lines(path):
        # Joined files carry a byte-order mark in the middle, and MMseqs2 ends each entry with a
        # zero byte. Headers are often Latin-1, and only name a record, so odd bytes may go.
        yield line.strip(blanks).strip("\ufeff\x1a\0").encode(errors="replace").decode()


def kind_of_fasta(path: Path, head: Sequence[str]) -> str:
    """Which of the four layouts the file's first lines have. They settle it for every record."""
    if any(re.match(r"(?i)>\S+:secstr\b", line) for line in head):
        return "pdb-ss"
    if any(map(is_structure, head)):
        return "dot-bracket"
    bodies = [body for _, _, body in _entries(path, head, False) if body]
    halved = [both for both in map(_protein_and_states, bodies) if both]
    # A line of gaps has few letters, and a linker is all G and S.
    telling = [
        states
        for protein, states in halved
        if sum(map(str.isalpha, states)) >= _FEWEST_STATES
        and re.search("(?i)[HECLIO]", states)
        and not (_STATES.fullmatch(protein) or are_nucleotides(protein))
    ]
    if not telling or sum(len(body) > 1 for body in bodies) > 2 * len(halved):
        return "fasta"
    # A tag such as GSHHHHHH has neither coil nor strand, or is the same in every record.
    is_tag = len(set(telling)) == 1 < len(telling) or not re.search(
        "(?i)[CLEO.-]", "".join(telling)
    )
    if len(halved) == len(bodies) and not is_tag:
        return "fasta-states"
    raise InputError(
        f"{path}: a line such as {telling[0][:30]!r} could be amino acids, or the states of those "
        "above it. Say which, with --layout fasta or --layout fasta-states."
    )


def fasta(path: Path) -> Iterator[Record]:
    for start, name, body in _entries(path, lines_of(path), False):
        yield _record(start, name, "".join(body))


def fasta_states(path: Path) -> Iterator[Record]:
    """The second half of a record's lines gives a state for each amino acid of the first."""
    for start, name, body in _entries(path, lines_of(path), False):
        half = -(-len(body) // 2)
        if len(body) > 1 and not _STATES.fullmatch("".join(body[half:])):
            yield Record(f"line {start}", {}, "not a protein and its states (see --layout fasta)")
        else:
            yield _record(start, name, "".join(body[:half]), "".join(body[half:]))


def dot_bracket(path: Path) -> Iterator[Record]:
    for start, name, body in _entries(path, lines_of(path), True):
        yield _record(start, name, *_sequence_and_structure(body))


def pdb_ss(path: Path) -> Iterator[Record]:
    """Each chain has a record `ID:A:sequence`, and then `ID:A:secstr` with a space for coil."""
    seen = set()
    # Chain by chain, since the whole file is past the limit, and is read with --limit.
    for chain, own in itertools.groupby(_pdb_entries(path), lambda entry: entry[1]):
        entries = list(own)
        bodies = {part: body for _, _, part, body in entries}
        if "sequence" not in bodies and chain in seen:
            raise InputError(f"{path}: put the states of {chain} directly below its sequence.")
        seen.add(chain)
        for start, _, _, body in (entry for entry in entries if entry[2] == "sequence"):
            fields = {"id": chain, "sequence": "".join(body)}
            for label, part, blank in (("structure", "secstr", "C"), ("disorder", "disorder", "-")):
                if (lines := bodies.get(part)) is not None:
                    # An editor may have taken the coil from the end of a line.
                    pairs = itertools.zip_longest(lines, body, fillvalue="")
                    fields[label] = "".join(a.ljust(len(b)) for a, b in pairs).replace(" ", blank)
            yield Record(f"line {start}", fields)


def _pdb_entries(path: Path) -> Iterator[tuple[int, str, str, list[str]]]:
    """Each record's first line, chain and part, and its lines with their leading spaces."""
    start, name, body = 0, "", list[str]()
    for number, line in enumerate(itertools.chain(lines_of(path, "\n"), [">"]), 1):
        if not line.startswith(">"):
            body.append(line.rstrip())
            continue
        if start:
            chain, _, part = name.rpartition(":")
            part = part.lower() if _ANNOTATION.match(name) else "sequence"
            yield start, chain or name, part, body
        start, name, body = number, line[1:].strip(), []


def _record(start: int, name: str, sequence: str, structure: str = "") -> Record:
    fields = {"id": name or None, "sequence": sequence, "structure": structure or None}
    return Record(f"line {start}", fields)


def _entries(
    path: Path, lines: Iterable[str], folded: bool
) -> Iterator[tuple[int, str, list[str]]]:
    """Each sequence's first line, its name, and the lines below that."""
    start, name, ended, size = 0, "", False, 0
    body: list[str] = []
    for number, line in enumerate(itertools.chain(lines, [">"]), 1):
        # CONTRAfold and EternaFold give the structure a name line of its own.
        if folded and body and not ended and line == ">structure":
            continue
        marks = folded and (is_structure(line) or (len(body) == 1 and _is_knot(line, body[0])))
        # bpRNA names an entry in a comment, and RNAfold needs no name at all.
        named = not marks and line.startswith((">", "#Name:") if folded else ">")
        if named or (folded and (ended or not start) and are_nucleotides(line)):
            if start and not _ANNOTATION.match(name):
                yield start, name, body
            # RNAstructure puts the energy before the name.
            title = re.sub(r"^(>|#Name:)\s*((ENERGY|dG) = \S+)?", "", line).split()
            start, name, ended, size = number, title[0] if named and title else "", False, 0
            body = [] if named else [line]
        elif not line or line.startswith((";", "#")) or line in ("//", "@"):
            continue
        elif not start and re.fullmatch(r"[A-Za-z.*-]{20,}", line):
            raise InputError(
                f"{path}, line {number}: a sequence above the first >name line. Give it one."
            )
        elif not marks and ">" in line and re.search(r"[A-Za-z.)\0]>", line):
            raise InputError(
                f"{path}, line {number}: a >name in the middle of the line, as when files "
                "with no final line break are joined. Break the line before it."
            )
        elif (size := size + len(line)) > MOST_LETTERS:
            raise InputError(
                f"{path}, line {start}: this record alone is past the limit of {MOST_LETTERS:,} "
                "letters. Cut it into shorter sequences, and use a sample of them."
            )
        else:
            ended |= marks or (folded and len(body) == 1 and line == "." * len(body[0]))
            body.append(line)


def are_nucleotides(line: str) -> bool:
    """Also with a few ambiguous letters, gaps, breaks between strands, or energies."""
    letters = re.fullmatch(r"(?=.*[ACGUT])[A-Z&_-]+", re.sub(_ENERGIES, "", line).upper())
    return bool(letters and looks_like_nucleotides(re.sub("[&_-]", "", letters[0])))


def is_structure(line: str) -> bool:
    """Whether this is a line of dot-bracket notation, which an energy may follow."""
    if line.isalpha():
        return False
    marks = _ENERGY.split(line, maxsplit=1)[0]
    if not _STRUCTURE.fullmatch(marks) or re.match(r">(?![.>]+<|[.>]+$)", marks):
        return False
    if not marks.strip("."):
        return bool(re.search(r"\d\.\d", line))
    # Letters mark pseudoknots, but mostly letters are a sequence with a modification.
    mostly_marks = 2 * sum(map(str.isalpha, marks)) <= len(marks)
    return mostly_marks and bool(re.search(r"[()<>]|\.[\[\]{}]|\+\+", marks))


def _is_knot(line: str, sequence: str) -> bool:
    """Whether this is the structure of `sequence`, although it pairs mostly by A and a."""
    marks = _ENERGY.split(line, maxsplit=1)[0]
    if len(marks) != len(sequence) or not re.search(r"[.(\[{]", marks):
        return False
    opened, closed = (sorted(re.findall(case, marks)) for case in ("[A-Z]", "[a-z]"))
    return bool(_STRUCTURE.fullmatch(marks)) and [mark.lower() for mark in opened] == closed


def _sequence_and_structure(body: list[str]) -> tuple[str, str]:
    if len(body) == 2 and _is_knot(body[1], body[0]):
        return body[0], _ENERGY.split(body[1], maxsplit=1)[0]
    marked = next((n for n, line in enumerate(body) if n and is_structure(line)), len(body))
    # A structure may be wrapped as its sequence is, and so begin with whole lines of dots.
    first_line = marked
    while first_line > 1 and not body[first_line - 1].strip("."):
        first_line -= 1
    for cut in range(first_line, marked + 1):
        # RNAsubopt writes energies after the sequence, and RNAfold -p further structures.
        sequence = "".join(re.sub(rf"{_ENERGIES}|\s", "", line) for line in body[:cut])
        structure = ""
        for line in body[cut:]:
            if len(structure) < len(sequence):
                structure += _ENERGY.split(line, maxsplit=1)[0]
        if len(structure) == len(sequence):
            break
    return sequence, structure


def _protein_and_states(body: list[str]) -> tuple[str, str] | None:
    upper, lower = body[: len(body) // 2], body[len(body) // 2 :]
    protein, states = "".join(upper), "".join(lower)
    fits = list(map(len, upper)) == list(map(len, lower)) and protein.isalpha()
    return (protein, states) if fits and _STATES.fullmatch(states) else None


READERS = {
    "fasta": fasta,
    "fasta-states": fasta_states,
    "dot-bracket": dot_bracket,
    "pdb-ss": pdb_ss,
}
