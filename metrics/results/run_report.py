"""Training runs side by side: their final held-out scores over seeds, their curves, and what can't be compared."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from metrics.results.compare import as_cell
from metrics.results.folder import comparison_folder
from metrics.results.intervals import LEAST_SEEDS, over_seeds
from metrics.results.runs import SKIPPED, Arm, differences, skipped_updates
from runtime.files import write_bytes
from runtime.report.page import write_page
from runtime.report.plots import Panel, Point, plot
from runtime.report.tables import Table

# The settings that change what a score means. The reward depends on all of them.
_JUDGING = ("judge_prompts", "judge_context", "custom_judges", "sub_captions")
_RATING = ("max_pixels", "judge_threshold", "error_cost", "revision")
_DEFINED_BY: dict[str, tuple[str, ...]] = {
    "completeness": ("completeness_judge", "completeness_style", "soft_completeness", *_JUDGING),
    "correctness": ("correctness_judge", "correctness_style", "max_sub_captions", *_RATING, *_JUDGING),
}
_DEFINED_BY["reward"] = ("alpha", "weights", *_DEFINED_BY["completeness"], *_DEFINED_BY["correctness"])
_MOST_COLUMNS = 6  # of the plot


def write_run_comparison(out: Path, arms: Sequence[Arm]) -> None:
    """Write compare.md, compare.json, curves.png and report.html, and print the tables."""
    from runtime.run.figures import term_names  # it loads torch, which the other commands don't wait for

    lines = [line for arm in arms for run in arm.runs for line in run.logs["metrics"].values()]
    scores = ["reward", *dict.fromkeys(name for line in lines for name in term_names(line)), "length"]
    finals = {key: [final for arm in arms if (final := _final(arm, key, arms[0]))] for key in scores}
    warnings = _warnings(arms)
    runs = [[arm.name, ", ".join(str(run.seed) for run in arm.runs), _last_steps(arm)] for arm in arms]
    tables = [Table("Runs", [["run", "seeds", "steps"], *runs], [f"Warning: {each}." for each in warnings])]
    if any(finals.values()):
        tables.append(_table(finals))

    curves = _plot(arms, scores)
    folders = {arm.name: [str(run.folder) for run in arm.runs] for arm in arms}
    with comparison_folder(out, {"arms": folders, "held_out": finals, "warnings": warnings}, tables) as scratch:
        write_bytes(scratch / "curves.png", curves)
        write_page(
            scratch / "report.html",
            title="Training runs",
            lead="Scores are the training judges' own. A line is the mean over seeds, and its band spans the seeds.",
            figure=("Each score by step", curves),
            tables=tables,
            sections={},
            settings={name: ", ".join(own) for name, own in folders.items()},
        )
    print(f"Plot: {out / 'curves.png'}")


def _final(arm: Arm, key: str, first: Arm) -> dict[str, Any]:
    """A held-out score at the last step that all seeds reached, and its difference from the first arm's."""
    steps, first_steps = arm.steps("validation", key), first.steps("validation", key)
    if not steps or steps[-1] == 0:
        return {}
    values = arm.values("validation", key, steps[-1])
    start = fmean(arm.values("validation", key, 0).values()) if steps[0] == 0 else None
    paired = []
    if arm is not first and any(first_steps) and not _obstacles([first, arm], key):
        base = first.values("validation", key, first_steps[-1])
        paired = [values[seed] - base[seed] for seed in values if seed in base]
    final, difference = over_seeds(list(values.values())), over_seeds(paired) if paired else None
    return {
        "run": arm.name,
        "step": steps[-1],
        "start": start,
        "final": final,
        "difference": difference,
        "by_seed": values,
    }


def _table(finals: dict[str, list[dict[str, Any]]]) -> Table:
    rows = [["score", "run", "step", "start", "final", "difference from the first run"]]
    for key, own in finals.items():
        digits = 1 if key == "length" else 3
        for i, each in enumerate(own):
            start = as_cell([] if each["start"] is None else [each["start"]], digits)
            final, difference = as_cell(each["final"], digits), as_cell(each["difference"] or [], digits, "+")
            rows.append(["" if i else key, each["run"], str(each["step"]), start, final, difference])
    notes = ["Brackets hold 95% intervals over seeds. Differences are paired by seed, and length is in tokens."]
    return Table("Final held-out scores", rows, notes)


def _obstacles(arms: Sequence[Arm], key: str) -> list[str]:
    """The settings that give this held-out score another meaning in some of the arms."""
    validated = [arm.runs[0] for arm in arms if arm.runs[0].logs["validation"]]
    differing = dict.fromkeys(name.partition(".")[0] for name in differences([arm.runs[0] for arm in arms]))
    defining = [name for name in differing if name in _DEFINED_BY.get(key, ())]
    return defining + ["val_data"] * ("val_data" in differences(validated))


def _warnings(arms: Sequence[Arm]) -> list[str]:
    warnings = []
    if _obstacles(arms, "length"):
        warnings.append("no held-out score can be compared between runs with different val_data")
    for key in ("reward", "completeness", "correctness"):
        if names := [name for name in _obstacles(arms, key) if name != "val_data"]:
            warnings.append(f"{key} can't be compared between runs that differ in {', '.join(names)}")
    if few := [arm.name for arm in arms if len(arm.runs) < LEAST_SEEDS]:
        who = "each run" if len(few) == len(arms) else "; ".join(few)
        warnings.append(f"{who} has under {LEAST_SEEDS} seeds, so there is no interval, and a difference may be chance")
    first_seeds = {run.seed for run in arms[0].runs}
    first_end = max(arms[0].steps("validation", "reward"), default=0)
    for arm in arms:
        end = max(arm.steps("validation", "reward"), default=0)
        if end and first_end and end != first_end:
            warnings.append(
                f"{arm.name} is scored at step {end} and the first run at step {first_end}, "
                "so a difference may come from the length of training"
            )
        if len({max(run.logs["metrics"]) for run in arm.runs}) > 1:
            warnings.append(f"the seeds of {arm.name} end at different steps, so only their common steps are shown")
        for run in arm.runs:
            if skipped := skipped_updates(run.folder):
                warnings.append(f"{run.folder} {SKIPPED.format(skipped)}")
        if not end:
            warnings.append(f"{arm.name} has no validation after its start, so it gets training curves alone")
        elif {run.seed for run in arm.runs} != first_seeds:
            warnings.append(f"{arm.name} has other seeds than the first run, and differences use the common ones")
    return warnings


def _last_steps(arm: Arm) -> str:
    return ", ".join(dict.fromkeys(str(max(run.logs["metrics"])) for run in arm.runs))


def _plot(arms: Sequence[Arm], scores: list[str]) -> bytes:
    """The held-out curves, and on rows of their own the training curves."""
    columns = min(_MOST_COLUMNS, len(scores) + 1)
    panels: list[Panel | None] = []
    for kind, log, keys in (("held-out", "validation", scores), ("training", "metrics", [*scores, "kl"])):
        for key in keys:
            if any((curves := {arm.name: _curve(arm, log, key) for arm in arms}).values()):
                panels.append(Panel(f"{kind} {key}", curves))
        panels += [None] * (-len(panels) % columns)
    return plot(panels, columns)


def _curve(arm: Arm, log: str, key: str) -> list[Point]:
    """The mean over seeds, in a band from the lowest seed to the highest."""
    by_step = {step: arm.values(log, key, step).values() for step in arm.steps(log, key)}
    return [([step], [fmean(own), min(own), max(own)]) for step, own in by_step.items()]
