"""Questions from whatever holds them: which layout a source has, and which reader it needs."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from counterprobe.errors import InputError
from counterprobe.grounding.data.annotations import annotated_questions
from counterprobe.grounding.data.benchmarks import (
    RECORD_KEY,
    Columns,
    doubt_corners,
    record_questions,
)
from counterprobe.grounding.data.boxes import scale_of
from counterprobe.grounding.data.coco import coco_images, is_coco
from counterprobe.grounding.data.masks import Masks
from counterprobe.grounding.data.question import Question, full_digest, questions_digest
from counterprobe.grounding.data.voc import voc_files, voc_image
from counterprobe.grounding.data.yolo import yolo_description, yolo_images
from counterprobe.inputs.records import MissingColumns, read_records
from counterprobe.inputs.text import visible_files


class Benchmark(NamedTuple):
    """What was read."""

    layout: str
    questions: list[Question]
    warnings: list[str]


def read_benchmark(
    source: Any,
    *,
    layout: str | None = None,
    columns: Mapping[str, str] | None = None,
    boxes: str | None = None,
    masks: str | Path | None = None,
    classes: str | Path | None = None,
    question_type: str | None = None,
    limit: int | None = None,
) -> Benchmark:
    questions = read_questions(
        source,
        question_type or "localization",
        boxes,
        columns=columns,
        masks=masks,
        classes=classes,
        limit=limit,
    )
    implied = ("yes",) if question_type != "attribute" else ()
    settled = [
        replace(q, answers=implied, kind=None)
        if q.label and not q.answers and not q.choices
        else replace(q, answers=q.answer.lower())
        if q.kind == "yes_no"
        else q
        for q in questions
    ]
    return Benchmark(layout or "table", settled, [])


__all__ = ["Question", "full_digest", "questions_digest", "read_questions"]

_EXPORT_COCO = "Export the annotations as COCO, Pascal VOC or YOLO"
# Files that are not questions, told by the columns that they have.
_OTHER_LAYOUTS = {
    "image_id category_id score": "a detector's results in COCO's format. Give the instances file",
    "question_id answers": "VQA's annotations, which lack the questions' text. Join each to its "
    "question by question_id",
    "points shape_type": "LabelMe's file for one image. Convert the folder to COCO",
    "shapes imagepath": "LabelMe's file for one image. Convert the folder to COCO",
    "annotations data": f"Label Studio's own export. {_EXPORT_COCO}",
    "annotation_id annotator": f"Label Studio's own export. {_EXPORT_COCO}",
    "filename regions": f"the VGG Image Annotator's own export. {_EXPORT_COCO}",
    "region_shape_attributes": f"the VGG Image Annotator's own export. {_EXPORT_COCO}",
    "image annotations": f"in Create ML's format. {_EXPORT_COCO}",
    "image objects": f"a detection data set without questions. {_EXPORT_COCO}",
    "class xmin ymin": f"a table of boxes without questions. {_EXPORT_COCO}",
}


def read_questions(
    source: Any,
    question_type: str,
    boxes: str | None,
    *,
    columns: Mapping[str, str] | None = None,
    masks: str | Path | None = None,
    classes: str | Path | None = None,
    limit: int | None = None,
) -> list[Question]:
    """The first `limit` questions, those that cannot be read included, with their `fault`.

    `source` is a path, a list of dicts, a DataFrame or a `datasets.Dataset`.
    """
    path, mask_folder, class_file = map(as_path, (source, masks, classes))
    named = Masks(mask_folder, class_file)
    convention = None if boxes == "vgmed" else boxes
    if path and path.is_dir() and (files := voc_files(path)):
        images, basic = [voc_image(file, path) for file in files], True
        convention = convention or "voc"
    elif path and path.is_dir() and mask_folder and not _record_files(path):
        _require_no_columns(path, columns)
        return annotated_questions(path, named.images(), question_type, "xywh", basic=False)[:limit]
    elif path and _is_yolo(path, class_file):
        convention, basic = convention or "yolo", False
        images = yolo_images(path, None if mask_folder else class_file, scale_of(convention))
    elif path and path.is_file() and is_coco(path):
        (images, convention), basic = coco_images(path, convention), True
    else:
        questions = _from_records(
            source, path, Columns(columns or {}), boxes, limit, masked=bool(mask_folder)
        )
        if class_file and not mask_folder and not any(q.boxes.shapes for q in questions):
            raise InputError("--classes names the values of masks. Add --masks, or a field 'mask'.")
        return named.attach(questions, path.parent if path else Path())
    _require_no_columns(path, columns)
    questions = annotated_questions(path, images, question_type, convention, basic=basic)[:limit]
    return named.attach(questions, path) if mask_folder else questions


def as_path(source: Any) -> Path | None:
    return Path(source).expanduser() if isinstance(source, str | os.PathLike) else None


def source_name(source: Any) -> str:
    return str(as_path(source) or f"The {type(source).__name__} of questions")


def _require_no_columns(path: Path, columns: Mapping[str, str] | None) -> None:
    if columns:
        raise InputError(f"{path} holds annotations, which have no columns. Leave out --column.")


def _is_yolo(path: Path, classes: Path | None) -> bool:
    if not path.is_dir():
        return path.suffix.lower() in (".yaml", ".yml")
    return bool(yolo_description(path) or classes) and not _record_files(path)


def _record_files(path: Path) -> list[Path]:
    """The file itself, a folder's Parquet shards or metadata, or the files that a pattern names."""
    if path.is_dir():
        described = (path / f"metadata.{suffix}" for suffix in ("jsonl", "csv"))
        return [file for file in described if file.is_file()][:1] or visible_files(
            path, (".parquet",)
        )
    if "*" in str(path) and not path.exists():
        top = next(folder for folder in path.parents if "*" not in str(folder))
        return sorted(top.glob(str(path.relative_to(top)))) or [path]
    return [path]


