"""Compare a reply to an open question with its gold answers, by each benchmark's own rule."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence

from metrics.benchmarks.references import OpenQuestion, Reference
from runtime.errors import import_extra

RULES = ("relaxed", "anls", "contains", "contains-maths")

_QUANTITY = re.compile(  # such as "-$1,200.5 billion"
    r"(?P<sign>-?)(?P<currency>[$€£¥₹]?) ?(?P<digits>-?(?:[1-9]\d{0,2}(?:[, \u202f]\d{3})+|\d+)(?:\.\d+)?|-?\.\d+)"
    r" ?(?P<unit>%|per ?cent|[$€£¥₹]|°?[^\W\d_]+(?:/[^\W\d_]+)?|°)?"
)
_DECIMAL_COMMA = re.compile(
    r"(?<=\d),(?=\d{1,2}(?!\d))|(?<=\b0)(?<![,.]0),(?=\d)"
)  # "1,5" and "0,125", but not "1,250"


def rules_by_dataset(references: Sequence[Reference], scoring: str | None) -> dict[str, str]:
    """The rules that each data set's questions need, if `scoring` replaces those of open questions."""
    rules = defaultdict[str, set[str]](set)
    for each in references:
        for question in each.questions:
            rules[each.dataset].add((scoring or question.scoring) if isinstance(question, OpenQuestion) else "option")
    return {dataset: ", ".join(sorted(own)) for dataset, own in rules.items()}


def match_answer(reply: str, answers: Sequence[str], rule: str) -> float:
    """The best score over the gold answers."""
    return float(max(_score(reply, answer, rule) for answer in answers))


def _score(reply: str, answer: str, rule: str) -> float:
    match rule:
        case "relaxed":  # ChartQA: a number may be 5% off. Text has to match, in any case, as does a gold answer of 0
            return _relaxed(_bare(reply), _bare(answer))
        case "anls":  # InfoVQA: 1 − the normalised edit distance, and 0 where that is below 0.5
            texts = (" ".join(text.lower().split()) for text in (reply, answer))
            similarity = import_extra("rapidfuzz.distance").Levenshtein.normalized_similarity(*texts)
            return similarity if similarity >= 0.5 else 0.0
        case "contains":  # OCRBench: the answer occurs in the reply, in any case
            return answer.lower().strip().replace("\n", " ") in reply.lower().replace("\n", " ")
        case "contains-maths":  # OCRBench's handwritten maths: case counts and spaces don't
            return "".join(answer.split()) in "".join(reply.split())
    raise KeyError(rule)


def _relaxed(reply: str, answer: str) -> bool:
    (ours, our_unit), (gold, gold_unit) = _number(reply), _number(answer)
    if ours is None or not gold or (gold_unit and our_unit not in (gold_unit, "")):
        return reply == answer or (reply == "0" and gold == 0)  # a spreadsheet may have saved it as 0.0
    if gold_unit:  # it may be a name, and "1990s" is not within 5% of "1980s"
        return ours == gold
    return abs(ours - gold) <= 0.05 * abs(gold) * (1 + 1e-9)  # or 1.05 would miss 1 by a rounding error


def _bare(text: str) -> str:
    """In lower case, and without the full stop, quotes or bold that a judge may put around a short answer."""
    return text.strip().removesuffix(".").strip('*"“”').removesuffix(".").strip().lower().replace("−", "-")


def _number(text: str) -> tuple[float | None, str]:
    """The value, if the text is one, and its currency and unit. A percentage is a share, with no unit."""
    text, unit = _DECIMAL_COMMA.sub(".", text), ""
    if found := _QUANTITY.fullmatch(text):
        text, unit = found["sign"] + re.sub(r"[,\s]", "", found["digits"]), found["unit"] or ""
        if unit in ("%", "percent", "per cent"):
            text, unit = text + "%", ""
        unit = found["currency"] + unit
    try:
        value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return None, ""
    return value if math.isfinite(value) else None, unit
