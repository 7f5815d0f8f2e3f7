"""Evaluate captions with the paper's three frameworks: Prism, Hallucinations and CapArena.

Each framework takes `Case`s, a caption with what is known about its image, and gives an `Item` of scores for each.
A score is kept as a numerator and a denominator, so that it can be summed over a data set. Each stage gathers all its
questions before it asks a model, which can then answer in batches. A reply that can't be used is counted, and takes no
part in any score. If over 5% of a data set is lost in this way, it gets no score. The prompts are ours, and so is all
that the paper leaves open; docs/protocols.md lists it.

The other metrics are in metrics/, one file each, and `METRICS` at the end of this file registers them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, ClassVar, Literal

from metrics.answers import RULES, match_answer, rules_by_dataset
from metrics.benchmarks.captions import Case
from metrics.benchmarks.references import OpenQuestion, Reference, Scoring
from metrics.commands.evaluation import Evaluation
from metrics.commands.main import run_command
from metrics.commands.settings import LARGE_JUDGE, SMALL_READER, SMALL_VIEWER, ScoreSettings, TextChatSettings
from metrics.items import Item, as_one, scored, share
from metrics.metric import Axis, Derived, Metric, mean
from metrics.propositions import cut_propositions
from runtime.chat import ChatSettings
from runtime.chat.asks import Ask, Reply, list_schema, object_schema
from runtime.chat.models import ChatModels
from runtime.data.queries import Query
from runtime.data.sentences import split_sentences
from runtime.errors import user_errors

_READING = "You can't see the picture, only this description of it.\n\nDescription: {caption}\n\nQuestion: {question}\n"
PRISM_PROMPTS = {
    "letter": _READING + "{options}\n\nReply with just the letter of the best option.",
    "cloze": "{caption}\n\nQuestion: {question}\nShort answer:",
    "open": _READING + '\nGive just a word, a number or a short phrase, as JSON: {{"answer": "..."}}',
    "grade": "Question: {question}\nCorrect answer: {answers}\nGiven answer: {reply}\n\n"
    "Does the given answer mean the same as the correct one? Answer yes or no.",
}
HALLUCINATION_PROMPTS = {
    "split": "Rewrite this description of a picture as a list of short statements. Each makes one claim and can be "
    "read alone, with nouns in place of pronouns. Keep every claim and add none. "
    'Reply as JSON: {{"propositions": ["..."]}}\n\nDescription: {caption}',
    "verify": '{reference}Is "{proposition}" true of this image? Answer yes or no.',
    "reference": "A person described this image so, and may have left things out: {description}\n\n",
}
ARENA_PROMPTS = {
    "battle": "Decide which caption describes this image better. Prefer the one that gives more of what is really "
    "there, and count anything false or invented heavily against it. Length, style and order don't matter.\n\n"
    "{reference}Caption A: {first}\n\nCaption B: {second}\n\n"
    "Reply with just one letter: A or B for the better caption, or C for a tie.",
    "reference": "A person's description, as a guide: {description}\n\n",
}

_NO_YES = ("No", "Yes")  # a choice's index is its truth
_VERDICTS = ("A", "B", "C")  # one token each, so one pass weighs all three
_POINTS = (1, -1, 0)  # that each verdict gives the caption shown first


def _ask(models: ChatModels, model: str, asks: dict[Any, Ask], label: str) -> dict[Any, Reply]:
    """The reply to each ask, under the same key."""
    replies = models.ask(model, list(asks.values()), label)
    return dict(zip(asks, replies, strict=True))


# Prism: is the caption complete?


def prism(
    cases: Sequence[Case], models: ChatModels, judge: str, style: str = "letter", scoring: str | None = None
) -> list[Item]:
    """The share of an image's questions that a judge answers rightly from the caption alone."""
    # 1. The judge answers question j about image i, and reads the caption in place of the image.
    asks = {}
    for i, case in enumerate(cases):
        for j, question in enumerate(case.reference.questions):
            asks[i, j] = _prism_ask(case.caption.text, question, style)
    answers = _ask(models, judge, asks, "Answering")

    # 2. It grades the open answers for which the benchmark has no rule.
    asks = {}
    for (i, j), answer in answers.items():
        question = cases[i].reference.questions[j]
        if isinstance(question, OpenQuestion) and not answer.problem and (scoring or question.scoring) not in RULES:
            given = answer.value["answer"]
            text = PRISM_PROMPTS["grade"].format(question=question.question, answers=_gold(question), reply=given)
            asks[i, j] = Ask(text, choices=_NO_YES)
    grades = _ask(models, judge, asks, "Grading")

    # 3. Each answer gets a score from 0 to 1, or None if a reply couldn't be used.
    items = []
    for i, case in enumerate(cases):
        replies, scores, missed, details = [], [], [], []
        for j, question in enumerate(case.reference.questions):
            answer, gold = answers[i, j], _gold(question)
            replies.append(answer)
            if answer.problem:
                given, score = answer.text, None
            elif isinstance(question, Query):
                given = question.options[answer.choice or 0]
                score = float(given == gold)  # by its text, since a benchmark may list the right option twice
            elif (i, j) in grades:
                given, score = answer.value["answer"], grades[i, j].choice
                replies.append(grades[i, j])
            else:
                given = answer.value["answer"]
                score = match_answer(given, question.answers, scoring or question.scoring)
            scores.append(score)
            details.append({"question": question.question, "gold": gold, "reply": given, "score": score})
            if score == 0:
                missed.append(f"{question.question} ({gold})")
        ratios = {"accuracy": share(scores)}
        items.append(scored(case, ratios, replies, missed=missed, details={"questions": details}, parts=len(scores)))
    return items