def _from_records(
    source: Any,
    path: Path | None,
    columns: Columns,
    boxes: str | None,
    limit: int | None,
    *,
    masked: bool,
) -> list[Question]:
    name = source_name(source)

    files = _record_files(path) if path else []
    if path and (not files or path.suffix.lower() == ".xml"):
        raise InputError(_not_questions(path))
    origin = files[0] if files and files[0].stem == "metadata" else path or source
    try:
        records = read_records(origin, columns.required, columns.keep, RECORD_KEY)
    except MissingColumns as error:
        for names, layout in _OTHER_LAYOUTS.items():
            if set(names.split()) <= set(error.found):
                raise InputError(f"{name} is {layout}.") from None
        raise InputError(
            f"{error} If a column has another name, add --column FIELD=NAME, as in --column "
            "question=caption."
        ) from None
    is_vgmed = path and re.fullmatch(r"vgmed_(?!.*_questions).*\.jsonl", path.name.lower())
    convention = boxes or ("vgmed" if is_vgmed else "xywh")
    questions = record_questions(name, records, columns, convention, masked=masked)
    return (questions if boxes else doubt_corners(questions))[:limit]


def _not_questions(path: Path) -> str:
    if path.suffix.lower() == ".xml":
        return (
            f"{path} is XML. For Pascal VOC, name the folder of such files. From CVAT, export the "
            "task as COCO 1.0."
        )
    if not path.is_dir():
        return f"{path} names several files, and only Parquet shards are read together. Name one."
    if visible_files(path, (".arrow",)):
        return (
            f"{path} is a data set saved as Arrow. Open it with datasets.load_from_disk, and give "
            "it to Grounding or save it with to_parquet."
        )
    if deeper := sorted({file.parent for file in visible_files(path, (".xml",))}):
        return f"{path} has .xml files only further down. Name one folder, such as {deeper[0]}."
    inside = visible_files(path, (".json", ".jsonl", ".csv", ".tsv", ".yaml"))
    example = f", such as {inside[0]}" if inside else ""
    return (
        f"{path} is a folder with no Pascal VOC .xml files, YOLO data.yaml or Parquet files. Name "
        f"a file of questions or annotations{example}, or add --masks or --classes."
    )
