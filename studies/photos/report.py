"""The study's tables, its plot and some of its captions."""

from pathlib import Path
from statistics import fmean

from metrics.commands.comparing import CompareSettings, compare
from metrics.results.folder import Result
from metrics.results.intervals import OVERALL, estimate
from runtime.files import write_bytes, write_text
from runtime.report.plots import as_png, new_figure
from runtime.report.tables import Table
from runtime.seeds import random_stream
from studies.photos.measures import OBJECTS

Results = dict[str, list[Result]]  # by arm, with one for each seed
COOLER_BASE = "base at 0.7"
_SHOWN = 10  # photos whose captions are written out


def write_report(out: Path, greedy: Results, sampled: Results) -> None:
    for decoding, arms in (("greedy", greedy), ("sampled", sampled)):
        _compare(out / decoding, arms, [name for name in arms if name != COOLER_BASE])
        _compare(out / f"{decoding}-against-completeness", arms, ["completeness", "dual"])
    _compare(out / "sampled-against-cooler-base", sampled, [COOLER_BASE, "dual"])
    if "base" in greedy:
        write_bytes(out / "arms.png", _plot({"Greedy": greedy, "Sampled": sampled}))
        write_text(out / "captions.md", _drawn_captions(greedy).markdown())
        print(f"Plot: {out / 'arms.png'}\nCaptions: {out / 'captions.md'}")


def _compare(out: Path, arms: Results, names: list[str]) -> None:
    if len(names) > 1 and arms.keys() >= set(names):
        print(f"\n{out.name}")
        folders = tuple(result.folder for name in names for result in arms[name])
        compare(CompareSettings(folders, out, allow_mismatch=COOLER_BASE in names), [OBJECTS])


def _plot(panels: dict[str, Results]) -> bytes:
    """An arrow from the base model to each arm's mean, and a dot for each seed."""
    figure = new_figure(9, 4)
    for axes, (title, arms) in zip(figure.subplots(1, 2, sharex=True), panels.items(), strict=True):
        start = _point(arms["base"][0])
        for i, (name, results) in enumerate(arms.items()):
            recalls, errors = zip(*map(_point, results), strict=True)
            axes.plot(recalls, errors, "o", color=f"C{i}", label=name)
            if name != "base":
                arrow = {"arrowstyle": "->", "color": f"C{i}"}
                axes.annotate("", (fmean(recalls), fmean(errors)), start, arrowprops=arrow)
        axes.set(title=title, xlabel="labelled objects that are named, %", ylabel="named objects that are false, %")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper", frameon=False)
    return as_png(figure)


def _point(result: Result) -> tuple[float, float]:
    scores = estimate(result.items, {})[OVERALL]
    return 100 * (scores["recall"].value or 0), 100 * (scores["false_objects"].value or 0)


def _drawn_captions(arms: Results) -> Table:
    shown = {name: arms[name][0].items for name in ("base", "dual", "completeness") if name in arms}
    rows = [["Photo", *shown]]
    for i in random_stream("shown").permutation(len(shown["base"]))[:_SHOWN]:
        rows.append([shown["base"][i].image, *(items[i].caption or "" for items in shown.values())])
    return Table("Greedy captions of the first seed, drawn at random", rows, [])
