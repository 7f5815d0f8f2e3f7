"""The study's measures, which go by COCO's labels and by rules. The judges have no say in them."""

import dataclasses

from metrics.benchmarks.captions import Caption, Case
from metrics.benchmarks.references import Reference
from metrics.chair import chair, mentions
from metrics.items import LENGTH, Item, count_words, first_words
from metrics.metric import Metric
from runtime.data.repeats import repeats_itself
from runtime.data.sentences import sentences_as_written

PERSON = "person"  # nearly every caption names one, and rightly, so it would only dilute both measures
_TABLE = "dining table"  # any table or desk counts as one, so it is the commonest false object


def measure(text: str, truncated: bool, reference: Reference) -> Item:
    (item,) = chair([Case(Caption("", text, truncated=truncated), reference)])
    form = {"prose": (float(is_prose(text, truncated)), 1), "repeats": (float(repeats_itself(text)), 1)}
    return dataclasses.replace(item, ratios=_objects(item, count_words(text)).ratios | form)


def _objects(item: Item, words: int) -> Item:
    """Count the classes in a caption's first `words`, each once, so that a loop doesn't decide the result."""
    truth = set(item.details["truth"]) - {PERSON}
    named = {name for _, name in mentions(first_words(item.caption or "", words), truth)} - {PERSON}
    ratios: dict[str, tuple[float, float]] = {
        "recall": (len(named & truth), len(truth)),
        "false_objects": (len(named - truth), len(named)),
        "false_without_tables": (len(named - truth - {_TABLE}), len(named - {_TABLE})),
        LENGTH: (words, 1),
    }
    return dataclasses.replace(item, ratios=ratios)


def is_prose(text: str, truncated: bool) -> bool:
    """Finished, with two sentences or more, seven words a sentence on average, and no sentence with four commas."""
    sentences = sentences_as_written(text)
    if truncated or len(sentences) < 2 or any(sentence.count(",") >= 4 for sentence in sentences):
        return False
    return count_words(text) >= 7 * len(sentences)


OBJECTS = Metric("objects", cut=_objects)
