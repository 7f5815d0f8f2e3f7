"""CAPTURE (Dong et al., 2024): a caption's objects, attributes and relations, matched with the ground truth."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from metrics.benchmarks.captions import Case
from metrics.benchmarks.references import Reference, SceneGraph
from metrics.commands.evaluation import Evaluation
from metrics.commands.settings import SMALL_EMBEDDER, SMALL_READER, ScoreSettings, TextChatSettings
from metrics.items import Item, as_one, scored, share
from metrics.metric import Axis, Derived, Metric, harmonic_mean, mean
from metrics.scene_graphs import FACTUAL, PARSE_PROMPT, is_factual, normalise, parse_texts
from metrics.wordnet import WordNet
from runtime.chat.asks import Reply
from runtime.chat.embeddings import Embed, load_embedder
from runtime.chat.models import ChatModels

WEIGHTS = {"objects": 5, "attributes": 5, "relations": 2}

Concept = tuple[str, ...]  # one slot, or a relation's three
Synonyms = Callable[[str], frozenset[str]]

_MEASURES = ("precision", "recall", "f1")
_SCORES = ("capture", "coverage", *(f"{kind}_{name}" for kind in WEIGHTS for name in _MEASURES))
_LEAST_OBJECTS = 10
_WEAK_MATCH = 0.5  # for the report alone


@dataclass(frozen=True)
class Match:
    """The credit of each concept on either side: 1 for a hard match, and else its best cosine with a leftover."""

    candidates: list[tuple[Concept, float]]
    truths: list[tuple[Concept, float]]
    precision: float
    recall: float
    f1: float


def match(candidates: Sequence[Concept], truths: Sequence[Concept], synonyms: Synonyms, embed: Embed) -> Match:
    """Match exactly, then by synonym, both one to one, and then softly. The order of the input doesn't matter."""
    exact = Counter(candidates) & Counter(truths)
    ours, theirs = (sorted((Counter(side) - exact).elements()) for side in (candidates, truths))
    our_credit, their_credit = np.zeros(len(ours)), np.zeros(len(theirs))
    if ours and theirs:
        from scipy.optimize import linear_sum_assignment  # --help shouldn't wait for it

        alike = np.array([[_are_synonyms(x, y, synonyms) for y in theirs] for x in ours])
        rows, columns = linear_sum_assignment(alike, maximize=True)
        our_credit[rows] = their_credit[columns] = alike[rows, columns]
        rows, columns = np.flatnonzero(our_credit == 0), np.flatnonzero(their_credit == 0)
        if len(rows) and len(columns):
            cosines = embed([" ".join(ours[i]) for i in rows]) @ embed([" ".join(theirs[i]) for i in columns]).T
            our_credit[rows], their_credit[columns] = cosines.max(axis=1).clip(0, 1), cosines.max(axis=0).clip(0, 1)
    shared = [(concept, 1.0) for concept in sorted(exact.elements())]
    said = shared + list(zip(ours, our_credit.tolist(), strict=True))
    true = shared + list(zip(theirs, their_credit.tolist(), strict=True))
    precision, recall = (sum(credit for _, credit in side) / max(1, len(side)) for side in (said, true))
    return Match(said, true, precision, recall, float(harmonic_mean(precision, recall)))


def match_graphs(candidate: SceneGraph, truth: SceneGraph, synonyms: Synonyms, embed: Embed) -> dict[str, Match]:
    ours, theirs = _concepts(candidate), _concepts(truth)
    return {kind: match(ours[kind], theirs[kind], synonyms, embed) for kind in WEIGHTS}


def capture_scores(matches: dict[str, Match]) -> dict[str, float]:
    """CAPTURE = (5 F_obj + 5 F_attr + 2 F_rel) / 12. Coverage weighs the three kinds equally.

    A kind that the caption lacks has no precision: to say nothing is not to be wrong. Correctness is therefore the mean
    of a whole data set's three precisions, and is derived from them below.
    """
    return {
        "capture": sum(WEIGHTS[kind] * each.f1 for kind, each in matches.items()) / sum(WEIGHTS.values()),
        "coverage": sum(each.recall for each in matches.values()) / len(matches),
    } | {
        f"{kind}_{name}": getattr(each, name)
        for kind, each in matches.items()
        for name in _MEASURES
        if each.candidates or name != "precision"
    }


def is_rich(graph: SceneGraph) -> bool:
    """The caption-length study's filter on a normalised Visual Genome graph."""
    return len(graph.objects) >= _LEAST_OBJECTS and bool(graph.attributes and graph.relations)


