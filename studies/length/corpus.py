"""Matched data: training images with a caption from each source, and test images with their references."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from metrics.benchmarks.references import Reference, SceneGraph
from metrics.items import Item
from runtime.errors import UserError
from runtime.files import path_from, read_json, read_lines, write_json, write_lines

SOURCES = SHORT, LONG, SYNTHETIC = "short", "long", "synthetic"
Scores = dict[str, list[Item]]  # of the test images, by metric


@dataclass(frozen=True)
class Corpus:
    images: list[Path]
    captions: dict[str, list[str]]  # by source, one for each image
    test: list[Reference]  # each with one description and a scene graph
    left_out: dict[str, int]  # by reason

    def training_digest(self) -> str:
        """Of the captions and the images' names, so that the images may move."""
        return hashlib.sha256(json.dumps([[each.name for each in self.images], self.captions]).encode()).hexdigest()

    def save(self, folder: Path) -> None:
        train, test = folder / "train.jsonl", folder / "test.jsonl"
        rows = zip(self.images, *(self.captions[source] for source in SOURCES), strict=True)
        write_lines(
            train, [{"image": path_from(train, row[0]), **dict(zip(SOURCES, row[1:], strict=True))} for row in rows]
        )
        graphs = [{kind: sorted(own) for kind, own in vars(each.graph).items()} for each in self.test]
        write_lines(
            test,
            [
                {"image": path_from(test, each.path), "caption": " ".join(each.descriptions), "graph": graph}
                for each, graph in zip(self.test, graphs, strict=True)
            ],
        )
        counts = {"train": len(self.images), "test": len(self.test), "left_out": self.left_out}
        write_json(folder / "counts.json", counts)


def is_saved(folder: Path) -> bool:
    return (folder / "counts.json").exists()


def load_corpus(folder: Path) -> Corpus:
    counts, folder = read_json(folder / "counts.json"), folder.resolve()
    train, test = read_lines(folder / "train.jsonl"), read_lines(folder / "test.jsonl")
    try:
        if (len(train), len(test)) != (counts["train"], counts["test"]):
            raise ValueError("lines are missing")
        references = [
            Reference(
                "test",
                Path(row["image"]).name,
                folder / row["image"],
                f"{folder / 'test.jsonl'}:{number}",
                descriptions=[row["caption"]],
                graph=SceneGraph(
                    frozenset(row["graph"]["objects"]),
                    frozenset(map(tuple, row["graph"]["attributes"])),
                    frozenset(map(tuple, row["graph"]["relations"])),
                ),
            )
            for number, row in enumerate(test, 1)
        ]
        captions = {source: [row[source] for row in train] for source in SOURCES}
        return Corpus([folder / row["image"] for row in train], captions, references, counts["left_out"])
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{folder}: the matched data is damaged ({error}); delete this folder to make it again"
        ) from None
