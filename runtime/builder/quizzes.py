"""Ask a large model for multiple-choice questions as JSON, and read what it writes."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runtime.chat.asks import Ask, Reply, list_schema, object_schema
from runtime.chat.models import ChatModels
from runtime.data.queries import LETTERS, Query, parse_query
from runtime.errors import UserError, import_extra
from runtime.progress import in_parts

Proposal = Query | str  # a query, or why a reply or a part of one is none

IMAGES_AT_ONCE = 2048  # enough to keep a node's GPUs busy, and few enough that their asks take little memory
QUIZ_PROMPT = (
    "Write {count} multiple-choice questions that test whether someone has looked at this picture. Each has four "
    "short options of like length, of which exactly one is right. The picture must settle the answer, and general "
    "knowledge must not. Spread them over objects, attributes, counts, positions, actions and any text. The options "
    "will be reordered, so none may refer to another.\n\n"
    "These are taken, so ask about other things:\n{held}\n\n"
    'Reply with JSON alone: {{"questions": [{{"question": "...", "options": {{"A": "...", "B": "...", "C": "...", '
    '"D": "..."}}, "answer": "A"}}]}}'
)

_QUESTIONS_PER_CALL = 5
_TOKENS_PER_CALL = 640  # with a picture and the prompt, this fits LLaVA-1.6's context of 4,096
_TEXT = {"type": "string"}
_QUERY = object_schema(
    question=_TEXT, options=object_schema(**dict.fromkeys("ABCD", _TEXT)), answer=_TEXT | {"enum": list("ABCD")}
)
_SCHEMA = object_schema(questions=list_schema(_QUERY, _QUESTIONS_PER_CALL))
_THINKING = re.compile(r"^.*</think>", re.DOTALL)


@dataclass(frozen=True)
class Order:
    """A request for new queries about one image."""

    image: Path
    held: list[Query]
    seed: int


def write_quizzes(
    models: ChatModels, generator: str, orders: list[Order], prompts: dict[str, str]
) -> list[list[Proposal]]:
    """One call for each order, which shows the generator the questions already held."""
    proposals: list[list[Proposal]] = []
    for part in in_parts("Writing queries", orders, IMAGES_AT_ONCE):
        asks = [_quiz_ask(order, prompts["quiz"]) for order in part]
        proposals += map(read_quiz, models.ask(generator, asks))
    return proposals


def _quiz_ask(order: Order, prompt: str) -> Ask:
    held = "\n".join(f"- {' '.join(query.question.split())}" for query in order.held) or "(none yet)"
    text = prompt.format(count=_QUESTIONS_PER_CALL, held=held)
    return Ask(text, order.image, _SCHEMA, max_new_tokens=_TOKENS_PER_CALL, temperature=0.7, seed=order.seed)


def read_quiz(reply: Reply) -> list[Proposal]:
    """Takes fences, prose around the JSON, trailing commas, single quotes and the whole questions of a cut reply."""
    value, is_whole = reply.value, reply.value is not None or not reply.truncated
    if value is None:
        try:
            value = import_extra("json_repair").loads(_THINKING.sub("", reply.text))
        except (RecursionError, ValueError):
            return ["the reply isn't JSON"]
    if not (entries := _entries(value)):
        return [reply.problem.partition(" (")[0] or "the reply holds no question"]
    # A repair would close the last entry wherever it was cut.
    return [*map(_proposal, entries[:-1]), _proposal(entries[-1]) if is_whole else "the reply was cut off"]


def _entries(value: Any) -> list[dict[str, Any]]:
    """The objects that have a question, however they are wrapped."""
    if isinstance(value, dict):
        fields = {str(key).lower(): each for key, each in value.items()}
        return [fields] if "question" in fields else _entries(list(value.values()))
    return [entry for each in value for entry in _entries(each)] if isinstance(value, list) else []


def _proposal(fields: dict[str, Any]) -> Proposal:
    try:
        query = parse_query(fields)
        # As a list, options lose the letters that a model may repeat inside them.
        return parse_query(query.as_fields() | {"options": list(query.options), "answer": f"({LETTERS[query.answer]})"})
    except UserError:
        return "no readable question, options and single answer"
