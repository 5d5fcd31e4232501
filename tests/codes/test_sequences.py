import gzip
import itertools
import re
import textwrap

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from counterprobe import InputError
from counterprobe.codes import read_sequences
from counterprobe.codes.data.labels import pairing
from counterprobe.codes.data.reading import read

TEXTS = st.lists(st.text("ACGU", min_size=1, max_size=30), min_size=1, max_size=4)
SAVED = st.fixed_dictionaries(
    {
        "encoding": st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
        "end": st.sampled_from(["\n", "\r\n", "\r", " \n"]),
        "title": st.sampled_from([[], [""], ["Exported sequences", ""]]),
        "last": st.booleans(),
        "name": st.sampled_from(["in.txt", "in.gz"]),
    }
)
SPELLINGS = st.sampled_from([str, str.lower, lambda text: text.replace("U", "T")])


def save(folder, lines, encoding="utf-8", end="\n", title=(), last=True, name="in.txt"):
    content = (end.join([*title, *lines]) + end * last).encode(encoding)
    (folder / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return folder / name


@given(TEXTS, SAVED, SPELLINGS, st.integers(3, 40), st.sampled_from([[], [""], ["; note"]]))
def test_fasta_however_it_is_saved(tmp_path_factory, texts, saved, spell, width, between):
    lines = []
    for number, text in enumerate(texts):
        lines += [f">s{number} 5'->3'", *textwrap.wrap(spell(f".{text}~"), width), *between]
    found = read_sequences(save(tmp_path_factory.getbasetemp(), lines, **saved))
    assert found.texts == texts
    assert [entry.id for entry in found.entries] == [f"s{n}" for n in range(len(texts))]


@given(
    TEXTS, SAVED, SPELLINGS, st.integers(3, 40), st.sampled_from([" ", "\t", "   "]), st.booleans()
)
def test_stockholm_however_it_is_saved(tmp_path_factory, texts, saved, spell, width, gap, closed):
    rows = {f"s{n}/1-9": spell(text).ljust(30, "-") for n, text in enumerate(texts)}
    rows[f"#=GC{gap}SS_cons"] = "." * 30
    lines = ["# STOCKHOLM 1.0", f"#=GF{gap}AC{gap}RF1"]
    for start in range(0, 30, width):
        lines += ["", *(f"{name}{gap}{row[start : start + width]}" for name, row in rows.items())]
    lines += ["//"] * closed
    found = read_sequences(save(tmp_path_factory.getbasetemp(), lines * 2, **saved))
    assert found.texts == texts * 2
    assert {entry.family for entry in found.entries} == {"RF1"}
    assert all(len(entry.labels["structure"]) == len(entry.text) for entry in found.entries)


@given(TEXTS, SAVED, SPELLINGS, st.sampled_from(",;\t"), st.sampled_from(["", ">"]), st.booleans())
def test_csv_however_it_is_saved(tmp_path_factory, texts, saved, spell, separator, mark, empty):
    rows = [["Name", "SEQUENCE", "Family"]]
    for number, text in enumerate(texts):
        rows += [[f"{mark}s{number}", f'"{spell(text)}"', f"f{number}"], *[[""] * 3] * empty]
    found = read_sequences(save(tmp_path_factory.getbasetemp(), map(separator.join, rows), **saved))
    assert found.texts == texts
    assert [entry.family for entry in found.entries] == [f"f{n}" for n in range(len(texts))]


@pytest.mark.parametrize("case", [str, str.lower, str.upper])
def test_stockholm_tags_in_any_case(tmp_path, case):
    lines = ["# STOCKHOLM 1.0", "#=GF AC 7", "1 GAC", "2 GAC", "#=GR 2 SS ...", "#=GC SS_cons <.>"]
    first, second = read_sequences(save(tmp_path, map(case, lines))).entries
    assert (first.family, first.labels) == ("7", {"structure": ["paired", "unpaired", "paired"]})
    assert second.labels == {"structure": ["unpaired"] * 3}


def test_a_title_like_a_header_leaves_fasta_fasta(tmp_path):
    assert read_sequences(save(tmp_path, ["Name, sequence", ">a", "ACGU"])).texts == ["ACGU"]


def test_a_spreadsheet_with_labels(tmp_path):
    lines = [
        "ID;Sequence;Family;Structure;Site",
        "a;gc-aagc;f;((...));0 1 1 0 0 1",
        "b;GCAT;g;(.);0110",
    ]
    found = read_sequences(save(tmp_path, lines), labels=["Site"])
    first, second = found.entries
    assert (first.id, first.text, first.family) == ("a", "GCAAGC", "f")
    assert first.labels["structure"] == ["paired"] * 2 + ["unpaired"] * 2 + ["paired"] * 2
    assert first.labels["site"] == list("011001")
    assert second.labels == {"site": list("0110")}
    assert [(skip.sample, skip.part) for skip in found.skips] == [(1, "structure")]


@pytest.mark.parametrize(
    ("cell", "classes"),
    [
        ("tensor([0, 1, -100, 1], device='cuda:0')", ["0", "1", None, "1"]),
        ("array([0, 1, 0, 1], dtype=int8)", ["0", "1", "0", "1"]),
        ("[np.int64(0), np.int64(1), None, nan]", ["0", "1", None, None]),
        ("[   0.    1. -100.   nan]", ["0", "1", None, None]),
        ("[[1 0]\n [0 1]\n [0 0]\n [0 1]]", ["0", "1", None, "1"]),
        ("c(0, 1, NA, 1)", ["0", "1", None, "1"]),
        ("{0,1,NULL,1}", ["0", "1", None, "1"]),
        ("0 1.0 nan 1", ["0", "1", None, "1"]),
        ("ni hao nan ren", ["ni", "hao", "nan", "ren"]),
        ("['null', 'nan', 'a,', None]", ["null", "nan", "a,", None]),
        ("H H E C", list("HHEC")),
        ("H  E", list("H  E")),
    ],
)
def test_a_list_in_a_cell(tmp_path, cell, classes):
    """With its gaps, the sequence is as long as some of the cells."""
    found = read_sequences(save(tmp_path, ["sequence,site", f'AC---GU,"{cell}"']), labels="site")
    assert found.entries[0].labels["site"] == classes


def test_a_structure_in_a_cell_as_a_list_or_with_an_energy(tmp_path):
    lines = ["sequence,structure", 'GAAC,"[1, 0, 0, 1]"', "GAAC,(..) -1.20"]
    first, second = read_sequences(save(tmp_path, lines)).entries
    assert first.labels["structure"] == list("1001")
    assert second.labels["structure"] == ["paired", "unpaired", "unpaired", "paired"]


def test_unusable_records_keep_their_place_and_are_listed(tmp_path):
    lines = [">a", "ACGU", ">empty", ">protein", "MKLEFPQ", ">b", "1 acgun acgur 10"]
    found = read_sequences(save(tmp_path, lines))
    assert [(entry.sample, entry.text) for entry in found.entries] == [
        (0, "ACGU"),
        (3, "ACGUNACGUR"),
    ]
    assert [(skip.reason, skip.place) for skip in found.skips] == [
        ("empty", "line 3"),
        ("wrong_alphabet", "line 4"),
    ]


def test_protein_keeps_t_and_u_apart(tmp_path):
    found = read_sequences(save(tmp_path, [">a", "mktuelf*"]))
    assert (found.alphabet.name, found.texts) == ("protein", ["MKTUELF*"])


@pytest.mark.parametrize(
    ("structure", "present", "expected"),
    [
        ("<<__>>", "111111", "ppuupp"),
        ("<<__>>", "111110", "upuupu"),
        (">>..<<", "011111", "upuupu"),
        ("(A.)a,", "111111", "ppuppu"),
    ],
)
def test_pairing(structure, present, expected):
    found = pairing(structure, [mark == "1" for mark in present])
    assert "".join(label[0] for label in found) == expected


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["# STOCKHOLM 1.0", "a ACGU", "a ACGG", "//"], "line 3: 'a' names two different rows"),
        (["# STOCKHOLM 1.0", "a ACGU", "b AC"], "from line 2.*same number of columns"),
        (["# STOCKHOLM 1.0", "//"], "no usable sequence"),
        (["# STOCKHOLM 1.0", "a MKLE", "//", "End of file"], "line 4: text below the last //"),
        ([">a", "ACGU>b", "ACGU"], "line 2: a >name in the middle"),
        (["ACGU" * 10, ">a", "ACGU"], "line 1: a sequence above"),
        (["CLUSTAL W", "", "a ACGU", "b ACGU", "", "a ACGU"], "same number of columns"),
        (["ACGU", "ACGU"], "FASTA"),
    ],
)
def test_ambiguous_files_are_refused(tmp_path, lines, message):
    with pytest.raises(InputError, match=message):
        read_sequences(save(tmp_path, lines))


