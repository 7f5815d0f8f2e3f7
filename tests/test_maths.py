import math

import pytest
import torch
from pytest import approx
from torch import tensor

from grpo import clipped_surrogate, group_advantages, importance_weights, kl_estimate, loss_weights, token_logprobs


def random(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def test_token_logprobs_by_hand():
    logits = tensor([[1.0, 3.0], [4.0, 1.0]]).log()
    assert token_logprobs(logits, tensor([1, 1])).exp().tolist() == approx([3 / 4, 1 / 5])
    assert token_logprobs(logits, tensor([1, 1]), temperature=0.5).exp().tolist() == approx([9 / 10, 1 / 17])


def test_token_logprobs_sum_to_one_and_ignore_a_shift():
    logits = random(2, 3, 7)
    every = torch.stack([token_logprobs(logits + 1e4, torch.full((2, 3), token), 0.6) for token in range(7)], -1)
    torch.testing.assert_close(every, (logits / 0.6).softmax(-1).log())


def test_token_logprobs_gradient_is_one_hot_minus_probabilities():
    logits = tensor([1.0, 3.0]).log().requires_grad_()
    token_logprobs(logits, tensor(0)).backward()
    assert logits.grad.tolist() == approx([3 / 4, -3 / 4])


def test_token_logprobs_are_fp32_for_bf16_logits():
    logits = random(4, 1000).bfloat16()
    tokens = torch.arange(4)
    assert torch.equal(token_logprobs(logits, tokens), token_logprobs(logits.float(), tokens))


def test_advantages_by_hand():
    rewards = tensor([[1.0, 2.0, 3.0], [0.0, 0.0, 0.6]])
    root = math.sqrt(3)
    torch.testing.assert_close(group_advantages(rewards), tensor([[-1, 0, 1], [-1 / root, -1 / root, 2 / root]]))
    torch.testing.assert_close(group_advantages(rewards, divide_by_std=False), tensor([[-1, 0, 1], [-0.2, -0.2, 0.4]]))


@pytest.mark.parametrize("value", [0.7, 0.1, 1 / 3, 0.0, 1e6 + 0.1])
@pytest.mark.parametrize("size", [1, 3, 7, 8])
def test_a_constant_group_has_advantages_of_exactly_zero(value, size):
    assert group_advantages(torch.full((1, size), value)).tolist() == [[0.0] * size]


def test_advantages_are_standard_whatever_each_groups_scale():
    rewards = random(50, 5)
    advantages = group_advantages(rewards)
    torch.testing.assert_close(advantages.mean(1), torch.zeros(50).double())
    torch.testing.assert_close(advantages.std(1), torch.ones(50).double())
    torch.testing.assert_close(
        group_advantages(rewards * random(50, 1, seed=1).exp() + random(50, 1, seed=2)), advantages
    )


@pytest.mark.parametrize(
    ("ratio", "advantage", "value", "gradient"),
    [
        (1.0, 2.0, 2.0, 2.0),
        (1.1, 2.0, 2.2, 2.2),
        (1.5, 2.0, 2.4, 0.0),  # already far enough in the wanted direction
        (0.5, 2.0, 1.0, 1.0),  # the wrong direction is never clipped
        (0.5, -2.0, -1.6, 0.0),
        (1.5, -2.0, -3.0, -3.0),
    ],
)
def test_surrogate_and_its_gradient_by_hand(ratio, advantage, value, gradient):
    logp = tensor(math.log(0.2 * ratio), requires_grad=True)
    surrogate = clipped_surrogate(logp, tensor(math.log(0.2)), tensor(advantage), 0.2)
    surrogate.backward()
    assert (surrogate.item(), logp.grad.item()) == approx((value, gradient))


def test_the_upper_clip_is_separate():
    surrogate = clipped_surrogate(tensor([1.5, 0.5]).log(), tensor(0.0), tensor([1.0, -1.0]), 0.2, epsilon_high=0.28)
    assert surrogate.tolist() == approx([1.28, -0.8])


def test_surrogate_is_a_lower_bound():
    logp, old, advantages = (random(1000, seed=seed) for seed in range(3))
    assert (clipped_surrogate(logp, old, advantages, 0.2) <= (logp - old).exp() * advantages).all()


def test_kl_and_its_gradient_by_hand():
    logp = tensor([0.25, 0.5, 0.3]).log().requires_grad_()
    kl = kl_estimate(logp, tensor([0.5, 0.25, 0.3]).log())
    kl.sum().backward()
    assert kl.tolist() == approx([1 - math.log(2), math.log(2) - 0.5, 0])
    assert logp.grad.tolist() == approx([-1, 0.5, 0])


def test_kl_is_never_negative_and_its_mean_is_the_true_kl():
    logp, ref = random(20).log_softmax(0), random(20, seed=1).log_softmax(0)
    kl = kl_estimate(logp, ref)
    assert (kl >= 0).all()
    assert (logp.exp() * kl).sum() == approx((logp.exp() * (logp - ref)).sum())


@pytest.mark.parametrize("weight", [0.0, 1.0])
@pytest.mark.parametrize("advantage", [-1.0, 0.0, 1.0])
def test_a_log_ratio_of_100_gives_a_finite_loss_and_gradient(weight, advantage):
    logp, other = tensor([0.0, -100.0], requires_grad=True), tensor([-100.0, 0.0])
    surrogate = clipped_surrogate(logp, other, tensor(advantage), 0.2) * importance_weights(other, logp.detach(), 2)
    loss = (weight * (kl_estimate(logp, other) - surrogate)).sum()
    loss.backward()
    assert loss.isfinite() and logp.grad.isfinite().all()


def test_importance_weights_by_hand():
    assert importance_weights(tensor([0.1, 0.3, 0.9]).log(), tensor(0.2).log(), 2).tolist() == approx([0.5, 1.5, 2])


@pytest.mark.parametrize(
    ("norm", "expected"), [("caption", [1 / 3, 1 / 12]), ("token", [1 / 10, 1 / 10]), ("constant", [1 / 24, 1 / 24])]
)
def test_loss_weights_count_the_captions_of_all_ranks(norm, expected):
    assert loss_weights(tensor([1, 4]), [1, 4, 5], norm, max_new_tokens=8).tolist() == approx(expected)
