"""Supervised training on captions: cross-entropy under AdamW, with 10% warm-up and then a cosine decay."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from transformers import get_cosine_schedule_with_warmup

from grpo import token_logprobs
from runtime.cluster.launch import Warned, has_work_to_save, was_warned
from runtime.cluster.policy import Policy, gathered
from runtime.engine.models import Prompt
from runtime.engine.packing import Continuation
from runtime.files import append_lines, recover_log, remove_folder, remove_leftovers
from runtime.progress import progress
from runtime.run.alarms import Alarms
from runtime.run.checkpoints import checkpoint_step, last_checkpoint, load_checkpoint, save_checkpoint
from runtime.run.exports import export_model

Pairs = Sequence[tuple[Prompt, str]]  # each with its caption


def finetune(
    policy: Policy,
    batch: Callable[[int], Pairs],
    steps: int,
    lr: float,
    out: Path,
    save_every: int = 200,
    micro_batch_tokens: int = 4096,
) -> None:
    """Train for `steps`, or resume, and leave `out`/final and loss.jsonl. `batch(step)` gives this rank's share."""
    cluster, log = policy.cluster, out / "loss.jsonl"
    optimizer = torch.optim.AdamW(policy.trained_parameters().values(), lr, fused=True)
    (factor,) = get_cosine_schedule_with_warmup(optimizer, steps // 10, steps + 1).lr_lambdas
    out.mkdir(parents=True, exist_ok=True)
    checkpoint = last_checkpoint(out)
    done = checkpoint_step(checkpoint)
    if checkpoint:
        load_checkpoint(checkpoint, policy, optimizer)
    cluster.on_main(lambda: recover_log(log, lambda line: line["step"] <= done))
    has_work_to_save.set()
    alarms = Alarms()

    for step in progress(range(done + 1, steps + 1), "Supervised training", initial=done, total=steps, unit=" steps"):
        loss = _backward(policy, batch(step), micro_batch_tokens)
        rate = optimizer.param_groups[0]["lr"] = lr * factor(step)
        grad_norm = gathered(torch.nn.utils.clip_grad_norm_(policy.trained_parameters().values(), 1.0)).item()
        if math.isfinite(grad_norm):
            optimizer.step()
        alarms.count_update(grad_norm)
        optimizer.zero_grad()
        if cluster.is_main:
            append_lines(log, [{"step": step, "loss": loss, "lr": rate, "grad_norm": grad_norm}])
        warned = cluster.gather(was_warned())
        if (step % save_every == 0 or warned) and step < steps:
            save_checkpoint(out, step, policy, optimizer, {}, keep=1)
            if warned:
                raise Warned(warned[0])
    export_model(out / "final", policy)
    has_work_to_save.clear()
    cluster.on_main(lambda: tidy_if_finished(out))


def tidy_if_finished(out: Path) -> bool:
    """Whether `out` has its final model. Its checkpoints are then deleted."""
    if finished := (out / "final").exists():
        remove_leftovers(out)
        if (out / "checkpoints").exists():
            remove_folder(out / "checkpoints")
    return finished


def _backward(policy: Policy, pairs: Pairs, micro_batch_tokens: int) -> float:
    """The mean loss over all ranks' caption tokens, the end tokens included, whose gradient is added."""
    spec, cluster = policy.spec, policy.cluster
    contexts = spec.encode([prompt for prompt, _ in pairs])
    captions = spec.encode_text([caption for _, caption in pairs])
    targets = [
        Continuation(prompt.picture, context, [*tokens, spec.tokenizer.eos_token_id])
        for (prompt, _), context, tokens in zip(pairs, contexts, captions, strict=True)
    ]
    total, losses = sum(cluster.gather([len(target.tokens) for target in targets])), []
    for micro_batch in policy.micro_batches(targets, micro_batch_tokens):
        loss = -policy.packed(micro_batch, token_logprobs).sum() / total
        (loss * cluster.size).backward()  # FSDP averages over ranks
        losses.append(loss.item())
    return sum(cluster.gather(losses))
