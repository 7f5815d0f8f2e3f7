"""Plots, as PNG bytes."""

import io
import math
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Span = Sequence[float]  # a value, alone or with the ends of its range
Point = tuple[Span, Span]


@dataclass(frozen=True)
class Panel:
    title: str
    series: Mapping[str, Sequence[Point]]  # by name
    x_label: str = "step"
    y_label: str = ""


def plot(panels: Sequence[Panel | None], columns: int) -> bytes:
    """A name has one colour in all panels, and one entry in the legend. None leaves a gap."""
    names = list(dict.fromkeys(name for each in panels if each for name, points in each.series.items() if points))
    rows, width = math.ceil(len(panels) / columns), min(3.7, 15 / columns)
    labels = [textwrap.fill(name, int(11 * width * columns)).replace("$", r"\$") for name in names]
    side_by_side = len("".join(labels)) < 6 * width * columns
    figure = new_figure(width * columns, 2.7 * rows + 0.25 * (1 if side_by_side else len(names)))
    for place, panel in enumerate(panels, 1):
        if panel:
            axes = figure.add_subplot(rows, columns, place, xlabel=panel.x_label, ylabel=panel.y_label)
            for i, name in enumerate(names):
                if points := panel.series.get(name):
                    _draw(axes, points, f"C{i}")
            axes.set_title(panel.title if axes.lines else f"{panel.title} (not measured)")
            axes.locator_params("x", integer=panel.x_label == "step", nbins=6)
    if names:
        lines = [figure.axes[0].plot([], "o-", color=f"C{i}")[0] for i in range(len(names))]
        figure.legend(lines, labels, loc="outside upper left", ncols=len(names) if side_by_side else 1, frameon=False)
    return as_png(figure)


def _draw(axes: "Axes", points: Sequence[Point], colour: str) -> None:
    """One point gets error bars, and several a line in a band."""
    xs, ys = [x[0] for x, _ in points], [y[0] for _, y in points]
    axes.plot(xs, ys, "o-" if len(points) < 30 else "-", color=colour, markersize=4)
    if len(points) == 1:
        x, y = points[0]
        axes.plot([min(x), max(x)], ys * 2, xs * 2, [min(y), max(y)], color=colour, alpha=0.5)
    else:
        axes.fill_between(xs, [min(y) for _, y in points], [max(y) for _, y in points], color=colour, alpha=0.15, lw=0)


def new_figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure  # slow to import, and --help shouldn't wait for it

    return Figure(figsize=(width, height), layout="constrained")


def as_png(figure: "Figure") -> bytes:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    with warnings.catch_warnings(action="ignore"):  # of letters that the font lacks
        figure.savefig(buffer := io.BytesIO(), format="png", dpi=130)
    return buffer.getvalue()
