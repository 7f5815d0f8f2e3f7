"""Make a training file from COCO's instance labels, for trials on real photos without a query generator."""

import json
import os
from collections import defaultdict
from pathlib import Path

import tyro

from runtime.files import read_json, write_lines
from runtime.seeds import random_stream


def main(instances: Path, photos: Path, out: Path, queries: int = 10, seed: int = 0) -> None:
    """Each query offers one class that the photo is labelled with and three that it isn't.

    Args:
        instances: COCO's instances file.
        photos: the folder of its photos. Those with no label are left out.
        out: the JSON Lines file to write.
        queries: queries for each photo, which take its classes in turn.
        seed: of the wrong options.
    """
    coco = read_json(instances)
    names = {category["id"]: category["name"] for category in coco["categories"]}
    labels = defaultdict(set)
    for annotation in coco["annotations"]:
        labels[annotation["image_id"]].add(names[annotation["category_id"]])
    rows = []
    for image in (image for image in coco["images"] if image["id"] in labels):
        random = random_stream(seed, image["id"])
        present = random.permutation(sorted(labels[image["id"]])).tolist()
        absent = sorted(set(names.values()) - set(present))
        asked = []
        for i in range(queries):
            options, answer = random.choice(absent, 3, replace=False).tolist(), int(random.integers(4))
            options.insert(answer, present[i % len(present)])
            asked.append({"question": "What is in the picture?", "options": options, "answer": "ABCD"[answer]})
        rows.append({"image": os.path.relpath(photos / image["file_name"], out.parent), "queries": asked})
    write_lines(out, rows)
    print(json.dumps({"images": len(rows), "queries": len(rows) * queries}))


if __name__ == "__main__":
    tyro.cli(main)
