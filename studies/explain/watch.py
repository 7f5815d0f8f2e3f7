"""Run `Trainer.step` as it is, and keep what passes through `update` and `grpo_loss`."""

from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

import grpo
from rewards import Group, check_terms
from runtime.cluster import Cluster
from runtime.cluster.loader import Schedule
from runtime.data.splits import load_splits
from runtime.errors import UserError
from runtime.progress import waiting
from runtime.run import Run


@dataclass(frozen=True)
class Tokens:
    """One caption as the loss saw it. Each tensor is `[tokens]`."""

    texts: list[str]
    old_logp: Tensor
    logp: Tensor
    kl: Tensor
    weight: float
    loss: Tensor  # each token's part of the update's loss
    logp_after: Tensor


@dataclass(frozen=True)
class Step:
    """The group of the second update. The first has moved the policy by then, so its ratios aren't 1."""

    group: Group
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
    before = contributions.copy()

    with (
        waiting("Taking one step"),
        mock.patch.object(grpo, "update", wraps=grpo.update) as update,
        mock.patch.object(grpo, "grpo_loss", wraps=grpo.grpo_loss) as loss,
    ):
        ends: list[int] = []  # of each update's calls of the loss
        trainer.optimizer.register_step_post_hook(lambda *_: ends.append(loss.call_count))
        trainer.step(items, epoch=0)
    if len(ends) < 2:
        raise UserError("An update was skipped, because its gradient wasn't finite")
    group, calls = update.call_args.args[0][1], [call.args for call in loss.call_args_list[ends[0] :]]

    with torch.no_grad(), waiting("Reading the captions again"):
        after = grpo.plain_logprobs(trainer.policy, group.captions, s.temperature)  # [G, T]
        tokens = [_tokens(calls, trainer, group, c, after[c]) for c in range(len(group.captions))]
        return Step(group, tokens, sum(grpo.grpo_loss(*call)[0].item() for call in calls), before, contributions)


def _tokens(calls: list[Any], trainer: grpo.Trainer, group: Group, c: int, after: Tensor) -> Tokens:
    """Find caption `c` among the rows of the loss's calls, by the log-probs that the engine gave it."""
    caption = group.captions[c]
    length = len(caption.tokens)
    for call in calls:
        logp, old_logp, ref, engine_logp, entropy, advantages, weights, mask, s = call
        for row in range(len(logp)):
            if engine_logp[row, mask[row]].tolist() != torch.tensor(caption.logprobs).tolist():
                continue
            # `mask` picks the tokens that the loss sums, so a mask of one token gives that token's part.
            parts = torch.zeros(length)
            for t in range(length):
                only = torch.zeros_like(mask)
                only[row, t] = True
                parts[t], figures = grpo.grpo_loss(
                    logp, old_logp, ref, engine_logp, entropy, advantages, weights, only, s
                )
            texts = [trainer.policy.spec.tokenizer.decode([token]) for token in caption.tokens]
            old, new, kl = (each[row, :length].cpu() for each in (old_logp, logp, figures["kl"]))
            return Tokens(texts, old, new, kl, weights[row].item(), parts, after[:length].cpu())
    raise RuntimeError(f"The loss never saw caption {c + 1}")
