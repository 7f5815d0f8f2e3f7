"""One field of a row, as the text or the list that it stands for."""

import ast
import json
import math
import re
import reprlib
from contextlib import suppress
from typing import Any

from runtime.errors import UserError

_SURROGATE = re.compile("[\ud800-\udfff]")
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_ITEM = re.compile(rf"{_QUOTED}|[Tt]rue|[Ff]alse|-?\d++(?:\.\d*+)?(?:e[-+]\d++)?")
_LIST = re.compile(rf"\[\s*+(?:(?:{_ITEM.pattern})(?:\s*+,\s*+|\s++|(?=\])))*+\]")  # NumPy writes no commas
_OTHER_LIST = re.compile(
    r"""(?s)array\(\[.*\)|\[\s*+(np\.\w+\(|np\.(True|False)_|[bu]?['"]|([Tt]rue|[Ff]alse|None|null|nan),).*\]"""
    rf"""|[({{]\s*+({_QUOTED}|True|False),\s*+(['"].*['"]|True|False)?\s*+[)}}]|\{{{_QUOTED}\}}"""  # tuples and sets
)


def pick_field(fields: dict[str, Any], *names: str) -> Any:
    """The value under the first of these names that isn't null, as Parquet makes the fields that a row lacks."""
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def parse_text(value: object, what: str) -> str:
    """A string, number or boolean as trimmed text that a tokenizer accepts, or UserError("cause; remedy")."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return str(value).removesuffix(".0")
    if value is None or (isinstance(value, str) and not value.strip()):
        raise UserError(f"{what} is missing or empty; fill it in")
    if not isinstance(value, str):
        raise UserError(f"{what} is {reprlib.repr(value)}; write it as a string")
    if _SURROGATE.search(value):
        raise UserError(f"{what} holds a broken character; retype it, or save the file as UTF-8")
    return value.replace("\r\n", "\n").replace("\xa0", " ").strip()


def parse_list(value: Any) -> list[Any]:
    """A list, a list of plain values as Python or NumPy prints it, or a single value. Nothing is executed."""
    text = value.strip() if isinstance(value, str) else ""
    with suppress(ValueError, SyntaxError):
        if _LIST.fullmatch(text):
            return list(map(_item, _ITEM.findall(text)))
    if _OTHER_LIST.fullmatch(text):
        raise UserError(f"the list {reprlib.repr(text)} can't be read; write it as ['one', 'two']")
    return value if isinstance(value, list) else [value]


def _item(written: str) -> str:
    if written[0] not in "'\"":
        return written.rstrip(".").lower()
    with suppress(ValueError):  # JSON's escapes, such as \/, aren't all Python's
        return json.loads(written)
    return ast.literal_eval(written)
