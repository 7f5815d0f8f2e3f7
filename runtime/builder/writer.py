"""Write generated queries as training files, with a summary of what each filter took and a page to check them on."""

import json
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from runtime.builder.corrections import Corrections, StoredRow
from runtime.builder.photos import LeftOut, Selection, check_name
from runtime.data.queries import LETTERS, Query
from runtime.data.rows import ROW_FORMAT
from runtime.errors import UserError, warn
from runtime.files import write_json
from runtime.folders import as_recorded, read_record
from runtime.manifest import MANIFEST, Manifest
from runtime.migrations import adopt_built_files
from runtime.progress import waiting
from runtime.report.page import Card, Text, thumbnail, write_page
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
        self._prefixes = {path: _relative(photos, path.parent) for path in self._files}  # of each file's images
        for prefix in self._prefixes.values():
            check_name(prefix, f"the path {str(photos)!r}")
        found = self._read_files()
        self.settled = (found.edited - found.unknown) | found.deleted  # by the user, so no model is asked about them

    def write(
        self,
        images: list[Labelled],
        selection: Selection,
        outcomes: Mapping[str, Counter[str]],
        threshold: float,
        settings: dict[str, Any],
    ) -> None:
        """`outcomes` counts each generator's proposals by the filter that took them, or as "passed"."""
        corrections = self._read_files()  # again, since the user may have edited them meanwhile
        standing = {
            each.image: row
            for each in images
            for row in corrections.rows[each.image]
            if row.agrees_with(self._row(each, row.file))
        }
        corrections.edited -= corrections.unknown & standing.keys()
        settled, families = corrections.edited | corrections.deleted, selection.families
        images = [each for each in images if each.image not in settled]
        left_out = [LeftOut(name, "deleted", "its row was deleted") for name in sorted(corrections.deleted)]
        left_out = selection.left_out + [each for each in left_out if each.image in families]
        left_out += [LeftOut(each.image, "no query", "none passed") for each in images if not each.queries]
        images = [each for each in images if each.queries]
        names = [each.image for each in images] + [name for name in selection.images if name in settled]
        yields = _yields(outcomes, Counter(generator for each in images for _, generator in each.queries))
        stages = [[stage, *(f"{own[stage]:,}" for own in yields.values())] for stage in next(iter(yields.values()), {})]
        queries_table, listed = Table("Queries", [["", *yields], *stages], []), _listed(left_out)
        if len({families[name] for name in names}) < len(self._files):
            cause = "No query passed. Small models need --generator-style interview and --judge-style cloze"
            cause = "Only one distinct image has queries, so none is left for --val-out" if names else cause
            raise UserError("\n".join([*(each.text() for each in (queries_table, *listed)), cause]))
        for name in sorted(corrections.edited - set(selection.images)):
            warn(f"the edited row of {name} stays, though that photo is gone or left out; delete it if it is unwanted")
        sides = self._split(names, families, corrections)
        counts, lines = {}, dict[str, str]()
        with waiting("Writing the training set"):
            for path in self._files:
                own = self._lines([each for each in images if sides[families[each.image]] == path], path, standing)
                counts[str(path)] = corrections.write(path, own)
                lines |= own

        values = [each.diversity for each in images] or [0.0]
        spread = dict(zip(("min", "q1", "median", "q3", "max"), np.quantile(values, np.linspace(0, 1, 5)), strict=True))
        queries = sum(len(each.queries) for each in images)
        reached = sum(each.diversity >= threshold for each in images)
        summary = {
            "format": QUERIES_FORMAT,
            "labels": "model-labelled",
            "images": len(images),
            "queries": queries,
            "files": counts,
            "edited": sorted(corrections.edited),
            "generators": yields,
            "diversity": spread | {"images_at_threshold": reached},
            "photos": selection.counts | Counter(each.reason for each in left_out),
            "left_out": [vars(each) for each in left_out],
            "settings": settings,
        }
        with self._manifest.replacing(self.folder / "summary.json") as scratch:
            write_json(scratch, as_recorded(summary))
        note = f"{reached:,} of {len(images):,} images reach τ. An image has {queries / len(values):.1f} queries."
        if corrections.edited:
            note += f" The rows of {len(corrections.edited):,} more count as edited, and stay as they are."
        quartiles = Table("Diversity", [list(spread), [f"{value:.3f}" for value in spread.values()]], [note])
        tables = [queries_table, quartiles, *listed]
        cards = [self._card(name, json.loads(lines[name])) for name in sorted(lines, key=derive_seed)[:_SHOWN_IMAGES]]
        with self._manifest.replacing(self.folder / "report.html") as scratch:
            write_page(
                scratch,
                title=self._files[0].name,
                lead="These queries are model-labelled, and some are wrong. Check them against the pictures.",
                tables=tables,
                sections={f"{len(cards)} of {len(lines):,} images": cards},
                settings=settings,
            )
        print("\n\n".join(table.text() for table in tables))
        print(*(f"{count:,} images in {path}" for path, count in counts.items()), sep="\n")
        print(f"Report: {self.folder / 'report.html'}")

    def _split(self, names: list[str], families: dict[str, str], corrections: Corrections) -> dict[str, Path]:
        """The file of each family, so that the copies that --keep-similar lets through stay on one side.

        Until another split is asked for, a photo keeps its side, or a model could be scored on what it was trained on.
        """
        sides = {families[name]: corrections.files[name] for name in names if name in corrections.files}
        split = {"val_share": self._val_share, "seed": self._seed}
        then = read_record(self.folder / "summary.json").get("settings", split)
        if set(sides.values()) != set(self._files) or any(then[name] != split[name] for name in split):
            sides = {}
        sides |= {families[name]: corrections.files[name] for name in sorted(corrections.edited & set(families))}

        names = sorted(names, key=lambda name: derive_seed(self._seed, name), reverse=True)
        drawn = list(dict.fromkeys(families[name] for name in names))  # in the order in which --limit takes them
        size = min(max(1, round(self._val_share * len(drawn))), len(drawn) - 1)
        room = size - sum(sides.get(family) == self._files[-1] for family in drawn)
        for place, family in enumerate([family for family in reversed(drawn) if family not in sides]):
            sides[family] = self._files[-1] if place < room else self._files[0]
        return sides

    def _lines(self, images: list[Labelled], path: Path, standing: dict[str, StoredRow]) -> dict[str, str]:
        """A `standing` row keeps its line. The others' options are shuffled, so that each letter is right as often."""
        lines = {each.image: row.line for each in images if (row := standing.get(each.image)) and row.file == path}
        new = [each for each in images if each.image not in lines]
        used = Counter(LETTERS.index(each["answer"]) for line in lines.values() for each in json.loads(line)["queries"])
        rarest = []
        for _ in range(sum(len(each.queries) for each in new)):
            rarest.append(min(range(4), key=lambda place: used[place]))
            used[rarest[-1]] += 1
        random = random_stream(self._seed, "letters")
        places = iter(random.permutation(rarest))

        def shuffled(query: Query) -> Query:
            options = [query.options[i] for i in random.permutation(4) if i != query.answer]
            options.insert(place := int(next(places)), query.options[query.answer])
            return Query(query.question, tuple(options), place)

        for each in new:
            balanced = replace(each, queries=[(shuffled(query), by) for query, by in each.queries])
            lines[each.image] = json.dumps(self._row(balanced, path), ensure_ascii=False)
        return lines

    def _row(self, each: Labelled, path: Path) -> dict[str, Any]:
        return {
            "image": Path(self._prefixes[path], each.image).as_posix(),
            "queries": [query.as_fields() | {"generator": generator} for query, generator in each.queries],
            "diversity": round(each.diversity, 5),
            "labels": "model-labelled",
            "format": ROW_FORMAT,
        }

    def _card(self, name: str, row: dict[str, Any]) -> Card:
        texts = []
        for query in row["queries"]:
            options = "\n".join(f"{letter}. {option}" for letter, option in query["options"].items())
            figures = {"answer": query["answer"], "by": query["generator"]}
            texts.append(Text(query["question"], options, figures, [], []))
        return Card(f"{name}, V = {row['diversity']:.3f}", thumbnail(self._photos / name), texts)

    def _read_files(self) -> Corrections:
        self._manifest = Manifest(self.folder / MANIFEST)
        adopt_built_files(self._manifest)
        reports = [self.folder / "summary.json", self.folder / "report.html"]
        self._manifest.refuse_foreign(reports)
        outputs = self._files + reports
        for path in {each.resolve() for each in self._manifest.files()} - {each.resolve() for each in outputs}:
            raise UserError(f"{path} was split off before, and would now overlap; name it as --val-out, or delete it")
        return Corrections(self._manifest, self._files, self._photos)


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