def by_hand(text):
    """An independent reading of the published files."""
    if text.startswith(">"):
        return ["".join(record.splitlines()[1:]) for record in text.split("\n>")]
    found = []
    for alignment in text.split("\n//"):
        rows = {}
        for block in re.split(r"\n\s*\n", alignment):
            pieces = (line.split() for line in block.splitlines() if line.strip()[:1] not in "#")
            for name, piece in dict(pieces).items():
                rows[name] = rows.get(name, "") + piece
        found.append(rows.values())
    return list(itertools.chain(*found))


def test_published_files(real_data):
    paths = sorted((real_data / "rna" / "quirks").iterdir())
    assert len(paths) == 14
    for path in paths:
        expected = [re.sub("[^A-Z]", "", text.upper()) for text in by_hand(path.read_text())]
        found = read_sequences(path)
        assert found.texts == [text.replace("T", "U") for text in expected], path.name
        assert not found.skips


HAIRPIN, OPEN, FOLD = "GGGCAAAAGCCC", "AAACAAAACA", "((((....))))"
FOLDED = {
    "plain": [">a", HAIRPIN, FOLD, ">b", OPEN, "." * 10],
    "RNAfold": [">a", HAIRPIN, f"{FOLD} ( -5.10)", ">b", OPEN, "." * 10 + " (  0.00)"],
    "RNAfold without names": [HAIRPIN, f"{FOLD}(-15.10)", OPEN, "." * 10 + " (  0.00)", "@"],
    "RNAfold -p": [
        *(">a", HAIRPIN, f"{FOLD} ( -5.10)", "((({,...}))) [ -5.20]", f"{FOLD} {{ -5.10 d=0.21}}"),
        " frequency of mfe structure in ensemble 0.85; ensemble diversity 0.40",
        *(">b", OPEN, "." * 10 + " (  0.00)", "." * 10 + " [ -0.00]"),
    ],
    "RNAsubopt": [
        *(">a [100]", f"{HAIRPIN}  -5.10   1.00", f"{FOLD}  -5.10", ".(((....))).  -4.20"),
        *(">b [100]", f"{OPEN}   0.00   1.00", "." * 10 + "   0.00"),
    ],
    "ct2dot": [">ENERGY = -5.1  a", HAIRPIN, FOLD, ">b", OPEN, "." * 10],
    "bpRNA": [
        *("#Name: a", "#Length: 12", "#PageNumber: 1", HAIRPIN, FOLD, "SSSSHHHHSSSS", "N" * 12),
        *('S1 1..4 "GGGC" 9..12 "GCCC"', "#Name: b", OPEN, "." * 10),
    ],
    "wrapped": [">a", "GGGCAAAA", "GCCC", "((((....", "))))", ">b", OPEN[:8], "CA", "." * 8, ".."],
    "pseudoknots": [">a", HAIRPIN, "([A<....>a])", ">b", OPEN, "." * 10],
    "pairs by letters": [">a", HAIRPIN, "AAAA....aaaa", ">b", OPEN, "." * 10, ">ss_cons", FOLD],
    "CONTRAfold": [">a", HAIRPIN, ">structure", FOLD, ">b", OPEN, ">structure", "." * 10],
    "old arrows": [">a", HAIRPIN, ">>>>....<<<<", ">b", OPEN, "." * 10],
}


