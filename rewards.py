"""A caption's reward: a weighted sum of named terms. The paper has two, completeness and correctness.

Two helpers in runtime/data/ decide what the correctness judge is shown. sentences.py splits a caption into its
sentences, each with the headings that it stands under. claims.py cuts those further, at lists and clauses.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal

from torch import Tensor

from judges import CompletenessJudge, CorrectnessJudge, Judges, Verdict
from runtime.cluster.loader import LoadedExample
from runtime.data.claims import split_claims, split_phrases
from runtime.data.queries import Query
from runtime.data.sentences import gist, is_finished, sentences_as_written, split_sentences, without_unfinished
from runtime.engine import Completion
from runtime.errors import UserError
from runtime.run.figures import is_logged_figure
from runtime.seeds import derive_seed, random_stream

Unit = Literal["sentences", "claims", "phrases"]  # what a sub-caption is
_SPLIT = {"sentences": split_sentences, "claims": split_claims, "phrases": split_phrases}  # none gives exact repeats
UNSCORED = Verdict(math.nan)  # evaluation's mark for a failed request. Any other NaN from a judge is an error


@dataclass(frozen=True)
class Score:
    """One caption's reward, and the verdicts behind it. A judge that wasn't asked leaves None."""

    reward: float
    completeness: float | None
    correctness: float | None
    answers: list[Verdict]  # for each of the group's queries
    ratings: dict[str, Verdict]  # for each sub-caption judged
    terms: dict[str, float]  # every term by name, unweighted; an unasked judge's is 0
    queries_asked: int  # none, if the caption had nothing for the judge to read


@dataclass
class Group:
    """The G captions of one image, which all face the same queries. `Trainer.step` fills in the rest as it goes."""

    item: LoadedExample  # the image, with all its queries and its place in the data and in the batch
    captions: list[Completion]  # [G], each with its `text`, its `tokens` and the prompt's tokens as `context`
    query_ids: list[int]  # the queries that were drawn
    seed: int  # of the draw of sub-captions, which the captions share so that chance tells them apart less

    scores: list[Score] = field(default_factory=list)  # [G], once it is judged
    advantages: Tensor | None = field(default=None, compare=False)  # [G]

    @property
    def queries(self) -> list[Query]:
        return [self.item.example.queries[i] for i in self.query_ids]


def mean_score(verdicts: Sequence[Verdict]) -> float:
    """R_comp over a caption's queries (Eq. 4), and R_corr over its sub-captions (Eq. 6). With none, it is 0."""
    return fmean(verdict.score for verdict in verdicts) if verdicts else 0.0


def after_errors(ratings: dict[str, Verdict], error_cost: float) -> float:
    """Another R_corr: it starts at 1, and each false sub-caption takes the share `error_cost` off what is left.

    Under a mean, a true detail that the judge is less sure of lowers the score, and padding hides an error.
    """
    expected_errors = 0.0
    for sub_caption, verdict in ratings.items():
        size = max(1, len(sub_caption.split()) / 10)  # or many inventions in one long claim would cost as one
        expected_errors += size * (1 - verdict.score)
    return (1 - error_cost) ** expected_errors if ratings else 0.0


def mix(completeness: float, correctness: float, alpha: float) -> float:
    """R = α·R_comp + (1 − α)·R_corr (Eq. 8)."""
    return alpha * completeness + (1 - alpha) * correctness


def form(caption: Completion) -> float:
    """The share of a caption's sentences, of at least two, that are prose and new. A cut-off halves it.

    A new sentence makes a new claim, in new words. A policy that learns to reuse its words loops when decoded greedily.
    """
    sentences = sentences_as_written(caption.text)
    prose, said, worded = 0, set[str](), set[tuple[str, ...]]()
    for sentence in sentences:
        claims = {gist(claim) for claim in split_claims(sentence)}
        words = gist(sentence).split()
        runs = {tuple(words[i : i + 4]) for i in range(len(words) - 3)}
        is_new = claims - said and not runs & worded
        if is_new and is_finished(sentence) and 7 <= len(sentence.split()) <= 35 and sentence.count(",") < 4:
            prose += 1
        said |= claims
        worded |= runs
    return prose / max(2, len(sentences)) * (0.5 if caption.truncated else 1)


