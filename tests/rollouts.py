"""Fixed rollouts and their gradient. Run as a script, it saves the gradients that its ranks compute together."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

import grpo
import runtime.engine.packing
from rewards import Group
from runtime.cluster import Cluster
from runtime.cluster.launch import launch
from runtime.cluster.loader import LoadedExample
from runtime.cluster.placement import Models
from runtime.cluster.policy import Policy, gathered
from runtime.engine import Completion
from runtime.engine.models import ModelSpec, Prompt
from tests.helpers import MAX_PIXELS, noise

SETTINGS = grpo.Settings(group_size=3, max_new_tokens=12, beta=0.5, max_grad_norm=1e9)
CASES = {
    "even": (4, {}),
    "uneven": (3, {"micro_batch_tokens": 1, "loss_norm": "token"}),
    "fewer_images_than_ranks": (1, {"freeze_vision": True}),
    "bf16": (3, {"precision": "bf16", "micro_batch_tokens": 1}),
    "lora": (3, {"lora_rank": 2}),
    "lora_bf16_checkpointed": (3, {"lora_rank": 2, "precision": "bf16", "activation_checkpointing": True}),
    "checkpointed": (3, {"activation_checkpointing": True}),
}


def fixed_groups(spec, count):
    random = np.random.default_rng(0)
    groups = []
    for i in range(count):
        picture = noise(i, (64 + 32 * (i % 3), 64))
        (context,) = spec.encode([Prompt("Describe.", picture)])
        sampled = [[*random.integers(256, size=random.integers(11)).tolist(), spec.stop_ids[0]] for _ in range(3)]
        captions = [Completion(picture, context, tokens, "", [-5.0] * len(tokens), False) for tokens in sampled]
        groups.append(Group(LoadedExample(i, i, None, picture), captions, [], 0))
    return groups, random.random((count, 3)).tolist()


def load(name, cluster, s, dtype=torch.float32):
    """A policy, and a reference that differs from it so that the KL term has a gradient."""
    spec = ModelSpec(name, MAX_PIXELS)
    options = {name: getattr(s, name) for name in ("freeze_vision", "lora_rank")}
    policy = Policy(spec, cluster, dtype, grpo.fsdp_plugin(cluster, dtype, s.activation_checkpointing), **options)
    if s.lora_rank:
        for name, parameter in policy.trained_parameters().items():
            parameter.data.add_(0.01 * ("lora_B" in name))
        return Models(policy, policy.without_adapters(), {})
    reference = Policy(spec, cluster, dtype, grpo.fsdp_plugin(cluster, dtype), trainable=False)
    reference.model.get_output_embeddings().weight.mul_(1.2)
    return Models(policy, reference, {})


def gradients(models, groups, rewards, s, lr=0.0):
    """The whole gradient of each update, and the diagnostics."""
    parameters, seen = models.policy.trained_parameters(), []
    optimizer = torch.optim.SGD(parameters.values(), lr=lr)
    optimizer.register_step_pre_hook(
        lambda *_: seen.append({k: gathered(p.grad).clone() for k, p in parameters.items()})
    )
    cluster = models.policy.cluster
    mine = slice(cluster.rank, None, cluster.size)
    advantages = grpo.group_advantages(torch.tensor(rewards).float(), s.divide_by_std)
    return seen, grpo.update(groups[mine], advantages[mine], models, optimizer, s)


def run_case(name, cluster, case):
    count, changes = CASES[case]
    s = replace(SETTINGS, **changes)
    models = load(name, cluster, s, torch.bfloat16 if s.precision else torch.float32)
    (gradient,), figures = gradients(models, *fixed_groups(models.policy.spec, count), s)
    return gradient | {key: torch.tensor(figures[key]) for key in ("loss", "kl", "grad_norm", "logprob_gap")}


def main():
    runtime.engine.packing.LOGITS_PER_CHUNK = 2000  # a few tokens a chunk, as with a real vocabulary
    cluster, (out, *names) = Cluster(), sys.argv[1:]
    for name in names:
        for case in CASES:
            result = run_case(name, cluster, case)
            if cluster.is_main:
                save_file(result, Path(out) / f"{Path(name).name}-{case}")
    # Only the last rank's rewards are bad.
    models = load(names[0], cluster, SETTINGS)
    seen, figures = gradients(models, fixed_groups(models.policy.spec, 2)[0], [[0, 1, 0], [0, np.nan, 1]], SETTINGS)
    assert all(hasattr(each, "full_tensor") for each in models.reference.model.parameters()), "left gathered"
    print(f"rank {cluster.rank} applied {len(seen)} and skipped {figures['skipped_updates']}", flush=True)


if __name__ == "__main__":
    launch(main, 2, str)
