"""Make a training file from COCO's instance labels, for trials on real photos without a query generator."""

import json
from collections.abc import Sequence
from pathlib import Path

from metrics.audit import label_queries
from metrics.benchmarks.reading import read_benchmarks
from metrics.benchmarks.references import Reference
from runtime.data import Example
from runtime.data.rows import ROW_FORMAT
from runtime.errors import UserError, user_errors
from runtime.files import as_lines, path_from, read_json, write_text
from runtime.settings import cli


def label_examples(references: Sequence[Reference], instances: Path) -> list[Example]:
    """Each query offers one class that the image is labelled with, and three others of the `instances` file's."""
    classes = {each["name"] for each in read_json(instances).get("categories", [])}
    examples = []
    for each in references:
        if len(classes - (each.objects or set())) < 3:
            raise UserError(
                f"{instances} has under three categories that {each.name} lacks; give COCO's instances file"
            )
        examples.append(Example(each.name, each.path, label_queries(each.path.name, each.objects or (), classes)))
    return examples


def training_lines(out: Path, examples: Sequence[Example]) -> str:
    """The text of the training file `out`. Images with no label have no query, and are left out."""
    rows = [
        {"image": path_from(out, each.image), "queries": [q.as_fields() for q in each.queries], "format": ROW_FORMAT}
        for each in examples
        if each.queries
    ]
    return as_lines(rows)


def main(instances: Path, photos: Path, out: Path) -> None:
    """Write ten queries for each labelled image.

    Args:
        instances: COCO's instances file.
        photos: the folder of its images.
        out: the JSON Lines file to write, which must be new.
    """
    with user_errors():
        examples = label_examples(read_benchmarks([instances], out.parent, image_root=photos)[0], instances)
        text = training_lines(out, examples)
        if out.exists() and not (out.is_file() and out.read_bytes() == text.encode()):
            raise UserError(f"{out} holds something else; move it, or name another --out")
        write_text(out, text)
        sizes = [len(each.queries) for each in examples if each.queries]
        print(json.dumps({"images": len(sizes), "queries": sum(sizes)}))


if __name__ == "__main__":
    cli(main)
