"""The report.html of a result, or of several side by side."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from metrics.benchmarks.references import Reference
from metrics.items import LENGTH, Item
from metrics.metric import Axis, Metric
from metrics.results.compare import Comparison, score_in
from metrics.results.folder import Result, shown_images
from metrics.results.intervals import OVERALL
from runtime.files import write_bytes
from runtime.report.page import Card, Text, thumbnail, write_page
from runtime.report.plots import Panel, plot
from runtime.report.tables import Table

_SHOWN_SCORES = 3


def write_evaluation_report(
    folder: Path, comparisons: Sequence[Comparison], tables: Sequence[Table], most_images: int
) -> None:
    results = [result for each in comparisons for result in each.results]
    chosen = (item for each in comparisons for item in shown_images(each.results[0].items, most_images))
    shown = {(item.dataset, item.image): item for item in chosen}
    findings = defaultdict[tuple[str, str], dict[tuple[str, str, str | None], Text]](dict)
    images = set()
    for result in results:  # what several metrics found in one caption is shown together
        for item in result.items:
            images.add(key := (item.dataset, item.image))
            if key in shown:
                blank = Text(result.name, item.caption, {}, [], [])
                text = findings[key].setdefault((result.name, item.sample, item.caption), blank)
                _add_findings(text, item, result.metric)
    cards = []
    for key, item in shown.items():
        saved = [path for result in results if (path := result.thumbnail(item)).is_file()]
        cards.append(Card(": ".join(key), saved[0].read_bytes() if saved else None, list(findings[key].values())))
    panels = _trade_offs(comparisons) if len(comparisons[0].results) > 1 else []
    write_page(
        folder / "report.html",
        title=" · ".join(dict.fromkeys(result.name for result in results)),
        lead="Marked text is what the metric doubts. A judge can be wrong, so check it against the image.",
        figure=panels and ("Correctness against coverage", plot(panels, len(panels))),
        tables=tables,
        sections={f"{len(cards):,} of {len(images):,} images": cards},
        settings={
            f"{each.metric.name} {key}": value for each in comparisons for key, value in each.results[0].judge.items()
        }
        | {f"{each.name} {key}": value for each in results for key, value in each.captioning.items()},
    )


def write_thumbnails(result: Result, references: Sequence[Reference], most: int) -> None:
    """Keep the report's images with the result, so that it can be compared without the data."""
    paths = {(each.dataset, each.name): each.path for each in references}
    for item in shown_images(result.items, most):
        if jpeg := thumbnail(paths[item.dataset, item.image]):
            write_bytes(result.thumbnail(item), jpeg)


def _add_findings(text: Text, item: Item, metric: Metric) -> None:
    for name in metric.beside_caption or [name for name in item.ratios if name != LENGTH][:_SHOWN_SCORES]:
        top, bottom = item.ratios.get(name, (0, 0))
        text.figures[name] = f"{metric.scale(name) * top / bottom:.0f}" if bottom else "not scored"
    if LENGTH in item.ratios:
        text.figures["words"] = f"{item.ratios[LENGTH][0]:.0f}{', truncated' if item.truncated else ''}"
    if item.unparsed:
        text.figures[f"unparsed by {metric.name}"] = str(len(item.unparsed))
    text.doubted.extend(item.doubted)
    text.missed.extend(item.missed)


def _trade_offs(comparisons: Sequence[Comparison]) -> list[Panel]:
    """Correctness against coverage, with intervals, for each metric's trade-off whose two scores the results hold."""
    panels = []
    for trade_off in filter(None, (each.metric.trade_off for each in comparisons)):
        xs, ys = (_points(comparisons, axis) for axis in trade_off)
        x_label, y_label = (f"{'100 −' if axis.lower_is_better else axis.metric} {axis.score}" for axis in trade_off)
        if points := {name: [(xs[name], ys[name])] for name in xs if name in ys}:
            panels.append(Panel("", points, f"coverage: {x_label}", f"correctness: {y_label}"))
    return panels


def _points(comparisons: Sequence[Comparison], axis: Axis) -> dict[str, list[float]]:
    """By each result's name, the score and the ends of its interval."""
    points = {}
    for each in comparisons:
        for result, summary in zip(each.results, each.summaries, strict=True):
            span = score_in(summary[OVERALL], axis.score).span(each.metric.scale(axis.score))
            if span and each.metric.name == axis.metric:
                points[result.name] = [100 - value for value in span] if axis.lower_is_better else span
    return points
