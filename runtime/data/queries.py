"""Turn a multiple-choice question, in the ways that files spell it, into a Query."""

import ast
import json
import re
import reprlib
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from runtime.data.options import HEADING, LABELLED_TEXT, LETTERS, given_options, lettered, parse_letter, split_question
from runtime.data.order import points_at_others, spelled_out
from runtime.data.values import parse_text, pick_field
from runtime.errors import UserError

_NUMBER = re.compile(r"[-+]?\d+(\.0+)?")


@dataclass(frozen=True)
class Query:
    """A multiple-choice question about an image."""

    question: str
    options: tuple[str, ...]  # 2 to 10 texts, without their letters
    answer: int  # the index of the right option, from 0

    def letters(self) -> list[str]:
        return list(LETTERS[: len(self.options)])

    def as_fields(self) -> dict[str, Any]:
        """The query as a training file holds it."""
        options = dict(zip(LETTERS, self.options, strict=False))
        return {"question": self.question, "options": options, "answer": LETTERS[self.answer]}

    def depends_on_order(self) -> bool:
        """Whether an option points at others, as "Both A and B" does, or the question has a lettered list too."""
        with suppress(UserError):  # raised for a list that runs on
            return any(map(points_at_others, self.options)) or bool(split_question(self.question)[1])
        return True

    def rotated(self, places: int) -> "Query":
        """The same query, with its first `places` options moved to the end, unless that could change its meaning."""
        shift = 0 if self.depends_on_order() else places % len(self.options)
        options = self.options[shift:] + self.options[:shift]
        return Query(self.question, options, (self.answer - shift) % len(options))

    def lettered_options(self) -> str:
        """The options as a prompt lists them, one a line."""
        return "\n".join(f"{letter}. {option}" for letter, option in zip(LETTERS, self.options, strict=False))

    def continuations(self) -> tuple[str, ...]:
        """The options as texts to weigh. Unless closed, "black" is always at least as likely as "black and white"."""
        texts = tuple(spelled_out(self.question, self.options, i) for i in range(len(self.options)))
        if len(set(texts)) < len(set(self.options)):  # two options would tie
            texts = self.options
        nested = any(a != b and a.startswith(b) for a in texts for b in texts)
        return tuple(f"{text}." for text in texts) if nested else texts


def row_queries(fields: dict[str, Any]) -> list[Any]:
    """The fields of each query in a row, which may have a list of them or be one itself."""
    reward = fields.get("reward_model")
    truth = reward.get("ground_truth") if isinstance(reward, dict) else None  # verl's place for them
    queries = pick_field(fields, "queries", "qas", "qa_list") or truth
    if isinstance(queries, str) and (queries.lstrip().startswith(("[", "{")) or queries != truth):
        queries = _decoded(queries)
    if isinstance(queries, dict):  # `datasets` saves a Sequence as a list for each field
        columns = {name: column for name, column in queries.items() if column is not None}
        lengths = {len(column) if isinstance(column, list) else None for column in columns.values()}
        if len(lengths) != 1 or None in lengths:
            raise UserError("the queries are neither a list nor lists of one length for each field; write a list")
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    if isinstance(queries, list):  # CapRL's may be pairs
        return [{"question": q[0], "answer": q[1]} if isinstance(q, list) and len(q) == 2 else q for q in queries]
    if isinstance(fields.get("problem"), str) and not fields.get("question"):  # EasyR1
        return [fields | {"question": fields["problem"].replace("<image>", "")}]
    if fields.get("query") is not None and fields.get("label") is not None and not fields.get("question"):  # ChartQA
        return [fields | {"question": fields["query"], "answer": pick_field(fields, "answer", "label")}]
    return [] if pick_field(fields, "question", "answer", "answers") is None else [fields]


def _decoded(queries: str) -> Any:
    """Queries that were saved as one text, by `json.dumps` or by `str`. Nothing is executed."""
    for decode in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return decode(queries.strip())
    raise UserError(f"the queries {reprlib.repr(queries)} are no list, or are cut short; write them as JSON")


def parse_query(fields: object, allow_twice: bool = False) -> Query:
    """Read one query of a row, or raise UserError("cause; remedy")."""
    if not isinstance(fields, dict):
        raise UserError('it isn\'t an object; write {"question": ..., "options": ..., "answer": ...}')
    question = parse_text(fields.get("question"), '"question"')
    options, has_letters = given_options(fields)
    if options:
        with suppress(UserError):  # a copy left in the question would contradict the options once they are rotated
            stem, inside = split_question(question)
            if stem and list(map(fold, inside)) == list(map(fold, options.values())):
                question = stem
    else:
        question, inside = split_question(question)
        if not inside:
            raise UserError('no options; add "options", or list them in the question as "A) ...", "B) ..."')
        options = lettered(inside)
    answer = _parse_answer(fields.get("answer"), options, has_letters)
    stem = re.sub(f"{HEADING.pattern}$", "", question).rstrip() or question
    query = Query(parse_text(stem, '"question"'), _without_nan(list(options.values()), answer), answer)
    if not allow_twice and query.options.count(right := query.options[answer]) > 1:
        raise UserError(f"the right option {reprlib.repr(right)} is listed twice; change or remove one")
    return query


def _without_nan(options: list[str], answer: int) -> tuple[str, ...]:
    """pandas writes "nan" for an empty cell, and for one that says "None"."""
    while options[-1] == "nan" and len(options) > max(2, answer + 1):
        options.pop()
    return tuple("None" if option == "nan" else option for option in options)


def _parse_answer(value: object, by_letter: dict[str, str], has_letters: bool) -> int:
    answer, letters, options = parse_text(value, '"answer"'), list(by_letter), list(by_letter.values())
    if has_letters and answer in letters:
        return letters.index(answer)

    shown = f"the answer {reprlib.repr(value)}"
    readings = {index for index, option in enumerate(options) if option == answer}
    readings = readings or {index for index, option in enumerate(options) if fold(option) == fold(answer)}
    is_quoted_option = isinstance(value, str) and readings
    if _NUMBER.fullmatch(answer) and 0 <= float(answer) <= len(options) and not is_quoted_option:
        raise UserError(
            f"{shown} is a bare number, which could be a 0-based or a 1-based index; "
            "write the option's letter, or its text in quotes"
        )
    if (letter := parse_letter(answer)) in letters:
        readings.add(letters.index(letter))
    elif (labelled := LABELLED_TEXT.fullmatch(answer)) and labelled[1].upper() in letters:
        index = letters.index(labelled[1].upper())
        if fold(labelled[2]) == fold(options[index]):
            readings.add(index)

    if not readings:
        raise UserError(f"{shown} matches no option; write a letter from A to {letters[-1]}, or the option's text")
    if len({options[index] for index in readings}) > 1:
        meanings = " or ".join(letters[index] for index in sorted(readings))
        raise UserError(f'{shown} could mean option {meanings}; write the letter in brackets, as in "(A)"')
    return min(readings)


def fold(text: str) -> str:
    """The text without the differences of case, spacing and full stop that don't make it another."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".。")
