"""A drawn world: seeded scenes of coloured shapes, and a language in which every sentence is exactly true or false.

A scene is a 3 × 3 grid. Three to five cells each hold a cluster of one to four shapes of one colour and kind.
A sentence describes one cell, and may be vague: "The northwest has two red circles." or "The centre has some shapes."
"""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from runtime.data.queries import Query
from runtime.files import write_lines, writing
from runtime.seeds import random_stream

PLACES = ("northwest", "north", "northeast", "west", "centre", "east", "southwest", "south", "southeast")
VALUES = {
    "count": ("one", "two", "three", "four"),
    "colour": ("red", "green", "blue", "yellow"),
    "kind": ("circle", "square", "triangle", "star"),
}
QUESTIONS = {
    "count": "How many shapes are in the {place}?",
    "colour": "What colour are the shapes in the {place}?",
    "kind": "What kind of shape is in the {place}?",
}
EASY_QUERY = Query("What does the picture show?", ("shapes", "people", "animals", "food"), 0)  # needs no caption
WORDS = (
    *["The", "has", "some", "shape", "shapes"],
    *PLACES,
    *(value for values in VALUES.values() for value in values),
    *(kind + "s" for kind in VALUES["kind"]),
)
SIZE = 96  # pixels: a cell is one image token of Qwen3-VL, and a shape lies within one of its four patches

_INKS = {"red": (220, 40, 40), "green": (40, 160, 60), "blue": (40, 80, 220), "yellow": (230, 190, 30)}
_PATCH, _OVERSAMPLING = 16, 4
_SENTENCE = re.compile(
    "The (?P<place>{}) has (?:(?P<count>{})|some) (?:(?P<colour>{}) )?(?:(?P<kind>{})|shape)s?\\.".format(
        *map("|".join, (PLACES, *VALUES.values()))
    )
)

Facts = dict[str, str]  # any of count, colour and kind


@dataclass(frozen=True)
class Scene:
    name: str
    cells: dict[str, Facts]  # the occupied places, in reading order

    def supports(self, text: str) -> bool:
        """Whether all of a sentence is true. One that isn't in the language is not."""
        place, facts = parse(text) or ("", {})
        return place in self.cells and facts.items() <= self.cells[place].items()


def scene(name: str) -> Scene:
    """The name is the seed."""
    random = random_stream("scene", name)
    occupied = sorted(random.choice(len(PLACES), random.integers(3, 6), replace=False))
    return Scene(name, {PLACES[i]: _random_facts(random) for i in occupied})


def draw(scene: Scene) -> Image.Image:
    """Sizes and offsets vary, so that a small model can mistake one kind for another."""
    random = random_stream("drawing", scene.name)
    image = Image.new("RGB", (SIZE * _OVERSAMPLING,) * 2, "grey")  # about 0 once normalised
    pen = ImageDraw.Draw(image)
    for place, facts in scene.cells.items():
        cell = np.array(divmod(PLACES.index(place), 3))
        for patch in random.permutation(4)[: VALUES["count"].index(facts["count"]) + 1]:
            y, x = (2 * cell + divmod(patch, 2) + 0.5) * _PATCH + random.uniform(-1, 1, 2)
            outline = _outline(facts["kind"]) * random.uniform(5.5, 7) + (x, y)
            pen.polygon((outline * _OVERSAMPLING).flatten().tolist(), _INKS[facts["colour"]])
    return image.reduce(_OVERSAMPLING)


def sentence(place: str, facts: Facts) -> str:
    noun = facts.get("kind", "shape") + ("" if facts.get("count") == "one" else "s")
    return " ".join(filter(None, ["The", place, "has", facts.get("count", "some"), facts.get("colour"), noun])) + "."


def parse(text: str) -> tuple[str, Facts] | None:
    """The place that a sentence is about and what it says of it, or None if it isn't in the language."""
    if not (match := _SENTENCE.fullmatch(text)):
        return None
    return match["place"], {name: match[name] for name in VALUES if match[name]}


def flawed_caption(scene: Scene, seed: int) -> str:
    """It skips 35% of the clusters and 20% of their facts, gets 8% of facts wrong, and fills 8% of the empty cells."""
    random = random_stream("caption", scene.name, seed)
    sentences = []
    for place in PLACES:
        if random.random() < (0.65 if place in scene.cells else 0.08):
            facts = {}
            for name, value in (scene.cells.get(place) or _random_facts(random)).items():
                wrong = [other for other in VALUES[name] if other != value]
                if random.random() >= 0.2:
                    facts[name] = str(random.choice(wrong)) if random.random() < 0.08 else value
            sentences.append(sentence(place, facts))
    return " ".join(sentences) or sentence(next(iter(scene.cells)), {})


def write_scenes(folder: Path, split: str, size: int, easy: int = 0) -> Path:
    """A training file with a query for each fact, and `easy` more that any caption answers.

    A picture is named after its scene, so the truth can be found.
    """
    path = folder / f"{split}.jsonl"
    if not path.exists():
        scenes = [scene(f"{split}-{i}") for i in range(size)]
        with writing(folder):  # the file below comes last, and says that they are whole
            (folder / split).mkdir(parents=True, exist_ok=True)
            for each in scenes:
                draw(each).save(folder / split / f"{each.name}.png")
        write_lines(path, [{"image": f"{split}/{each.name}.png", "queries": _queries(each, easy)} for each in scenes])
    return path


def _queries(scene: Scene, easy: int) -> list[dict[str, object]]:
    return [EASY_QUERY.as_fields()] * easy + [
        Query(QUESTIONS[name].format(place=place), VALUES[name], VALUES[name].index(value)).as_fields()
        for place, facts in scene.cells.items()
        for name, value in facts.items()
    ]


def _random_facts(random: np.random.Generator) -> Facts:
    return {name: values[random.integers(len(values))] for name, values in VALUES.items()}


@functools.cache
def _outline(kind: str) -> np.ndarray:
    """The corners `[n, 2]` of a shape of radius about 1."""
    corners = {"circle": 24, "square": 4, "triangle": 3, "star": 10}[kind]
    angles = 2 * np.pi * (np.arange(corners) + 0.5 * (kind == "square")) / corners
    radii = np.resize({"square": [1.3], "star": [1.1, 0.45], "triangle": [1.1]}.get(kind, [1.0]), corners)
    return np.stack([np.sin(angles), -np.cos(angles)], axis=1) * radii[:, None]
