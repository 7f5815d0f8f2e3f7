"""What a benchmark knows about an image, whichever file it came from, and what the formats' readers share."""

import os
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from metrics.benchmarks.exported import Exported
from runtime.data.images import find_file, parse_image, unpack_image
from runtime.data.queries import Query, fold
from runtime.data.shards import named_split
from runtime.errors import UserError, list_problems, warn

Scoring = Literal["relaxed", "anls", "contains", "contains-maths", "judge"]
# How much of a data set a command needs. With "every image", a row that has several isn't left out.
Wanted = Literal["every image", "images", "descriptions", "questions"]


@dataclass(frozen=True)
class OpenQuestion:
    question: str
    answers: tuple[str, ...]  # any of them is right
    scoring: Scoring


@dataclass(frozen=True)
class SceneGraph:
    objects: frozenset[str] = frozenset()
    attributes: frozenset[tuple[str, str]] = frozenset()  # object, attribute
    relations: frozenset[tuple[str, str, str]] = frozenset()  # subject, predicate, object

    def __or__(self, other: "SceneGraph") -> "SceneGraph":
        return SceneGraph(
            self.objects | other.objects, self.attributes | other.attributes, self.relations | other.relations
        )


@dataclass(eq=False)
class Reference:
    """One image of one data set. A format fills the fields that it has."""

    dataset: str
    name: str  # the image as the file wrote it, or FILE#ROW for an embedded one
    path: Path  # absolute; it may be missing, since not every command needs the pixels
    place: str  # for messages
    embedded: bool = False  # then `path` is a temporary copy, named by its SHA-256
    aliases: set[str] = field(default_factory=set)  # what else a caption may call it: an id, a row's index
    coco_id: str | None = None  # empty if Visual Genome says that it has none
    questions: list[Query | OpenQuestion] = field(default_factory=list)
    descriptions: list[str] = field(default_factory=list)
    by_model: bool = False  # a model wrote the descriptions, so they are no guide for a judge
    baselines: dict[str, str] = field(default_factory=dict)  # other models' captions
    pairs: list[tuple[str, str, str]] = field(default_factory=list)  # a true caption, a false one, the kind of change
    objects: set[str] | None = None  # COCO's classes
    graph: SceneGraph | None = None


def settle(problems: list[str], bad_rows: list[str] | None) -> None:
    """Refuse the bad rows, unless there is a list of `bad_rows` for them to go to."""
    if problems and bad_rows is None:
        remedy = f"Bad rows: {len(problems):,}. Fix them, or leave them out with --skip-bad-rows"
        raise UserError(f"{list_problems(problems)}\n{remedy}")
    for problem in problems:
        warn(f"left out {problem}")
    if bad_rows is not None:
        bad_rows += problems


@dataclass
class Source:
    """One data set while it is read. Every format goes through this, so that the flags mean the same for all."""

    dataset: str
    unpack_to: Path
    image_root: Path | None
    split: str | None
    wanted: Wanted
    references: dict[tuple[str, str], Reference]  # shared by the data sets that are read together
    path: Path = Path()  # the file or folder that is being read
    separator: str = ""  # of its cells, if it is a table
    prefix: str = ""  # of an embedded image's name, since the shards of different data sets are named alike
    kept: set[Reference] = field(default_factory=set)
    left_out: Counter[str] = field(default_factory=Counter)  # rows, by reason
    problems: list[str] = field(default_factory=list)  # of the bad rows
    splits: set[str] = field(default_factory=set)  # that were met
    uses_root: bool = False
    exported: Exported = field(default_factory=Exported)

    def in_split(self, split: object) -> bool:
        """Whether --split keeps a row of this split. A row that names none has its file's."""
        if not self.split or fold(str(named_split(self.path) if split is None else split)) == fold(self.split):
            self.splits.add(self.split or "")
            return True
        self.splits |= {str(split)} if split else set()
        self.left_out["rows of another split"] += 1
        return False

    def root(self) -> Path:
        self.uses_root = True
        return self.image_root or self.path.parent

    def find(self, name: str, place: str, path: Path | None = None, dataset: str = "") -> Reference:
        """The reference for an image, made when it is first met. Files that name one `dataset` share its images."""
        written = Path(str(parse_image(name)).replace("\\", "/"))
        path = find_file(Path(os.path.abspath(path or (written if written.is_absolute() else self.root() / written))))
        key = (dataset, composed(name)) if dataset else (self.dataset, str(path))
        return self.references.setdefault(key, Reference(key[0], name, path, place))

    def reference(self, name: str, place: str, path: Path | None = None, dataset: str = "") -> Reference:
        """As `find`, for an image that is kept."""
        self.kept.add(reference := self.find(name, place, path, dataset))
        return reference

    def unpack(self, data: bytes, row: str, place: str) -> Reference:
        """As `find`, for an embedded image."""
        reference = self.find(f"{self.prefix}{self.path.name}#{row}", place, unpack_image(data, self.unpack_to))
        reference.embedded = True
        return reference


def composed(name: str) -> str:
    """One spelling for a name with accents."""
    return unicodedata.normalize("NFC", name)
