"""The study's summary, the paper's tables and figures, and the effects of length and of origin with intervals."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from metrics.capture import CAPTURE, WEIGHTS
from metrics.halfscore import HALFSCORE
from metrics.items import LENGTH, Item, count_words
from metrics.metric import Metric
from metrics.results.compare import FEW_IMAGES, as_cell, difference_cell
from metrics.results.folder import summarise_items
from metrics.results.intervals import OVERALL, Estimate, estimate, over_seeds, paired_difference
from metrics.results.unscored import shortfalls, withheld
from runtime.files import write_bytes, write_json, write_text
from runtime.report.plots import Panel, Point, as_png, new_figure, plot
from runtime.report.tables import Table
from studies.folders import STUDY_FORMAT
from studies.length.corpus import LONG, SHORT, SOURCES, SYNTHETIC, Corpus, Scores
from studies.length.drawn import true_share
from studies.length.generation import CONSTRAINED, UNCONSTRAINED, VIEWS

Arm = tuple[str, str]  # a source of captions, and a view: constrained or unconstrained

METRICS = {each.name: each for each in (HALFSCORE, CAPTURE, Metric("sentences"))}
_ARMS: list[Arm] = [(source, view) for source in SOURCES for view in VIEWS]
_MAIN: list[Arm] = [(source, CONSTRAINED) for source in SOURCES]
_LENGTH_GAP = 0.1  # of the longer mean; beyond it, the constraint has failed
_BY_KIND = {
    f"{kind} {short}": f"{kind}_{name}" for kind in WEIGHTS for short, name in (("C", "precision"), ("V", "recall"))
}
_CAPTURE = _BY_KIND | {"average C": "correctness", "average V": "coverage"}
_SENTENCES = {
    "true sentences": "true",
    "flawless captions": "flawless",
    "clusters described": "clusters",
    "true of another scene": "true_of_another",
}
_EFFECTS: dict[str, tuple[Arm, Arm]] = {
    "length: long − short": ((LONG, CONSTRAINED), (SHORT, CONSTRAINED)),
    "origin: synthetic − long": ((SYNTHETIC, CONSTRAINED), (LONG, CONSTRAINED)),
    **{f"no constraint: {each}": ((each, UNCONSTRAINED), (each, CONSTRAINED)) for each in (LONG, SYNTHETIC)},
}
_MEASURES = {
    "halfscore": {"HalFscore C": "precision", "HalFscore V": "recall"},
    "capture": {"CAPTURE C": "correctness", "CAPTURE V": "coverage"},
    "sentences": {name: _SENTENCES[name] for name in ("true sentences", "flawless captions")},
}
_BANDS = 6  # of length, with about equal numbers of captions


@dataclass(frozen=True)
class Outcome:
    label: str
    corpora: list[Corpus]  # for each seed
    scores: dict[tuple[str, str, int], Scores]  # by source, view and seed

    @property
    def metrics(self) -> list[str]:
        return list(next(iter(self.scores.values())))

    def by_seed(self, arm: Arm, metric: str) -> list[list[Item]]:
        return [self.scores[*arm, seed][metric] for seed in range(len(self.corpora))]

    def pooled(self, arm: Arm, metric: str) -> list[Item]:
        """Each seed's caption of an image counts as a sample of it."""
        return [item for own in self.by_seed(arm, metric) for item in own]

    def shortfalls(self) -> list[str]:
        return [
            line
            for (source, view, seed), metrics in self.scores.items()
            for metric, items in metrics.items()
            for line in shortfalls(f"seed-{seed}/{source}/{view}/{metric}", items, METRICS[metric].derived)
        ]

    def mentioning(self, arms: Sequence[Arm], *kinds: str) -> dict[Arm, list[Item]]:
        """CAPTURE's items for the images on which the captions of all `arms` have a concept of each of the `kinds`."""
        items = {arm: self.pooled(arm, "capture") for arm in arms}
        kept = set.intersection(
            *({(i.image, i.sample) for i in own if all(map(i.details.get, kinds))} for own in items.values())
        )
        if any(withheld(own, CAPTURE.derived) for own in items.values()):  # the choice would hide what went unscored
            kept = set()
        return {arm: [item for item in own if (item.image, item.sample) in kept] for arm, own in items.items()}


