"""TRL's GRPOTrainer, set up to optimise the same objective as ours, and a check that it does."""

import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import grpo
from rewards import Group
from runtime.cluster import Cluster
from runtime.cluster.loader import LoadedExample
from runtime.cluster.placement import Models
from runtime.cluster.policy import Policy
from runtime.data import Example
from runtime.data.images import load_picture
from runtime.engine import Completion
from runtime.engine.models import ModelSpec, Prompt, vision_weights


def trivial_reward(caption: str) -> float:
    """Free to compute, and different for different captions."""
    return zlib.crc32(caption.encode()) / 2**32


def build_trl_trainer(s: grpo.Settings, photos: list[Path], reward: Callable[[list[str]], list[float]]) -> Any:
    import datasets
    import transformers
    import trl

    spec = ModelSpec(s.policy, s.max_pixels)
    model = transformers.AutoModelForImageTextToText.from_pretrained(s.policy, dtype=torch.float32)
    for name in vision_weights(model):
        model.get_parameter(name).requires_grad_(not s.freeze_vision)
    prompt = [{"role": "user", "content": s.prompt}]
    rows = [{"prompt": prompt, "image": load_picture(photo, s.max_pixels).image} for photo in photos]

    def reward_function(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
        return reward([completion[0]["content"] for completion in completions])

    config = trl.GRPOConfig(
        output_dir=str(s.out),
        use_cpu=not torch.cuda.is_available(),
        bf16=s.precision == "bf16",
        gradient_checkpointing=False,  # its default, which would slow it, and ours is off too
        num_generations=s.group_size,
        per_device_train_batch_size=s.group_size,
        gradient_accumulation_steps=s.images_per_step,
        max_completion_length=s.max_new_tokens,
        generation_kwargs={"suppress_tokens": spec.banned_ids},
        learning_rate=s.lr,
        lr_scheduler_type="constant",
        weight_decay=s.weight_decay,
        beta=s.beta,
        epsilon=s.epsilon,
        loss_type="grpo",
        use_bias_correction_kl=False,
        max_steps=s.steps,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    dataset = datasets.Dataset.from_list(rows)
    return trl.GRPOTrainer(model, reward_function, config, dataset, processing_class=spec.processor)


@torch.no_grad()
def _perturb(model: torch.nn.Module) -> None:
    """Stand in for a first update, with one that is the same in both trainers and makes clipping and KL matter."""
    random = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.mul_(1 + 0.02 * torch.randn(parameter.shape, generator=random).to(parameter.device))


def compare_gradients(s: grpo.Settings, photo: Path) -> dict[str, Any]:
    """The loss and gradient of a second update on one group that TRL sampled."""
    s = replace(s, images_per_step=1, images_per_update=1, max_grad_norm=1e9, precision="fp32")
    # TRL adds 1e-4 to the std, which large rewards make negligible.
    trainer = build_trl_trainer(s, [photo], lambda captions: [1000 * trivial_reward(each) for each in captions])
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    inputs = trainer._generate_and_score_completions([trainer.train_dataset[0] for _ in range(s.group_size)])
    inputs["old_per_token_logps"] = inputs["ref_per_token_logps"]  # the policy hasn't moved yet
    _perturb(trainer.model)
    (loss := trainer._compute_loss(trainer.model, inputs)).backward()
    theirs = {name: each.grad for name, each in trainer.model.named_parameters() if each.grad is not None}
    sampled = [
        ids[mask > 0].tolist() for ids, mask in zip(inputs["completion_ids"], inputs["completion_mask"], strict=True)
    ]
    texts = trainer.processing_class.batch_decode(sampled, skip_special_tokens=True)
    rewards = [1000 * trivial_reward(text) for text in texts]
    del trainer

    spec, cluster, picture = ModelSpec(s.policy, s.max_pixels), Cluster(), load_picture(photo, s.max_pixels)
    (context,) = spec.encode([Prompt(s.prompt, picture)])
    spec.banned_ids = []  # TRL's log-probs leave the image placeholders in. Encoding, above, needs their list
    models = Models(Policy(spec, cluster), Policy(spec, cluster, trainable=False), {})
    captions = [Completion(picture, context, tokens, "", [0.0] * len(tokens), False) for tokens in sampled]
    groups = [Group(LoadedExample(0, turn, Example("", photo, ()), picture), captions, [], 0) for turn in range(2)]
    gradients: list[dict[str, Any]] = []

    def record(*_: Any) -> None:
        gradients.append({name: each.grad for name, each in models.policy.trained_parameters().items()})
        _perturb(models.policy.model)

    optimizer = torch.optim.SGD(models.policy.model.parameters(), lr=0)
    optimizer.register_step_post_hook(record)
    figures = grpo.update(groups, grpo.group_advantages(torch.tensor([rewards] * 2)), models, optimizer, s)
    our_loss = 2 * figures["loss"]  # the mean of two updates, and the first one's loss is 0
    norm = torch.nn.utils.get_total_norm
    error = float(norm([gradients[1][name] - each for name, each in theirs.items()]) / norm(theirs.values()))
    return {
        "equal": error < 1e-3
        and figures["clip_fraction"] > 0
        and abs(our_loss - loss.item()) < 1e-4
        and gradients[1].keys() == theirs.keys(),
        "our_loss": our_loss,
        "trl_loss": loss.item(),
        "relative_gradient_error": error,
        "clip_fraction": 2 * figures["clip_fraction"],
        "kl": 2 * figures["kl"],
    }
