"""report.html: one offline page of figures, tables, and captions beside their pictures."""

import base64
import io
import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from metrics.compare import Comparison
from metrics.items import Item
from metrics.plots import trade_offs, training_curves
from metrics.results import Result, shown_images
from metrics.tables import Table
from runtime.errors import UserError
from runtime.files import read_json, read_lines, write_bytes, write_text
from runtime.images import load_image
from runtime.references import Reference

_SHOWN_GROUPS = 8
_SHOWN_SCORES = 3
_DOUBT = 0.5  # a training judge's score below this marks a sentence as doubted, or a question as missed
_LONGEST_MARK = 1000  # characters


@dataclass(frozen=True)
class Text:
    """A caption, and what was found in it."""

    label: str
    caption: str | None
    figures: dict[str, str]
    doubted: list[str]
    missed: list[str]


@dataclass(frozen=True)
class Card:
    """A picture beside its captions."""

    title: str
    picture: bytes | None  # JPEG
    texts: list[Text]


def write_training_report(folder: Path) -> None:
    steps, validations, rollouts = (
        read_lines(folder / f"{name}.jsonl") for name in ("metrics", "validation", "rollouts")
    )
    sections = {}
    if len(validations) > 1:
        first, last = validations[0], validations[-1]
        sections["Validation, first and last"] = [
            _group_card([old | {"step": first["step"]}, new | {"step": last["step"]}])
            for old, new in zip(first["groups"], last["groups"], strict=False)
            if old["image"] == new["image"]
        ]
    sampled = rollouts[:: -max(1, len(rollouts) // _SHOWN_GROUPS)][::-1]
    sections["Sampled during training"] = [_group_card([group]) for group in sampled]
    settings = read_json(folder / "config.json")["settings"]
    write_page(
        folder / "report.html",
        title=folder.resolve().name,
        lead=f"{settings['policy']}, α = {settings['alpha']}. Scores are the judges' own. A sentence is doubted, or a "
        f"question missed, when its score is below {_DOUBT}.",
        figure=("Rewards, length, truncation and KL by step", training_curves(steps, validations)),
        sections=sections,
        settings=settings,
    )


def write_evaluation_report(
    folder: Path, comparisons: Sequence[Comparison], tables: Sequence[Table], most_images: int
) -> None:
    """The page of one result, or of several side by side."""
    results = [result for each in comparisons for result in each.results]
    findings = defaultdict[tuple[str, str], dict[tuple[str, str, str | None], list[Item]]](dict)
    for result in results:  # what several commands found in one caption is shown together
        for item in result.items:
            findings[item.dataset, item.image].setdefault((result.name, item.sample, item.caption), []).append(item)
    shown = {
        (item.dataset, item.image): item
        for each in comparisons
        for item in shown_images(each.results[0].items, most_images)
    }
    cards = [
        Card(
            f"{item.dataset}: {item.image}",
            next((path.read_bytes() for result in results if (path := result.picture(item)).is_file()), None),
            [_items_text(name, items) for (name, _, _), items in findings[image].items()],
        )
        for image, item in shown.items()
    ]
    plot = trade_offs(comparisons) if len(comparisons[0].results) > 1 else None
    write_page(
        folder / "report.html",
        title=" · ".join(dict.fromkeys(result.name for result in results)),
        lead="Marked text is what the metric doubts. A judge can be wrong, so check it against the picture.",
        figure=plot and ("Correctness against coverage", plot),
        tables=tables,
        sections={f"{len(cards):,} of {len(findings):,} images": cards},
        settings={
            f"{each.command} {key}": value for each in comparisons for key, value in each.results[0].judge.items()
        },
    )


def write_page(path: Path, **content: Any) -> None:
    """Fill the template, which escapes all text: `title`, `lead`, `figure`, `tables`, `sections` and `settings`."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    write_text(path, environment.get_template("report.html").render(mark=mark, **content))


def write_thumbnails(result: Result, references: Sequence[Reference], most: int) -> None:
    """Keep the report's pictures with the result, so that it can be compared without the data."""
    paths = {(each.dataset, each.name): each.path for each in references}
    for item in shown_images(result.items, most):
        if picture := thumbnail(paths[item.dataset, item.image]):
            write_bytes(result.picture(item), picture)


def thumbnail(path: str | Path) -> bytes | None:
    """None if the picture isn't there or can't be read."""
    try:
        image = load_image(path)
    except UserError:
        return None
    image.thumbnail((420, 420))
    image.save(buffer := io.BytesIO(), "JPEG", quality=80)
    return buffer.getvalue()


def mark(caption: str, doubted: Sequence[str]) -> tuple[list[tuple[str, bool]], list[str]]:
    """The caption in stretches, each marked or not, and the doubted claims that aren't its own words."""
    marked, elsewhere = [False] * len(caption), []
    for claim in dict.fromkeys(doubted):
        # A sub-caption has lost its Markdown and line breaks.
        words = [re.escape(word) for word in re.findall(r"\w+|[^\w\s*`]", claim.replace("_", " "))]
        pattern = r"(?<![A-Za-z0-9])" + r"[\s*_`]*+".join(words) + r"(?![A-Za-z0-9])"
        found = list(re.finditer(pattern, caption, re.IGNORECASE)) if words and len(claim) <= _LONGEST_MARK else []
        elsewhere += [] if found else [claim]
        for each in found:
            marked[each.start() : each.end()] = [True] * len(each[0])
    runs = itertools.groupby(zip(caption, marked, strict=True), key=lambda pair: pair[1])
    return [("".join(character for character, _ in run), is_marked) for is_marked, run in runs], elsewhere


def _group_card(groups: list[dict[str, Any]]) -> Card:
    texts = []
    for group in groups:
        for caption in sorted(group["captions"], key=lambda caption: -caption["reward"]):
            figures = {
                key: f"{caption[key]:.2f}"
                for key in ("reward", "completeness", "correctness")
                if caption[key] is not None
            }
            figures["tokens"] = f"{caption['length']}{', truncated' if caption['truncated'] else ''}"
            doubted = [part["text"] for part in caption["sub_captions"] if part["score"] < _DOUBT]
            answers = zip(group["queries"], caption["answers"], strict=False)
            missed = [f"{query['question']} ({query['answer']})" for query, score in answers if score < _DOUBT]
            texts.append(Text(f"step {group['step']}", caption["text"], figures, doubted, missed))
    return Card(groups[0]["image"], thumbnail(groups[0]["path"]), texts)


def _items_text(name: str, items: list[Item]) -> Text:
    """`items` are about one caption."""
    figures, first = dict[str, str](), items[0]
    for item in items:
        scores = [(key, ratio) for key, ratio in item.ratios.items() if key != "length" and not key.endswith("_pooled")]
        figures |= {
            key: f"{100 * top / bottom:.0f}" if bottom else "not scored"
            for key, (top, bottom) in scores[:_SHOWN_SCORES]
        }
    if "length" in first.ratios:
        figures["words"] = f"{first.ratios['length'][0]:.0f}{', truncated' if first.truncated else ''}"
    if unparsed := sum(len(item.unparsed) for item in items):
        figures["unparsed"] = str(unparsed)
    doubted = [claim for item in items for claim in item.doubted]
    return Text(name, first.caption, figures, doubted, [fact for item in items for fact in item.missed])
