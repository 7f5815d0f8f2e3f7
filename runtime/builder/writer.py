"""Write generated queries as training files, with a summary of what each filter took and a page to check them on."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from runtime.builder.photos import LeftOut, Selection, check_name
from runtime.data.queries import LETTERS, Query
from runtime.data.rows import ROW_FORMAT
from runtime.errors import UserError
from runtime.files import as_lines, write_json, write_text
from runtime.folders import as_recorded
from runtime.manifest import MANIFEST, Manifest
from runtime.migrations import adopt_built_files
from runtime.progress import waiting
from runtime.report.page import Card, Text, thumbnail, write_page
from runtime.report.plots import as_png, new_figure
from runtime.report.tables import Table
from runtime.seeds import derive_seed, random_stream

QUERIES_FORMAT = 1  # of the files in the work folder

_WORK_FILES = ("replies.jsonl", "summary.json", "report.html", MANIFEST)
_SHOWN_IMAGES = 50
_PRINTED_ROWS = 10  # of the photos left out; summary.json has them all
_STAGES = ("invalid", "the judge gave no verdict", "unrelated", "answered blind", "near-duplicate")


@dataclass(frozen=True)
class Labelled:
    image: str  # its path from the folder of photos
    queries: list[tuple[Query, str]]  # each with its generator
    diversity: float


class TrainingSetWriter:
    """It is made before any model is asked, and refuses then to write over a file that isn't its own."""

    def __init__(self, photos: Path, out: Path, val_out: Path | None, val_share: float, seed: int) -> None:
        self._photos, self._val_share, self._seed = photos, val_share, seed
        self._files = [out, *([val_out] if val_out else [])]
        if folders := [path for path in self._files if os.path.isdir(path)]:
            raise UserError(f"{folders[0]} is a folder; name a new file, such as train.jsonl")
        if val_out and val_out.resolve() == out.resolve():
            raise UserError("--val-out and --out name the same file; give the validation set its own")
        self.folder = out.with_name(f"{out.name}.work")
        own = [self.folder, *(self.folder / name for name in _WORK_FILES)]
        if val_out and val_out.resolve() in [path.resolve() for path in own]:
            raise UserError(f"{val_out} is where --out keeps its work; name another --val-out")
        self._manifest = Manifest(self.folder / MANIFEST)
        adopt_built_files(self._manifest)
        self._prefixes = {path: _relative(photos, path.parent) for path in self._files}  # of each file's images
        for prefix in self._prefixes.values():
            check_name(prefix, f"the path {str(photos)!r}")
        self._refuse_others_files()

    def write(
        self,
        images: list[Labelled],
        selection: Selection,
        outcomes: Mapping[str, Counter[str]],
        threshold: float,
        settings: dict[str, Any],
    ) -> None:
        """`outcomes` counts each generator's proposals by the filter that took them, or as "passed"."""
        empty = [LeftOut(each.image, "no query", "none passed") for each in images if not each.queries]
        left_out, families = selection.left_out + empty, selection.families
        images = [each for each in images if each.queries]
        yields = _yields(outcomes, Counter(generator for each in images for _, generator in each.queries))
        stages = [[stage, *(f"{own[stage]:,}" for own in yields.values())] for stage in next(iter(yields.values()), {})]
        queries_table, listed = Table("Queries", [["", *yields], *stages], []), _listed(left_out)
        if len({families[each.image] for each in images}) < len(self._files):
            cause = "No query passed. Small models need --generator-style interview and --judge-style cloze"
            cause = "Only one distinct image has queries, so none is left for --val-out" if images else cause
            raise UserError("\n".join([*(each.text() for each in (queries_table, *listed)), cause]))
        with waiting("Writing the training set"):
            splits = dict(zip(self._files, map(self._balanced, self._split(images, families)), strict=True))
            texts = {path: as_lines([self._row(each, path) for each in own]) for path, own in splits.items()}
        self._refuse_others_files()
        for path, text in texts.items():
            with self._manifest.replacing(path) as scratch:
                write_text(scratch, text)

        values = [each.diversity for each in images]
        spread = dict(zip(("min", "q1", "median", "q3", "max"), np.quantile(values, np.linspace(0, 1, 5)), strict=True))
        queries, reached = sum(len(each.queries) for each in images), sum(value >= threshold for value in values)
        summary = {
            "format": QUERIES_FORMAT,
            "labels": "model-labelled",
            "images": len(images),
            "queries": queries,
            "files": {str(path): len(own) for path, own in splits.items()},
            "generators": yields,
            "diversity": spread | {"images_at_threshold": reached},
            "photos": selection.counts | Counter(each.reason for each in left_out),
            "left_out": [vars(each) for each in left_out],
            "settings": settings,
        }
        with self._manifest.replacing(self.folder / "summary.json") as scratch:
            write_json(scratch, as_recorded(summary))
        note = f"{reached:,} of {len(images):,} images reach τ. An image has {queries / len(images):.1f} queries."
        quartiles = Table("Diversity", [list(spread), [f"{value:.3f}" for value in spread.values()]], [note])
        tables = [queries_table, quartiles, *listed]
        rows = sorted((each for own in splits.values() for each in own), key=lambda each: derive_seed(each.image))
        cards = [self._card(each) for each in rows[:_SHOWN_IMAGES]]
        with self._manifest.replacing(self.folder / "report.html") as scratch:
            write_page(
                scratch,
                title=self._files[0].name,
                lead="These queries are model-labelled, and some are wrong. Check them against the pictures.",
                figure=("The diversity of each image's queries", _spread_plot(values, threshold)),
                tables=tables,
                sections={f"{len(cards)} of {len(rows):,} images": cards},
                settings=settings,
            )
        print("\n\n".join(table.text() for table in tables))
        print(*(f"{len(own):,} images in {path}" for path, own in splits.items()), sep="\n")
        print(f"Report: {self.folder / 'report.html'}")

    def _split(self, images: list[Labelled], families: dict[str, str]) -> list[list[Labelled]]:
        """The copies that --keep-similar lets through stay on one side."""
        if len(self._files) == 1:
            return [images]
        names = sorted((each.image for each in images), key=lambda name: derive_seed(self._seed, name), reverse=True)
        drawn = list(dict.fromkeys(families[name] for name in names))  # in the order in which --limit takes them
        size = min(max(1, round(self._val_share * len(drawn))), len(drawn) - 1)
        held_out = set(drawn[-size:])
        return [[each for each in images if (families[each.image] in held_out) == wanted] for wanted in (False, True)]

    def _balanced(self, images: list[Labelled]) -> list[Labelled]:
        """Shuffle the options so that each letter is right equally often, give or take one."""
        random = random_stream(self._seed, "letters")
        places = iter(random.permutation(sum(len(each.queries) for each in images)) % 4)

        def shuffled(query: Query) -> Query:
            options = [query.options[i] for i in random.permutation(4) if i != query.answer]
            options.insert(place := int(next(places)), query.options[query.answer])
            return Query(query.question, tuple(options), place)

        return [replace(each, queries=[(shuffled(query), by) for query, by in each.queries]) for each in images]

    def _row(self, each: Labelled, path: Path) -> dict[str, Any]:
        return {
            "image": Path(self._prefixes[path], each.image).as_posix(),
            "queries": [query.as_fields() | {"generator": generator} for query, generator in each.queries],
            "diversity": round(each.diversity, 5),
            "labels": "model-labelled",
            "format": ROW_FORMAT,
        }

    def _card(self, each: Labelled) -> Card:
        texts = [
            Text(query.question, query.lettered_options(), {"answer": LETTERS[query.answer], "by": by}, [], [])
            for query, by in each.queries
        ]
        return Card(f"{each.image}, V = {each.diversity:.3f}", thumbnail(self._photos / each.image), texts)

    def _refuse_others_files(self) -> None:
        outputs = [*self._files, self.folder / "summary.json", self.folder / "report.html"]
        self._manifest.refuse_foreign(outputs)
        for path in {each.resolve() for each in self._manifest.files()} - {each.resolve() for each in outputs}:
            raise UserError(f"{path} was split off before, and would now overlap; name it as --val-out, or delete it")


