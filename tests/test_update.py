"""The update, against the objective written out plainly."""

from dataclasses import replace

import pytest
import torch
from pytest import approx
from safetensors.torch import load_file
from torch.testing import assert_close

import grpo
from runtime.cluster.policy import gathered
from tests.helpers import VISION_FAMILIES, finish, plain_logprobs, start
from tests.rollouts import CASES, SETTINGS, fixed_groups, gradients, load, run_case


def plain_loss(models, old_model, groups, rewards, s):
    spec, losses = models.policy.spec, []
    for group, each in zip(groups, map(torch.tensor, rewards), strict=True):
        advantages = (each - each.mean()) / (each.std() if s.divide_by_std else 1)
        for caption, advantage in zip(group.captions, advantages, strict=True):
            logp, old, ref = (
                plain_logprobs(spec, model, caption.picture, "Describe.", caption.tokens, s.temperature)
                for model in (models.policy.model, old_model, models.reference.model)
            )
            ratio = (logp - old).exp()
            gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1 + (s.epsilon_high or 0.2)) * advantage)
            if s.importance_cap:
                gain = gain * (old + 5).exp().clamp(max=s.importance_cap)
            losses.append(s.beta * ((ref - logp).exp() - (ref - logp) - 1) - gain)
    if s.loss_norm == "caption":
        return torch.stack([loss.mean() for loss in losses]).mean()
    return torch.cat(losses).mean() if s.loss_norm == "token" else torch.cat(losses).sum() / (12 * len(losses))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"micro_batch_tokens": 1},
        {"micro_batch_tokens": 100, "loss_norm": "token"},
        {"loss_norm": "constant", "divide_by_std": False},
        {"epsilon_high": 0.5, "temperature": 0.6},
        {"importance_cap": 0.7},
    ],
    ids=str,
)
def test_two_updates_follow_the_plain_objective(models, cluster, changes):
    s = replace(SETTINGS, images_per_update=2, **changes)
    ours, plain = (load(models["qwen3_vl"], cluster, s) for _ in range(2))
    old_model = plain.policy.spec.load(torch.float32).requires_grad_(False)
    groups, rewards = fixed_groups(ours.policy.spec, 3)
    seen, figures = gradients(ours, groups, rewards, s, lr=0.5)

    optimizer, losses = torch.optim.SGD(plain.policy.model.parameters(), lr=0.5), []
    for gradient, part in zip(seen, (slice(0, 2), slice(2, 3)), strict=True):
        optimizer.zero_grad()
        losses.append(plain_loss(plain, old_model, groups[part], rewards[part], s))
        losses[-1].backward()
        for name, parameter in plain.policy.trained_parameters().items():
            assert (gradient[name] - parameter.grad).norm() < 1e-3 * parameter.grad.norm() + 1e-6, name
        optimizer.step()
    assert figures["loss"] == approx(sum(losses).item() / 2, rel=1e-4, abs=1e-4)
    assert figures["clip_fraction"] > 0


def test_the_gradient_is_clipped_and_its_norm_reported_before_that(models, cluster):
    loaded = load(models["qwen3_vl"], cluster, SETTINGS)
    (gradient,), figures = gradients(
        loaded, *fixed_groups(loaded.policy.spec, 1), replace(SETTINGS, max_grad_norm=0.01)
    )
    assert torch.nn.utils.get_total_norm(gradient.values()) == approx(0.01, rel=1e-3) and figures["grad_norm"] > 0.1
    assert figures["clip_fraction"] == 0


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_one_step_at_1e_6_with_bf16_compute_moves_the_master_weights(models, cluster, family):
    loaded = load(models[family], cluster, SETTINGS, torch.bfloat16)
    policy, computed = loaded.policy, []
    policy.model.get_output_embeddings().register_forward_hook(lambda *call: computed.append(call[-1].dtype))
    before = {name: tensor.clone() for name, tensor in policy.gather_weights()}
    optimizer = torch.optim.AdamW(policy.trained_parameters().values(), 1e-6, fused=True)
    grpo.update(fixed_groups(policy.spec, 1)[0], torch.tensor([[1.0, 0, -1]]), loaded, optimizer, SETTINGS)
    name, weight = next(each for each in policy.trained_parameters().items() if "1.mlp.down_proj.weight" in each[0])
    assert set(computed) == {torch.bfloat16} and weight.dtype == torch.float32
    assert (gathered(weight) - before[name]).abs().median().item() == approx(1e-6, rel=0.05)


@pytest.fixture(scope="module")
def two_ranks(models, tmp_path_factory):
    out = tmp_path_factory.mktemp("gradients")
    # As `accelerate launch` sets them from an FSDP config.
    config = {"ACCELERATE_USE_FSDP": "true", "FSDP_CPU_RAM_EFFICIENT_LOADING": "true"}
    return out, finish(start("-m", "tests.rollouts", out, *(models[family] for family in VISION_FAMILIES), **config))


@pytest.mark.parametrize("family", VISION_FAMILIES)
@pytest.mark.parametrize("case", CASES)
def test_two_ranks_give_the_gradient_of_one(models, cluster, two_ranks, family, case):
    alone = run_case(models[family], cluster, case)
    together = load_file(two_ranks[0] / f"{family}-{case}")
    if "bf16" in case:  # FSDP casts all weights and autocast only some, so they round differently
        norm = torch.nn.utils.get_total_norm
        assert norm([together[name] - each for name, each in alone.items()]) < 0.05 * norm(alone.values())
    else:
        assert_close(together, alone, atol=1e-5, rtol=1e-4)
    assert alone["grad_norm"] > 0.1


def test_activation_checkpointing_leaves_the_gradient_alone(models, cluster):
    loaded = load(models["qwen3_vl"], cluster, SETTINGS)
    (gradient,), _ = gradients(loaded, *fixed_groups(loaded.policy.spec, 3), SETTINGS)
    checkpointed = run_case(models["qwen3_vl"], cluster, "checkpointed")
    assert_close({name: checkpointed[name] for name in gradient}, gradient, atol=1e-5, rtol=1e-4)


def test_a_non_finite_gradient_on_one_rank_is_skipped_on_all(two_ranks):
    assert "rank 0 applied 0 and skipped 1" in two_ranks[1] and "rank 1 applied 0 and skipped 1" in two_ranks[1]
