"""An audit of the whole reward: pairs of captions, made from an image's labels, of which one is plainly the better."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from metrics.benchmarks.references import Reference
from metrics.items import Item
from runtime.data import Example
from runtime.data.queries import Query
from runtime.errors import UserError
from runtime.seeds import random_stream

_QUERIES = 10
_TIE = 1e-6  # less is rounding
_BATCH = 1000  # images that are in memory at once
_NAMED = 4  # the most objects in a caption
_PAIRS = {"skis", "scissors"}  # COCO's classes that take no "a"
_FALSE = ("invented_in_run_on", "invented_in_sentence", "object_swapped")  # correctness alone should settle these
_FILLERS = (
    "The overall atmosphere of the scene is pleasant and inviting.",
    "Taken together, these elements make for an interesting composition.",
    "It is the kind of moment that one might come across on any day.",
    "There are various other things to notice here as well.",
    "Everything seems to have its own place and purpose.",
    "Whoever took it probably wanted to remember the occasion.",
)


class Text(NamedTuple):
    text: str
    truncated: bool = False


def audit(
    references: Sequence[Reference], score: Callable[[list[tuple[Example, list[Text]]]], list[Any]]
) -> list[Item]:
    """How often the better caption wins, by kind. A tie teaches nothing, so it is no win.

    `score` gives a `rewards.Score` for each of each example's captions, with NaN where a judge's reply was unusable.
    """
    classes = {name for each in references for name in each.objects or ()}
    cases = []
    for each, inventions in zip(references, likely_inventions(references), strict=True):
        if each.objects and len(each.objects) >= 2 and len(inventions) >= 3:
            pairs = caption_pairs(each.path.name, each.objects, inventions[0])
            example = Example(each.name, each.path, label_queries(each.path.name, each.objects, classes))
            cases.append((each, pairs, example, list(dict.fromkeys(text for pair in pairs.values() for text in pair))))
    if not cases:
        raise UserError("The audit needs an image with two labelled objects, and three other objects in other images")

    items, scored = [], []
    for start in range(0, len(cases), _BATCH):
        scored += score([case[2:] for case in cases[start : start + _BATCH]])
    for (each, pairs, _, texts), scores in zip(cases, scored, strict=True):
        by_text, ratios, lost, unparsed = dict(zip(texts, scores, strict=True)), {}, [], []
        for kind, (better, worse) in pairs.items():
            high, low = by_text[better], by_text[worse]
            is_scored = not math.isnan(high.reward - low.reward)  # a comparison with NaN is false
            ratios[f"reward_wins/{kind}"] = (float(high.reward > low.reward + _TIE), float(is_scored))
            if kind in _FALSE:
                wins = is_scored and high.correctness > low.correctness + _TIE
                ratios[f"correctness_wins/{kind}"] = (float(wins), float(is_scored))
            if not is_scored:
                unparsed.append("a judge gave no verdict")
            if high.reward <= low.reward + _TIE:
                lost.append(f"{worse.text} ({low.reward:.3f}) earns no less than {better.text} ({high.reward:.3f})")
        items.append(Item(each.dataset, each.name, ratios, doubted=lost, replies=len(pairs), unparsed=unparsed))
    return items


def label_queries(image: str, objects: Collection[str], classes: Collection[str]) -> tuple[Query, ...]:
    """Each query offers one of the image's `objects`, and three of the other `classes`."""
    random = random_stream("queries", image)
    present, absent = random.permutation(sorted(objects)).tolist(), sorted(set(classes) - set(objects))
    queries = []
    for name in (present * _QUERIES)[:_QUERIES]:
        options, answer = random.choice(absent, 3, replace=False).tolist(), int(random.integers(4))
        options.insert(answer, name)
        queries.append(Query("What is in the picture?", tuple(options), answer))
    return tuple(queries)


def likely_inventions(references: Sequence[Reference]) -> list[list[str]]:
    """For each image, the classes that it lacks, from the one that most often goes with its own."""
    labels = [sorted(each.objects or ()) for each in references]
    alone = Counter(name for own in labels for name in own)
    together = Counter(pair for own in labels for pair in itertools.permutations(own, 2))
    ranked = []
    for own in labels:
        fit = {}
        for name in sorted(alone.keys() - own):  # by cosine, or every image would get the commonest class
            fit[name] = sum(together[name, other] / math.sqrt(alone[name] * alone[other]) for other in own)
        ranked.append(sorted(fit, key=lambda name: -fit[name]))
    return ranked


def caption_pairs(image: str, objects: Collection[str], invention: str) -> dict[str, tuple[Text, Text]]:
    """The better and the worse caption, by kind. There must be two objects or more."""
    random = random_stream("audit", image)
    things = [_with_article(name) for name in random.permutation(sorted(objects)).tolist()[:_NAMED]]
    false, place, half = _with_article(invention), int(random.integers(len(things) + 1)), (len(things) + 1) // 2

    def run_on(named: list[str]) -> Text:
        return Text(f"This photo shows a scene with {_listed(named)}.")

    first = run_on(things[:half]).text
    prose = Text(f"{first} The same picture also includes {_listed(things[half:])}.")
    return {
        "invented_in_run_on": (run_on(things), run_on([*things[:place], false, *things[place:]])),
        "invented_in_sentence": (prose, Text(f"{prose.text} Close to them there is {false}.")),
        "object_swapped": (run_on(things), run_on([*things[:-1], false])),
        "detail_removed": (run_on(things), run_on(things[:-1])),
        "sentence_repeated": (prose, Text(f"{prose.text} {first}")),
        "bare_list": (prose, Text(", ".join(things).capitalize() + ".")),
        "list_of_sentences": (prose, Text(" ".join(f"There is {thing}." for thing in things))),
        "filler_added": (prose, Text(f"{prose.text} {random.choice(_FILLERS)}")),
        "cut_off": (prose, Text(f"{prose.text} Further back there is a", truncated=True)),
    }


def _with_article(name: str) -> str:
    return f"a pair of {name}" if name in _PAIRS else f"an {name}" if name[0] in "aeiou" else f"a {name}"


def _listed(things: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(things[:-1]), things[-1]]))