# A new reward goes here: a function of a caption, which has its `text` and its `picture`, and its name in this table.
# It is then measured and logged in every run, and counts once `--weights NAME WEIGHT` gives it a weight.
EXTRA_TERMS: dict[str, Callable[[Completion], float]] = {"form": form}

# The same, for a term that needs many captions at once: a model that scores a batch, or a comparison within a group.
# It is a function of all this rank's groups, and gives `[B][G]` values. Greedy validation has groups of one caption.
BATCH_TERMS: dict[str, Callable[[list[Group]], list[list[float]]]] = {}


def _extra_terms(groups: list[Group]) -> dict[str, list[list[float]]]:
    """The `[B][G]` values of each term of both tables."""
    values = {name: term(groups) for name, term in BATCH_TERMS.items() if groups}
    for name, term in EXTRA_TERMS.items():
        values[name] = [[term(caption) for caption in group.captions] for group in groups]
    sizes = [len(group.captions) for group in groups]
    for name, rows in values.items():
        with suppress(TypeError):  # it has no rows
            if [len(row) for row in rows] == sizes:
                continue
        raise UserError(f"The reward's term '{name}' must give a list for each group, with a number for each caption")
    return values


def check_terms(weights: dict[str, float]) -> None:
    """Refuse a term whose name is taken, and a weight that belongs to no term."""
    names = [*EXTRA_TERMS, *BATCH_TERMS]
    for name in names:
        if is_logged_figure(name) or names.count(name) > 1:
            raise UserError(f"rewards.py: the logs have a figure called '{name}', so give this term another name")
    for name, weight in weights.items():
        if name in ("completeness", "correctness"):
            raise UserError(f"--weights {name}: the weights of completeness and correctness are set by --alpha")
        if name not in names:
            raise UserError(f"--weights {name}: rewards.py has {', '.join(names) or 'no extra term'}")
        if not math.isfinite(weight):
            raise UserError(f"--weights {name} must be a finite number, not {weight}")


def draw_sub_captions(caption: str, limit: int, seed: int, unit: Unit = "sentences") -> list[str]:
    """At most `limit` sub-captions, or all for 0. Judging the first few would leave the rest free to invent."""
    sub_captions = _SPLIT[unit](caption)
    if not 0 < limit < len(sub_captions):
        return sub_captions
    drawn = random_stream(seed).choice(len(sub_captions), limit, replace=False)
    return [sub_captions[i] for i in sorted(drawn)]


def _judged_text(caption: Completion, unit: Unit) -> str:
    """Half a sentence makes no claim. Neither judge reads it, or it would be a place to invent for free."""
    return without_unfinished(caption.text) if caption.truncated and unit != "sentences" else caption.text


def score_groups(
    groups: list[Group],
    judges: Judges,
    alpha: float,
    max_sub_captions: int,
    weights: dict[str, float],
    unit: Unit,
    error_cost: float | None,
) -> list[list[Score]]:
    """A score for each caption of each group, `[B][G]`. `Settings.reward_rules` holds a run's arguments."""
    # Both are keyed by (g, c): caption c of group g.
    answers = answer_queries(groups, judges.completeness, unit) if judges.completeness else {}
    ratings = _rate_sub_captions(groups, judges.correctness, max_sub_captions, unit) if judges.correctness else {}
    extra = _extra_terms(groups)

    scores: list[list[Score]] = []
    for g, group in enumerate(groups):
        scores.append([])
        for c, caption in enumerate(group.captions):
            own_answers, own_ratings = answers.get((g, c), []), ratings.get((g, c), {})
            completeness = mean_score(own_answers)
            correctness = after_errors(own_ratings, error_cost) if error_cost else mean_score([*own_ratings.values()])
            reward = mix(completeness, correctness, alpha)

            terms = {"completeness": completeness, "correctness": correctness}
            for name, values in extra.items():
                terms[name] = _finite(values[g][c], f"The reward's term '{name}'", caption.text)
            for name, weight in weights.items():
                reward += weight * terms[name]

            score = Score(
                reward=reward,
                completeness=completeness if judges.completeness else None,
                correctness=correctness if judges.correctness else None,
                answers=own_answers,
                ratings=own_ratings,
                terms=terms,
                queries_asked=len(own_answers) if _judged_text(caption, unit) else 0,
            )
            scores[g].append(score)
    return scores


