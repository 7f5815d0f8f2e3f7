"""Train a captioner with dual-reward GRPO (CCCaption, Tang et al., CVPR 2026).

One step, which is `Trainer.step`:

    1. For each of a batch of images, draw about k of its multiple-choice queries.            sampler.py
    2. Sample a group of G captions for each image from the policy π.
    3. Reward each caption for what one frozen judge can answer from it, and for how much     rewards.py, judges.py
       of it another finds true: R = α·completeness + (1 − α)·correctness.
    4. Compare each caption with its own group: A = (R − mean) / std. There is no critic.
    5. Take a few optimizer steps, called updates. Each maximises, for every token of its captions,
       min(ρ·A, clip(ρ, 1 − ε, 1 + ε)·A) − β·KL(π ‖ π_ref), where ρ = π / π_old.
       π_old is the policy before this step's first update, and π_ref is the policy before any training.
       The KL term's value estimates KL(π ‖ π_ref). Its expected gradient is that of KL(π_ref ‖ π), as in standard GRPO.
    6. Hand the new weights to the engine, the fast copy of π that samples: vLLM on a GPU.
    7. Raise the sampling weight, or contribution, of each query on which a group's captions disagreed.

A rank is one process, usually with one GPU. Every rank runs this file, on its own share of the images, and
accelerate's FSDP shards π over the ranks (see "The node", below). A call marked `collective` is one that all ranks
must make, in the same order, even a rank that has no image. The shapes are:

    B  images on this rank      G  captions of an image     N  = B·G captions     n  captions in one forward pass
    P  tokens of the prompt     T  of the longest caption   V  tokens in the vocabulary

We depart from the paper in one place: an image's queries have chances that sum to k, where its supplement has them sum
to 1. It doesn't give its batch sizes, ε, β or sampling settings, nor how a caption is split into the sub-captions that
are judged for correctness, so those are ours. docs/method.md lists every choice, and where the `small` preset differs.
"""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import runtime  # noqa: F401  # first, so that a scheduler's SIGUSR1 is heeded while torch loads

# isort: split
import torch
from accelerate import FullyShardedDataParallelPlugin
from torch import Tensor

from judges import PROMPTS, Judges, ModelCompletenessJudge, ModelCorrectnessJudge
from rewards import Group, Score, Unit, as_groups, check_terms, group_record, score_groups, shuffle_scores
from runtime.cluster import Cluster
from runtime.cluster.launch import is_first_process, launch
from runtime.cluster.loader import LoadedExample, Loader, Schedule
from runtime.cluster.placement import Models, check_node, compute_dtype, plan_cards, plan_engines, transformers_engine
from runtime.cluster.policy import Policy, gathered
from runtime.data import Dataset, Example
from runtime.data.prompts import read_prompts
from runtime.data.splits import load_splits
from runtime.engine import Completion, Engine
from runtime.engine.cpu import has_bf16
from runtime.engine.models import Prompt
from runtime.engine.packing import Batch, pad_with_zeros
from runtime.engine.vllm_engine import VllmEngine
from runtime.errors import user_errors
from runtime.gpus import choose_engine, count_ranks
from runtime.migrations import takes_splits
from runtime.progress import progress, waiting
from runtime.run import Run
from runtime.run.alarms import Alarms, together, warn_if_nothing_clips
from runtime.run.config import read_command_line, resumed_settings
from runtime.run.figures import UpdateLog, greedy_figures, note_advantages, summarise, timed
from runtime.run.packing_check import check_packing
from runtime.run.probe import probe, report_probe
from runtime.run.record import begun_config, resume_hint
from runtime.run.scoring import judge_engines, load_captioned_images
from runtime.seeds import derive_seed
from runtime.settings import RunSettings, Weights
from sampler import QuerySampler, initial_contributions, query_outcomes, tries_on_captions, tries_on_images

# ---- The equations ----

_MAX_LOG_RATIO = 20.0  # keeps exp finite; a token beyond it gets no gradient from that term


