"""CHAIR (Rohrbach et al., 2018): objects that a caption names and the image lacks. It needs no model."""

import dataclasses
import re
import tomllib
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from metrics.benchmarks.captions import Case
from metrics.commands.evaluation import Evaluation
from metrics.commands.settings import ScoreSettings
from metrics.items import LENGTH, Item, first_words, scored
from metrics.metric import Axis, Metric

_TOKEN = re.compile(r"[^\W_]+|[.,;:!?()\n]")  # punctuation stays, so that no phrase reaches across it
_HYPHEN = re.compile(r"(?<=[^\W_])[-‐‑](?=[^\W_])")
_LEXICON = tomllib.loads(Path(__file__).with_name("coco_words.toml").read_text(encoding="utf-8"))
_LONGEST_PHRASE = 3
_IRREGULAR = {"child": "children", "goose": "geese", "mouse": "mice", "knife": "knives", "calf": "calves", "ox": "oxen"}
# "Orange" alone is nearly always the colour. It is the fruit where an article precedes it and no noun can follow.
_FRUIT = re.compile(
    r"(an|one|the|sliced|peeled|ripe|whole) orange($| ([.;:!?)\n]|(on|in|is|sits|next|near|beside|with|that)\b"
    r"|(and|,) (an?|the|some|one|two)\b))"
)


def chair(cases: Sequence[Case]) -> list[Item]:
    """CHAIRi = hallucinated mentions / mentions, and CHAIRs = the share of captions with any. Recall is pooled."""
    items = []
    for case in cases:
        truth = _true_objects(case.reference.objects or (), case.reference.descriptions)
        text = case.caption.text
        named = list(_find(text, truth))
        invented = [text[start:end] for start, end, name in named if name not in truth]
        classes = [name for _, _, name in named]
        missed = sorted(truth.difference(classes))
        details = {"mentions": classes, "starts": [start for start, _, _ in named], "truth": sorted(truth)}
        items.append(scored(case, _ratios(classes, truth), doubted=invented, missed=missed, details=details))
    return items


def _ratios(mentioned: Sequence[str], truth: set[str]) -> dict[str, tuple[float, float]]:
    invented = sum(name not in truth for name in mentioned)
    return {
        "chair_i": (invented, len(mentioned)),
        "chair_s": (float(bool(invented)), 1),
        "recall": (len(truth.intersection(mentioned)), len(truth)),
    }


def _true_objects(labels: Iterable[str], human_captions: Iterable[str]) -> set[str]:
    """The instance labels, and the objects that people named. A label outside COCO's 80 classes is left out."""
    labelled = {name for label in labels if (name := _PHRASES.get(tuple(label.lower().split())))}
    return labelled | {name for text in human_captions for _, name in mentions(text, labelled)}


def mentions(text: str, present: Collection[str] = ()) -> list[tuple[str, str]]:
    """Each mention in order, as the words written and their COCO class. Of two classes, it is the one `present`."""
    return [(text[start:end], name) for start, end, name in _find(text, present)]


def _find(text: str, present: Collection[str]) -> Iterator[tuple[int, int, str]]:
    """The start, end and class of each mention."""
    tokens = list(_TOKEN.finditer(text))
    words = [token[0].lower() for token in tokens]
    after = 0  # the last phrase
    for index, word in enumerate(words):
        if index < after or word not in _OPENERS:
            continue
        phrase = _phrase_at(words, index)
        after = index + len(phrase)
        start, end = tokens[index].start(), tokens[after - 1].end()
        is_colour = phrase == ("orange",) and not _FRUIT.match(" ".join(words[max(0, index - 1) : index + 3]))
        is_modifier = word in _LEXICON["modifiers"] and _PHRASES.get(_phrase_at(words, index + 1))
        in_compound = _HYPHEN.match(text, start - 1) or _HYPHEN.match(text, end)  # "tie-dye"
        if (name := _PHRASES.get(phrase)) and not (is_colour or is_modifier or in_compound):
            others = [name, *_OTHER_CLASSES.get(phrase, [])]
            yield start, end, next((each for each in others if each in present), name)


def _phrase_at(words: list[str], start: int) -> tuple[str, ...]:
    """The longest known phrase that starts there, or else the one word."""
    for size in range(_LONGEST_PHRASE, 0, -1):
        if (phrase := tuple(words[start : start + size])) in _PHRASES:
            break
    return phrase


def _forms(phrases: Iterable[str]) -> list[tuple[str, ...]]:
    return [(*start, form) for *start, last in map(str.split, phrases) for form in (last, *_plurals(last))]


def _plurals(word: str) -> list[str]:
    if word in _IRREGULAR:
        return [_IRREGULAR[word]]
    if word.endswith("man") and word != "human":
        return [word.removesuffix("man") + "men"]
    if word.endswith(("s", "x", "ch", "sh")):
        return [word + "es", word + "ses"]  # buses and busses
    return [re.sub(r"(?<=[^aeiou])y$", "ie", word) + "s"]


# From each form of a phrase to its class, or to None if it names none; and to the other classes that it may name.
_PHRASES: dict[tuple[str, ...], str | None] = dict.fromkeys(_forms(_LEXICON["none"]))
_PHRASES |= {form: name for name, words in _LEXICON["classes"].items() for form in _forms([name, *words])}
_OTHER_CLASSES = {form: names for phrase, names in _LEXICON["also"].items() for form in _forms([phrase])}
_OPENERS = {phrase[0] for phrase in _PHRASES}


def _cut(item: Item, words: int) -> Item:
    """The saved mentions that begin before the cut. A result that didn't save their starts is read again."""
    text, truth = item.caption or "", set(item.details["truth"])
    if "starts" in item.details:
        found = list(zip(item.details["starts"], item.details["mentions"], strict=False))
    else:
        found = [(start, name) for start, _, name in _find(text, truth)]
    end = len(first_words(text, words))
    named = [name for start, name in found if start < end]
    return dataclasses.replace(item, ratios=_ratios(named, truth) | {LENGTH: (words, 1)})


class ChairSettings(ScoreSettings):
    """CHAIR and object recall, from COCO's instances and captions files. It needs no model."""

    def data_paths(self) -> list[Path]:
        """The truth includes what people named, so COCO's captions file is read with the instances beside it."""
        named = {path.name for path in (*self.data, *self.captions)}
        instances = [path for path in self.data if "instances" in path.name]
        beside = [path.with_name(path.name.replace("instances", "captions", 1)) for path in instances]
        return [*self.data, *(path for path in beside if path.name not in named and path.is_file())]


def _run(_: ChairSettings, run: Evaluation) -> None:
    cases = run.cases("COCO instance labels", lambda each: each.objects is not None)
    described = {case.reference.dataset for case in cases if case.reference.descriptions}
    for dataset in dict.fromkeys(case.reference.dataset for case in cases):
        run.scoring[dataset] = "instance labels " + ("and human captions" if dataset in described else "alone")
    run.finish(chair(cases), human_captions=bool(described))


_TRADE_OFF = Axis("chair", "recall"), Axis("chair", "chair_i", lower_is_better=True)
CHAIR = Metric("chair", ChairSettings, _run, cut=_cut, trade_off=_TRADE_OFF, revision=2)
