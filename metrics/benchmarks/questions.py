"""Tell a multiple-choice question from an open one, and find the rule that scores an open one."""

import functools
import os
import re
from pathlib import Path
from typing import Any, get_args

from metrics.benchmarks.references import OpenQuestion, Scoring, Source
from runtime.data.options import HEADING, given_options, option_columns, seems_lettered
from runtime.data.queries import Query, parse_query
from runtime.data.values import parse_list, parse_text, pick_field
from runtime.errors import UserError

_SCORING_BY_NAME: dict[str, Scoring] = {
    r"chart[-_ ]?qa|^(train|val|test)_(human|augmented)$": "relaxed",  # the second are the names in ChartQA's download
    r"(info|infographics?|doc)[-_ ]?vqa": "anls",
    r"ocr[-_ ]?bench": "contains",
}
# A name that says nothing about the benchmark: a split, a shard, or a folder that Hugging Face makes.
_NAMELESS = re.compile(r"(train|val|validation|dev|test)?[-_]?(\d+(-of-.*)?)?|data|default|snapshots|[0-9a-f]{40}")
_BOX = re.compile(r"\W*(\d+(\.\d+)?[,\s]+){3}\d+(\.\d+)?\W*")
_LETTERS_ALONE = re.compile(r"(\(?[A-J]\)?[\s,.;]*)+")
_THREE_LINES = re.compile(r"(?m)^[^\w\n]*+A\W.*+\n\W*+B\W.*+\n\W*+C\W")
_EITHER_WAY = re.compile(
    r"-?([1-9]\d{0,2}([.,]\d{3})(,\d+)?|[1-9]\d*,\d{4,})%?"
)  # a comma may mark decimals or thousands


def parse_question(fields: dict[str, Any], source: Source) -> Query | OpenQuestion:
    """A question with options, beside it or inside it, or else an open one. A hint goes before the question."""
    question = parse_text(_wording(fields, source.dataset), '"question"')
    hint = str(fields.get("hint") or "").strip()
    hint = f"{parse_text(fields['hint'], 'the hint')}\n" if hint not in ("", "nan") else ""
    answers = _answers(fields)
    fields = fields | {"question": question}
    if not isinstance(fields.get("answer"), str | int | float) and len(answers) == 1:
        fields["answer"] = answers[0]
    try:
        query = parse_query(fields, allow_twice=True)
        return Query(hint + query.question, query.options, query.answer)
    except UserError:
        if _is_multiple_choice(fields, answers[0]):
            raise
    if source.separator == ";" and (unclear := next(filter(_EITHER_WAY.fullmatch, answers), None)):
        raise UserError(
            f"in a table with semicolons, the answer {unclear!r} could have thousands or decimals; "
            "write it like 1234 or 1.2340, or save the table with commas"
        )
    if "refcoco" in source.dataset.lower() and _BOX.fullmatch(" ".join(answers)):
        raise UserError("the answer is a box, which a caption can't give; write RefCOCO as questions with words")
    return OpenQuestion(hint + question, answers, _scoring(fields, source))


def _answers(fields: dict[str, Any]) -> tuple[str, ...]:
    """The gold answers. Under "answer", a text such as [0, 1] is a single one: an interval, a point or two years."""
    items = parse_list(given := pick_field(fields, "answers", "answer"))
    only_numbers = isinstance(given, str) and re.fullmatch(r"[][\d\s,.e+-]*", given)
    if fields.get("answers") is None and only_numbers and len(items) != 1:
        items = [given]
    return tuple(parse_text(each, '"answer"') for each in items or [None])


def _wording(fields: dict[str, Any], dataset: str) -> Any:
    """A question may be drawn in the image. MathVerse then has its words in another column, and MMMU-Pro has none."""
    if "question" not in fields and re.search("mmmu|vision", dataset.lower()):
        return "What is the answer to the question in the image?"
    if fields.get("problem_version") == "Vision Only" or not fields.get("question"):
        return fields.get("question_for_eval") or fields.get("question")
    return fields["question"]


def _is_multiple_choice(fields: dict[str, Any], answer: str) -> bool:
    """Whether a row is meant to have options. An open question's answer can be a letter too."""
    kind, question = str(fields.get("question_type")).lower(), fields["question"]
    if given_options(fields)[0] or "choice" in kind:
        return True
    if fields.get("scoring") or kind in ("open", "free-form", "free_form"):
        return False
    if _THREE_LINES.search(question):
        return True
    if _LETTERS_ALONE.fullmatch(answer):
        return bool(option_columns(fields) or HEADING.search(question) or seems_lettered(question))
    return bool(HEADING.search(question) and seems_lettered(question))


def _scoring(fields: dict[str, Any], source: Source) -> Scoring:
    if given := fields.get("scoring"):
        if given not in get_args(Scoring):
            raise UserError(f'"scoring" is {given!r}; write one of {", ".join(get_args(Scoring))}')
        return given
    scoring = _published_rule(source.dataset, os.path.abspath(source.path))
    is_maths = "mathematical expression" in str(pick_field(fields, "category", "question_type", "type")).lower()
    return "contains-maths" if scoring == "contains" and is_maths else scoring


@functools.cache
def _published_rule(dataset: str, file: str) -> Scoring:
    """By the data set's name or, for a file such as ChartQA/data/test.parquet, by the nearest name that says more."""
    names = [name.lower() for name in (Path(file).stem, *reversed(Path(file).parent.parts))]
    telling = next((name for name in names if not _NAMELESS.fullmatch(name)), "")
    for pattern, rule in _SCORING_BY_NAME.items():
        if re.search(pattern, dataset.lower()) or re.search(pattern, telling):
            return rule
    return "judge"
