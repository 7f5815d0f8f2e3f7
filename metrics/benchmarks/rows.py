"""Data sets with a row for each image or question: ours, VLMEvalKit's tables, and folders of images."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from metrics.benchmarks.annotations import is_genome, read_genome
from metrics.benchmarks.exported import EXPORTED, METADATA, sidecar
from metrics.benchmarks.questions import parse_question
from metrics.benchmarks.references import Reference, Source
from runtime.data.images import find_file, find_files, images_among, parse_image, row_images
from runtime.data.queries import row_queries
from runtime.data.rows import Row, at, find_header, noting, open_text, read_rows
from runtime.data.values import parse_list, parse_text, pick_field
from runtime.errors import UserError, warn

_ROTATION = 1_000_000  # MMBench adds multiples of this to the index of a question whose options it has rotated
_DESCRIBE = re.compile(r"(please )?describe (the|this) (image|picture|photo)( in general\..*|\.?)", re.IGNORECASE)
_NO_IMAGE, _SEVERAL_IMAGES = "rows with no image", "rows with several images"

_Images = list[Reference] | str  # of a row, or why it is left out


def read_plain(source: Source) -> None:
    for row in read_rows(source.path):
        with noting(source.problems, row.place):
            if not source.in_split(row.fields.get("split")):
                continue
            if is_genome(row):
                read_genome(source, row)
            else:
                _add_row(source, _images(source, row, row.place.rpartition(" ")[2]), row.fields)


def read_indexed(source: Source) -> None:
    """A table with an index, as VLMEvalKit's are. In two passes, since a row may borrow the image of a later one."""
    rows: list[tuple[str, Row, _Images | None]] = []
    lenders: dict[str, _Images] = {}
    for row in read_rows(source.path):
        with noting(source.problems, row.place):
            index = parse_text(row.fields["index"], "the index").removesuffix(".0")  # as pandas may write it
            cell, own = row.fields.get("image"), None
            if isinstance(cell, list) and index in lenders:
                raise UserError(f"the index {index[:40]} occurs twice; give each row its own")
            if not isinstance(cell, str) or "." in cell.removesuffix(".0"):  # any other cell is an index
                own = lenders[index] = _images(source, row, index) if any(row_images(row.fields)) else _NO_IMAGE
                row.fields.pop("image", None)  # so that the rows in memory hold no images
            rows.append((index, row, own))
    indices = {index for index, _, _ in rows}
    for index, row, own in rows:
        with noting(source.problems, row.place):
            if not (images := own or lenders.get(cell := row.fields["image"].removesuffix(".0"))):
                raise UserError(f"the image cell {cell!r} is neither an image nor the index of a row with one")
            if not source.in_split(row.fields.get("split")):
                continue
            number = int(index) if re.fullmatch(r"[0-9]{1,18}", index) else 0
            if number >= _ROTATION and row.fields.get("A") and str(number % _ROTATION) in indices:
                source.left_out["rotated copies of questions"] += 1
                continue
            _add_row(source, images, _without_task(row.fields, source.dataset))
            if isinstance(images, list):
                names = parse_list(row.fields.get("image_path") or index)
                images[0].aliases |= {index, f"{source.path.name}#{index}", *names}


def _without_task(fields: dict[str, Any], dataset: str) -> dict[str, Any]:
    """A captioning set, such as COCO_VAL, keeps its descriptions in the column of answers."""
    describes = "question" not in fields or _DESCRIBE.fullmatch(fields["question"] or "") or dataset == "COCO_VAL"
    is_caption = describes and fields.get("answer") and pick_field(fields, "A", "options", "query", "caption") is None
    return {"caption": fields["answer"]} if is_caption else fields


