"""Results side by side, each against the first, with intervals on the differences, and the table that shows them."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from metrics.items import LENGTH
from metrics.metric import Metric
from metrics.results.folder import Result, summarise_items
from metrics.results.intervals import OVERALL, Estimate, paired_difference
from metrics.results.runs import SKIPPED
from metrics.results.unscored import shortfalls
from runtime.errors import UserError
from runtime.report.tables import Table
from runtime.settings import flag

FEW_IMAGES = 30

_STARS = (
    "Differences are paired, and need six images for an interval. A star marks one whose interval excludes 0, "
    "as noise does at most one time in twenty."
)


@dataclass(frozen=True)
class Comparison:
    """The results of one metric. A single result is a comparison too, with no differences."""

    metric: Metric
    results: list[Result]
    summaries: list[dict[str, dict[str, Any]]]
    differences: list[dict[str, dict[str, Estimate]]]  # of each later result from the first
    warnings: list[str]
    shortfalls: list[str]  # of results that lack a score, since too much went unscored


def compare_results(results: Sequence[Result], allow_mismatch: bool = False) -> list[Comparison]:
    """A comparison for each metric among `results`."""
    commands = Counter(result.metric.name for result in results)
    if lone := [command for command, count in commands.items() if count < 2]:
        raise UserError(f"There is only one `{lone[0]}` result; give two or more of each command, the baseline first")
    return [comparison([each for each in results if each.metric.name == name], allow_mismatch) for name in commands]


def comparison(results: Sequence[Result], allow_mismatch: bool = False) -> Comparison:
    """Refuses results that weren't made alike. If allowed, it uses the common images, and warns."""
    images = [{(item.dataset, item.image) for item in result.items} for result in results]
    common = set.intersection(*images)
    first, warnings = results[0], _mismatches(results)
    for result, own in zip(results, images, strict=True):
        if own != common:
            warnings.append(f"{result.folder} has {len(own):,} images, and the results have {len(common):,} in common")
    if not common:
        raise UserError("\n".join([*warnings, "With no image in common, there is nothing to compare"]))
    if warnings and not allow_mismatch:
        raise UserError("\n".join([*warnings, "To compare them anyway, on their common images, add --allow-mismatch"]))

    names = Counter(result.name for result in results)
    kept = [
        dataclasses.replace(
            result,
            name=result.name if names[result.name] == 1 else str(result.folder),
            items=[item for item in result.items if (item.dataset, item.image) in common],
        )
        for result in results
    ]
    differences = [paired_difference(result.items, kept[0].items, first.metric.derived) for result in kept[1:]]
    summaries = [summarise_items(result.items, first.metric.derived) for result in kept]
    unparsed = [summary[OVERALL]["unparsed"] for summary in summaries]
    warnings += [
        f"{first.folder} and {result.folder} have {unparsed[0]:,} and {count:,} unparsed replies, which may bias "
        "their difference; it leaves out the images that these left unscored in either"
        for result, count in zip(kept, unparsed, strict=True)
        if count != unparsed[0]
    ]
    for result in kept:
        if skipped := result.run.get("skipped_updates"):
            warnings.append(f"the run behind {result.folder} {SKIPPED.format(skipped)}")
    lacking = [line for each in kept for line in shortfalls(str(each.folder), each.items, first.metric.derived)]
    return Comparison(first.metric, kept, summaries, differences, warnings, lacking)


def refuse_shortfalls(lines: Sequence[str]) -> None:
    """For the end of a command, when all is written."""
    if lines:
        remedy = (
            "The replies are kept. A result's summary.json counts its empty captions, and its unparsed replies by cause"
        )
        raise UserError("\n".join([*lines, remedy]))


def _mismatches(results: Sequence[Result]) -> list[str]:
    """What could cause a difference, other than the captioner."""
    first, latest = results[0], min(results, key=lambda result: result.revisions_behind)
    problems, recorded = [], dict[str, Result]()  # the first result that records each setting of its captions
    for result in results:
        both = f"{first.folder} and {result.folder}"
        for key in sorted(first.judge.keys() | result.judge.keys()):
            if (ours := first.judge.get(key)) != (theirs := result.judge.get(key)):
                problems.append(f"{both} were judged differently: {key} is {ours!r} and {theirs!r}")
        if result.data != first.data:
            problems.append(f"{both} were scored on different data")
        for key, theirs in result.captioning.items():
            other = recorded.setdefault(key, result)
            if (ours := other.captioning[key]) != theirs:
                pair = f"{other.folder} and {result.folder}"
                problems.append(f"{pair} were captioned differently: {flag(key)} is {ours!r} and {theirs!r}")
        if result.revisions_behind > latest.revisions_behind:
            old, new = (first.metric.revision - each.revisions_behind for each in (result, latest))
            problems.append(
                f"{result.folder} was scored under revision {old} of `{first.metric.name}`, and {latest.folder} under "
                f"revision {new}; run the older one's command again, which reuses its saved replies"
            )
    return problems