def silence_as_zero(item: Item) -> Item:
    """As in the paper's Table 3, a caption with no concept of a kind gets 0 for its correctness."""
    silent = [kind for kind in WEIGHTS if item.ratios[f"{kind}_recall"][1] and not item.details[kind]]
    return dataclasses.replace(item, ratios=item.ratios | {f"{kind}_precision": (0, 1) for kind in silent})


def scores_of(items: Sequence[Item], metric: str) -> dict[str, Estimate]:
    """Empty if there are no items."""
    return estimate(items, METRICS[metric].derived)[OVERALL] if items else {}


def write_report(out: Path, outcome: Outcome, preset: str) -> str:
    """Write summary.json, results.md and the plots, and return the tables as text."""
    subset = outcome.mentioning(_MAIN, "attributes", "relations")
    tables = [_table_1(outcome, subset), _table_2(outcome), _table_3(outcome), _effects(outcome)]
    tables += [_sentences(outcome)] if "sentences" in outcome.metrics else []
    tables += [losses] if (losses := _losses(outcome)).rows[1:] else []
    corpus, seeds = outcome.corpora[0], len(outcome.corpora)
    lead = [
        outcome.label,
        f"{len(corpus.images):,} training images, {len(corpus.test):,} test images and {seeds} "
        f"seed{'s' * (seeds > 1)}. C is correctness and V is coverage, both × 100. Lengths are in words.",
        *(f"Left out {count:,} {reason}." for reason, count in corpus.left_out.items()),
    ]
    if len(corpus.test) < FEW_IMAGES:
        lead.append(f"With under {FEW_IMAGES} test images, the intervals of Table 3 are too narrow.")
    summary = {
        "format": STUDY_FORMAT,
        "preset": preset,
        "label": outcome.label,
        "seeds": seeds,
        "data": {"train": len(corpus.images), "test": len(corpus.test), "left_out": corpus.left_out},
        "arms": {source: _arm_summary(outcome, source) for source in SOURCES},
    }
    write_json(out / "summary.json", summary)
    write_text(out / "results.md", "\n\n".join(lead) + "\n\n" + "\n".join(table.markdown() for table in tables))
    write_bytes(out / "lengths.png", _plot_lengths(corpus))
    write_bytes(out / "trade-offs.png", _plot_trade_offs(outcome, subset))
    write_bytes(out / "mentions.png", _plot_mentions(outcome))
    return "\n\n".join(["\n".join(lead), *(table.text() for table in tables), f"Tables and plots: {out}"])


def _arm_summary(outcome: Outcome, source: str) -> dict[str, Any]:
    views = {
        view: {
            metric: summarise_items(outcome.pooled((source, view), metric), METRICS[metric].derived)[OVERALL]
            for metric in outcome.metrics
        }
        for view in VIEWS
    }
    return {"train_length": _train_length(outcome, source)} | views


def _table_1(outcome: Outcome, subset: dict[Arm, list[Item]]) -> Table:
    rows, words = [["captions", *_MEASURES["halfscore"], *_CAPTURE, "train", "generated"]], {}
    for arm in _MAIN:
        whole = scores_of(outcome.pooled(arm, "halfscore"), "halfscore")
        words[arm[0]] = whole["length"].value or 0
        figures = _cells(whole, _MEASURES["halfscore"]) + _cells(scores_of(subset[arm], "capture"), _CAPTURE)
        rows.append([arm[0], *figures, f"{_train_length(outcome, arm[0]):.1f}", _cell(whole, LENGTH)])
    notes = [
        f"Constrained generation. HalFscore is on all test images, and CAPTURE on the {len(subset[_MAIN[0]]):,} "
        f"{_unit(outcome)} where every model's caption has an attribute and a relation.",
    ]
    if abs(words[LONG] - words[SYNTHETIC]) > _LENGTH_GAP * max(words[LONG], words[SYNTHETIC]):
        notes.append("Whole sentences couldn't even out the two long models, so the effect of origin includes length.")
    return Table("Table 1: length and origin", rows, notes)


