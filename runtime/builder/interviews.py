"""Queries from a model too small to write a quiz: it answers short questions, and a list supplies the wrong options.

The questions and the lists are in interviews.toml.
"""

import functools
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from runtime.builder.quizzes import Order, Proposal
from runtime.chat.asks import Ask, Reply, regroup
from runtime.chat.models import ChatModels
from runtime.data.queries import Query
from runtime.progress import in_parts
from runtime.seeds import random_stream

_ORDERS_AT_ONCE = 8  # few enough that an engine still holds each picture's features in all three passes
_AFFIRMED, _SURE = 0.8, 0.6  # the least probability of a condition, and of an answer against its whole list
_MOST_WORDS = 3
_LISTS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
_CONDITIONS = _LISTS["conditions"]  # the yes-or-no questions, one of which a topic's "if" needs affirmed first
_QUESTIONS = [*_CONDITIONS.values(), *(topic["question"] for topic in _LISTS["topics"])]

INTERVIEW_PROMPTS = {
    "condition": "{question} Answer yes or no.",
    "briefly": "{question} Answer with a single word.",
} | {question: question for question in _QUESTIONS}  # a question's name is our wording of it

_Topic = dict[str, Any]  # an entry of the file's "topics"


def hold_interviews(
    models: ChatModels, generator: str, orders: list[Order], prompts: dict[str, str]
) -> list[list[Proposal]]:
    """Put to each picture every question that applies to it and isn't held yet."""
    proposals = []
    for part in in_parts("Interviewing", orders, _ORDERS_AT_ONCE):
        proposals += _interview(models, generator, part, prompts)
    return proposals


def cloze_ask(question: str, options: Sequence[str], image: Path | None, prompts: dict[str, str]) -> Ask:
    """An ask for the probability of each option as the answer. The model is shown no list, so order can't matter."""
    choices = tuple(option[:1].upper() + option[1:] for option in options)
    return Ask(prompts["briefly"].format(question=question), image, choices=choices)


def _interview(
    models: ChatModels, generator: str, orders: Sequence[Order], prompts: dict[str, str]
) -> list[list[Proposal]]:
    ask = functools.partial(models.ask, generator)
    worded = {question: prompts[question].format() for question in _QUESTIONS}
    needed = sorted({_CONDITIONS[topic["if"]] for topic in _LISTS["topics"] if "if" in topic})
    conditions = [(order.image, text) for order in orders for text in needed]
    yes_or_no = {text: prompts["condition"].format(question=worded[text]) for text in needed}
    replies = ask([Ask(yes_or_no[text], image, choices=("No", "Yes")) for image, text in conditions])
    met = {each for each, r in zip(conditions, replies, strict=True) if r.value and r.value[1] >= _AFFIRMED}
    topics = [
        [
            topic | {"question": worded[topic["question"]]}
            for topic in _LISTS["topics"]
            if ("if" not in topic or (order.image, _CONDITIONS[topic["if"]]) in met)
            and all(worded[topic["question"]] != query.question for query in order.held)
        ]
        for order in orders
    ]
    asked = [(order, topic) for order, own in zip(orders, topics, strict=True) for topic in own]
    opened = [i for i, (_, topic) in enumerate(asked) if topic.get("open")]
    texts = {i: prompts["briefly"].format(question=asked[i][1]["question"]) for i in opened}
    written = ask([Ask(texts[i], asked[i][0].image, max_new_tokens=6) for i in opened])
    answers = dict(zip(opened, map(_short_answer, written), strict=True))
    options = {i: _options(topic, answers.get(i)) for i, (_, topic) in enumerate(asked) if answers.get(i) != ""}
    weighed = ask([cloze_ask(asked[i][1]["question"], own, asked[i][0].image, prompts) for i, own in options.items()])
    built = {i: _query(*asked[i], options[i], reply) for i, reply in zip(options, weighed, strict=True)}
    return regroup((built.get(i, "no short answer") for i in range(len(asked))), topics)


def _short_answer(reply: Reply) -> str:
    """Without its article and full stop, or empty if it isn't a short phrase."""
    text = re.sub(r"^(an?|the) ", "", reply.text.lower().rstrip(". "))
    usable = re.fullmatch(rf"[\w-]+( [\w-]+){{0,{_MOST_WORDS - 1}}}", text) and text not in _LISTS["non-answers"]
    return text if usable and not reply.truncated else ""


def _options(topic: _Topic, answer: str | None) -> list[str]:
    """A written answer goes first, in place of the listed options that are a part or a longer form of it."""
    listed = _LISTS["options"][topic["options"]].split()
    if answer is None:
        return listed
    return [answer, *(option for option in listed if option not in answer and answer not in option)]


def _query(order: Order, topic: _Topic, options: list[str], weighed: Reply) -> Proposal:
    """Wrong options come from the unlikelier half of the list, since a likely one may be true too."""
    if weighed.problem or weighed.value[answer := 0 if topic.get("open") else weighed.choice or 0] < _SURE:
        return "the generator is unsure"
    unlikely = np.argsort(weighed.value, kind="stable")[:-1][: max(3, len(options) // 2)]
    wrong = random_stream(order.seed, topic["question"]).permutation(unlikely)[:3]
    return Query(topic["question"], tuple(options[i] for i in (answer, *wrong)), 0)
