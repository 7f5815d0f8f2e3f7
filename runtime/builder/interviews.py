"""Queries from a model too small to write a quiz: it answers short questions, and lists supply the wrong options.

Asked yes or no, it must then affirm the right option and deny each wrong one. All the words are in interviews.toml.
"""

import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from runtime.builder.quizzes import Order, Proposal
from runtime.chat.asks import Ask, regroup
from runtime.chat.models import ChatModels
from runtime.data.queries import Query
from runtime.progress import progress
from runtime.seeds import random_stream

_APPLIES, _TRUE, _FALSE = 0.6, 0.95, 0.1  # P(yes): the least for a condition and an answer, the most for a wrong one
_SURE = 0.7  # the least probability of an answer against its whole list
_RIVALS = 8  # are checked, to find three that are false
_FILE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
_TOPICS, _CONDITIONS, _CHECKS = _FILE["topics"], _FILE["conditions"], _FILE["checks"]
_QUESTIONS = [*_CONDITIONS.values(), *_CHECKS.values(), *(topic["question"] for topic in _TOPICS)]

INTERVIEW_PROMPTS = {
    "condition": "Answer yes or no. {question}",
    "briefly": "{question} Answer with a single word.",
} | {question: question for question in _QUESTIONS}  # a question's name is our wording of it


def hold_interviews(
    models: ChatModels, generator: str, orders: list[Order], prompts: dict[str, str]
) -> list[list[Proposal]]:
    return [_Interview(models, generator, o, prompts).hold() for o in progress(orders, "Interviewing", unit=" images")]


def cloze_ask(question: str, options: Sequence[str], image: Path | None, prompts: dict[str, str]) -> Ask:
    """An ask for the probability of each option as the answer. The model is shown no list, so order can't matter."""
    choices = tuple(option[:1].upper() + option[1:] for option in options)
    return Ask(prompts["briefly"].format(question=question), image, choices=choices)


@dataclass(frozen=True)
class _Interview:
    models: ChatModels
    generator: str
    order: Order
    prompts: dict[str, str]

    def hold(self) -> list[Proposal]:
        """First the topics whose condition holds, and then follow-ups about the things that they found."""
        yes = self._yes([self.prompts[text].format() for text in _CONDITIONS.values()])
        met = {None} | {name for name, p in zip(_CONDITIONS, yes, strict=True) if p >= _APPLIES}
        topics = [topic | {"thing": ""} for topic in _TOPICS if "of" not in topic and topic.get("if") in met]
        proposals, follow_ups = self._propose(topics), []
        for topic, found in zip(topics, proposals, strict=True):
            if isinstance(found, Query):
                follow_ups += [t | {"thing": found.options[0]} for t in _TOPICS if topic["options"] in t.get("of", ())]
        proposals += self._propose(follow_ups)

        answers = [query.options[query.answer] for query in self.order.held]
        for i, each in enumerate(proposals):
            if isinstance(each, Query) and any(_stems(each.options[0]) & _stems(answer) for answer in answers):
                proposals[i] = "its answer is another query's"
            elif isinstance(each, Query):
                answers.append(each.options[0])
        return proposals

    def _propose(self, topics: list[dict[str, Any]]) -> list[Proposal]:
        """An answer's rivals are first the words that are likelier without the picture, so guessing doesn't pay."""
        questions = [self.prompts[topic["question"]].format(thing=topic["thing"]) for topic in topics]
        lists, candidates = list(map(self._options, topics, questions)), list[list[str]]()
        asks = [cloze_ask(*pair, self.order.image, self.prompts) for pair in zip(questions, lists, strict=True)]
        replies = self.models.ask(self.generator, asks + [replace(ask, image=None) for ask in asks])
        for words, seen, blind in zip(lists, *regroup(replies, [asks, asks]), strict=True):
            if seen.choice is None or blind.problem or max(seen.value) < _SURE:
                candidates.append([])
                continue
            ranked = [word for _, word in sorted(zip(blind.value, words, strict=True), reverse=True)]
            place = ranked.index(words[seen.choice])
            likelier = random_stream(self.order.seed, *words).permutation(ranked[:place]).tolist()
            candidates.append([ranked[place], *likelier, *ranked[place + 1 :]][: 1 + _RIVALS])

        checks = []
        for topic, words in zip(topics, candidates, strict=True):
            check = self.prompts[_CHECKS[topic.get("check", "thing")]]
            checks += [check.format(option=word, thing=topic["thing"]) for word in words]
        return list(map(_query, questions, candidates, regroup(self._yes(checks), candidates)))

    def _options(self, topic: dict[str, Any], question: str) -> list[str]:
        """The topic's list. In an open one, the model's own short answer joins it, in place of any other form of it."""
        listed = _FILE["options"][topic["options"]].split(", ")
        if topic.get("open"):
            ask = Ask(self.prompts["briefly"].format(question=question), self.order.image, max_new_tokens=6)
            (reply,) = self.models.ask(self.generator, [ask])
            own = re.sub(r"^(an?|the) ", "", reply.text.lower().rstrip(". "))
            if re.fullmatch(r"[\w-]+( [\w-]+){0,2}", own) and not reply.truncated and own not in _FILE["vague"]:
                return [own, *(word for word in listed if not _stems(word) & _stems(own))]
        return listed

    def _yes(self, questions: list[str]) -> list[float]:
        """P(yes) for each. Without a verdict it is 0.5, which neither affirms nor denies."""
        texts = [self.prompts["condition"].format(question=question) for question in questions]
        replies = self.models.ask(
            self.generator, [Ask(text, self.order.image, choices=("No", "Yes")) for text in texts]
        )
        return [0.5 if reply.problem else reply.value[1] for reply in replies]


def _query(question: str, words: list[str], yes: list[float]) -> Proposal:
    """`words` are the answer and then its rivals, or none."""
    if not words or yes[0] < _TRUE:
        return "the generator is unsure"
    false = [word for word, p in zip(words[1:], yes[1:], strict=True) if p <= _FALSE]
    return Query(question, (words[0], *false[:3]), 0) if len(false) >= 3 else "a wrong option may be true"


def _stems(text: str) -> set[str]:
    """What "ball" shares with "soccer balls", and "surfing" with "surfboard"."""
    return {re.sub("(board)?(ing)?s?$", "", word) for word in text.split()} - {""}