def capture(
    cases: Sequence[Case], models: ChatModels, parser: str, factual: bool, wordnet: WordNet, embedder: str
) -> list[Item]:
    """Score against an image's scene graph, or else against each of its descriptions and average."""
    texts = [[case.caption.text, *([] if case.reference.graph else case.reference.descriptions)] for case in cases]
    distinct = list(dict.fromkeys(text for each in texts for text in each))
    parsed = dict(zip(distinct, parse_texts(distinct, models, parser, factual, wordnet), strict=True))
    models.unload()
    embed = load_embedder(embedder)

    items = []
    for case, own in zip(cases, texts, strict=True):
        # A text with an unparsed sentence has no graph, or what that sentence says would count as left unsaid.
        graphs = [None if any(r.problem for r in replies) else graph for graph, replies in (parsed[t] for t in own)]
        truths = [normalise(case.reference.graph, wordnet)] if case.reference.graph else list(filter(None, graphs[1:]))
        replies = [reply for text in own for reply in parsed[text][1]]
        if graphs[0] is None or not truths:
            items.append(scored(case, dict.fromkeys(_SCORES, (0, 0)), replies))
        else:
            items.append(capture_item(case, graphs[0], truths, wordnet.synonyms, embed, replies))
    return items


def capture_item(
    case: Case,
    graph: SceneGraph,
    truths: Sequence[SceneGraph],
    synonyms: Synonyms,
    embed: Embed,
    replies: Sequence[Reply] = (),
) -> Item:
    """The scores of a caption whose `graph` is known, averaged over the `truths`."""
    matches = [match_graphs(graph, truth, synonyms, embed) for truth in truths]
    scores = list(map(capture_scores, matches))
    ratios = {name: as_one(share([each.get(name) for each in scores])) for name in _SCORES}
    doubted = set.intersection(*(_weak(c for each in m.values() for c in each.candidates) for m in matches))
    missed = set.union(*(_weak(m["objects"].truths) for m in matches))
    details = {kind: sorted(getattr(graph, kind)) for kind in WEIGHTS}
    return scored(case, ratios, replies, doubted=sorted(doubted), missed=sorted(missed), details=details)


def _are_synonyms(one: Concept, other: Concept, synonyms: Synonyms) -> bool:
    return all(a == b or synonyms(a) & synonyms(b) for a, b in zip(one, other, strict=True))


def _concepts(graph: SceneGraph) -> dict[str, Sequence[Concept]]:
    """An attribute is matched without its object, so "red" stands here once for each red thing."""
    return {
        "objects": [(name,) for name in graph.objects],
        "attributes": [(attribute,) for _, attribute in graph.attributes],
        "relations": list(graph.relations),
    }


def _weak(credits: Iterable[tuple[Concept, float]]) -> set[str]:
    return {" ".join(concept) for concept, credit in credits if credit < _WEAK_MATCH}


@dataclass(frozen=True, kw_only=True)
class CaptureSettings(ScoreSettings, TextChatSettings):
    """CAPTURE: objects, attributes and relations against scene graphs or reference captions."""

    parser: str = FACTUAL  # an encoder-decoder model is read as FACTUAL, and any other is prompted
    embedder: str = "sentence-transformers/all-mpnet-base-v2"  # for soft matches
    wordnet: Path | None = None  # a folder of WordNet's files; by default nltk's data, or else Debian's package
    rich_only: bool = True  # leave out scene graphs with under 10 objects, no attribute or no relation

    SMALL: ClassVar = {"parser": SMALL_READER, "embedder": SMALL_EMBEDDER}


def _run(s: CaptureSettings, run: Evaluation) -> None:
    wordnet = WordNet(s.wordnet)

    def usable(each: Reference) -> object:
        return (not s.rich_only or is_rich(normalise(each.graph, wordnet))) if each.graph else each.descriptions

    cases = run.cases("reference captions or rich enough scene graph (see --no-rich-only)", usable)
    items = capture(cases, run.models, s.parser, is_factual(s.parser), wordnet, s.embedder)
    run.finish(items, PARSE_PROMPT, parser=s.parser, embedder=s.embedder, rich_only=s.rich_only)


CAPTURE = Metric(
    "capture",
    CaptureSettings,
    _run,
    derived={"correctness": Derived(tuple(f"{kind}_precision" for kind in WEIGHTS), mean, "objects_precision")},
    trade_off=(Axis("capture", "coverage"), Axis("capture", "correctness")),
    revision=2,
)
