import csv
import gzip
import io
import json
from itertools import product

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from counterprobe import InputError
from counterprobe.inputs import text
from counterprobe.inputs.records import read_records

REQUIRED = ("image", "label")
CLEAN = [{"image": "a.png", "label": "café, noir"}, {"image": "b.png", "label": "猫"}]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in CLEAN)
CSV = 'image,label\na.png,"café, noir"\nb.png,猫\n'


def read(tmp_path, content, name="records.txt"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_records(tmp_path / name, REQUIRED)


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        LINES.strip(),
        "\n" + LINES.replace("\n", "\n\n"),
        "My questions\n" + LINES,
        LINES.replace('"image"', '"Image "'),
        LINES.replace("}\n", "},\n# a note\n"),
        "".join(json.dumps(record, indent=2) + "\n" for record in CLEAN),
        LINES.replace("}", ', "answer": NaN, "note": null}'),
        json.dumps(CLEAN),
        json.dumps(CLEAN, indent=2),
        json.dumps({"version": 1, "questions": CLEAN}, indent=1),
        CSV,
        "Export, March\n\n" + CSV.replace("image,label", "IMAGE, Label") + ",\n\n",
        "sep=;\nimage;label;\na.png;café, noir;\n;;\nb.png;猫;\n",
        "label\timage\ncafé, noir\ta.png\nlabel\timage\n 猫 \tb.png",
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_records(tmp_path, content):
    for newline, encoding in product(["\n", "\r\n", "\r"], ["utf-8", "utf-8-sig", "utf-16"]):
        records = read(tmp_path, content.replace("\n", newline).encode(encoding))
        assert [record.fields for record in records] == CLEAN, (newline, encoding)


def test_gzip(tmp_path):
    assert [r.fields for r in read(tmp_path, gzip.compress(CSV.encode()), "a.csv.gz")] == CLEAN


cells = st.text("ab é猫,;\"'{[=\t", min_size=1).map(lambda cell: f"x{cell}x")


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=5), st.sampled_from(",;\t|"))
def test_whatever_a_csv_writer_writes_is_read_back(tmp_path, rows, separator):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator).writerows([REQUIRED, *rows])
    assert [tuple(r.fields.values()) for r in read(tmp_path, buffer.getvalue())] == rows


@pytest.mark.parametrize(
    ("content", "places"),
    [
        (LINES.replace("\n", '\n\n{"image": \n', 1), ["line 1", "line 3", "line 4"]),
        (LINES.replace("\n", "\n[1, 2]\n", 1), ["line 1", "line 2", "line 3"]),
        ("title\n" + CSV.replace("b.png", "c.png,x,y\nb.png"), ["line 3", "line 4", "line 5"]),
    ],
)
def test_a_broken_line_keeps_its_place(tmp_path, content, places):
    records = read(tmp_path, content)
    assert [record.place for record in records] == places
    assert [bool(record.fault) for record in records] == [False, True, False]


@pytest.mark.parametrize("first", ['"image": "x.png", "label": "cat"}', "[1, 2]", '{"image'])
def test_a_broken_first_line_is_no_title(tmp_path, first):
    assert [bool(r.fault) for r in read(tmp_path, f"{first}\n{LINES}")] == [True, False, False]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("\n \n", "is empty"),
        ("image,label\n", "no records"),
        ("[]", "no records"),
        ("image,name\na,b\n", "column 'label'"),
        (LINES.replace("label", "name"), "column 'label'"),
        (json.dumps(CLEAN, indent=1)[:-9], "not valid JSON"),
        ("image,label\na.png,café\n".encode("cp1252"), "line 2: the text is not UTF-8"),
        ('image,label\na.png,"cat\nb.png,dog\n', "line 2: a quotation mark"),
        (LINES.replace("猫", "\\ud83d"), "line 2: the text is not UTF-8"),
        ("image,label,Label\na,b,c\n", "two columns"),
        (b"PK\x03\x04\xff\xfe", "JSON Lines, JSON or CSV"),
    ],
)
def test_an_unusable_file_names_its_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


def test_a_line_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "LONGEST_LINE", 20)
    with pytest.raises(InputError, match="line 1: past the limit"):
        read(tmp_path, LINES)


