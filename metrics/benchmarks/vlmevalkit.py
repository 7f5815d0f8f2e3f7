"""VLMEvalKit's tables: tab-separated, with a question in each row and its image in base64."""

import base64
import re

from metrics.benchmarks.questions import parse_question
from metrics.benchmarks.references import OTHER_SPLIT, SEVERAL_IMAGES, Reference, Source, noting
from metrics.benchmarks.tables import read_table
from runtime.data.rows import Row
from runtime.data.values import parse_list, parse_text
from runtime.errors import UserError

_ROTATION = 1_000_000  # MMBench adds multiples of this to the index of a question whose options it has rotated
_POINTER_CHARACTERS = 64  # an image cell no longer than this holds another row's index
_DESCRIBE = re.compile(r"(please )?describe (the|this) (image|picture|photo)( in general\..*|\.?)", re.IGNORECASE)


def read(source: Source) -> None:
    """In two passes, since a row may borrow the image of a later one."""
    rows: dict[str, Row] = {}
    images: dict[str, Reference | str] = {}  # of the rows that borrow none; a string says why a row is left out
    for row in read_table(source.path):
        with noting(source.problems, row.place):
            if row.problem:
                raise UserError(row.problem)
            index = parse_text(row.fields["index"], "the index").removesuffix(".0")  # as pandas may write it
            if index in rows:
                raise UserError(f"the index {index[:40]} occurs twice; give each row its own")
            if not 0 < len(row.fields.get("image") or "") <= _POINTER_CHARACTERS:
                images[index] = _take_image(source, row, index)
            rows[index] = row
    kept = set()
    for index, row in rows.items():
        with noting(source.problems, row.place):
            owner = index if index in images else row.fields["image"].removesuffix(".0")
            if owner not in images:
                raise UserError(f"the image cell {owner!r} is neither an image nor the index of a row with one")
            number = int(index) if re.fullmatch(r"[0-9]{1,18}", index) else 0
            if isinstance(image := images[owner], str):
                source.left_out[image] += 1
            elif source.split and row.fields.get("split") != source.split:
                source.left_out[OTHER_SPLIT] += 1
            elif number >= _ROTATION and row.fields.get("A") and str(number % _ROTATION) in rows:
                source.left_out["rotated copies of questions"] += 1
            else:
                _add_row(source, row, image)
                image.aliases |= {index, f"{source.path.name}#{index}"}
                image.aliases.update(parse_list(row.fields.get("image_path") or index))
                kept.add(image)
    for unused in {image for image in images.values() if isinstance(image, Reference)} - kept:
        del source.references[unused.dataset, str(unused.path)]
    source.has_images = bool(kept)


def _add_row(source: Source, row: Row, image: Reference) -> None:
    """A captioning set, such as COCO_VAL, keeps its descriptions in the column of answers."""
    asks_to_describe = "question" not in row.fields or _DESCRIBE.fullmatch(row.fields["question"] or "")
    if row.fields.get("answer") and not row.fields.get("A") and (asks_to_describe or source.dataset == "COCO_VAL"):
        image.descriptions += [parse_text(text, "a description") for text in parse_list(row.fields["answer"])]
    elif source.with_questions:
        image.questions.append(parse_question(row.fields, source))


def _take_image(source: Source, row: Row, index: str) -> Reference | str:
    cell = row.fields.pop("image", "")  # so that the rows in memory hold no images
    if not cell and not row.fields.get("image_path"):
        return "rows with no image"
    if cell:
        images = cell.split(",") if cell.startswith("[") else [cell]
    else:
        images = parse_list(parse_text(row.fields["image_path"], "the image"))
    if not images or (len(images) > 1 and not source.every_image):
        return SEVERAL_IMAGES
    if cell:
        taken = [source.embedded(_decoded(each), index, row.place) for each in images]
    else:
        taken = [source.reference(each, row.place) for each in images]
    return taken[0]


def _decoded(cell: str) -> bytes:
    try:
        return base64.b64decode("".join(cell.strip("[]'\" ").split()), validate=True)
    except ValueError:
        raise UserError("the image cell isn't base64; a spreadsheet may have cut it, so get the file again") from None
