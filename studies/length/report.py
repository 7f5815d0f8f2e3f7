"""The study's summary and tables: the paper's three, and the effects of length and of origin with intervals."""

import functools
import json
from pathlib import Path
from statistics import fmean
from typing import Any

from metrics.capture import WEIGHTS
from metrics.items import LENGTH, Item, count_words
from metrics.results.compare import FEW_IMAGES, difference_cell, figures_cell
from metrics.results.folder import summarise_items
from metrics.results.intervals import OVERALL, Estimate, paired_difference
from metrics.results.seeds import with_interval
from runtime.files import write_bytes, write_text
from runtime.report.tables import Table
from studies.folders import STUDY_FORMAT
from studies.length import plots
from studies.length.corpus import LONG, SHORT, SOURCES, SYNTHETIC
from studies.length.drawn import true_share
from studies.length.generation import CONSTRAINED, UNCONSTRAINED, VIEWS
from studies.length.outcome import METRICS, Arm, Outcome, scores_of, silence_as_zero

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
    write_text(out / "summary.json", json.dumps(summary, indent=2) + "\n")
    write_text(out / "results.md", "\n\n".join(lead) + "\n\n" + "\n".join(table.markdown() for table in tables))
    write_bytes(out / "lengths.png", plots.lengths(corpus))
    write_bytes(out / "trade-offs.png", plots.trade_offs(outcome, subset))
    write_bytes(out / "mentions.png", plots.mentions(outcome))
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
        rows.append([arm[0], *figures, *_lengths(outcome, arm[0], whole)])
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
        rows.append([*arm, *_cells(scores, _CAPTURE), *_lengths(outcome, arm[0], scores)])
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
    return with_interval(values, shared=100 * (high - low) / 2)


def _sentences(outcome: Outcome) -> Table:
    rows = [["captions", "generation", *_SENTENCES, "true, by seed"]]
    for arm in _ARMS:
        seeds = [_cells(scores_of(items, "sentences"), {"": "true"})[0] for items in outcome.by_seed(arm, "sentences")]
        pooled = scores_of(outcome.pooled(arm, "sentences"), "sentences")
        rows.append([*arm, *_cells(pooled, _SENTENCES), "; ".join(seeds)])
    shares = "; ".join(f"{100 * true_share(corpus, SYNTHETIC):.1f}" for corpus in outcome.corpora)
    return Table("Sentences", rows, [f"True sentences among the synthetic training captions, by seed: {shares}."])


def _cells(scores: dict[str, Estimate], columns: dict[str, str], intervals: bool = False) -> list[str]:
    found = {key: scores.get(key, Estimate(None, None, 0)) for key in columns.values()}
    shown = found if intervals else {key: Estimate(each.value, None, 0) for key, each in found.items()}
    return [figures_cell(each, 1 if key == LENGTH else 100) for key, each in shown.items()]


def _lengths(outcome: Outcome, source: str, scores: dict[str, Estimate]) -> list[str]:
    return [f"{_train_length(outcome, source):.1f}", *_cells(scores, {"": "length"})]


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