@pytest.mark.parametrize(
    "content",
    [
        LINES + "\0" * 99,
        CSV + "\0" * 99,
        json.dumps(CLEAN) + "\0",
        f"```json\n{LINES}```\n",
        json.dumps({"q1": CLEAN[0], "q2": CLEAN[1]}),
        json.dumps({"licences": [{"id": 1}], "data": CLEAN}),
        json.dumps({name: dict(enumerate(r[name] for r in CLEAN)) for name in REQUIRED}),
    ],
)
def test_padding_and_wrappers(tmp_path, content):
    assert [record.fields for record in read(tmp_path, content)] == CLEAN


def test_a_cell_of_several_lines_is_not_a_stray_quotation_mark(tmp_path):
    label = "Which?\nA. red, green\nB. blue, black"
    assert read(tmp_path, f'image,label\na.png,"{label}"\n')[0].fields["label"] == label


def test_a_single_record_is_not_taken_for_a_wrapper(tmp_path):
    record = CLEAN[0] | {"bbox": [{"x": 1}]}
    assert [r.fields for r in read(tmp_path, json.dumps(record))] == [record]


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        (
            'text\nGood, really\n"Two\nlines"\n"Yes, quoted"\n',
            "Good, really|Two\nlines|Yes, quoted",
        ),
        ('text\tn\n"Open\t1\nplain\t2\n', '"Open|plain'),
        ('text\tn\n"Open\t1\nshut"\t2\n"So" good\t3\n', '"Open|shut"|"So" good'),
        ('n\ttext\n1\t"Two\nlines"\n2\t"Say ""hi"""\n', 'Two\nlines|Say "hi"'),
    ],
)
def test_tables_of_free_text(tmp_path, content, texts):
    (tmp_path / "a.txt").write_text(content)
    assert "|".join(r.fields["text"] for r in read_records(tmp_path / "a.txt", ["text"])) == texts


def test_a_heading_that_wraps_in_its_cell(tmp_path):
    records = read(tmp_path, 'image,"Seen\nby",label\na.png,me,cat\n')
    assert records[0].fields == {"image": "a.png", "seen_by": "me", "label": "cat"}
    assert records[0].place == "line 3"


def test_files_joined_without_a_line_end(tmp_path):
    assert [r.fields for r in read(tmp_path, LINES.strip() + LINES)] == CLEAN * 2


@pytest.mark.parametrize("separator", ",;\t")
def test_rs_bare_na_is_missing_and_a_quoted_one_is_text(tmp_path, separator):
    content = '"image","label","by"\n"a.png",NA,"NA"\n"b.png","NA",NA\nc.png,"a ""NA""",Na\n'
    assert [r.fields for r in read(tmp_path, content.replace(",", separator))] == [
        {"image": "a.png", "by": "NA"},
        {"image": "b.png", "label": "NA"},
        {"image": "c.png", "label": 'a "NA"', "by": "Na"},
    ]


NESTED = [{"Meta": {"File Name": "a.png"}, "turns": [{"text": "Hi"}, {"text": "Ho"}]}] * 2


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet", None])
def test_a_dotted_name_reaches_inside_a_field(tmp_path, suffix):
    source = table = pd.DataFrame(NESTED)
    if suffix == "jsonl":
        table.to_json(source := tmp_path / "a.jsonl", orient="records", lines=True)
    elif suffix:
        getattr(table, f"to_{suffix}")(source := tmp_path / f"a.{suffix}")
    records = read_records(source, ["meta.file_name"], nested=["turns.1.text", "turns.2.text"])
    assert [r.fields["meta.file_name"] + r.fields["turns.1.text"] for r in records] == [
        "a.pngHo"
    ] * 2
    assert "turns.2.text" not in records[0].fields
    with pytest.raises(InputError, match=r"column 'meta\.name'"):
        read_records(source, ["meta.name"])


def test_a_folder_must_have_every_shard(tmp_path):
    shards = [tmp_path / f"test-0000{n}-of-00003.parquet" for n in range(3)]
    for count, shard in enumerate(shards):
        if count:
            for source in (tmp_path, tmp_path / "test*.parquet"):
                with pytest.raises(InputError, match=f"{count} of its 3 shards"):
                    read_records(source, REQUIRED)
        pd.DataFrame(CLEAN).to_parquet(shard)
    places = [(r.file, r.index) for r in read_records(tmp_path, REQUIRED)]
    assert places == [(shard, index) for shard in shards for index in (0, 1)]
    assert len(read_records(shards[1], REQUIRED)) == 2
