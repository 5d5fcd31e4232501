"""A benchmark comes back as it would have been saved without the dropped records."""

import base64
import gzip
import io
import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from counterprobe import InputError
from counterprobe.grounding.audit.export import Export
from counterprobe.grounding.data.benchmark import read_benchmark
from tests.grounding.toy import scene

RECORDS = [
    {
        "id": f"q{n}",
        "image": f"{n}.png",
        "question": f'Is "é{n}",\nred?',
        "answer": "no",
        "Odd": "007",
    }
    for n in range(5)
]
GONE = ("q0", "q3")
KEPT = [record for record in RECORDS if record["id"] not in GONE]


def lines(records, end="\n", **options):
    return "".join(json.dumps(record, **options) + end for record in records)


def table(records, **options):
    return pd.DataFrame(records).to_csv(index=False, **options)


def document(shape, **options):
    return lambda records: json.dumps(shape(records), **options) + "\n"


SAVED = {
    "a.jsonl": lambda r: lines(r, "\r\n", ensure_ascii=False).encode("utf-8-sig"),
    "broken.jsonl": lambda r: "A title\n" + lines(r) + '{"cut',
    "jq.json": lambda r: lines(r, indent=2),
    "a.jsonl.gz": lambda r: gzip.compress(lines(r).encode()),
    "a.csv": lambda r: "A title\n" + table(r, sep=";", quoting=1, lineterminator="\r\n"),
    "a.tsv": lambda r: table(r, sep="\t").encode("utf-16"),
    "list.json": document(list, indent=4, ensure_ascii=False),
    "inside.json": document(lambda r: {"info": [{"v": n} for n in range(5)], "questions": r}),
    "keyed.json": document(lambda r: {own["id"]: own for own in r}, indent="\t"),
    "pandas.json": document(lambda r: {c: {own["id"]: own[c] for own in r} for c in RECORDS[0]}),
}


def as_bytes(content):
    return content if isinstance(content, bytes) else content.encode()


def exported(source, out, gone=GONE):
    read = read_benchmark(source)
    export = Export(source, read, out, "name")
    export.write([question for question in read.questions if question.id in gone])
    return export.cleaned


def png(seed):
    scene(seed).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


@pytest.mark.parametrize("name", SAVED)
def test_text_keeps_every_byte_of_its_dialect(tmp_path, name):
    (tmp_path / name).write_bytes(as_bytes(SAVED[name](RECORDS)))
    assert exported(tmp_path / name, tmp_path / "out") == tmp_path / "out" / name
    found, wanted = (tmp_path / "out" / name).read_bytes(), as_bytes(SAVED[name](KEPT))
    unpacked = gzip.decompress if name.endswith(".gz") else bytes
    assert unpacked(found) == unpacked(wanted)


@pytest.mark.parametrize("given", ["data", "data/test-*.parquet"])
def test_shards_keep_their_names_schema_and_pictures(tmp_path, given):
    rows = [r | {"image": {"bytes": png(n), "path": None}} for n, r in enumerate(RECORDS)]
    whole = pa.Table.from_pylist(rows).replace_schema_metadata({"huggingface": "{}"})
    (tmp_path / "data").mkdir()
    for number, shard in enumerate((whole[:1], whole[1:])):
        pq.write_table(shard, tmp_path / "data" / f"test-0000{number}-of-00002.parquet")
    cleaned = exported(tmp_path / given, tmp_path / "out")
    assert [question.id for question in read_benchmark(cleaned).questions] == ["q1", "q2", "q4"]
    found = pq.read_table(tmp_path / "out" / "data" / "test-00001-of-00002.parquet")
    assert found.equals(whole.take([1, 2, 4]), check_metadata=True)


def test_a_row_gets_the_picture_that_it_borrowed_from_a_dropped_one(tmp_path):
    images = [base64.b64encode(png(0)).decode(), 10, 11, base64.b64encode(png(1)).decode(), 13]
    rows = [
        {"index": 10 + n, "question": 'Is "it"\nred?', "answer": "no", "image": image}
        for n, image in enumerate(images)
    ]
    (source := tmp_path / "a.tsv").write_text(table(rows, sep="\t"))
    cleaned = exported(source, tmp_path / "out", ["10"])
    wanted = [row | {"image": images[0]} for row in rows[1:3]] + rows[3:]
    assert cleaned.read_text() == table(wanted, sep="\t")


@pytest.mark.parametrize(
    "given", ["", "v2_OpenEnded_val_questions.json", "v2_val_annotations.json"]
)
def test_a_file_of_answers_loses_the_same_questions(tmp_path, given):
    (data := tmp_path / "vqa").mkdir()
    asked = [{"question_id": n, "image_id": n, "question": "Red?"} for n in range(4)]
    answers = [{"question_id": n, "answers": [{"answer": "no"}]} for n in (3, 2, 1, 0)]
    (data / "v2_OpenEnded_val_questions.json").write_text(json.dumps({"questions": asked}))
    (data / "v2_val_annotations.json").write_text(json.dumps({"v": 2, "annotations": answers}))
    cleaned = exported(data / given, tmp_path / "out", ["1"])
    assert [(q.id, q.answer) for q in read_benchmark(cleaned).questions] == [
        (n, "no") for n in "023"
    ]
    (file,) = (tmp_path / "out").rglob("v2_val_annotations.json")
    assert json.loads(file.read_text()) == {"v": 2, "annotations": [*answers[:2], answers[3]]}


def test_what_cannot_be_written_back_is_refused(tmp_path):
    (source := tmp_path / "a.jsonl").write_text(lines(RECORDS[:2], " ") + "\n" + lines(RECORDS[2:]))
    with pytest.raises(InputError, match="on a line of its own"):
        exported(source, tmp_path / "out")
    with pytest.raises(InputError, match="would write over"):
        exported(source, tmp_path)