def _prism_ask(caption: str, question: Query | OpenQuestion, style: str) -> Ask:
    fields = {"caption": caption, "question": question.question}
    if isinstance(question, OpenQuestion):
        schema = object_schema(answer={"type": "string"})
        return Ask(PRISM_PROMPTS["open"].format(**fields), schema=schema, max_new_tokens=256)
    if style == "cloze":
        return Ask(PRISM_PROMPTS["cloze"].format(**fields), choices=question.continuations(), chat=False)
    text = PRISM_PROMPTS["letter"].format(**fields, options=question.lettered_options())
    return Ask(text, choices=tuple(question.letters()), reply="Option")


def _gold(question: Query | OpenQuestion) -> str:
    return question.options[question.answer] if isinstance(question, Query) else " or ".join(question.answers)


# Hallucinations: is the caption correct?


def hallucination(
    cases: Sequence[Case], models: ChatModels, judge: str, splitter: str, descriptions: bool = True
) -> list[Item]:
    """The share of a caption's propositions that a judge finds true of the image.

    `correct` averages over captions, as CCCaption does, and `correct_pooled` pools the propositions, as Lee et al. do.
    """
    # 1. Each caption is split into propositions, by a model or into its sentences.
    propositions, splits = _split(cases, models, splitter)

    # 2. The judge looks at image i, and says whether proposition j is true.
    asks = {}
    for i, case in enumerate(cases):
        guide = _guide(HALLUCINATION_PROMPTS, case) if descriptions else ""
        for j, proposition in enumerate(propositions[i]):
            text = HALLUCINATION_PROMPTS["verify"].format(reference=guide, proposition=proposition)
            asks[i, j] = Ask(text, case.reference.path, choices=_NO_YES)
    verdicts = _ask(models, judge, asks, "Verifying")

    # 3. A proposition's truth is 1 or 0, or None if the reply couldn't be used.
    items = []
    for i, case in enumerate(cases):
        replies = [splits[i]] if i in splits else []
        truth, doubted = {}, []
        for j, proposition in enumerate(propositions[i]):
            replies.append(verdicts[i, j])
            truth[proposition] = verdicts[i, j].choice
            if truth[proposition] == 0:
                doubted.append(proposition)
        true_of_all = share(list(truth.values()))
        ratios = {"correct": as_one(true_of_all), "correct_pooled": true_of_all}
        items.append(scored(case, ratios, replies, doubted=doubted, details={"propositions": truth}, parts=len(truth)))
    return items


