"""A training run's report.html: its curves, and judged captions beside their images."""

from pathlib import Path
from typing import Any

from runtime.data import Example
from runtime.files import read_json, read_lines
from runtime.report.page import Card, Text, thumbnail, write_page
from runtime.report.plots import Panel, Point, plot
from runtime.run.figures import term_names

_SHOWN_GROUPS = 8
_DOUBT = 0.5  # a training judge's score below this marks a sentence as doubted, or a question as missed


def write_training_report(folder: Path, examples: dict[str, list[Example]]) -> None:
    """`examples` are each log's, as they lie today. The paths in the logs are stale once the run or its data moves."""
    steps, validations, rollouts = (
        read_lines(folder / f"{name}.jsonl") for name in ("metrics", "validation", "rollouts")
    )
    config, sections = read_json(folder / "config.json"), {}
    if len(validations) > 1:
        first, last = validations[0], validations[-1]
        kind = "Validation" if config["settings"]["val_data"] else "Training photos, which aren't held out"
        sections[f"{kind}, first and last"] = [
            _group_card([old | {"step": first["step"]}, new | {"step": last["step"]}], examples.get("validation"))
            for old, new in zip(first["groups"], last["groups"], strict=False)
            if old["image"] == new["image"]
        ]
    sampled = rollouts[:: -max(1, len(rollouts) // _SHOWN_GROUPS)][::-1]
    sections["Sampled during training"] = [_group_card([group], examples.get("rollouts")) for group in sampled]
    settings = config["settings"]
    write_page(
        folder / "report.html",
        title=folder.resolve().name,
        lead=f"{settings['policy']}, α = {settings['alpha']}. Scores are the judges' own. A sentence is doubted, or a "
        f"question missed, when its score is below {_DOUBT}.",
        figure=("Rewards, length, truncation, KL and entropy by step", _curves(steps, validations)),
        sections=sections,
        settings=settings,
    )


def _curves(steps: list[dict[str, Any]], validations: list[dict[str, Any]]) -> bytes:
    def curve(lines: list[dict[str, Any]], key: str) -> list[Point]:
        return [([line["step"]], [line[key]]) for line in lines if line.get(key) is not None]

    terms = dict.fromkeys(name for line in steps[-1:] + validations[-1:] for name in term_names(line))
    panels = []
    for key in ["reward", *terms, "length", "truncated", "repeating", "kl", "entropy"]:
        held_out = {"validation": curve(validations, key), "validation, greedy": curve(validations, f"greedy_{key}")}
        panels.append(Panel(key, {"training": curve(steps, key)} | held_out))
    return plot(panels, columns=3)


def _group_card(groups: list[dict[str, Any]], examples: list[Example] | None) -> Card:
    texts = []
    for group in groups:
        for caption in sorted(group["captions"], key=lambda caption: -caption["reward"]):
            values = {key: caption.get(key) for key in ("reward", "advantage", "completeness", "correctness")}
            for name, value in caption.get("terms", {}).items():
                values.setdefault(name, value)
            figures = {key: f"{value:.2f}" for key, value in values.items() if value is not None}
            figures["tokens"] = f"{caption['length']}{', truncated' if caption['truncated'] else ''}"
            doubted = [part["text"] for part in caption["sub_captions"] if part["score"] < _DOUBT]
            answers = zip(group["queries"], caption["answers"], strict=False)
            missed = [f"{query['question']} ({query['answer']})" for query, score in answers if score < _DOUBT]
            texts.append(Text(f"step {group['step']}", caption["text"], figures, doubted, missed))
    path = next((each.image for each in examples or () if each.name == groups[0]["image"]), groups[0]["path"])
    return Card(groups[0]["image"], thumbnail(path), texts)
