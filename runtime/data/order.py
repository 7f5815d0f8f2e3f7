"""Options that point at other options, such as "Both A and B" and "None of the above".

"A and B" may also name two points of a diagram, and only the image can tell. So `points_at_others` is generous, since
a query that it finds merely keeps its order, and `spelled_out` is cautious, since it changes words.
"""

import re
from collections.abc import Sequence

from runtime.data.options import LETTERS

_CAPITAL = r"(?<![A-Za-z0-9'’-])[A-J](?![A-Za-z0-9'’-])"
_NAME = rf"(?:[(\[（]?{_CAPITAL}[)\]）]?|\(?\b[a-j]\))"  # "B", "(B)", "(b)" or "b)"
_JOINT = r" ?(?:,? ?(?i:and|or|nor|but not|&)|[,+/、和与或及]) ?"
_ORDINAL = r"(?:first|second|third|fourth|last)"
_POINTERS = [
    rf"{_NAME}{_JOINT}{_NAME}",
    rf"[Ss]ame as {_NAME}|^{_NAME} is (correct|true|right)",
    rf"(?i:^[a-j]({_JOINT}[a-j])+\b( only| are .*)?\.?$)",
    rf"(?i:\b(both|either|neither) \(?[a-j1-9]\)?{_JOINT}\(?[a-j1-9]\b)",
    rf"(?i:^options? [a-j1-9]\b|\b(option|choice|answer)s? \(?[a-j1-9]\b(\)|\.?$|{_JOINT}))",
    r"(?i:\b(all|none|both|neither) (of )?(these|them|above|the (other|options|choices|answers|following)))",
    r"(?i:\bthe (above|below|foregoing|preceding|former|latter)\b|\b(option|choice|answer)s? (above|below)\b)",
    r"(?i:\b(first|second|last|previous|above) (two |three )?(option|choice|answer)|^the (first|last) (two|three)\.?$)",
    r"(?i:\b(same as|(all|none|both|neither|everything|nothing)( \w+){0,3}) (above|previous)( ones)?\.?$)",
    rf"(?i:\b(all|any) (of them )?(except|but)) {_NAME}\.?$|^{_NAME} only\.?$|^[Oo]nly {_NAME}\.?$",
    rf"(?i:^(both |neither )?(the )?{_ORDINAL}{_JOINT}(the )?{_ORDINAL}( ones?)?\.?$)",
    r"^以上|上述",
]
_POINTER = re.compile("|".join(_POINTERS))
_LETTER = re.compile(r"\(?\b([A-J])\b\)?", re.IGNORECASE)
_BY_LETTER = re.compile(
    rf"(both |either |neither |)(?:options? )?({_LETTER.pattern}(?:(?:, ?|,? (?:and|or|nor|&) ){_LETTER.pattern})+)"
    r"(?: only| are (?:both |all )?(?:correct|true|right))?\.?",
    re.IGNORECASE,
)
_BY_PLACE = re.compile(r"(all|both|none|neither) (?:of )?(?:the )?above(?: (?:is|are) (?:correct|true))?\.?", re.I)
_SPEAKS_OF_LABELS = re.compile(rf"(?i:\b(label|letter|marked)|\([a-j]\))|(?!A [a-z]|I ){_CAPITAL}")


def points_at_others(option: str) -> bool:
    return bool(_POINTER.search(" ".join(option.split())))


def spelled_out(question: str, options: Sequence[str], index: int) -> str:
    """An option for a reader who sees no list: "Both A and B" is "Both a cup and a plate". In doubt, it is as given."""
    if not points_at_others(option := options[index]):
        return option
    above = {}  # the plain options before it, by letter
    for letter, other in zip(LETTERS, options[:index], strict=False):
        if not points_at_others(other):
            above[letter] = other.rstrip(".")
    if (match := _BY_PLACE.fullmatch(option)) and len(above) > 1:
        if match[1].lower() in ("all", "both"):
            return " and ".join(above.values())
        return "neither " + " nor ".join(above.values())
    if (match := _BY_LETTER.fullmatch(option)) and set(_LETTER.findall(match[2].upper())) <= above.keys():
        has_labels = any(map(_SPEAKS_OF_LABELS.search, (question, *above.values())))
        return option if has_labels else match[1] + _LETTER.sub(lambda letter: above[letter[1].upper()], match[2])
    return option