def _split(cases: Sequence[Case], models: ChatModels, splitter: str) -> tuple[list[list[str]], dict[int, Reply]]:
    """Each caption's propositions, and the splitter's reply for each caption that it was asked about."""
    if splitter == "sentences":
        return [split_sentences(case.caption.text) for case in cases], {}

    asks = {}
    for i, case in enumerate(cases):
        caption = case.caption.text
        if caption:
            text = HALLUCINATION_PROMPTS["split"].format(caption=caption)
            schema = object_schema(propositions=list_schema({"type": "string"}, 2 + len(caption) // 10))
            asks[i] = Ask(text, schema=schema, max_new_tokens=min(4096, 128 + len(caption)))
    replies = _ask(models, splitter, asks, "Splitting")

    propositions: list[list[str]] = [[] for _ in cases]
    for i, reply in replies.items():
        if reply.problem:
            continue
        for written in reply.value["propositions"]:
            proposition = written.strip()
            if proposition and proposition not in propositions[i]:
                propositions[i].append(proposition)
        if not propositions[i]:
            replies[i] = Reply(problem="the splitter listed no propositions")
    return propositions, replies


def _guide(prompts: dict[str, str], case: Case) -> str:
    """The human descriptions. A captions file may serve as the list of images, and must not vouch for itself."""
    texts = [text for text in case.reference.descriptions if text != case.caption.text]
    if case.reference.by_model or not texts:
        return ""
    return prompts["reference"].format(description=" ".join(texts))


# CapArena: is the caption better than other models'?


def arena(cases: Sequence[Case], models: ChatModels, judge: str, descriptions: bool = True) -> list[Item]:
    """+1, 0 or −1 against each baseline, averaged over both orders. The score is the mean of the baselines' means.

    A judge that goes by position gives 0 with a disagreement of 1.
    """
    baselines = _baselines([case.reference for case in cases])

    # 1. The judge sees each battle twice: with our caption first, and with it second.
    asks = {}
    for i, case in enumerate(cases):
        ours = case.caption.text
        # Where the description stands in for a baseline, it can't be the guide too.
        guide = _guide(ARENA_PROMPTS, case) if descriptions and case.reference.baselines else ""
        for name, theirs in baselines[case.reference].items():
            for order, first, second in (("ours first", ours, theirs), ("ours second", theirs, ours)):
                text = ARENA_PROMPTS["battle"].format(reference=guide, first=first, second=second)
                asks[i, name, order] = Ask(text, case.reference.path, choices=_VERDICTS)
    verdicts = _ask(models, judge, asks, "Judging")

    # 2. A battle counts only if both its replies can be used.
    items = []
    for i, case in enumerate(cases):
        replies, ratios, outcomes, disagreements, lost = [], {}, {}, [], []
        for name, theirs in baselines[case.reference].items():
            as_first, as_second = verdicts[i, name, "ours first"], verdicts[i, name, "ours second"]
            replies += [as_first, as_second]
            points = []
            if as_first.choice is not None and as_second.choice is not None:
                points = [_POINTS[as_first.choice], -_POINTS[as_second.choice]]
                disagreements.append(points[0] != points[1])
            outcomes[name] = points
            ratios[f"arena/{name}"] = as_one(share(points))
            if sum(points) < 0:
                lost.append(f"lost to {name}: {theirs}")
        ratios["disagreement"] = share(disagreements)
        items.append(scored(case, ratios, replies, missed=lost, details={"first_and_second": outcomes}))
    return items


def _baselines(images: Sequence[Reference]) -> dict[Reference, dict[str, str]]:
    """In a data set that names no baseline at all, such as a plain file of captions, the caption is the baseline."""
    with_baselines = {image.dataset for image in images if image.baselines}
    baselines = {}
    for image in images:
        if image.dataset in with_baselines or not image.descriptions:
            baselines[image] = image.baselines
        else:
            baselines[image] = {image.dataset: image.descriptions[0]}
    return baselines


# The commands. A field is a flag, and its default is the `paper` preset's.


@dataclass(frozen=True, kw_only=True)
class _PrismSettings(ScoreSettings, TextChatSettings):
    """Prism: a judge answers each benchmark question from the caption alone."""

    judge: str = LARGE_JUDGE  # it is never shown the image
    judge_style: Literal["letter", "cloze"] = "letter"  # weigh the options' letters or, for a small judge, their words
    scoring: Scoring | None = None  # of open questions; by default each set's

    SMALL: ClassVar = {"judge": SMALL_READER, "judge_style": "cloze"}


def _run_prism(s: _PrismSettings, run: Evaluation) -> None:
    cases = run.cases("questions", lambda image: image.questions)
    run.scoring = rules_by_dataset([case.reference for case in cases], s.scoring)
    items = prism(cases, run.models, s.judge, s.judge_style, s.scoring)
    run.finish(items, PRISM_PROMPTS, judge=s.judge, judge_style=s.judge_style, scoring=s.scoring)


@dataclass(frozen=True, kw_only=True)
class _HallucinationSettings(ScoreSettings, ChatSettings):
    """Hallucinations: a judge checks each proposition of the caption against the image."""

    judge: str = LARGE_JUDGE  # a vision-language model
    splitter: str | None = None  # writes the propositions; by default the judge; "sentences" splits by rule
    descriptions: bool = True  # show the judge the data's human descriptions too, where there are any

    SMALL: ClassVar = {"judge": SMALL_VIEWER, "splitter": "sentences"}


def _run_hallucination(s: _HallucinationSettings, run: Evaluation) -> None:
    setup: dict[str, Any] = {"judge": s.judge, "splitter": s.splitter or s.judge, "descriptions": s.descriptions}
    items = hallucination(run.cases(pixels=True), run.models, **setup)
    run.finish(items, HALLUCINATION_PROMPTS, **setup, max_pixels=s.max_pixels)


@dataclass(frozen=True, kw_only=True)
class _ArenaSettings(ScoreSettings, ChatSettings):
    """CapArena: a judge compares the caption with each baseline's, in both orders."""

    judge: str = LARGE_JUDGE  # a vision-language model
    descriptions: bool = True  # show the judge the human description, where there is one

    SMALL: ClassVar = {"judge": SMALL_VIEWER}


def _run_arena(s: _ArenaSettings, run: Evaluation) -> None:
    cases = run.cases("baseline captions", _baselines(run.references).get, pixels=True)
    items = arena(cases, run.models, s.judge, s.descriptions)
    run.finish(items, ARENA_PROMPTS, judge=s.judge, descriptions=s.descriptions, max_pixels=s.max_pixels)


METRICS = [
    Metric("prism", _PrismSettings, _run_prism, reads_questions=True, revision=2),
    Metric(
        "hallucination",
        _HallucinationSettings,
        _run_hallucination,
        cut=cut_propositions,
        trade_off=(Axis("prism", "accuracy"), Axis("hallucination", "correct")),
        beside_caption=("correct",),
        revision=2,
    ),
    Metric("arena", _ArenaSettings, _run_arena, derived={"arena": Derived(("arena/*",), mean, counted_by="arena/*")}),
    resolve_name("metrics.capture.CAPTURE"),
    resolve_name("metrics.halfscore.HALFSCORE"),
    resolve_name("metrics.chair.CHAIR"),
    resolve_name("metrics.judge_accuracy.JUDGES"),
]


def main() -> None:
    with user_errors():
        run_command(METRICS)


if __name__ == "__main__":
    main()
