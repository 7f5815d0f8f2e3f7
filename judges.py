"""The two frozen judges.

Each has the paper's style of question and one that small models can answer. All four come down to one engine call,
the probabilities of a few candidate continuations, so no judge writes text and nothing is parsed. A candidate's
probability is that of all its tokens, whatever its length, and the candidates' are scaled to sum to 1.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np

from runtime.data.images import Picture
from runtime.data.queries import Query
from runtime.engine.models import Prompt
from runtime.errors import UserError

# What varies comes last, so that an engine reads the rest once.
PROMPTS = {
    "letter": (
        "Below are a description of a picture and a question about that picture. Go by the description alone, and "
        "reply with just the letter of the best option.\n\n"
        "Description: {caption}\n\nQuestion: {question}\n{options}"
    ),
    "cloze": "{caption}\n\nQuestion: {question}\nShort answer:",
    "look": "Reply with just the letter of the option that the picture supports.\n\nQuestion: {question}\n{options}",
    "score": (
        "Check a statement against this picture: each object, attribute and action that it names. Grade it on this "
        "scale, and reply with just the digit.\n"
        "1: what it describes isn't in the picture\n"
        "2: the subject is there, but an important detail is wrong\n"
        "3: it is partly right, and partly wrong or invented\n"
        "4: it is right but for a small detail that can't be confirmed\n"
        "5: all of it can be seen\n\n"
        "Statement: {sub_caption}"
    ),
    "yesno": "Does the image show this? Answer yes or no.\n{sub_caption}",
    # The words that the judge's reply to each is made to begin with. `cloze` has no reply, as it is simply continued.
    # After "Option" only a letter fits, whereas a free reply's "C" might be the start of "Cannot".
    "letter_reply": "Option",
    "look_reply": "Option",
    "score_reply": "",
    "yesno_reply": "",
}


class Verdict(NamedTuple):
    score: float  # in [0, 1]
    cut: bool = False  # the text was shortened to fit the judge's context


class CompletenessJudge(Protocol):
    def answer(self, items: list[tuple[str, Query]]) -> list[Verdict]:
        """For each caption and query: whether the caption alone leads to the right option."""


class CorrectnessJudge(Protocol):
    def rate(self, items: list[tuple[Picture, str]]) -> list[Verdict]:
        """For each image and sub-caption: how true the sub-caption is."""


class Chooser(Protocol):
    def choose(self, prompts: list[Prompt], candidates: Sequence[Sequence[str]]) -> Sequence[list[float] | None]:
        """An engine's one job here: for each prompt, the probability of each of its candidate continuations."""


@dataclass(frozen=True)
class Judges:
    """Any objects with these methods can stand in for the models. A judge that is None isn't asked."""

    completeness: CompletenessJudge | None = None
    correctness: CorrectnessJudge | None = None

    def require(self, roles: Iterable[str], shows_images: bool) -> None:
        """Refuse custom judges that can't serve a run."""
        for role in roles:
            if getattr(self, role) is None:
                raise UserError(f"There is no {role} judge; give one, or take its weight away with α")
        if shows_images:
            raise UserError("A custom completeness judge isn't shown images; use --sampler-start captions or uniform")


@dataclass(frozen=True)
class ModelCompletenessJudge:
    """Weighs the options' letters (`letter`) or their own words (`cloze`)."""

    engine: Chooser
    style: Literal["letter", "cloze"] = "letter"
    soft: bool = False  # score the right option's probability, not whether it is the likeliest
    prompts: dict[str, str] = dataclasses.field(default_factory=PROMPTS.copy)

    def answer(self, items: list[tuple[str, Query]]) -> list[Verdict]:
        def prompt(i: int, caption: str) -> Prompt:
            text = self.prompts[self.style].format(caption=caption, **_fields(items[i][1]))
            if self.style == "cloze":
                return Prompt(text, chat=False)
            return Prompt(text, reply=_reply(self.prompts, "letter"))

        captions, candidates = [], []
        for caption, query in items:
            captions.append(caption)
            candidates.append(query.letters() if self.style == "letter" else query.continuations())
        results = _choose(self.engine, prompt, captions, candidates)

        verdicts = []
        for (_, query), (probabilities, cut) in zip(items, results, strict=True):
            if self.soft and probabilities:
                verdicts.append(Verdict(probabilities[query.answer], cut))
            else:
                verdicts.append(Verdict(_is_likeliest(probabilities, query.answer), cut))
        return verdicts

    def look(self, items: list[tuple[Picture, Query]]) -> list[float]:
        """For each image and query: 1 if the judge, shown the image itself, picks the right letter."""
        prompts, candidates, answers = [], [], []
        for image, query in items:
            prompts.append(Prompt(self.prompts["look"].format(**_fields(query)), image, _reply(self.prompts, "look")))
            candidates.append(query.letters())
            answers.append(query.answer)
        return list(map(_is_likeliest, self.engine.choose(prompts, candidates), answers))


@dataclass(frozen=True)
class ModelCorrectnessJudge:
    """Gives (E[grade] − 1) / 4 over the five grades (`score`), or P(yes) (`yesno`)."""

    engine: Chooser
    style: Literal["score", "yesno"] = "score"
    prompts: dict[str, str] = dataclasses.field(default_factory=PROMPTS.copy)
    threshold: float = 0.5  # the score that means "as likely true as false"; a judge that tends to say no has a low one

    def rate(self, items: list[tuple[Picture, str]]) -> list[Verdict]:
        def prompt(i: int, sub_caption: str) -> Prompt:
            text = self.prompts[self.style].format(sub_caption=sub_caption)
            return Prompt(text, items[i][0], _reply(self.prompts, self.style))

        grades = ["1", "2", "3", "4", "5"] if self.style == "score" else ["No", "Yes"]
        worth = np.linspace(0, 1, len(grades))  # of each grade
        sub_captions = [sub_caption for _, sub_caption in items]
        verdicts = []
        for probabilities, cut in _choose(self.engine, prompt, sub_captions, [grades] * len(items)):
            score = float(np.dot(probabilities, worth)) if probabilities else 0.0
            if self.threshold != 0.5:  # divide its odds by the threshold's
                true, false = score / self.threshold, (1 - score) / (1 - self.threshold)
                score = true / (true + false)
            verdicts.append(Verdict(score, cut))
        return verdicts


def _fields(query: Query) -> dict[str, str]:
    return {"question": query.question, "options": query.lettered_options()}


def _reply(prompts: dict[str, str], style: str) -> str:
    return prompts[f"{style}_reply"].format()


def _is_likeliest(probabilities: list[float] | None, option: int) -> float:
    return float(probabilities is not None and np.argmax(probabilities) == option)


def _choose(
    engine: Chooser, prompt: Callable[[int, str], Prompt], texts: list[str], candidates: Sequence[Sequence[str]]
) -> list[tuple[list[float] | None, bool]]:
    """For each text: the probabilities of its candidates after `prompt(i, text)`, and whether the text was cut.

    A text loses its last tenth until the prompt fits the judge's context. If it never does, it gets None.
    """
    results: list[tuple[list[float] | None, bool]] = [(None, True)] * len(texts)
    waiting = dict(enumerate(texts))
    while waiting:
        prompts = [prompt(i, text) for i, text in waiting.items()]
        replies = engine.choose(prompts, [candidates[i] for i in waiting])  # None for a prompt that is too long
        shortened = {}
        for (i, text), probabilities in zip(waiting.items(), replies, strict=True):
            if probabilities is not None:
                results[i] = probabilities, text != texts[i]
            elif text:
                shortened[i] = text[: len(text) * 9 // 10]
        waiting = shortened
    return results
