"""A tiny Qwen3-VL for the drawn world: a vision tower that sees, and a supervised start on given captions."""

import functools
from collections.abc import Callable
from pathlib import Path

import torch

from grpo import Settings
from runtime.cluster import Cluster
from runtime.cluster.policy import Policy
from runtime.data.images import Picture
from runtime.engine.models import ModelSpec, Prompt
from runtime.run.exports import export_model
from runtime.seeds import random_stream
from studies import world
from studies.random_models import ROPE, save_random_model
from studies.supervised import finetune

_TEXT = {
    "hidden_size": 96,
    "num_attention_heads": 6,
    "num_key_value_heads": 6,
    "initializer_range": 0.05,
    # So large a base leaves most dimensions unrotated, and a place's name can then find its cell from any distance.
    "rope_parameters": ROPE | {"rope_theta": 1e8},
}
_VISION = {"depth": 1, "out_hidden_size": 96, "num_position_embeddings": 36, "deepstack_visual_indexes": []}
_WORDS = (*world.WORDS, *Settings.prompt.removesuffix(".").split(), "user", "assistant")
_SCENES = 1500
_SCENES_PER_STEP, _CAPTIONS_PER_SCENE = 12, 2

_Examples = Callable[[int], list[tuple[world.Scene, Picture]]]  # of a step


def supervised_start(out: Path, seed: int, steps: int, caption: Callable[[world.Scene, int], str]) -> str:
    """Train from random weights on `caption(scene, seed)`, or resume. Returns the model's folder."""
    if (out / "final").exists():
        return str(out / "final")
    examples = _examples(seed)

    def batch(step: int) -> list[tuple[Prompt, str]]:
        seeds = random_stream(seed, step).integers(2**32, size=_CAPTIONS_PER_SCENE).tolist()
        return [(Prompt(Settings.prompt, p), caption(scene, each)) for scene, p in examples(step) for each in seeds]

    seeing_model(out / "seeing", seed, steps // 2)
    policy = Policy(ModelSpec(str(out / "seeing"), world.SIZE**2), Cluster(), freeze_vision=True)
    finetune(policy, batch, steps, lr=3e-3, out=out)
    return str(out / "final")


def seeing_model(folder: Path, seed: int, steps: int) -> None:
    """Write a model whose vision tower sees and whose language model is random, unless it is there."""
    if not folder.exists():
        name = save_random_model(folder.with_name("random"), seed=seed, words=_WORDS, text=_TEXT, vision=_VISION)
        policy = Policy(ModelSpec(name, world.SIZE**2), Cluster())
        _teach_vision(policy, _examples(seed), steps)
        export_model(folder, policy)


def _examples(seed: int) -> _Examples:
    @functools.cache
    def example(index: int) -> tuple[world.Scene, Picture]:
        scene = world.scene(f"start-{seed}-{index}")
        return scene, Picture(world.draw(scene))

    return lambda step: [example((step * _SCENES_PER_STEP + i) % _SCENES) for i in range(_SCENES_PER_STEP)]


def _teach_vision(policy: Policy, examples: _Examples, steps: int) -> None:
    """Stand in for a pretrained encoder: fit each image token to the summed embeddings of its cell's words.

    From captions alone, a model this small is still blind after minutes of training.
    """
    spec, tower, device = policy.spec, policy.model.base_model.visual, policy.cluster.device
    table = policy.model.get_input_embeddings().weight.detach()
    embeddings = {word: table[spec.encode_text([f" {word}"])[0][0]] for word in world.WORDS}
    torch.nn.init.normal_(tower.pos_embed.weight, std=0.3)  # or the pixels drown the place
    optimizer = torch.optim.AdamW(tower.parameters())
    for step in range(steps):
        scenes, pictures = zip(*examples(step), strict=True)
        cells = [[place, *scene.cells.get(place, {}).values()] for scene in scenes for place in world.PLACES]
        targets = torch.stack([torch.stack([embeddings[word] for word in words]).sum(0) for words in cells])
        inputs = (torch.cat([spec.image_inputs(each)[key] for each in pictures]) for key in spec.family.pixel_inputs)
        (tower(*(each.to(device) for each in inputs)).pooler_output - targets).square().mean().backward()
        optimizer.param_groups[0]["lr"] = 2e-3 * min((step + 1) / 20, 1 - step / steps)
        optimizer.step()
        optimizer.zero_grad()