def read_folder(source: Source) -> None:
    """A description may lie beside its image, as a.txt does beside a.jpg, or in Hugging Face's metadata file."""
    folder, files = source.path, find_files(source.path)
    reads_text = source.wanted in ("descriptions", "questions")
    metadata = _metadata(source, files) if reads_text or source.split else {}
    for file in images_among(files):
        name, rows = file.relative_to(folder), metadata.pop(os.path.abspath(file), [])
        subfolder = source.split if source.split in name.parent.parts else next(iter(name.parent.parts), None)
        if not source.in_split(next((row.fields["split"] for row in rows if row.fields.get("split")), subfolder)):
            continue
        with noting(source.problems, str(folder)):
            text = _text_beside(file) if reads_text else ""
            image = source.find(parse_text(name.as_posix(), f"the name {str(name)!r}"), str(folder), file)
            _add_row(source, [image], {"caption": text})
            for row in rows:
                with noting(source.problems, row.place):
                    _add_row(source, [image], row.fields)
    if metadata:
        source.left_out["rows of metadata that name no image of the folder"] += sum(map(len, metadata.values()))


def _metadata(source: Source, files: list[Path]) -> dict[str, list[Row]]:
    """The rows of a folder's metadata files, by their images' absolute paths."""
    rows = defaultdict(list)
    for file in (each for each in files if each.name in METADATA):
        try:
            find_header(file)
        except UserError as error:  # another program's file of that name
            warn(f"passed over {error}")
            continue
        for row in read_rows(file):
            with noting(source.problems, row.place):
                name = str(row_images(row.fields)[0]).replace("\\", "/")
                rows[os.path.abspath(find_file(file.parent / name))].append(row)
    return rows


def _text_beside(image: Path) -> str:
    if not (beside := sidecar(image)).is_file():
        return ""
    with open_text(beside, errors="strict") as file:
        text = file.read()
    return text if any(map(str.isalpha, text)) else ""  # a detector's labels are numbers alone


def _images(source: Source, row: Row, label: str) -> _Images:
    """`label` stands for the row in the name of an embedded image."""
    if len(images := row_images(row.fields)) > 1 and source.wanted != "every image":
        return _SEVERAL_IMAGES
    return [
        source.unpack(image, label, row.place) if isinstance(image, bytes) else source.find(image, row.place)
        for image in map(parse_image, images)
    ]


def _add_row(source: Source, images: _Images, fields: dict[str, Any]) -> None:
    if isinstance(images, str):
        source.left_out[images] += 1
        return
    if source.wanted in ("descriptions", "questions"):
        _describe(source, images[0], fields)
    source.kept.update(images)


def _describe(source: Source, image: Reference, fields: dict[str, Any]) -> None:
    """The whole row is parsed first, so that a bad one leaves nothing behind. In Parquet, absent fields are nulls."""
    questions, baselines, pairs = [], {}, []
    for number, query in enumerate(row_queries(fields) if source.wanted == "questions" else [], 1):
        with at(f"query {number}"):
            questions.append(parse_question(query, source))
    names = ["caption", "text"] if fields.keys() & {"file_name", "filename"} else ["caption"]
    written, by_model = pick_field(fields, *names), fields.get("model") or fields.get("labels") == "model-labelled"
    descriptions = []
    for text in [written] if source.exported.has(written, image.path, source.path) else parse_list(written):
        if not by_model and source.exported.has(text, image.path, source.path):
            source.left_out[EXPORTED] += 1
        elif text not in (None, ""):
            descriptions.append(parse_text(text, '"caption"'))
    for model, text in (fields.get("baselines") or {}).items():
        if text is not None:
            baselines[parse_text(model, "a baseline's name")] = parse_text(text, f"the caption by {model!r}")
    if pick_field(fields, "true", "false") is not None:
        true, false = (parse_text(fields.get(key), f'"{key}"') for key in ("true", "false"))
        pairs.append((true, false, parse_text(fields.get("kind") or "pair", '"kind"')))

    image.questions += questions
    image.descriptions += descriptions
    image.by_model |= bool(descriptions and by_model)
    image.baselines |= baselines
    image.pairs += pairs
