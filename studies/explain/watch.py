"""Run `Trainer.step` as it is, and keep what passes through the judges, `update` and `grpo_loss`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

import grpo
import judges
from rewards import Group, check_terms
from runtime.cluster import Cluster
from runtime.cluster.loader import Schedule
from runtime.data.splits import load_splits
from runtime.engine import Completion
from runtime.engine.models import Prompt
from runtime.errors import UserError
from runtime.progress import waiting
from runtime.run import Run


@dataclass(frozen=True)
class Question:
    """One prompt that a judge read."""

    prompt: Prompt
    options: Sequence[str]
    probabilities: list[float]  # none, if it never fitted the judge's context
    cut: bool


@dataclass(frozen=True)
class Tokens:
    """One caption as the loss saw it. Each tensor is `[tokens]`."""

    texts: list[str]
    old_logp: Tensor
    logp: Tensor
    kl: Tensor
    clipped: Tensor
    advantage: float
    weight: float
    loss: Tensor  # each token's part of the update's loss
    logp_after: Tensor


@dataclass(frozen=True)
class Step:
    """The group of the second update. The first has moved the policy by then, so its ratios aren't 1."""

    group: Group
    answers: list[Question]  # to the completeness judge, caption by caption
    ratings: list[Question]  # to the correctness judge
    tokens: list[Tokens]  # [G]
    loss: float
    contributions: np.ndarray  # [Q], before the step
    contributions_after: np.ndarray


def watch_step(s: grpo.Settings) -> Step:
    check_terms(s.weights)
    cluster, examples = Cluster(), load_splits(s, s.out / "images")[0].examples
    if len(examples) < 2:
        raise UserError(f"{s.data} has one image, and two updates need two")
    with waiting("Loading the models"):
        trainer = grpo.Trainer(s, Run(s, cluster), examples, *grpo.load_models(s, cluster))
    batch = Schedule(len(examples), 2, s.seed).batch(1)
    items = next(trainer.loader.stream(examples, [batch], trainer.models.image_engines))
    contributions = trainer.sampler.contributions_of(batch[1])
    before, questions, choose = contributions.copy(), list[Question](), judges._choose

    def overhear(engine: Any, prompt: Any, texts: list[str], options: Any) -> Any:
        results = choose(engine, prompt, texts, options)
        for i, (probabilities, cut) in enumerate(results):
            questions.append(Question(prompt(i, texts[i]), options[i], probabilities or [], cut))
        return results

    with (
        waiting("Taking one step"),
        mock.patch.object(judges, "_choose", overhear),
        mock.patch.object(grpo, "update", wraps=grpo.update) as update,
        mock.patch.object(grpo, "grpo_loss", wraps=grpo.grpo_loss) as loss,
    ):
        ends: list[int] = []  # of each update's calls of the loss
        trainer.optimizer.register_step_post_hook(lambda *_: ends.append(loss.call_count))
        trainer.step(items, epoch=0)
    if len(ends) < 2:
        raise UserError("An update was skipped, because its gradient wasn't finite")
    group, calls = update.call_args.args[0][1], [call.args for call in loss.call_args_list[ends[0] :]]
    answers = [each for each in questions if each.prompt.picture is None]
    del answers[: len(answers) - sum(score.queries_asked for score in group.scores)]  # the first image's
    ratings = [each for each in questions if each.prompt.picture is group.item.picture]

    with torch.no_grad(), waiting("Reading the captions again"):
        tokens = [_tokens(calls, trainer, caption) for caption in group.captions]
        total = sum(grpo.grpo_loss(*call)[0].item() for call in calls)
    return Step(group, answers, ratings, tokens, total, before, contributions)


def _tokens(calls: list[Any], trainer: grpo.Trainer, caption: Completion) -> Tokens:
    """Find the caption among the rows of the loss's calls, by the log-probs that the engine gave it."""
    for *inputs, mask, s in calls:
        logp, old_logp, _, engine_logp, _, advantages, weights = inputs
        for row, own in enumerate(mask):
            if engine_logp[row, own].tolist() != torch.tensor(caption.logprobs).tolist():
                continue
            # `mask` picks the tokens that the loss sums, so a mask of one token gives that token's part.
            parts = torch.zeros(len(caption.tokens))
            for t in range(len(parts)):
                only = torch.zeros_like(mask)
                only[row, t] = True
                arguments: Any = *inputs, only, s
                parts[t], figures = grpo.grpo_loss(*arguments)
            texts = [trainer.policy.spec.tokenizer.decode([token]) for token in caption.tokens]
            seen = old_logp, logp.detach(), figures["kl"], figures["clip_fraction"]
            old, new, kl, clipped = (each[row, own].cpu() for each in seen)
            (after,) = grpo.plain_logprobs(trainer.policy, [caption], s.temperature).cpu()
            return Tokens(texts, old, new, kl, clipped, advantages[row].item(), weights[row].item(), parts, after)
    raise RuntimeError(f"The loss never saw {caption.text!r}")
