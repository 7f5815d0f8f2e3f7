"""One offline page of figures, tables, and captions beside their images."""

import base64
import io
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from runtime.data.images import load_image
from runtime.errors import UserError
from runtime.files import write_text

_TEMPLATE = Path(__file__).with_name("page.html")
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
    """An image beside its captions."""

    title: str
    image: bytes | None  # JPEG
    texts: list[Text]


def write_page(path: Path, template: Path = _TEMPLATE, **content: Any) -> None:
    """All text is escaped. The usual template takes `title`, `lead`, `figure`, `tables`, `sections` and `settings`."""
    loader = jinja2.FileSystemLoader(template.parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    write_text(path, environment.get_template(template.name).render(mark=mark, **content))


def thumbnail(path: str | Path) -> bytes | None:
    """None if the image isn't there or can't be read."""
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
