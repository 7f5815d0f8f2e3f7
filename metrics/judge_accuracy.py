"""The `judges` command: the training judges' verdicts on cases where the truth is known."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from PIL import Image

from metrics.audit import Text, audit
from metrics.benchmarks.references import Reference
from metrics.commands.evaluation import Evaluation
from metrics.commands.settings import ResultSettings, require_gpu_for_papers_models, training_preset
from metrics.items import Item, share
from metrics.metric import Derived, Metric
from metrics.results.intervals import divide
from runtime.chat import ChatSettings
from runtime.chat.asks import Ask, regroup
from runtime.chat.models import ChatModels
from runtime.data import Example
from runtime.data.images import Picture, load_picture
from runtime.data.prompts import read_prompts
from runtime.data.queries import LETTERS, Query
from runtime.errors import UserError
from runtime.seeds import derive_seed
from runtime.settings import Weights

if TYPE_CHECKING:  # they load torch, which a command such as `chair` does without
    from judges import Judges
    from runtime.engine.models import Prompt

_STATED = 'Asked "{question}", anyone who sees this picture would answer: {answer}.'


def _on_pairs(references: Sequence[Reference], judge: "_AskedJudge") -> list[Item]:
    """AUC over all true and false captions, and the share of pairs in the right order, with ties as halves."""
    blank = Image.new("RGB", (1, 1))  # the model's own process reads the file
    texts = [[(Picture(blank, each.path), text) for pair in each.pairs for text in pair[:2]] for each in references]
    verdicts = judge.scores([asked for each in texts for asked in each])
    items = []
    for reference, results in zip(references, regroup(verdicts, texts), strict=True):
        pairs, doubted, outcomes = [], [], defaultdict[str, list[float | None]](list)
        for (true_text, false_text, kind), (true, _), (false, _) in zip(
            reference.pairs, results[::2], results[1::2], strict=True
        ):
            outcome = None if true is None or false is None else (true > false) + (true == false) / 2
            outcomes["pair_accuracy"].append(outcome)
            outcomes[f"pair_accuracy/{kind}"].append(outcome)
            pairs += [] if outcome is None else [(true, false)]
            if outcome is not None and outcome < 1:
                doubted.append(f"{false_text} ({false:.2f}, false) rated no lower than {true_text} ({true:.2f}, true)")
        items.append(_item(reference, outcomes, results, pairs=pairs, doubted=doubted, parts=len(reference.pairs)))
    return items


def _on_queries(references: Sequence[Reference], judge: "_AskedJudge") -> list[Item]:
    """Accuracy with the answer stated and with no caption.

    The right option takes each place in turn, so a favourite letter earns exactly chance. A letter's edge is its score
    with no caption, less the query's mean over all places, which keeps queries with more options from counting against
    later letters. The letter bias is the range of the edges: 0 if places don't matter, 1 for a fixed letter.
    """
    asked = [
        [
            (caption, query.rotated(places))
            for query in reference.questions
            if isinstance(query, Query)
            for caption in (_STATED.format(question=query.question, answer=query.options[query.answer]), "")
            for places in range(len(query.options))
        ]
        for reference in references
    ]
    verdicts = judge.scores([each for group in asked for each in group])
    items = []
    for reference, group, results in zip(references, asked, regroup(verdicts, asked), strict=True):
        outcomes, missed = defaultdict[str, list[float | None]](list), dict[str, None]()
        for (caption, query), (score, _) in zip(group, results, strict=True):
            outcomes["accuracy_stated" if caption else "accuracy_no_caption"].append(score)
            outcomes["chance"] += [1 / len(query.options)] if caption else []
            if caption and score == 0:
                missed[f"{query.question} ({query.options[query.answer]})"] = None
        blind = [(query, score) for (caption, query), (score, _) in zip(group, results, strict=True) if not caption]
        for rotations in regroup(blind, [each.options for each in reference.questions if isinstance(each, Query)]):
            scores = {query.answer: score for query, score in rotations}
            for place, letter in enumerate(LETTERS[: min(4, len(scores))]):  # later letters are too rare to measure
                edge = None if None in scores.values() else scores[place] - sum(scores.values()) / len(scores)
                outcomes[f"letter_edge/{letter}"].append(edge)
        items.append(_item(reference, outcomes, results, missed=list(missed)))
    return items


def auc(true: np.ndarray, false: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """P(a true caption outscores a false one), over all pairings, with ties as halves. `weights` is `[draws, n]`."""
    order = np.argsort(false)
    below = np.pad(weights[:, order].cumsum(axis=1), ((0, 0), (1, 0)))
    beaten = sum(below[:, np.searchsorted(false[order], true, side)] for side in ("left", "right")) / 2
    return divide((weights * beaten).sum(axis=1), weights.sum(axis=1) ** 2)


def _spread(*edges: np.ndarray) -> np.ndarray:
    return np.fmax.reduce(edges) - np.fmin.reduce(edges)


def _item(
    reference: Reference, outcomes: dict[str, list[float | None]], results: list[tuple[Any, str]], **fields: Any
) -> Item:
    ratios = {name: share(values) for name, values in outcomes.items()}
    unparsed = [problem for _, problem in results if problem]
    return Item(reference.dataset, reference.name, ratios, replies=len(results), unparsed=unparsed, **fields)


class _AskedJudge:
    """A training judge, with its own prompts and arithmetic, to which any model serves as the engine."""

    def __init__(self, s: "JudgesSettings", models: ChatModels, model: str, judge_class: Any, **options: Any) -> None:
        require_gpu_for_papers_models(s, model)
        self._models, self._model, self._judge = models, model, judge_class(self, **options)

    def choose(self, prompts: list["Prompt"], candidates: Sequence[Sequence[str]]) -> list[list[float]]:
        asks = []
        for each, choices in zip(prompts, candidates, strict=True):
            image = each.picture.path if each.picture else None
            asks.append(Ask(each.text, image, choices=tuple(choices), reply=each.reply, chat=each.chat))
        self._replies = self._models.ask(self._model, asks, "Judging")
        return [reply.value or [0.0] * len(ask.choices) for ask, reply in zip(asks, self._replies, strict=True)]

    def scores(self, items: list[Any]) -> list[tuple[Any, str]]:
        """Each item's score, or None where its reply couldn't be used, with the reason."""
        verdicts = self._judge.rate(items) if hasattr(self._judge, "rate") else self._judge.answer(items)
        pairs = zip(verdicts, self._replies, strict=True)
        return [(None if reply.problem else verdict.score, reply.problem) for verdict, reply in pairs]

    def rate(self, items: list[Any]) -> list[Any]:
        """As the reward asks a judge."""
        from judges import Verdict  # these load torch
        from rewards import UNSCORED

        return [UNSCORED if problem else Verdict(score) for score, problem in self.scores(items)]

    answer = rate


# Besides the judges, these define the reward.
_REWARD = ("alpha", "soft_completeness", "max_sub_captions", "sub_captions", "judge_threshold", "error_cost", "weights")
_JUDGES = ("completeness_judge", "completeness_style", "correctness_judge", "correctness_style", "max_pixels")


@dataclass(frozen=True, kw_only=True)
class JudgesSettings(ResultSettings, ChatSettings):
    """How far to trust the training judges and reward, on caption pairs, a training file or labelled images."""

    completeness_judge: str = ""  # tried on questions
    completeness_style: Literal["letter", "cloze"] = "letter"
    correctness_judge: str = ""  # tried on pairs of a true and a false caption
    correctness_style: Literal["score", "yesno"] = "score"
    judge_prompts: Path | None = None  # TOML file that replaces any of the prompts in judges.py

    # The rest of the reward, as in grpo.py. It is audited on labelled images.
    alpha: float = 0.05
    soft_completeness: bool = False
    max_sub_captions: int = 5
    sub_captions: Literal["sentences", "claims", "phrases"] = "sentences"
    judge_threshold: float = 0.5
    error_cost: float | None = None
    weights: Weights = dataclasses.field(default_factory=dict, hash=False)

    FROM_TRAINING = (*_JUDGES, *_REWARD)


def _score_captions(s: JudgesSettings, judges: "Judges", cases: list[tuple[Example, list[Text]]]) -> list[Any]:
    """By training's own `score_groups`, with all queries asked."""
    from rewards import Group, check_terms, score_groups  # these load torch
    from runtime.cluster.loader import LoadedExample
    from runtime.engine import Completion

    rules = dataclasses.replace(training_preset(s.preset), **{name: getattr(s, name) for name in _REWARD}).reward_rules
    check_terms(s.weights)
    groups = []
    for i, (example, texts) in enumerate(cases):
        picture = load_picture(example.image, s.max_pixels)  # an extra term may look at it
        captions = [Completion(picture, [], [], each.text, [], each.truncated) for each in texts]
        item, all_queries = LoadedExample(i, i, example, picture), list(range(len(example.queries)))
        groups.append(Group(item, captions, all_queries, derive_seed(example.image.name)))
    return score_groups(groups, judges, **rules)