@pytest.mark.parametrize("writer", FOLDED)
def test_dot_bracket_files_as_their_writers_save_them(tmp_path, writer):
    found = read_sequences(save(tmp_path, FOLDED[writer]))
    assert (found.texts, found.skips) == ([HAIRPIN, OPEN], ())
    states = ["".join(state[0] for state in e.labels["structure"]) for e in found.entries]
    assert states == ["ppppuuuupppp", "u" * 10]


def test_no_nameless_record_is_lost(tmp_path):
    lines = [HAIRPIN, FOLD, "GGGCAARAGCCC", FOLD, "GGGC&GCCC", "((((&))))"]
    found = read_sequences(save(tmp_path, [*lines, "GGAGGAGGAGG", "++.++.++.++ (-18.00)"]))
    assert [(entry.sample, entry.text) for entry in found.entries] == [
        (0, HAIRPIN),
        (1, "GGGCAARAGCCC"),
        (3, "GGAGGAGGAGG"),
    ]
    assert "joins chains or strands" in found.skips[0].detail


ONE, TWO = "MKWVDFAYRNQL", "MKWDFAYRNQL"
RELATIVES = {
    "HH-suite": [
        *("#family", ">ss_dssp", "CCHHHHHH-EEC", ">sa_dssp", "ABCDEABCDEAB", ">ss_pred PSIPRED"),
        *("CCHHHHHHCEEC", ">ss_conf", "987654321987", ">a", ONE, ">b", "MKW-DFAyrNQL--"),
    ],
    "MMseqs2": ["#12\t1", ">a", ONE, "\0>b\t57\t0.9", TWO, "\0"],
    "A2M with a line of gaps": [">a", ONE, "." * 12, ">b", "MKW.DFAYRNQL", "-" * 12],
    "the PDB's ss.txt": [">a:A:sequence", ONE, ">a:A:secstr", "  HHHH  EE", ">b:A:sequence", TWO],
    "three lines": [">a", ONE, "CCHHHHHHCEEC", ">b", TWO, "iiiMMMMMooo"],
    "signal peptides and barrels": [">a", ONE, "SSSTTLLOOOOO", ">b", TWO, "PPBBBBOOOOP"],
    "wrapped states": [">a", ONE[:8], ONE[8:], "xchhhhhh", "ceec", ">b", TWO, "---hh------"],
    "PIR": [">P1;a", "A made-up protein", f"{ONE}*", "", ">P1;b", "sequence:b::::", f"{TWO}*"],
    "FASTQ": ["@a", ONE, "+", ">" * 12, "@b", TWO, "+", "@" * 11],
    "Clustal": [
        "CLUSTAL W (1.83)",
        "",
        "",
        f"a     {ONE}",
        "b     MKW-DFAYRNQL",
        "      *** ********",
    ],
    "Clustal Omega, without trailing spaces": [
        *("CLUSTAL O(1.2.4) multiple sequence alignment", "", "a  MKWVDF\t6", "b  MKW-DF\t5"),
        *("   ***", "", "a  AYRNQL\t12", "b  AYRNQL\t11", "   ******"),
    ],
    "Clustal with ragged names and a comment": [
        *("CLUSTALW", "", f"muscle {ONE}", "b MKW-DFAYRNQL", "#S ............"),
    ],
    "Stockholm with a hit aligned twice": [
        *("# STOCKHOLM 1.0", "a MKWV..", "b MKW...", "a MKWVD.", ""),
        *("a DFAYRNQL", "b DFAYRNQL", "a .FAYRNQL", "//", "\0"),
    ],
}


