"""Results whose captioners were trained alike but for the seed, pooled, with intervals over seeds and images."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from metrics.items import LENGTH
from metrics.results.compare import Comparison, as_cell, difference_cell
from metrics.results.folder import Result
from metrics.results.intervals import LEAST_SEEDS, OVERALL, Estimate, estimate, over_seeds, paired_difference
from metrics.results.matching import match_pair
from metrics.results.runs import pool_seeds, run_from_config
from runtime.report.tables import Table

Scores = dict[str, dict[str, Estimate]]  # by data set and score
Seeds = dict[int | None, Result]  # a model that no known run trained has the one seed None

MATCHED = "at matched length"  # stands among the data sets, in a difference


@dataclass(frozen=True)
class ArmScores:
    name: str
    seeds: list[int | None]
    scores: Scores
    differences: Scores  # from the first arm


def score_arms(comparison: Comparison) -> list[ArmScores]:
    """Nothing, unless some results share an arm."""
    arms = _arms(comparison.results)
    if len(arms) == len(comparison.results) or comparison.shortfalls:
        return []
    first, derived, scored = next(iter(arms.values())), comparison.metric.derived, []
    for name, arm in arms.items():
        results = list(arm.values())
        own = [estimate(result.items, derived) for result in results]
        scores = _over_seeds(own, estimate(_joined(results).items, derived), is_fixed=None in arm)
        scored.append(ArmScores(name, list(arm), scores, {} if arm is first else _differences(first, arm)))
    return scored


def _arms(results: Sequence[Result]) -> dict[str, Seeds]:
    """By name, in the order of their first results."""
    trained = {result.folder: result for result in results if result.run}
    names, seeds = dict[Path, str](), dict[Path, int]()
    if len(trained) > 1:
        runs = [run_from_config(folder, result.run) for folder, result in trained.items()]
        for run, result in zip(runs, trained.values(), strict=True):  # these differ only under --allow-mismatch
            run.settings.update({f"captions.{key}": each for key, each in result.captioning.items()})
            run.settings.update({f"scoring.{key}": each for key, each in result.judge.items()})
            run.settings.update({"model": result.run["model"], "scoring.behind": result.revisions_behind})
        for arm in pool_seeds(runs):
            names |= {run.folder: arm.name for run in arm.runs}
            seeds |= {run.folder: run.seed for run in arm.runs}
    arms: dict[str, Seeds] = {}
    for result in results:
        arms.setdefault(names.get(result.folder, result.name), {})[seeds.get(result.folder)] = result
    return arms


def _differences(first: Seeds, arm: Seeds) -> Scores:
    """Seeds are paired. A model with no seed faces each of the other's."""
    if None in first or None in arm:
        pairs = [(base, own) for base in first.values() for own in arm.values()]
    else:
        pairs = [(first[seed], own) for seed, own in arm.items() if seed in first]
    if not pairs:
        return {}
    bases, owns = zip(*pairs, strict=True)
    each_pair = [_difference(*pair) for pair in pairs]
    return _over_seeds(each_pair, _difference(_joined(bases), _joined(owns)), None in first and None in arm)


def _difference(base: Result, own: Result) -> Scores:
    differences = paired_difference(own.items, base.items, base.metric.derived)
    if all(item.caption is None for item in base.items):
        return differences
    return differences | {MATCHED: match_pair(base, own, differences).differences}


def _joined(results: Sequence[Result]) -> Result:
    """Each seed's caption of an image becomes one sample of it."""
    return dataclasses.replace(results[0], items=[item for result in results for item in result.items])


def _over_seeds(by_seed: list[Scores], joined: Scores, is_fixed: bool) -> Scores:
    """The mean over seeds. The interval of the `joined` results gives the error that the choice of images adds."""
    if is_fixed:
        return joined
    means: Scores = {dataset: {} for dataset in joined}
    for dataset, scores in joined.items():
        for name, whole in scores.items():
            known = [each[dataset][name].value for each in by_seed if name in each[dataset]]
            values = [value for value in known if value is not None]
            if whole.value is not None and len(values) == len(by_seed):
                shared = max(abs(end - whole.value) for end in whole.interval or [whole.value])
                mean, *ends = over_seeds(values, shared)
                interval = (ends[0], ends[1]) if ends and whole.interval else None
                means[dataset][name] = Estimate(mean, interval, whole.images)
    return means


def arms_table(comparison: Comparison, arms: list[ArmScores]) -> Table:
    """A row for each arm, so that an ablation of any size fits the page."""
    scale, datasets = comparison.metric.scale, [each for each in arms[0].scores if each != OVERALL]
    rows = [["data", "score", "arm", "seeds", "mean", "difference from the first arm", MATCHED]]
    for dataset in datasets + [OVERALL] * (len(datasets) > 1):
        is_whole = dataset == OVERALL or len(datasets) == 1  # matching pools the data sets
        for name in sorted((each for each in arms[0].scores[dataset] if "/" not in each), key=LENGTH.__eq__):
            for i, arm in enumerate(arms):
                mean, difference = arm.scores[dataset].get(name), arm.differences.get(dataset, {}).get(name)
                matched = arm.differences.get(MATCHED, {}).get(name) if is_whole else None
                head = ["", ""] if i else [dataset or "mean", name]
                seeds = ", ".join(str(seed) for seed in arm.seeds if seed is not None) or "-"
                cells = [difference_cell(each, scale(name)) for each in (difference, matched)]
                rows.append([*head, arm.name, seeds, as_cell(mean.span(scale(name))) if mean else "-", *cells])
    note = (
        f"Brackets hold 95% intervals over seeds and images, and need {LEAST_SEEDS} seeds. Differences are paired by "
        "image, and by the seeds that both arms have."
    )
    return Table(f"{comparison.metric.name}, by arm", rows, [note])