def _table_2(outcome: Outcome) -> Table:
    subset = outcome.mentioning([(source, view) for source in (LONG, SYNTHETIC) for view in VIEWS], "attributes")
    rows = [["captions", "generation", *_CAPTURE, "train", "generated"]]
    for arm, items in subset.items():
        scores = scores_of(items, "capture")
        rows.append([*arm, *_cells(scores, _CAPTURE), f"{_train_length(outcome, arm[0]):.1f}", _cell(scores, LENGTH)])
    note = f"CAPTURE on the {len(subset[LONG, CONSTRAINED]):,} {_unit(outcome)} where all four have an attribute."
    return Table("Table 2: constrained and unconstrained", rows, [note])


def _table_3(outcome: Outcome) -> Table:
    rows = [["captions", *_BY_KIND, "with attributes", "with relations"]]
    for arm in _MAIN:
        items = outcome.pooled(arm, "capture")
        having = [f"{sum(bool(item.details.get(kind)) for item in items):,}" for kind in ("attributes", "relations")]
        rows.append([arm[0], *_cells(scores_of(list(map(silence_as_zero, items)), "capture"), _BY_KIND, True), *having])
    note = (
        f"CAPTURE on all its {len(items):,} {_unit(outcome)}, constrained, with 95% intervals from a bootstrap over "
        "images. Here alone, a caption with no concept of a kind gets 0 for its correctness."
    )
    return Table("Table 3: by concept type", rows, [note])


def _effects(outcome: Outcome) -> Table:
    rows = [["effect", *(name for metric in outcome.metrics for name in _MEASURES[metric])]]
    for name, arms in _EFFECTS.items():
        rows.append([name])
        for metric in outcome.metrics:
            difference = functools.partial(paired_difference, derived=METRICS[metric].derived)
            pooled = difference(*(outcome.pooled(arm, metric) for arm in arms))[OVERALL]
            pairs = zip(*(outcome.by_seed(arm, metric) for arm in arms), strict=True)
            seeds = [difference(*pair)[OVERALL] for pair in pairs] if len(outcome.corpora) > 1 else [pooled]
            rows[-1] += [_effect([each[key] for each in seeds], pooled[key]) for key in _MEASURES[metric].values()]
    note = "On all images that a metric scored in both arms. The 95% intervals are paired over images"
    note += ", and Student's over seeds, added in quadrature." if len(outcome.corpora) > 1 else ", for one seed."
    return Table("Effects", rows, [f"{note} They need six images, and one seed or at least three."])


def _effect(seeds: list[Estimate], pooled: Estimate) -> str:
    values = [100 * each.value for each in seeds if each.value is not None]
    if len(values) < len(seeds):
        return "-"
    if len(seeds) == 1 or not pooled.interval:
        return difference_cell(pooled, 100)
    low, high = pooled.interval
    return as_cell(over_seeds(values, shared=100 * (high - low) / 2), sign="+")


def _sentences(outcome: Outcome) -> Table:
    rows = [["captions", "generation", *_SENTENCES, "true, by seed"]]
    for arm in _ARMS:
        seeds = [_cell(scores_of(items, "sentences"), "true") for items in outcome.by_seed(arm, "sentences")]
        pooled = scores_of(outcome.pooled(arm, "sentences"), "sentences")
        rows.append([*arm, *_cells(pooled, _SENTENCES), "; ".join(seeds)])
    shares = "; ".join(f"{100 * true_share(corpus, SYNTHETIC):.1f}" for corpus in outcome.corpora)
    return Table("Sentences", rows, [f"True sentences among the synthetic training captions, by seed: {shares}."])


def _cell(scores: dict[str, Estimate], key: str, interval: bool = False) -> str:
    span = scores[key].span(1 if key == LENGTH else 100) if key in scores else []
    return as_cell(span if interval else span[:1])


def _cells(scores: dict[str, Estimate], columns: dict[str, str], interval: bool = False) -> list[str]:
    return [_cell(scores, key, interval) for key in columns.values()]


def _train_length(outcome: Outcome, source: str) -> float:
    return fmean(count_words(text) for corpus in outcome.corpora for text in corpus.captions[source])


def _unit(outcome: Outcome) -> str:
    return "images" if len(outcome.corpora) == 1 else "pairs of an image and a seed"