def token_logprobs(logits: Tensor, tokens: Tensor, temperature: float = 1.0) -> Tensor:
    """log softmax(logits / temperature) at each token. `[..., V]` and `[...]`, already aligned, to `[...]`."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    logits = logits if temperature == 1 else logits / temperature  # a copy of the logits isn't free
    return logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


def token_entropy(logits: Tensor, temperature: float = 1.0) -> Tensor:
    """−Σ p·log p over the vocabulary. `[..., V]` to `[...]`."""
    logp = (logits.float() / temperature).log_softmax(-1).clamp(min=-1e4)  # placeholders have −∞, and 0·∞ is NaN
    return -(logp.exp() * logp).sum(-1)


def group_advantages(rewards: Tensor, divide_by_std: bool = True) -> Tensor:
    """A = (R − mean) / std within each group, with the sample std. `[..., G]` to the same shape."""
    # The mean of equal floats can be off by one bit, which the division would blow up. Equal floats subtract to 0.
    shifted = rewards - rewards[..., :1]
    centred = shifted - shifted.mean(-1, keepdim=True)
    std = (centred.square().sum(-1, keepdim=True) / max(1, rewards.shape[-1] - 1)).sqrt()
    return centred / std.clamp(min=1e-6) if divide_by_std else centred


def decoupled_advantages(scores: list[Score], weights: dict[str, float], divide_by_std: bool = True) -> Tensor:
    """GDPO's A = Σ weight·(term − mean) / std, so that the term that varies most doesn't drown the rest. `[G]`."""
    advantages = torch.zeros(len(scores))
    for name, weight in weights.items():
        term = torch.tensor([score.terms[name] for score in scores])  # [G]
        advantages += weight * group_advantages(term, divide_by_std)
    return advantages


def clipped_surrogate(
    logp: Tensor, old_logp: Tensor, advantages: Tensor, epsilon: float, epsilon_high: float | None = None
) -> Tensor:
    """min(ρ·A, clip(ρ, 1 − ε, 1 + ε)·A) with ρ = π / π_old, for each token. This is to be maximised."""
    ratio = (logp - old_logp).clamp(max=_MAX_LOG_RATIO).exp()
    clipped = ratio.clamp(1 - epsilon, 1 + (epsilon if epsilon_high is None else epsilon_high))
    return torch.minimum(ratio * advantages, clipped * advantages)


def kl_estimate(logp: Tensor, ref_logp: Tensor) -> Tensor:
    """exp(d) − d − 1 with d = log π_ref − log π, for each token. Its mean under π is KL(π ‖ π_ref)."""
    d = (ref_logp - logp).clamp(max=_MAX_LOG_RATIO)
    return d.expm1() - d


def importance_weights(old_logp: Tensor, engine_logp: Tensor, cap: float) -> Tensor:
    """min(π_old / π_engine, cap) for each token: the engine samples from slightly other numbers than the trainer's."""
    return (old_logp - engine_logp).exp().clamp(max=cap)


def loss_weights(lengths: Tensor, all_lengths: list[int], norm: str, max_new_tokens: int) -> Tensor:
    """What each token of a caption weighs in the loss. `[n]` lengths of captions to `[n]` weights.

    `all_lengths` are those of all the update's captions, on all ranks. So the weights hold the whole division of the
    mean, and the losses of all forward passes and all ranks only need adding up.
    """
    if norm == "caption":  # the paper: the mean over a caption's tokens, and then the mean over captions
        return 1 / (lengths * len(all_lengths))
    if norm == "token":  # DAPO: the mean over all tokens
        return torch.ones_like(lengths) / sum(all_lengths)
    return torch.ones_like(lengths) / (max_new_tokens * len(all_lengths))  # Dr. GRPO: the most tokens there could be


# ---- From tokens to log-probs ----


def token_mask(captions: list[Completion], device: torch.device) -> Tensor:
    """`[captions, T]`: true for every token that the policy sampled, and false for padding.

    `caption.tokens` ends with the end token, so stopping is trained like any other choice. A caption that was cut off
    at `max_new_tokens` has none, and is trained as it stands. The prompt and the image have no column here.
    """
    return pad_with_zeros([[True] * len(caption.tokens) for caption in captions], torch.bool, device)


