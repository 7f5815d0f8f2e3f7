"""Make a training file from COCO's instance labels, for trials on real photos without a query generator."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tyro

from runtime.benchmarks import read_benchmarks
from runtime.data import Example, Query
from runtime.errors import UserError, user_errors
from runtime.files import write_lines
from runtime.references import Reference
from runtime.seeds import random_stream

_QUERIES, _WRONG_OPTIONS = 10, 9


def label_examples(references: Sequence[Reference]) -> list[Example]:
    """Each query offers one class that the photo is labelled with and up to nine that it isn't.

    Wrong options are drawn by their frequency, so they are the classes that a captioner tends to invent. Uniform ones
    are mostly rare, and a judge rules them out unread.
    """
    frequency = Counter(name for each in references for name in each.objects or ())
    examples = []
    for each in references:
        random = random_stream("queries", each.path.name)
        present = random.permutation(sorted(each.objects or ())).tolist()
        absent = sorted(frequency.keys() - set(present))
        if not absent:
            raise UserError(f"{each.place}: no other photo has a label that {each.name} lacks, so no option is wrong")
        weights = np.array([frequency[name] for name in absent])
        queries = []
        for name in (present * _QUERIES)[:_QUERIES]:
            options = random.choice(absent, min(_WRONG_OPTIONS, len(absent)), False, weights / weights.sum()).tolist()
            options.insert(answer := int(random.integers(len(options) + 1)), name)
            queries.append(Query("What is in the picture?", tuple(options), answer))
        examples.append(Example(each.name, each.path, tuple(queries)))
    return examples


def write_examples(out: Path, examples: Sequence[Example]) -> None:
    """Photos with no label have no query, and are left out."""
    rows = [
        {"image": os.path.relpath(each.image, out.parent.resolve()), "queries": [q.as_fields() for q in each.queries]}
        for each in examples
        if each.queries
    ]
    write_lines(out, rows)
    print(json.dumps({"images": len(rows), "queries": len(rows) * _QUERIES}))


def main(instances: Path, photos: Path, out: Path) -> None:
    """Write ten queries for each labelled photo.

    Args:
        instances: COCO's instances file.
        photos: the folder of its photos.
        out: the JSON Lines file to write.
    """
    with user_errors():
        write_examples(out, label_examples(read_benchmarks([instances], out.parent, image_root=photos)[0]))


if __name__ == "__main__":
    tyro.cli(main)