@pytest.mark.parametrize("writer", RELATIVES)
def test_annotations_are_never_read_as_letters(tmp_path, writer):
    found = read_sequences(save(tmp_path, RELATIVES[writer]))
    assert (found.texts, found.skips, found.total) == ([ONE, TWO], (), 2)


@pytest.mark.parametrize("kind", ["genbank", "embl"])
def test_database_entries(tmp_path, kind):
    from Bio import Seq, SeqIO, SeqRecord

    entry = SeqRecord.SeqRecord(Seq.Seq("ACGT" * 20), "a", annotations={"molecule_type": "DNA"})
    SeqIO.write([entry] * 2, tmp_path / "entries", kind)
    assert read_sequences(tmp_path / "entries").texts == ["ACGU" * 20] * 2


@pytest.mark.parametrize(
    ("lines", "name"),
    [
        (["#NEXUS", "begin data;"], "NEXUS"),
        ([" 2 8", "a         ACGUACGU", "b         ACGUACGU"], "PHYLIP"),
        (["  2  ENERGY = -1.0  a", "  1 G  0  2  0  1", "  2 C  1  0  0  2"], "CT.*ct2dot"),
        (["2 dG = -1.0 a", "1\tG\t0\t2\t0\t1\t0\t2", "2\tC\t1\t0\t0\t2\t1\t0"], "CT.*ct2dot"),
        ([*["# " + "note " * 20] * 6, "1 G -1 0.5", "2 C -1 0.5"], "BPSEQ"),
        (["Filename: a.bpseq", "1 G 0", "2 C 0"], "BPSEQ"),
        (["@HD\tVN:1.6", "@SQ\tSN:a"], "samtools"),
        (["BLASTP 2.15.0+", ">hit", "Length=12"], "search report"),
        (["HMMER3/f [3.4]", "NAME a"], "profile"),
    ],
)
def test_what_is_not_read_is_named(tmp_path, lines, name):
    with pytest.raises(InputError, match=name):
        read_sequences(save(tmp_path, lines))


