"""Tell a multiple-choice question from an open one, and find the rule that scores an open one."""

import functools
import os
import re
from pathlib import Path
from typing import Any, get_args

from metrics.benchmarks.references import OpenQuestion, Scoring, Source
from runtime.data.options import HEADING, given_options, option_columns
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
_TWO_LABELS = re.compile(r"(?s)(?<![A-Za-z])A[.:)．：）、](?!,| or | and ).+(?<![A-Za-z])B[.:)．：）、]")
_THREE_LINES = re.compile(r"(?m)^\W*A\W.*\n\W*B\W.*\n\W*C\W")


def parse_question(fields: dict[str, Any], source: Source) -> Query | OpenQuestion:
    """A question with options, beside it or inside it, or else an open one. A hint goes before the question."""
    question = parse_text(_wording(fields, source.dataset), '"question"')
    hint = str(fields.get("hint") or "").strip()
    hint = f"{parse_text(fields['hint'], 'the hint')}\n" if hint not in ("", "nan") else ""
    answers = tuple(
        parse_text(each, '"answer"') for each in parse_list(pick_field(fields, "answers", "answer")) or [None]
    )
    fields = fields | {"question": question}
    if fields.get("answer") is None and len(answers) == 1:
        fields["answer"] = answers[0]
    try:
        query = parse_query(fields, allow_twice=True)
    except UserError:
        if _is_multiple_choice(fields, answers[0]):
            raise
    else:  # "Is (A) or (B) higher?" names a chart's panels
        if query.options[0] not in ("or", "and") or _is_multiple_choice(fields, answers[0]):
            return Query(hint + query.question, query.options, query.answer)
    if "refcoco" in source.dataset.lower() and _BOX.fullmatch(" ".join(answers)):
        raise UserError("the answer is a box, which a caption can't give; write RefCOCO as questions with words")
    return OpenQuestion(hint + question, answers, _scoring(fields, source))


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
        return bool(option_columns(fields) or HEADING.search(question) or _TWO_LABELS.search(question))
    return bool(HEADING.search(question) and _TWO_LABELS.search(question))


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