def logprobs_and_entropy(logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    """All that the loss sees of the logits, `[..., 2]`. Either forward pass can `read` this, and gives `[n, T, 2]`."""
    logp = token_logprobs(logits, tokens, temperature)
    entropy = token_entropy(logits.detach(), temperature)  # it is only logged, so it needs no gradient
    return torch.stack([logp, entropy], dim=-1)


def plain_logprobs(
    policy: Policy, captions: list[Completion], temperature: float = 1.0, read: Callable[..., Tensor] = token_logprobs
) -> Tensor:
    """log π(token | image, prompt, earlier tokens) for one image's captions. `[G, T]`, with 0 for padding.

    Qwen-VL, SmolVLM and LLaVA train through a packed pass by default, which is checked against this one.
    """
    device = policy.cluster.device
    prompt = torch.tensor([caption.context for caption in captions], device=device)  # [G, P], with the image's tokens
    tokens = pad_with_zeros([caption.tokens for caption in captions], torch.long, device)  # [G, T]
    mask = token_mask(captions, device)  # [G, T]

    input_ids = torch.cat([prompt, tokens], dim=1)  # [G, P + T]
    attention_mask = torch.cat([torch.ones_like(prompt), mask.long()], dim=1)  # [G, P + T]
    logits = policy.logits(input_ids, attention_mask, captions[0].picture)  # [G, P + T, V]

    # The shift by one: the logits at place i predict the token at place i + 1. So those at the prompt's last place,
    # P − 1, predict the caption's first token, and those at the very last place predict nothing that we have.
    logits = logits[:, prompt.shape[1] - 1 : -1]  # [G, T, V]
    logp = read(logits, tokens, temperature)  # [G, T]
    logp[~mask] = 0
    return logp


def batch_logprobs(
    policy: Policy, batch: Batch, mask: Tensor, temperature: float = 1.0, read: Callable[..., Tensor] = token_logprobs
) -> Tensor:
    """What training calls. The result is `[n, T]` like `mask`, with a row for each caption in `batch.members`."""
    if not policy.spec.packs:  # with --no-packing, or for a model that can't be packed
        logp = plain_logprobs(policy, batch.captions, temperature, read)  # as wide as the longest of these captions
        padded = logp.new_zeros(mask.shape + logp.shape[2:])
        padded[:, : logp.shape[1]] = logp
        return padded

    # Packing gives the same numbers faster, as it reads an image and its prompt once and not G times. A run checks that
    # at its start. It makes the same shift, and gives the first member's tokens, then the second's, with no padding.
    logp = policy.packed(batch, functools.partial(read, temperature=temperature))  # [tokens]
    padded = logp.new_zeros(mask.shape + logp.shape[1:])
    padded[mask] = logp
    return padded


# ---- The loss ----


def grpo_loss(
    logp: Tensor,  # [n, T] log π, which carries the gradient
    old_logp: Tensor,  # [n, T] log π_old
    ref_logp: Tensor | None,  # [n, T] log π_ref, or None when β = 0
    engine_logp: Tensor,  # [n, T] as the engine reported them while it sampled
    entropy: Tensor,  # [n, T] of π at each token
    advantages: Tensor,  # [n]
    weights: Tensor,  # [n] from `loss_weights`
    mask: Tensor,  # [n, T]
    s: Settings,
) -> tuple[Tensor, dict[str, Tensor]]:
    """These captions' part of the update's loss, and `[n, T]` figures for the log. A new loss goes here.

    A row is always one whole caption, so `(logp * mask).sum(-1, keepdim=True)` is its log-prob as a sequence. Leave
    such a value as `[n, 1]`: the last sum then counts it once for each of its tokens, which is what `weights` expects.
    docs/ablations.md has examples.
    """
    advantages, weights = advantages[:, None], weights[:, None]  # [n, 1]: all tokens of a caption share them
    surrogate = clipped_surrogate(logp, old_logp, advantages, s.epsilon, s.epsilon_high)  # [n, T]
    clipped = surrogate < (logp - old_logp).exp() * advantages  # for the log alone
    if s.importance_cap:
        surrogate = surrogate * importance_weights(old_logp, engine_logp, s.importance_cap)
    kl = torch.zeros_like(logp) if ref_logp is None else kl_estimate(logp, ref_logp)  # [n, T]
    loss = (weights * mask * (s.beta * kl - surrogate)).sum()  # the optimizer minimises, hence the minus
    gap = (old_logp - engine_logp).abs()
    return loss, {"kl": kl, "entropy": entropy, "clip_fraction": clipped, "logprob_gap": gap}


# ---- The update ----


def _split_into_updates(groups: list[Group], images_per_update: int, cluster: Cluster) -> list[list[int]]:
    """For each of a step's updates, the rows of this rank's N captions that it trains on. Each is used once.

    A group goes by its image's position among all ranks' images, from 0, so a rank may have no row for an update.
    """
    update_of_row = []
    for group in groups:
        update_of_row += [group.item.position // images_per_update] * len(group.captions)
    updates = []
    for number in sorted(set(cluster.gather(update_of_row))):  # collective: `gather` joins all ranks' lists
        updates.append([row for row, own in enumerate(update_of_row) if own == number])
    return updates


def update(
    groups: list[Group], advantages: Tensor, models: Models, optimizer: torch.optim.Optimizer, s: Settings
) -> dict[str, Any]:
    """Take one step's updates, from this rank's groups and their `[B, G]` advantages. Returns figures for the log."""
    policy, reference, cluster = models.policy, models.reference, models.policy.cluster
    captions = [caption for group in groups for caption in group.captions]  # N rows
    mask = token_mask(captions, cluster.device)  # [N, T]
    lengths = mask.sum(dim=1)  # [N]
    advantages = advantages.flatten().to(cluster.device)  # [N]
    engine_logp = pad_with_zeros([caption.logprobs for caption in captions], torch.float32, cluster.device)  # [N, T]
    updates = _split_into_updates(groups, s.images_per_update, cluster)

    # A micro-batch is as many captions as fit in one pass. Every pass is a collective, as FSDP gathers each layer's
    # weights. So is `micro_batches`, which evens out the ranks' numbers with dummy passes that have no `members`.

    # Before any weight moves, record π_ref from the reference that `load_models` made, and π_old from the policy
    # itself. The first update needs no pass for π_old, as it can reuse its own `logp`.
    old_logp, ref_logp = torch.zeros_like(engine_logp), torch.zeros_like(engine_logp)  # [N, T]
    with torch.no_grad():
        for number, update_rows in enumerate(updates):
            for batch in policy.micro_batches(captions, s.micro_batch_tokens, update_rows):
                rows = batch.members
                if reference:
                    ref_logp[rows] = batch_logprobs(reference, batch, mask[rows], s.temperature)
                if number > 0:
                    old_logp[rows] = batch_logprobs(policy, batch, mask[rows], s.temperature)

    log = UpdateLog(with_kl=reference is not None)
    for number, update_rows in enumerate(updates):
        all_lengths = cluster.gather(lengths[update_rows].tolist())  # collective: all ranks' captions of this update
        for batch in policy.micro_batches(captions, s.micro_batch_tokens, update_rows):
            rows = batch.members  # n of the N
            logp, entropy = batch_logprobs(policy, batch, mask[rows], s.temperature, logprobs_and_entropy).unbind(-1)
            if number == 0:  # π hasn't moved yet, so ρ is exactly 1 and nothing clips. ρ still has logp's gradient.
                old_logp[rows] = logp.detach()
            weights = loss_weights(lengths[rows], all_lengths, s.loss_norm, s.max_new_tokens)  # [n]
            ref = ref_logp[rows] if reference else None
            loss, figures = grpo_loss(
                logp, old_logp[rows], ref, engine_logp[rows], entropy, advantages[rows], weights, mask[rows], s
            )
            # Collective: the backward pass sums the ranks' gradients and divides by their number, `cluster.size`.
            # `weights` has done all the dividing that we want, so this factor cancels FSDP's.
            (loss * cluster.size).backward()
            log.add(loss, figures, mask[rows])

        # Collective: the norm is over all ranks' shards, so they skip a bad update together.
        grad_norm = gathered(torch.nn.utils.clip_grad_norm_(policy.trained_parameters().values(), s.max_grad_norm))
        if grad_norm.isfinite():
            optimizer.step()
        optimizer.zero_grad()
        log.grad_norms.append(grad_norm.item())
    return log.summary(cluster)  # collective


# ---- The step and the loop ----


class Trainer:
    """One rank's models, data and query sampler."""

    def __init__(self, s: Settings, run: Run, examples: list[Example], models: Models, judges: Judges) -> None:
        self.s, self.run, self.cluster, self.examples = s, run, run.cluster, examples
        self.models, self.judges = models, judges
        # A judge model that was loaded only for validation isn't asked in training.
        idle = models.engines.keys() - {"policy", *s.rewarding_judges}
        self.training_judges = dataclasses.replace(judges, **dict.fromkeys(idle))
        self.policy, self.engine = models.policy, models.engines["policy"]
        self.loader = Loader(self.cluster, s.max_pixels, s.images_per_step)  # each rank gets every batch, maybe empty
        parameters = self.policy.trained_parameters().values()
        self.optimizer = torch.optim.AdamW(parameters, s.lr, weight_decay=s.weight_decay, fused=True)
        query_counts = [len(example.queries) for example in examples]
        self.sampler = QuerySampler(query_counts, s.queries_per_image, s.variance_weight, s.seed)
        self.alarms = Alarms(s.force)

    def step(self, items: list[LoadedExample], epoch: int) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """One step of GRPO on this rank's B images. Returns the figures and the judged groups, for the logs."""
        s, seconds = self.s, dict[str, float]()

        # 1. Draw each image's queries. All its captions will face the same ones.
        queries = [self.sampler.draw(item.index, epoch) for item in items]  # [B][about k]

        # 2. Sample G captions of each image.
        with timed(seconds, "rollout"):
            groups = self.rollout(items, s.group_size, f"epoch {epoch}", queries)  # [B]

        # 3. Judge each caption.
        with timed(seconds, "judge"):
            scores, records = self.judge(groups, self.training_judges)  # [B][G]

        # 4. Turn the rewards into advantages, within each group.
        advantages = torch.zeros(len(groups), s.group_size)  # [B, G]
        for i, group in enumerate(groups):
            # As a control, the advantages can come from shuffled scores. The sampler and the logs keep the true ones.
            dealt = shuffle_scores(group, scores[i]) if s.shuffle_rewards else scores[i]
            if s.normalise_terms:
                advantages[i] = decoupled_advantages(dealt, s.term_weights, s.divide_by_std)
            else:
                advantages[i] = group_advantages(torch.tensor([score.reward for score in dealt]), s.divide_by_std)
            group.scores, group.advantages = scores[i], advantages[i]

        # 5. Update the policy.
        with timed(seconds, "update"):
            figures = update(groups, advantages, self.models, self.optimizer, s)
        self.alarms.check(figures)

        # 6. Copy its weights to the engine, so that the next step samples from the new policy.
        with timed(seconds, "sync"):
            sync_weights(self.policy, self.engine)

        # 7. Reweigh the queries. Every rank keeps the whole sampler, so it learns from all ranks' groups.
        if s.weighs_queries:
            mine = [(group.item.index, group.query_ids, query_outcomes(group.scores)) for group in groups]
            for example, query_ids, outcomes in self.cluster.gather(mine):  # collective
                self.sampler.update(example, query_ids, outcomes)  # [G, queries]

        # The rest is for the logs, and nothing else. It is a collective too.
        note_advantages(records, self.cluster.gather([(each.item.position, each.advantages) for each in groups]))
        return self._summary(records) | figures | self.sampler.spread() | {"seconds": seconds}, records

    def rollout(
        self, items: list[LoadedExample], n: int, occasion: str, queries: Sequence[list[int]] = (), greedy: bool = False
    ) -> list[Group]:
        """Sample `n` captions for each image, to face the given queries or else all of them."""
        temperature = 0.0 if greedy else self.s.temperature
        seeds = [derive_seed(self.s.seed, occasion, item.index) for item in items]
        prompts = [Prompt(self.s.prompt, item.picture) for item in items]
        with together(self.cluster):  # collective: if one rank's engine fails, all ranks stop
            captions = self.engine.generate(prompts, seeds, n, self.s.max_new_tokens, temperature)  # [B][n]
        groups = []
        for i, item in enumerate(items):
            query_ids = queries[i] if queries else list(range(len(item.example.queries)))
            groups.append(Group(item, captions[i], query_ids, seeds[i]))
        return groups

    def judge(
        self, groups: list[Group], judges: Judges | None = None
    ) -> tuple[list[list[Score]], list[dict[str, Any]]]:
        """This rank's scores, and all ranks' groups as the logs hold them."""
        with together(self.cluster):
            scores = score_groups(groups, judges or self.judges, **self.s.reward_rules)
        records = self.cluster.gather(list(map(group_record, groups, scores)))  # collective
        return scores, sorted(records, key=lambda record: record["position"])

    def fit(self, schedule: Schedule, last_step: int, held_out: Dataset | None) -> None:
        """The loop: from the last checkpoint, or else the start, to `last_step`. `run`'s methods are collectives."""
        s, run = self.s, self.run
        has_sampler = run.restore(self.policy, self.optimizer, self.sampler.contributions)
        self.alarms.skipped_in_a_row = run.last_figures.get("skipped_in_a_row", 0)
        sync_weights(self.policy, self.engine)  # on a new run too, so that a broken sync shows at once
        if run.step < last_step and not has_sampler and s.weighs_queries and s.sampler_start != "uniform":
            self._start_sampler()
        if held_out and run.validation_is_due(run.step):
            self.validate(held_out.examples, run.step)

        steps = range(run.step + 1, last_step + 1)
        batches = self.loader.stream(self.examples, map(schedule.batch, steps), self.models.image_engines)
        shown = progress(steps, "Training", initial=run.step, total=last_step, unit=" steps")
        for step, items in zip(shown, batches, strict=True):
            figures, records = self.step(items, schedule.epoch(step))
            run.log_step(step, schedule.epoch(step), figures, records)
            self.save_if_due(step)
            if held_out and run.validation_is_due(step):
                self.validate(held_out.examples, step)

    def save_if_due(self, step: int) -> None:
        self.run.save_if_due(step, self.policy, self.optimizer, self.sampler.contributions)

    def validate(self, examples: list[Example], step: int) -> None:
        """Score held-out images on all their queries: samples, with the same seeds each time, and greedily."""
        sampled, greedy = [], []
        for items in self.loader.sweep(examples, self.models.image_engines, label="Validating"):
            self.save_if_due(step)  # a scheduler's signal can't wait for the whole validation
            sampled += self.judge(self.rollout(items, self.s.group_size, "validation"))[1]
            greedy += self.judge(self.rollout(items, 1, "validation", greedy=True))[1]
        self.run.log_validation(step, self._summary(sampled) | greedy_figures(greedy), sampled, greedy, self.policy)

    def _summary(self, records: list[dict[str, Any]]) -> dict[str, Any]:
        return summarise(records, self.s.term_weights, self.s.normalise_terms and self.s.divide_by_std)

    def _start_sampler(self) -> None:
        """Set each query's contribution to how often the judge misses it in m tries. The work is saved as it goes."""
        judge: Any = self.judges.completeness
        on_images, m, unit = self.s.sampler_start == "image", self.s.sampler_tries, self.s.sub_captions
        engine = self.models.engines["completeness" if on_images else "policy"]
        saved = self.run.saved_start(measured_by=[QuerySampler, Judges])  # by this run, or one on the same data
        measured = self.cluster.on_main(saved.load)  # pairs of an example's index and its contributions
        for items in self.loader.sweep(self.examples, [engine], len(measured), "Starting the sampler"):
            groups = [] if on_images else self.rollout(items, m, "start")
            with together(self.cluster):  # [B][m, queries]
                tries = tries_on_images(judge, items, m) if on_images else tries_on_captions(judge, groups, unit)
            mine = [(item.index, initial_contributions(own).tolist()) for item, own in zip(items, tries, strict=True)]
            results = self.cluster.gather(mine)  # collective, like `on_main`, which shares what rank 0 computes
            self.cluster.on_main(functools.partial(saved.add, results))
            self.run.stop_if_warned()
            measured += results
        self.cluster.on_main(saved.share)
        for example, contributions in measured:
            self.sampler.contributions_of(example)[:] = contributions


# ---- The node: a rank holds a shard of π and of π_ref, and a whole copy of each engine ----


def fsdp_plugin(
    cluster: Cluster, dtype: torch.dtype, checkpointing: bool = False
) -> FullyShardedDataParallelPlugin | None:
    """How accelerate shards a model: each rank keeps its slice of every weight, and of its gradient and AdamW state."""
    from torch.distributed.fsdp import MixedPrecisionPolicy  # --help shouldn't wait for it

    if cluster.size == 1 and not checkpointing and (dtype == torch.float32 or cluster.device.type == "cpu"):
        return None  # one rank needs FSDP only for checkpointing, or for a GPU's mixed precision
    return FullyShardedDataParallelPlugin(
        fsdp_version=2,
        auto_wrap_policy="transformer_based_wrap",  # a pass gathers one transformer layer at a time from all ranks,
        reshard_after_forward=True,  # and frees it again until the backward pass
        # Slices and gradients stay in fp32. Casting inputs would round the vision tower's rotary tables.
        mixed_precision_policy=MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False),
        activation_checkpointing=checkpointing,
        cpu_ram_efficient_loading=False,
        cpu_offload=False,
    )


def load_models(
    s: Settings,
    cluster: Cluster,
    judges: Judges | None = None,
    prompts: dict[str, str] | None = None,
    images: Iterable[Path] = (),
    commits: Mapping[str, str] | None = None,
) -> tuple[Models, Judges]:
    """The policy, its reference and the engines, with `judges` or else the judge models that `s` names. Collective."""
    if judges:
        judges.require(s.rewarding_judges, s.shows_images)
    plans = plan_engines(s, cluster, {} if judges else s.judge_models, images, commits or {})
    spec, dtype = plans[0].spec, compute_dtype(s.precision)

    fsdp = fsdp_plugin(cluster, dtype, s.activation_checkpointing)  # `Policy` applies it, by `Accelerator.prepare`
    policy = Policy(spec, cluster, dtype, fsdp, freeze_vision=s.freeze_vision, lora_rank=s.lora_rank, seed=s.seed)

    # π_ref is the model that `s.policy` names. No update or checkpoint ever touches it, even on a resume.
    reference = None
    if s.beta > 0 and s.lora_rank:  # only adapters are trained, so it is π's own weights with the adapters turned off
        reference = policy.without_adapters()  # a view: they are off only during its own passes
    elif s.beta > 0:  # a second copy, frozen and sharded in the same way
        reference = Policy(spec, cluster, dtype, fsdp_plugin(cluster, dtype), trainable=False)

    # An engine for the rollouts, and one for each judge's model. They run in this process, on the trainer's GPU, and
    # serve only this rank's images. vLLM's `budget` is the part of that GPU which the memory plan leaves it.
    engines: dict[str, Engine] = {}  # by role: "policy", "completeness" and "correctness"
    for plan in plans:
        engine: Engine
        if choose_engine(s.engine) == "vllm":
            engine = VllmEngine(plan.spec, plan.context, dtype, plan.budget, s.cuda_graphs, s.timeout_minutes)
        else:
            engine = transformers_engine(plan, policy)
        engines |= dict.fromkeys(plan.roles, engine)
    judges = judges or _model_judges(s, engines, prompts or read_prompts(s.judge_prompts, PROMPTS))
    return Models(policy, reference, engines), judges


def sync_weights(policy: Policy, engine: Engine) -> None:
    """Copy π into this rank's rollout engine. The judges' engines never change."""
    if getattr(engine, "model", None) is policy.model:  # without FSDP, the transformers engine runs π itself
        return
    # Collective: all ranks' shards of a weight are gathered into a whole tensor, with any LoRA adapter merged in.
    # This is a generator, so the engine copies each tensor before the next is gathered, and no second model is held.
    whole_tensors = policy.gather_weights(engine.dtype)  # frozen ones too
    engine.load_weights(whole_tensors)  # vLLM's `reload_weights`, in memory; it then drops its caches of the old π


def _model_judges(s: Settings, engines: dict[str, Engine], prompts: dict[str, str]) -> Judges:
    completeness, correctness = None, None
    if engine := engines.get("completeness"):
        completeness = ModelCompletenessJudge(engine, s.completeness_style, s.soft_completeness, prompts)
    if engine := engines.get("correctness"):
        correctness = ModelCorrectnessJudge(engine, s.correctness_style, prompts, s.judge_threshold)
    return Judges(completeness, correctness)


# ---- Settings and set-up. There is no more GRPO below. ----


@dataclass(frozen=True)
class Settings(RunSettings):
    """What a run trains and how. Start from one of `PRESETS`. `RunSettings` adds the data, length and hardware."""

    preset: Literal["paper", "one-gpu", "small"] = "paper"  # the defaults that other flags override
    seed: int = 0  # of every random draw
    limit: int | None = None  # train on this many images, the same ones whatever the seed

    # The captioner
    policy: str = "Qwen/Qwen3-VL-2B-Instruct"  # the captioner: a hub name or a folder
    freeze_vision: bool = False  # don't train the vision tower or its projector
    precision: Literal["bf16", "fp32"] | None = None  # of compute; by default bf16 on GPUs and fp32 elsewhere
    prompt: str = "Describe this image in details."  # what the captioner is asked
    max_pixels: int = 1024**2  # larger images are shrunk; SmolVLM gets one tile below 1024²
    group_size: int = 5  # G, captions for each image
    max_new_tokens: int = 1024  # a caption is cut off here
    temperature: float = 1.0  # of sampling, and of the log-probs that are trained

    # The reward
    alpha: float = 0.05  # α, the weight of completeness; 1 is completeness only and 0 is correctness only
    completeness_judge: str = "Qwen/Qwen2.5-VL-3B-Instruct"  # answers queries from the caption
    completeness_style: Literal["letter", "cloze"] = "letter"  # weigh the options' letters, or their words
    soft_completeness: bool = False  # reward the right option's probability, not whether it is the likeliest
    correctness_judge: str = "Qwen/Qwen3-VL-2B-Instruct"  # checks sub-captions against the image
    correctness_style: Literal["score", "yesno"] = "score"  # ask for a grade from 1 to 5, or for yes or no
    max_sub_captions: int = 5  # judged for each caption, drawn at random; 0 for all
    judge_prompts: Path | None = None  # TOML file that replaces any of the prompts in judges.py
    judge_context: int = 4096  # tokens that a judge reads; a caption that doesn't fit is cut and counted
    watch_judges: bool = False  # ask a judge at each step even if α gives it no weight; validation always does

    # The query sampler
    queries_per_image: int = 5  # k, the mean number of queries drawn at each step
    dynamic_sampling: bool = True  # without it, all of an image's queries are equally likely
    sampler_start: Literal["image", "captions", "uniform"] = "image"  # what the first failure rates are measured on
    sampler_tries: int = 4  # m, tries behind each first failure rate
    variance_weight: float = 1.0  # λ, how much disagreement in a group raises a query's contribution

    # The update
    images_per_step: int = 512  # images in one rollout, over all ranks
    images_per_update: int = 128  # images in one optimizer step; with all of a step's, ρ stays 1 and nothing clips
    lr: float = 1e-6  # AdamW's learning rate, held constant
    weight_decay: float = 0.01  # AdamW's
    max_grad_norm: float = 1.0  # the gradient is clipped to this norm
    epsilon: float = 0.2  # ε, how far the ratio may move before it is clipped
    epsilon_high: float | None = None  # a separate upper ε, as in DAPO
    beta: float = 0.01  # β, the weight of the KL penalty; with 0 no reference is loaded
    loss_norm: Literal["caption", "token", "constant"] = "caption"  # see `loss_weights`
    divide_by_std: bool = True  # without it, advantages are only centred, as in Dr. GRPO
    importance_cap: float | None = None  # correct for the engine's mismatch, with weights truncated here
    shuffle_rewards: bool = False  # a control: deal each group's rewards out at random, so that they teach nothing

    # Beyond the paper
    lora_rank: int = 0  # train low-rank adapters of this rank, and freeze the model; 0 trains all its weights
    weights: Weights = field(default_factory=dict, hash=False)  # of extra reward terms, by their names in rewards.py
    normalise_terms: bool = False  # normalise each reward term within its group before mixing them, as in GDPO
    sub_captions: Unit = "sentences"  # judge whole sentences, claims of one fact each, or still shorter phrases
    judge_threshold: float = 0.5  # the correctness score that counts as even odds
    error_cost: float | None = None  # the share of correctness that each false sub-caption costs, in place of the mean

    @property
    def reward_rules(self) -> dict[str, Any]:
        """The arguments of `score_groups`."""
        rules = {"alpha": self.alpha, "max_sub_captions": self.max_sub_captions, "weights": self.weights}
        return rules | {"unit": self.sub_captions, "error_cost": self.error_cost}

    @property
    def term_weights(self) -> dict[str, float]:
        return {"completeness": self.alpha, "correctness": 1 - self.alpha, **self.weights}

    @property
    def weighs_queries(self) -> bool:
        return self.dynamic_sampling and self.alpha > 0

    @property
    def shows_images(self) -> bool:
        """To the completeness judge, for the sampler's start."""
        return self.weighs_queries and self.sampler_start == "image"

    @property
    def rewarding_judges(self) -> dict[str, str]:
        """The models of the judges that have weight or are watched, by role."""
        models = {"completeness": self.completeness_judge, "correctness": self.correctness_judge}
        return {role: model for role, model in models.items() if self.term_weights[role] > 0 or self.watch_judges}

    @property
    def judge_models(self) -> dict[str, str]:
        """Those that a run loads. Validation asks both, whatever α is."""
        return dataclasses.replace(self, watch_judges=self.watch_judges or self.validates).rewarding_judges

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(2, "group_size")
        self._at_least(1024, "max_pixels")
        self._require("from 0 to 1", lambda x: 0 <= x <= 1, "alpha", "epsilon")
        self._at_least(0, "max_sub_captions", "variance_weight", "epsilon_high")
        self._at_least(0, "lr", "weight_decay", "beta", "lora_rank")
        self._require("above 0", lambda x: x > 0, "limit", "max_new_tokens", "judge_context", "queries_per_image")
        self._require("above 0", lambda x: x > 0, "sampler_tries", "images_per_step", "images_per_update")
        self._at_least(0.01, "temperature")
        self._require("above 0", lambda x: x > 0, "max_grad_norm", "importance_cap")
        self._require("between 0 and 1", lambda x: 0 < x < 1, "judge_threshold", "error_cost")


PRESETS = {
    "paper": Settings(),
    "one-gpu": Settings(  # docs/training.md gives the reasons
        preset="one-gpu",
        out=Path("runs/one-gpu"),
        lora_rank=16,
        lr=1e-5,
        freeze_vision=True,
        max_pixels=512**2,
        completeness_judge=Settings.correctness_judge,
        judge_context=2048,
        images_per_step=32,
        images_per_update=16,
        micro_batch_tokens=4096,
        activation_checkpointing=True,
    ),
    "small": Settings(  # docs/method.md says where it departs from the paper, and why
        preset="small",
        out=Path("runs/small"),
        engine="transformers",
        precision="bf16" if has_bf16() else None,
        policy="HuggingFaceTB/SmolVLM-256M-Instruct",
        freeze_vision=True,
        max_pixels=512**2,
        prompt="Describe this image in a few sentences.",
        max_new_tokens=96,
        alpha=0.5,
        weights={"form": 0.3},
        completeness_judge="HuggingFaceTB/SmolLM2-135M-Instruct",
        completeness_style="cloze",
        soft_completeness=True,
        correctness_judge="HuggingFaceTB/SmolVLM-256M-Instruct",
        correctness_style="yesno",
        sub_captions="phrases",
        sampler_start="uniform",
        epochs=2,
        images_per_step=4,
        images_per_update=4,
        micro_batch_tokens=512,
        lr=1.5e-5,
        beta=0.1,
    ),
}


def load_reward(settings: Settings) -> Callable[[list[Any], list[str], list[Any]], list[Score]]:
    """The reward alone, for another trainer: a function of `(images, captions, queries)` that scores each caption.

    An image is a path or a PIL image, and its queries are `Query`s or dicts as in a training file. All are asked.
    """
    s = settings
    check_terms(s.weights)
    judges = _model_judges(s, judge_engines(s, s.rewarding_judges), read_prompts(s.judge_prompts, PROMPTS))

    def reward(images: list[Any], captions: list[str], queries: list[Any]) -> list[Score]:
        loaded = load_captioned_images(images, captions, queries, s.max_pixels, judges.completeness is not None)
        groups = as_groups(loaded, s.seed)
        return [score for own in score_groups(groups, judges, **s.reward_rules) for score in own]

    return reward


def train(s: Settings, judges: Judges | None = None) -> None:
    """Run the experiment in `s.out`, or resume it. `judges` replace the judge models.

    This is one rank's work: starting `s.processes` ranks, and `s.check`, are left to `main`.
    """
    s = resumed_settings(s, PRESETS)
    check_terms(s.weights)
    cluster = Cluster(s.timeout_minutes)
    with Run(s, cluster) as run:
        record = run.read_data(PROMPTS, [s.policy] if judges else [s.policy, *s.judge_models.values()], judges)
        examples, prompts = record.dataset.examples, record.prompts
        if s.epsilon != Settings.epsilon or s.epsilon_high is not None:
            warn_if_nothing_clips(min(s.images_per_step, len(examples)), s.images_per_update)

        with waiting("Loading the models"):
            trainer = Trainer(s, run, examples, *load_models(s, cluster, judges, prompts, run.images(), record.commits))
            if trainer.policy.spec.packs:  # collective, as both checks run passes
                check_packing(trainer.policy, plain_logprobs, batch_logprobs, s.force)
            else:
                trainer.policy.check_forward()
            run.check_export(trainer.policy)
        with together(cluster):
            if cluster.is_main and record.is_new and judges is None:
                figures = probe(trainer.judges.completeness, trainer.judges.correctness, trainer.loader.picture)
                report_probe(figures, s.judge_models, {s.completeness_style, s.correctness_style}, s.force)
        run.begin()
        trainer.fit(Schedule(len(examples), s.images_per_step, s.seed), record.last_step, record.held_out)
        run.finish(trainer.policy, trainer.optimizer)


def _defaults(preset: str | None, has_data: bool) -> Settings:
    defaults = PRESETS.get(preset or "", PRESETS["paper" if has_data else "small"])
    return defaults if has_data else dataclasses.replace(defaults, out=Path("runs/example"))


def main() -> None:
    with user_errors():
        description = "Train a captioner with dual-reward GRPO. The defaults shown follow --preset."
        s, chosen = read_command_line(_defaults, description, resumes=True)
        if s.plan is not None:
            return print(plan_cards(s, PRESETS, chosen))
        if s.check:
            by_split = "out" not in chosen or takes_splits(begun_config(s.out))
            print(json.dumps(load_splits(s, None, by_split=by_split)[0].summary()))
            return
        if s.data is None and is_first_process():
            print(f"No --data: training on the built-in example, with the {s.preset} preset.", flush=True)
        check_node(s, PRESETS, chosen)
        launch(lambda: train(s), count_ranks(s.processes), lambda: resume_hint(s.out))


if __name__ == "__main__":
    main()
