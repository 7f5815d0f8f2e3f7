"""The `compare` command: results or training runs side by side, as tables, JSON and a report."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tyro

from metrics.metric import Metric
from metrics.results.arms import arms_table, score_arms
from metrics.results.compare import compare_results, refuse_shortfalls, table
from metrics.results.folder import Result, comparison_folder, read_result
from metrics.results.intervals import OVERALL
from metrics.results.matching import match_lengths, matched_table
from metrics.results.report import write_evaluation_report
from metrics.results.run_report import write_run_comparison
from metrics.results.runs import is_run, pool_seeds, read_run
from runtime.errors import UserError
from runtime.identity import aligned


@dataclass(frozen=True)
class CompareSettings:
    """Results or training runs side by side, with paired intervals on their differences from the first."""

    results: tyro.conf.Positional[tuple[Path, ...]] = tyro.MISSING  # result folders, or run folders; the baseline first
    out: Path = Path("runs/compare")  # folder for compare.md, compare.json and report.html
    allow_mismatch: bool = False  # compare despite other judges, data or caption settings, with a warning everywhere
    report_images: int = 50  # images in report.html, for each command


def compare(s: CompareSettings, metrics: Sequence[Metric]) -> None:
    if len(s.results) < 2:
        raise UserError("Give two or more result folders or run folders, the baseline first")
    if any(map(is_run, s.results)):
        if len({folder.resolve() for folder in s.results}) < len(s.results):
            raise UserError("One run folder is named twice; give each run once")
        return write_run_comparison(s.out, pool_seeds([read_run(folder) for folder in s.results]))
    gc.disable()  # or a third of the time goes on searching the items, which hold no cycles
    try:
        _compare_results(s, [read_result(path, metrics) for path in s.results])
    finally:
        gc.enable()


def _compare_results(s: CompareSettings, results: list[Result]) -> None:
    firsts = {result.metric.name: result for result in reversed(results)}
    results = [replace(each, judge=aligned(each.judge, firsts[each.metric.name].judge)) for each in results]
    comparisons = compare_results(results, s.allow_mismatch)
    tables, by_arm, figures = [], [], {}
    for each in comparisons:
        tables.append(table(each))
        if matches := match_lengths(each):
            tables.append(matched_table(each, matches))
        if arms := score_arms(each):
            by_arm.append(arms_table(each, arms))
        figures[each.metric.name] = {
            "names": [result.name for result in each.results],
            "summaries": [_named(summary) for summary in each.summaries],
            "differences": [_named(difference) for difference in each.differences],
            "length_matched": matches,
            "by_arm": [
                vars(arm) | {key: _named(getattr(arm, key)) for key in ("scores", "differences")} for arm in arms
            ],
            "warnings": each.warnings + each.shortfalls,
        }
    tables += by_arm  # last, where the terminal leaves them in view
    with comparison_folder(s.out, figures, tables) as scratch:
        write_evaluation_report(scratch, comparisons, tables, max(0, s.report_images))
    refuse_shortfalls([line for each in comparisons for line in each.shortfalls])


def _named(by_dataset: dict[str, Any]) -> dict[str, Any]:
    return by_dataset.get(OVERALL, {}) | {
        "datasets": {name: each for name, each in by_dataset.items() if name != OVERALL}
    }
