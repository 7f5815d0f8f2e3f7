"""The report's figures, as PNG bytes."""

import io
import warnings
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from metrics.compare import Comparison
from metrics.intervals import OVERALL

_CURVES = ("reward", "completeness", "correctness", "length", "truncated", "kl")
# Coverage and correctness, each as a command and one of its scores.
_TRADE_OFFS = (
    (("prism", "accuracy"), ("hallucination", "correct")),
    (("capture", "coverage"), ("capture", "correctness")),
    (("halfscore", "recall"), ("halfscore", "precision")),
    (("chair", "recall"), ("chair", "chair_i")),
)


def training_curves(steps: list[dict[str, Any]], validations: list[dict[str, Any]]) -> bytes:
    figure = Figure(figsize=(11, 5), layout="constrained")
    for axes, key in zip(figure.subplots(2, 3).flat, _CURVES, strict=True):
        for label, lines, style in (
            ("training", steps, ".-" if len(steps) < 60 else "-"),
            ("validation", validations, "o--"),
        ):
            if points := [(line["step"], line[key]) for line in lines if line.get(key) is not None]:
                axes.plot(*zip(*points, strict=True), style, label=label)
        axes.set(title=key if axes.lines else f"{key} (not measured)", xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=6))
    if figure.axes[0].lines:
        figure.axes[0].legend()
    return as_png(figure)


def trade_offs(comparisons: Sequence[Comparison]) -> bytes | None:
    """Correctness against coverage, with intervals, for each pair of scores that the results hold."""
    summaries = {
        each.command: {
            result.name: summary[OVERALL] for result, summary in zip(each.results, each.summaries, strict=True)
        }
        for each in comparisons
    }
    names = list(dict.fromkeys(name for each in summaries.values() for name in each))
    panels = {}
    for pair in _TRADE_OFFS:
        points = {
            name: [_point(summaries.get(command, {}).get(name, {}), key) for command, key in pair] for name in names
        }
        if complete := {name: (x, y) for name, (x, y) in points.items() if x and y}:
            panels[pair] = complete
    if not panels:
        return None

    figure = Figure(figsize=(min(11, 3.8 * len(panels)), 3.8), layout="constrained")
    handles = {}
    for axes, (pair, complete) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for name, (x, y) in complete.items():
            handles[name] = draw_cross(axes, x, y, f"C{names.index(name) % 10}")
        x_label, y_label = (f"{command} {key}".replace("chair chair_i", "100 − chair_i") for command, key in pair)
        axes.set(xlabel=f"coverage: {x_label}", ylabel=f"correctness: {y_label}")
    legend = figure.legend(
        handles.values(), [name[-40:] for name in handles], loc="outside upper center", ncols=2, frameon=False
    )
    for text in legend.get_texts():
        text.set_parse_math(False)  # a name may hold $
    return as_png(figure)


def diversity_spread(values: Sequence[float], threshold: float) -> bytes:
    figure = Figure(figsize=(5, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.hist(values, bins=20, range=(0, max(*values, threshold, 0.01) * 1.05))
    axes.axvline(threshold, color="black", linestyle="--", label="τ")
    axes.set(xlabel="diversity V", ylabel="images")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()
    return as_png(figure)


def _point(summary: dict[str, Any], key: str) -> list[float] | None:
    """The value and the ends of its interval."""
    if summary.get(key) is None:
        return None
    values = [summary[key], *(summary["intervals"][key] or [summary[key]] * 2)]
    return [100 * (1 - value if key == "chair_i" else value) for value in values]


def draw_cross(axes: Axes, x: Sequence[float], y: Sequence[float], colour: str) -> Line2D:
    """A point with error bars. `x` and `y` are each a value and the ends of its interval."""
    axes.plot(x[1:], [y[0]] * 2, [x[0]] * 2, y[1:], color=colour, alpha=0.5)
    return axes.plot(x[0], y[0], "o", color=colour)[0]


def as_png(figure: Figure) -> bytes:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    with warnings.catch_warnings(action="ignore"):  # of letters that the font lacks
        figure.savefig(buffer := io.BytesIO(), format="png", dpi=130)
    return buffer.getvalue()
