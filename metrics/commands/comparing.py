"""The `compare` command: results or training runs side by side, as tables, JSON and a report."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tyro

from metrics.metric import Metric
from metrics.results.arms import arms_table, score_arms
from metrics.results.compare import compare_results, refuse_shortfalls, table
from metrics.results.folder import RESULT_FORMAT, comparison_folder, read_result
from metrics.results.intervals import OVERALL
from metrics.results.matching import match_lengths, matched_table
from metrics.results.report import write_evaluation_report
from metrics.results.run_report import write_run_comparison
from metrics.results.runs import pool_seeds, read_run
from runtime.errors import UserError
from runtime.files import write_text
from runtime.identity import aligned


@dataclass(frozen=True)
class CompareSettings:
    """Results or training runs side by side, with paired intervals on their differences from the first."""

    results: tyro.conf.Positional[tuple[Path, ...]] = tyro.MISSING  # result folders, or run folders; the baseline first
    out: Path = Path("runs/compare")  # folder for compare.md, compare.json and report.html
    allow_mismatch: bool = False  # compare despite other judges, data or caption settings, with a warning everywhere
    report_images: int = 50  # images in report.html, for each command


def compare(s: CompareSettings, metrics: Sequence[Metric]) -> None:
    results = [read_result(path, metrics) for path in s.results]
    if len(results) < 2:
        raise UserError("Give two or more result folders, the baseline first")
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
    with comparison_folder(s.out) as scratch:
        record = {"format": RESULT_FORMAT} | figures
        write_text(scratch / "compare.json", json.dumps(record, indent=2, default=vars) + "\n")
        write_text(scratch / "compare.md", "\n".join(each.markdown() for each in tables))
        write_evaluation_report(scratch, comparisons, tables, max(0, s.report_images))
    print("\n\n".join(each.text() for each in tables))
    print(f"Markdown: {s.out / 'compare.md'}\nReport: {s.out / 'report.html'}")
    refuse_shortfalls([line for each in comparisons for line in each.shortfalls])


def compare_runs(folders: Sequence[Path], out: Path) -> None:
    if len({folder.resolve() for folder in folders}) < len(folders):
        raise UserError("One run folder is named twice; give each run once")
    write_run_comparison(out, pool_seeds([read_run(folder) for folder in folders]))


def _named(by_dataset: dict[str, Any]) -> dict[str, Any]:
    return by_dataset.get(OVERALL, {}) | {
        "datasets": {name: each for name, each in by_dataset.items() if name != OVERALL}
    }