def test_the_layout_is_named_and_can_be_chosen(tmp_path):
    path = save(tmp_path, RELATIVES["three lines"])
    assert read_sequences(path).layout == "fasta-states"
    assert read_sequences(path, layout="fasta").texts[0] == ONE + "CCHHHHHHCEEC"
    assert read_sequences(save(tmp_path, FOLDED["plain"])).layout == "dot-bracket"


def test_a_line_that_looks_like_states_is_never_guessed_to_be_them(tmp_path):
    tag, wrapped = "GSGSLEHHHHHH", [">b", ONE, ONE, ">c", ONE, TWO]
    assert read_sequences(save(tmp_path, [">a", ONE, tag, *wrapped])).texts[0] == ONE + tag
    for others in ([">b", TWO], [">b", ONE[::-1], tag]):
        with pytest.raises(InputError, match="--layout fasta or --layout fasta-states"):
            read_sequences(save(tmp_path, [">a", ONE, tag, *others]))


@pytest.mark.parametrize("trim", [str, str.rstrip])
def test_the_pdbs_structures_are_read(tmp_path, trim):
    lines = [">1A:A:sequence", "MKWV", "DFAY", "RN", ">1A:A:secstr", " HH ", "    ", "E "]
    lines += [">1A:A:disorder", "X---", "----", "-X", ">1A:a:sequence", "MKF", ">1A:a:secstr", "TT"]
    found = read_sequences(save(tmp_path, map(trim, lines)), labels=["disorder"])
    assert (found.layout, [e.id for e in found.entries]) == ("pdb-ss", ["1A:A", "1A:a"])
    assert ["".join(e.labels["structure"]) for e in found.entries] == ["CHHCCCCCEC", "TTC"]
    assert "".join(found.entries[0].labels["disorder"]) == "X--------X"


def test_the_pdbs_file_is_read_no_further_than_the_limit(tmp_path):
    lines = [">1A:A:sequence", "MKWV", ">1A:A:secstr", " HH ", ">1B:A:sequence", "MKF"]
    path = save(tmp_path, [*lines, ">1A:A:disorder", "X---"])
    assert read(path, "auto", limit=1).texts == ["MKWV"]
    with pytest.raises(InputError, match="states of 1A:A directly below"):
        read_sequences(path)


def test_columns_reach_nested_fields(tmp_path):
    path = save(
        tmp_path, ['{"seq": "ACGU", "family": "x", "m": {"clan": 7.0, "y": [[0, 1, 1, 0]]}}']
    )
    columns = {"sequence": "seq", "family": "m.clan", "site": "m.y.0"}
    (entry,) = read_sequences(path, labels=["site"], columns=columns).entries
    assert (entry.text, entry.family, entry.labels) == ("ACGU", "7", {"site": list("0110")})
    for wrong, message in (("family=m.kin", "no column 'm.kin'"), ("kin=m", "no field 'kin'")):
        with pytest.raises(InputError, match=message):
            read_sequences(path, columns=["sequence=seq", wrong])


def test_the_file_settles_which_column_groups_the_records(tmp_path):
    lines = ["sequence,Patient ID,site", "ACGU,p1,a b NA a", "GGCA,NA,a b a b", "NA,p2,NA"]
    found = read_sequences(save(tmp_path, lines), labels=["site"])
    assert [entry.family for entry in found.entries] == ["p1", None]
    assert (found.grouped_by, found.entries[0].labels["site"][2]) == ("patient_id", None)
    with pytest.raises(InputError, match="--column family=group"):
        read_sequences(save(tmp_path, ["sequence,group,cluster", "AC,a,1", "GU,a,2"]))


def test_parquet_shards_are_read_whole_or_not_at_all(tmp_path):
    for number in range(2):
        with pytest.raises(InputError):
            read_sequences(tmp_path)
        rows = pd.DataFrame({"sequence": ["ACGU"[number:]]})
        rows.to_parquet(tmp_path / f"train-0000{number}-of-00002.parquet")
    assert read_sequences(tmp_path).texts == ["ACGU", "CGU"]
