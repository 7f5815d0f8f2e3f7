"""report.html: one offline page of curves, and captions beside their pictures."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from runtime.errors import UserError
from runtime.files import read_json, read_lines, write_text
from runtime.images import load_image

_CURVES = ("reward", "completeness", "correctness", "length", "truncated", "kl")
_SHOWN_GROUPS = 8


def write_training_report(folder: Path) -> None:
    steps, validations, rollouts = (
        read_lines(folder / f"{name}.jsonl") for name in ("metrics", "validation", "rollouts")
    )
    sections = {"Sampled during training": rollouts[:: -max(1, len(rollouts) // _SHOWN_GROUPS)][::-1]}
    if len(validations) > 1:
        pairs = zip(
            *(
                [group | {"step": line["step"]} for group in line["groups"]]
                for line in (validations[0], validations[-1])
            ),
            strict=False,
        )
        sections = {"Validation, first and last": [group for pair in pairs for group in pair]} | sections
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    page = environment.get_template("report.html").render(
        title=folder.resolve().name,
        settings=read_json(folder / "config.json")["settings"],
        curves=_curves(steps, validations),
        sections=sections,
        thumbnail=_thumbnail,
    )
    write_text(folder / "report.html", page)


def _curves(steps: list[dict[str, Any]], validations: list[dict[str, Any]]) -> str:
    figure = Figure(figsize=(11, 5), layout="constrained")
    for axes, key in zip(figure.subplots(2, 3).flat, _CURVES, strict=True):
        for label, lines, style in (("training", steps, ".-"), ("validation", validations, "o--")):
            if points := [(line["step"], line[key]) for line in lines if line.get(key) is not None]:
                axes.plot(*zip(*points, strict=True), style, label=label)
        axes.set(title=key if axes.lines else f"{key} (not measured)", xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=6))
    figure.axes[0].legend()
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=130)
    return _data_url("png", buffer)


def _thumbnail(path: str) -> str:
    """Empty if the picture has gone since it was used."""
    try:
        image = load_image(path)
    except UserError:
        return ""
    image.thumbnail((360, 360))
    image.save(buffer := io.BytesIO(), "JPEG")
    return _data_url("jpeg", buffer)


def _data_url(kind: str, buffer: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