def _losses(outcome: Outcome) -> Table:
    rows = [["captions", "generation", "cut off", *(f"unscored by {metric}" for metric in outcome.metrics)]]
    for arm in _ARMS:
        counts = [sum(bool(item.truncated) for item in outcome.pooled(arm, "halfscore"))]
        counts += [sum(bool(item.unparsed) for item in outcome.pooled(arm, metric)) for metric in outcome.metrics]
        rows += [[*arm, *(f"{count:,}" for count in counts)]] if any(counts) else []
    note = "A caption is cut off at --max-new-tokens, and is unscored if a reply about it or its reference is unusable."
    return Table("Captions that were cut off or left unscored", rows, [note])


def _plot_lengths(corpus: Corpus) -> bytes:
    """The paper's Figures 7 and 6: the training captions' lengths, and the test references' sizes."""
    figure = new_figure(10, 3.4)
    words = {source: list(map(count_words, own)) for source, own in corpus.captions.items()}
    concepts = {kind: [len(getattr(each.graph, kind)) for each in corpus.test] for kind in WEIGHTS}
    labels = ("words in a training caption", "concepts in a test image's scene graph")
    for axes, counts, label, colour in zip(figure.subplots(1, 2), (words, concepts), labels, (0, 4), strict=True):
        most = int(max(np.percentile(each, 99.5) for each in counts.values())) + 1
        for i, (name, values) in enumerate(counts.items()):
            edges = np.arange(-0.5, most + 1 + most // 50, 1 + most // 50)
            axes.hist(values, edges, alpha=0.5, color=f"C{colour + i}", label=f"{name}, mean {np.mean(values):.1f}")
        axes.set(xlabel=label, ylabel="images")
        axes.legend(frameon=False)
    return as_png(figure)


def _plot_trade_offs(outcome: Outcome, subset: dict[Arm, list[Item]]) -> bytes:
    """Figures 2 to 5: Table 1's correctness against its coverage, with intervals."""
    prefixes = {"HalFscore": ""} | {f"CAPTURE: {kind}": f"{kind}_" for kind in WEIGHTS}
    series: dict[str, dict[str, list[Point]]] = {title: {} for title in prefixes}
    for arm, items in subset.items():
        scores = scores_of(outcome.pooled(arm, "halfscore"), "halfscore") | scores_of(items, "capture")
        spans = {name: each.span(100) for name, each in scores.items()}
        for title, prefix in prefixes.items():
            if (x := spans.get(f"{prefix}recall")) and (y := spans.get(f"{prefix}precision")):
                series[title][arm[0]] = [(x, y)]
    return plot([Panel(title, own, "coverage", "correctness") for title, own in series.items()], columns=4)


def _plot_mentions(outcome: Outcome) -> bytes:
    """Figures 9 and 10: the objects of unconstrained captions, and their scores, against the captions' length."""
    means, panels = {source: band_means(outcome.pooled((source, UNCONSTRAINED), "capture")) for source in SOURCES}, []
    for i, title in enumerate(("objects mentioned", "object correctness", "object coverage"), 1):
        series = {source: [([band[0]], [band[i]]) for band in bands] for source, bands in means.items()}
        panels.append(Panel(title, series, "words in the caption"))
    return plot(panels, columns=3)


def band_means(items: list[Item]) -> np.ndarray:
    """`[bands, 4]`: the mean words, objects, correctness and coverage of the parsed captions in each band of length."""
    parsed = [item for item in items if item.details]
    words = np.array([item.ratios["length"][0] for item in parsed])
    bands = np.searchsorted(np.quantile(words, np.arange(1, _BANDS) / _BANDS), words) if parsed else words
    rows = []
    for band in np.unique(bands):
        own = [item for item, each in zip(parsed, bands, strict=True) if each == band]
        sums = [np.sum([item.ratios[f"objects_{name}"] for item in own], axis=0) for name in ("precision", "recall")]
        scores = [100 * top / bottom if bottom else np.nan for top, bottom in sums]
        rows.append([words[bands == band].mean(), np.mean([len(item.details["objects"]) for item in own]), *scores])
    return np.array(rows).reshape(-1, 4)