def _relative(path: Path, start: Path) -> str:
    return Path(os.path.relpath(path.resolve(), start.resolve())).as_posix()


def _yields(outcomes: Mapping[str, Counter[str]], kept: Counter[str]) -> dict[str, dict[str, int]]:
    """For each generator: its proposals, what each filter took in turn, and what is left."""
    reasons = {reason for counts in outcomes.values() for reason in counts} - {"passed"}
    ordered = sorted(reasons, key=lambda reason: (_STAGES.index(reason.partition(":")[0]), reason))
    return {
        generator: {"proposed": counts.total()}
        | {reason: counts[reason] for reason in ordered}
        | {"dropped for diversity": counts["passed"] - kept[generator], "kept": kept[generator]}
        for generator, counts in sorted(outcomes.items())
    }


def _listed(left_out: list[LeftOut]) -> list[Table]:
    counts = ", ".join(f"{count:,} {reason}" for reason, count in Counter(each.reason for each in left_out).items())
    rows = [["photo", "reason", ""], *([each.image, each.reason, each.detail] for each in left_out[:_PRINTED_ROWS])]
    return [Table("Photos left out", rows, [f"In all: {counts}."])] if left_out else []


def _spread_plot(values: Sequence[float], threshold: float) -> bytes:
    figure = new_figure(5, 3.2)
    axes = figure.subplots()
    axes.hist(values, bins=20, range=(0, max(*values, threshold, 0.01) * 1.05))
    axes.axvline(threshold, color="black", linestyle="--", label="τ")
    axes.set(xlabel="diversity V", ylabel="images")
    axes.locator_params("y", integer=True)
    axes.legend()
    return as_png(figure)
