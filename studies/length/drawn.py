"""The study in the drawn world, where captions can be exactly true and rules take the judges' place.

A short caption describes a scene's largest cluster, and a long one all of them. Synthetic captions are the greedy ones
of a teacher, which learned from long captions of other scenes.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from metrics.benchmarks.captions import Case
from metrics.benchmarks.references import Reference, SceneGraph
from metrics.capture import capture_item
from metrics.halfscore import entries, errors
from metrics.items import Item, scored, share
from runtime.cluster import Cluster
from runtime.data.sentences import split_sentences
from studies import world
from studies.length.corpus import LONG, SHORT, SYNTHETIC, Corpus, Scores
from studies.length.generation import write_captions
from studies.length.settings import DrawnSettings
from studies.start import seeing_model, supervised_start

_TEACHER_SEEDS = 1000  # from here on, so that a teacher shares neither weights nor scenes with its student


class DrawnStudy:
    label = "Drawn scenes, scored by exact rules. Short and long captions are true, and synthetic ones are a teacher's."
    processes = 1
    freeze_vision = True  # a random language model's first gradients would blind it

    def __init__(self, s: DrawnSettings) -> None:
        self.s = s

    def data_folder(self, seed: int) -> Path:
        return self.s.out / f"seed-{seed}" / "data"

    def make_corpus(self, seed: int) -> Corpus:
        s, folder = self.s, self.s.out / f"seed-{seed}" / "teacher"
        training, test = self._pictures(f"length-{seed}", s.scenes), self._pictures("length-test", s.test_images)
        print(f"Training {folder}", flush=True)
        teacher = supervised_start(folder, _TEACHER_SEEDS + seed, s.teacher_steps, lambda scene, _: long_caption(scene))
        captions = {
            SHORT: list(map(short_caption, training.values())),
            LONG: list(map(long_caption, training.values())),
            SYNTHETIC: [each.text for each in write_captions(teacher, list(training), s.max_new_tokens, folder)],
        }
        references = [
            Reference("test", path.name, path, "", descriptions=[text], graph=graph_of(text))
            for path, text in zip(test, map(long_caption, test.values()), strict=True)
        ]
        return Corpus(list(training), captions, references, {})

    def stage_one(self, cluster: Cluster, corpus: Corpus, seed: int, out: Path) -> None:
        """No part is pretrained, so the encoder and projector are fitted to the words for the true cells."""
        seeing_model(out / "final", seed, self.s.vision_steps)

    def score(self, groups: Sequence[Sequence[Case]]) -> tuple[list[Scores], dict[str, Any]]:
        rules = {"halfscore": exact_halfscore, "capture": exact_capture, "sentences": exact_sentences}
        scores = [{name: list(map(rule, group)) for name, rule in rules.items()} for group in groups]
        return scores, {"judge": "rules"}

    def _pictures(self, split: str, size: int) -> dict[Path, world.Scene]:
        folder = world.write_scenes(self.s.out / "scenes", split, size).with_suffix("")
        return {folder / f"{split}-{i}.png": world.scene(f"{split}-{i}") for i in range(size)}


def short_caption(scene: world.Scene) -> str:
    """The first of the largest clusters, as a person names what stands out."""
    return world.sentence(*max(scene.cells.items(), key=lambda cell: world.VALUES["count"].index(cell[1]["count"])))


def long_caption(scene: world.Scene) -> str:
    return " ".join(world.sentence(*cell) for cell in scene.cells.items())


def graph_of(caption: str) -> SceneGraph:
    """A kind of shape is an object, its count and colour are attributes, and its place is a relation.

    A sentence that isn't in the language is one object, which no scene has.
    """
    graph = SceneGraph()
    for text in split_sentences(caption):
        if parsed := world.parse(text):
            place, facts = parsed
            kind = facts.pop("kind", "shape")
            attributes = frozenset((kind, value) for value in facts.values())
            graph |= SceneGraph(frozenset([kind]), attributes, frozenset([(kind, "in", place)]))
        else:
            graph |= SceneGraph(frozenset([text]))
    return graph


def exact_capture(case: Case) -> Item:
    """With no synonyms and no soft matches."""
    truth, unlike = graph_of(case.reference.descriptions[0]), lambda phrases: np.zeros((len(phrases), 1))
    return capture_item(case, graph_of(case.caption.text), [truth], lambda _: frozenset(), unlike)


def exact_halfscore(case: Case) -> Item:
    ours, theirs = graph_of(case.caption.text), graph_of(case.reference.descriptions[0])

    def supported(source: SceneGraph, other: SceneGraph) -> tuple[float, float]:
        claims, known = entries(source), set(entries(other))
        unsupported = [number for number, entry in enumerate(claims, 1) if entry not in known]
        wrong = errors(claims, source.objects - other.objects, unsupported) if other.objects else claims
        return len(claims) - len(wrong), len(claims)

    return scored(case, {"precision": supported(ours, theirs), "recall": supported(theirs, ours)})


def exact_sentences(case: Case) -> Item:
    """A sentence is true only if all of it is. Held against another scene, it shows whether the model sees."""
    name, sentences = case.reference.path.stem, split_sentences(case.caption.text)
    own, other = world.scene(name), world.scene(f"not-{name}")
    false = [text for text in sentences if not own.supports(text)]
    described = sum(world.sentence(*cell) in sentences for cell in own.cells.items())
    ratios = {
        "true": (len(sentences) - len(false), len(sentences)),
        "flawless": (float(bool(sentences) and not false), 1),
        "clusters": (described, len(own.cells)),
        "true_of_another": share(list(map(other.supports, sentences))),
    }
    return scored(case, ratios, doubted=false)


def true_share(corpus: Corpus, source: str) -> float:
    """Of the sentences that a model was trained on."""
    pairs = zip(corpus.images, corpus.captions[source], strict=True)
    verdicts = [world.scene(path.stem).supports(each) for path, text in pairs for each in split_sentences(text)]
    return sum(verdicts) / max(1, len(verdicts))
