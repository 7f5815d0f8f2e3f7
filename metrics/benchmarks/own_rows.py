"""Our own rows, in JSON, Parquet or a table: an image, with any of questions, a description, baselines and pairs."""

from metrics.benchmarks.questions import parse_question
from metrics.benchmarks.references import SEVERAL_IMAGES, Reference, Source, at
from runtime.data.images import parse_image, row_images
from runtime.data.queries import row_queries
from runtime.data.rows import Row
from runtime.data.values import parse_text, pick_field


def read_row(source: Source, row: Row) -> None:
    """The whole row is parsed first, so that a bad one leaves nothing behind."""
    fields = row.fields  # in Parquet, a row has every other row's fields too, as nulls
    if source.every_image and (images := row_images(fields)):
        for each in images:
            _reference(source, parse_image({"image": each}), row)
        return
    if fields.get("image_2") and len(row_images(fields)) > 1:
        source.left_out[SEVERAL_IMAGES] += 1
        return
    image = parse_image(fields)
    questions, descriptions, baselines, pairs = [], [], {}, []
    if source.with_questions:
        for number, query in enumerate(row_queries(fields), 1):
            with at(f"query {number}"):
                questions.append(parse_question(query, source))
    caption = pick_field(fields, "caption", "text") if "file_name" in fields else fields.get("caption")
    for text in caption if isinstance(caption, list) else [caption]:
        if text not in (None, ""):
            descriptions.append(parse_text(text, '"caption"'))
    for model, text in (fields.get("baselines") or {}).items():
        if text is not None:
            baselines[parse_text(model, "a baseline's name")] = parse_text(text, f"the caption by {model!r}")
    if pick_field(fields, "true", "false") is not None:
        true, false = (parse_text(fields.get(key), f'"{key}"') for key in ("true", "false"))
        pairs.append((true, false, parse_text(fields.get("kind") or "pair", '"kind"')))

    reference = _reference(source, image, row)
    reference.questions += questions
    reference.descriptions += descriptions
    reference.by_model |= bool(descriptions and (fields.get("model") or fields.get("labels") == "model-labelled"))
    reference.baselines |= baselines
    reference.pairs += pairs


def _reference(source: Source, image: str | bytes, row: Row) -> Reference:
    if isinstance(image, bytes):
        return source.embedded(image, row.place.rpartition(" ")[2], row.place)
    return source.reference(image, row.place)