def table(comparison: Comparison) -> Table:
    results, summaries, scale = comparison.results, comparison.summaries, comparison.metric.scale
    datasets = [dataset for dataset in summaries[0] if dataset != OVERALL]
    header = ["data", "score", *(result.name for result in results)]
    rows = [header + [f"{result.name} − {results[0].name}" for result in results[1:]]]
    for dataset in datasets + [OVERALL] * (len(datasets) > 1):
        own = [summary[dataset] for summary in summaries]
        names = list(dict.fromkeys(name for each in own for name in each["intervals"]))
        blank = [""] * len(comparison.differences)
        lines = [
            [name, *(_score(name, each, scale(name)) for each in own)]
            + [difference_cell(each[dataset].get(name), scale(name)) for each in comparison.differences]
            for name in sorted(names, key=lambda name: (name == LENGTH, name if "/" in name else ""))
        ]
        lines.append(["images", *(f"{each['images']:,}" for each in own), *blank])
        lines.append(["unparsed", *(f"{each['unparsed']:,} of {each['replies']:,}" for each in own), *blank])
        if any(dataset in result.scoring for result in results):
            lines.append(["scoring", *(result.scoring.get(dataset, "-") for result in results), *blank])
        if all(each["repeating"] is not None for each in own):
            lines.append(["repeating", *(f"{100 * each['repeating']:.1f}" for each in own), *blank])
        for key in ("empty_captions", "truncated_captions"):
            if any(each[key] for each in own):
                lines.append([key, *("-" if each[key] is None else f"{each[key]:,}" for each in own), *blank])
        rows += [["" if i else dataset or "mean", *line] for i, line in enumerate(lines)]

    notes = ["Shares are × 100, length is in words, and brackets hold 95% intervals over images."]
    notes += [_STARS] * bool(comparison.differences)
    sizes = [size for each in summaries for own in each.values() for size in own["scored_images"].items()]
    if few := dict.fromkeys(name for name, images in sizes if 0 < images < FEW_IMAGES):
        which = "" if few.keys() == dict(sizes).keys() else f" of {', '.join(few)}"
        notes.append(f"With under {FEW_IMAGES} scored images, a result's own intervals{which} are too narrow.")
    for result, summary in zip(results, summaries, strict=True):
        notes += [f"{result.name}: left out {count:,} {reason}." for reason, count in result.left_out.items()]
        if not result.captioning and any(each.captioning for each in results):
            notes.append(f"{result.name}: its captions don't record their prompt, pixels, token limit or temperature.")
        reasons = summary[OVERALL]["unparsed_reasons"]
        notes += [f"{result.name}: {count:,} not scored, since {reason}." for reason, count in reasons.items()]
    notes += [f"{line}." for line in comparison.shortfalls]
    return Table(comparison.metric.name, rows, notes + [f"Warning: {warning}." for warning in comparison.warnings])


def score_in(summary: dict[str, Any], name: str) -> Estimate:
    return Estimate(summary.get(name), summary["intervals"].get(name), summary["scored_images"].get(name, 0))


def _score(name: str, summary: dict[str, Any], scale: int) -> str:
    if name not in summary["intervals"]:
        return "-"
    return f"{as_cell(score_in(summary, name).span(scale))} n={summary['counts'][name]:,}"


def difference_cell(difference: Estimate | None, scale: int) -> str:
    if difference is None:
        return "-"
    low, high = difference.interval or (0, 0)
    return as_cell(difference.span(scale), sign="+") + " *" * (low > 1e-12 or high < -1e-12)


def as_cell(span: Sequence[float], digits: int = 1, sign: str = "") -> str:
    """A value, with its interval if it has one."""
    value, *ends = [f"{each:{sign}z.{digits}f}" for each in span] or ["-"]
    return f"{value} [{', '.join(ends)}]" if ends else value
