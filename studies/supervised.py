"""Supervised training on captions: cross-entropy under AdamW, with 10% warm-up and then a cosine decay."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from transformers import get_cosine_schedule_with_warmup

from grpo import token_logprobs
from runtime.checkpoints import checkpoint_step, export_model, list_checkpoints, load_checkpoint, save_checkpoint
from runtime.models import Prompt
from runtime.packing import Continuation
from runtime.policy import Policy

_MICRO_BATCH_TOKENS = 4096
_SAVE_EVERY = 200


def finetune(
    policy: Policy, batch: Callable[[int], Sequence[tuple[Prompt, str]]], steps: int, lr: float, out: Path
) -> None:
    """Train up to `steps`, or resume, and write `out`/final. `batch(step)` gives this rank's prompts and captions."""
    spec, cluster = policy.spec, policy.cluster
    optimizer = torch.optim.AdamW(policy.trained_parameters().values(), lr, fused=True)
    (factor,) = get_cosine_schedule_with_warmup(optimizer, steps // 10, steps + 1).lr_lambdas
    done = 0
    for checkpoint in list_checkpoints(out)[-1:]:
        load_checkpoint(checkpoint, policy, optimizer)
        done = checkpoint_step(checkpoint)

    for step in cluster.progress(range(done + 1, steps + 1), "Supervised training", done):
        pairs = batch(step)
        contexts = spec.encode([prompt for prompt, _ in pairs])
        captions = spec.encode_text([caption for _, caption in pairs])
        targets = [
            Continuation(prompt.picture, context, [*tokens, spec.tokenizer.eos_token_id])
            for (prompt, _), context, tokens in zip(pairs, contexts, captions, strict=True)
        ]
        total = sum(cluster.gather([len(target.tokens) for target in targets]))
        for micro_batch in policy.micro_batches(targets, _MICRO_BATCH_TOKENS):
            policy.backward(-policy(micro_batch, token_logprobs).sum() / total)
        optimizer.param_groups[0]["lr"] = lr * factor(step)
        policy.step(optimizer, max_grad_norm=1.0)
        if step % _SAVE_EVERY == 0:
            save_checkpoint(out, step, policy, optimizer, {}, keep=1)
    export_model(out / "final", policy)