def _run(s: JudgesSettings, run: Evaluation) -> None:
    from judges import PROMPTS, Judges, ModelCompletenessJudge, ModelCorrectnessJudge  # it loads torch

    prompts, items, used = read_prompts(s.judge_prompts, PROMPTS), [], []
    asked = functools.partial(_AskedJudge, s, run.models, prompts=prompts)
    reader = functools.partial(asked, s.completeness_judge, ModelCompletenessJudge, style=s.completeness_style)
    viewer = functools.partial(asked, s.correctness_judge, ModelCorrectnessJudge, style=s.correctness_style)
    if paired := [each for each in run.references if each.pairs]:
        items += _on_pairs(run.readable(paired), viewer())
        used += ["correctness_judge", "correctness_style", "max_pixels"]
    for each in run.references:  # a training judge knows the right option by its place alone
        kept = [q for q in each.questions if not isinstance(q, Query) or q.options.count(q.options[q.answer]) == 1]
        run.left_out["questions whose right option is listed twice"] += len(each.questions) - len(kept)
        each.questions = [q for q in kept if not (isinstance(q, Query) and q.depends_on_order())]
        run.left_out["questions whose options can't change places"] += len(kept) - len(each.questions)
    if queried := [each for each in run.references if any(isinstance(query, Query) for query in each.questions)]:
        items += _on_queries(queried, reader())
        used += ["completeness_judge", "completeness_style"]
    if labelled := [each for each in run.references if each.objects]:
        judges = Judges(reader(soft=s.soft_completeness), viewer(threshold=s.judge_threshold))
        items += audit(run.readable(labelled), functools.partial(_score_captions, s, judges))
        used += [*_JUDGES, *_REWARD]
    if not items:
        raise UserError('--data has no multiple-choice queries, object labels, or rows of "image", "true" and "false"')
    # Older results record no start of a reply, and stay comparable as long as it is the usual one.
    prompts = {name: text for name, text in prompts.items() if not (name.endswith("_reply") and text == PROMPTS[name])}
    run.finish(items, prompts, **{name: getattr(s, name) for name in used})


_DERIVED = {
    "auc": Derived(("pair_accuracy",), auc, counted_by="pair_accuracy", from_pairs=True),
    "letter_bias": Derived(("letter_edge/*",), _spread, counted_by="accuracy_no_caption"),
}
JUDGES = Metric("judges", JudgesSettings, _run, reads_questions=True, derived=_DERIVED, revision=1)