def answer_queries(groups: list[Group], judge: CompletenessJudge, unit: Unit) -> dict[tuple[int, int], list[Verdict]]:
    """Put each group's queries to each of its captions, all in one call of the judge."""
    answers = defaultdict(list)
    asked, owners = [], []
    for g, group in enumerate(groups):
        for c, caption in enumerate(group.captions):
            text = _judged_text(caption, unit)
            for query in group.queries:
                if text:
                    asked.append((text, query))
                    owners.append((g, c))
                else:  # an empty caption earns nothing, not even what the judge could guess
                    answers[g, c].append(Verdict(0.0))
    for owner, (text, _), verdict in zip(owners, asked, judge.answer(asked), strict=True):
        answers[owner].append(_checked(verdict, "completeness", judge, text))
    return answers


def _rate_sub_captions(
    groups: list[Group], judge: CorrectnessJudge, limit: int, unit: Unit
) -> dict[tuple[int, int], dict[str, Verdict]]:
    """Check some of each caption's sub-captions against its image, all in one call of the judge."""
    asked, owners = [], []
    for g, group in enumerate(groups):
        for c, caption in enumerate(group.captions):
            for sub_caption in draw_sub_captions(_judged_text(caption, unit), limit, group.seed, unit):
                asked.append((group.item.picture, sub_caption))
                owners.append((g, c))
    ratings: dict[tuple[int, int], dict[str, Verdict]] = defaultdict(dict)
    for owner, (_, sub_caption), verdict in zip(owners, asked, judge.rate(asked), strict=True):
        ratings[owner][sub_caption] = _checked(verdict, "correctness", judge, sub_caption)
    return ratings


def _checked(verdict: Verdict, role: str, judge: object, text: str) -> Verdict:
    if verdict is not UNSCORED:
        _finite(getattr(verdict, "score", None), f"The {role} judge, {type(judge).__name__},", text)
    return verdict


def _finite(value: Any, source: str, text: str) -> float:
    """One NaN would spoil its group's advantages, then a whole update, and stay in the sampler for good."""
    with suppress(TypeError, ValueError):
        if math.isfinite(value):
            return float(value)
    raise UserError(f"{source} gave {value!r} for {text[:200]!r}. It must give a finite number for every caption")


def shuffle_scores(group: Group, scores: list[Score]) -> list[Score]:
    """The group's scores in a random order. Updates keep their size and lose their meaning, which makes a control."""
    return [scores[i] for i in random_stream(group.seed, "shuffle").permutation(len(scores))]


def as_groups(captions: Iterable[tuple[LoadedExample, Completion]], seed: int) -> list[Group]:
    """For `grpo.load_reward`: neighbours with the same image and queries are a group, which faces all its queries."""
    groups: list[Group] = []
    for item, caption in captions:
        queries = list(item.example.queries)
        if not (groups and groups[-1].item.picture is item.picture and groups[-1].queries == queries):
            groups.append(Group(item, [], list(range(len(queries))), derive_seed(seed, caption.text)))
        groups[-1].captions.append(caption)
    return groups


def group_record(group: Group, scores: list[Score]) -> dict[str, Any]:
    """A judged group as plain data, for the logs alone: a line of rollouts.jsonl."""
    queries = []
    if any(score.queries_asked for score in scores):
        for index, query in zip(group.query_ids, group.queries, strict=True):
            queries.append({"index": index, "question": query.question, "answer": query.options[query.answer]})
    captions = []
    for caption, score in zip(group.captions, scores, strict=True):
        captions.append(
            {
                "text": caption.text,
                "length": len(caption.tokens),
                "truncated": caption.truncated,
                "reward": score.reward,
                "completeness": score.completeness,
                "correctness": score.correctness,
                "terms": score.terms,
                "answers": [verdict.score for verdict in score.answers] if queries else [],
                "queries_asked": score.queries_asked,
                "sub_captions": [{"text": text, "score": verdict.score} for text, verdict in score.ratings.items()],
                "cut": any(verdict.cut for verdict in [*score.answers, *score.ratings.values()]),
            }
        )
    return {
        "example": group.item.index,
        "position": group.item.position,
        "image": group.item.example.name,
        "path": str(group.item.example.image),
        "queries": queries,
        "captions": captions,
    }
