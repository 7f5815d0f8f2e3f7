"""What `grpo.load_models` has to know first: which engines a rank needs, and that they and the trainer fit."""

import math
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch

from runtime.cluster.memory import DIMENSIONS, GIB, Plan, Workload, engine_roles, fitting_plan, skeleton
from runtime.cluster.policy import Policy
from runtime.cluster.ranks import Cluster
from runtime.data.images import processed_sizes
from runtime.engine import Engine
from runtime.engine.cpu import has_bf16, keep_freed_memory
from runtime.engine.families import find_family
from runtime.engine.models import ModelSpec
from runtime.engine.transformers_engine import TransformersEngine
from runtime.engine.vllm_engine import Budget
from runtime.errors import UserError
from runtime.gpus import choose_engine, count_ranks, require_engine

_QUESTION_TOKENS = 256
_CARD_GB = 0.98 * GIB  # what PyTorch finds of each GB that a card is sold with


@dataclass(frozen=True)
class Models:
    policy: Policy
    reference: Policy | None
    engines: dict[str, Engine]  # by role: "policy", and each judge's. Judges of one model have the same engine

    @property
    def image_engines(self) -> list[Engine]:
        """Those that see a step's images."""
        return [engine for role, engine in self.engines.items() if role != "completeness"]


def plan_cards(s: Workload, presets: Mapping[str, Workload], chosen: Collection[str] = ()) -> Plan:
    """The plan for the cards that `s.plan` names, if it fits. `chosen` are the settings that the user gave."""
    named = re.fullmatch(r"([1-9]\d{0,4})x([1-9]\d{0,4}(?:\.\d+)?)", s.plan or "")
    if not named:
        raise UserError(f"--plan takes the number of cards and the GB of each, such as 8x80, not {s.plan!r}")
    for role, name in {"policy": s.policy, **s.judge_models}.items():  # what a run refuses, as far as configs tell
        if role != "completeness" or s.shows_images:
            config = skeleton(name).config
            if family := find_family(config):
                image = family.vision_shape(config, s.max_pixels).tokens
                _require_room(s, role, name, image, config.get_text_config().max_position_embeddings)
            elif not hasattr(config, "vision_config"):
                _require_room(s, role, name, None, 0)
    ranks, card_bytes = int(named[1]), int(float(named[2]) * _CARD_GB)
    return fitting_plan(s, s.judge_models, card_bytes, ranks, _other_presets(s, presets, chosen))


def check_node(s: Workload, presets: Mapping[str, Workload], chosen: Collection[str] = ()) -> None:
    """Refuse what can't run here, before data is read or weights are downloaded."""
    if torch.cuda.device_count():
        ranks = int(os.environ.get("WORLD_SIZE") or count_ranks(s.processes))
        fitting_plan(s, s.judge_models, _card_bytes(), ranks, _other_presets(s, presets, chosen))
    elif large := sorted(DIMENSIONS.keys() & {s.policy, *s.judge_models.values()}):
        raise UserError(
            f"The paper's models ({', '.join(large)}) are too large for a machine with no GPU. Use --preset small "
            "with its own models, which run on a CPU. --preset one-gpu needs one card of 24 GB."
        )
    require_engine(choose_engine(s.engine))


def _other_presets(s: Workload, presets: Mapping[str, Workload], chosen: Collection[str]) -> dict[str, Workload]:
    """Each as it would be under the user's own flags, and under the values that a resumed run took over."""
    usual = vars(presets[s.preset])
    own = {name: value for name, value in vars(s).items() if name in chosen or value != usual[name]}
    return {name: replace(preset, **own) for name, preset in presets.items() if name != s.preset}


@dataclass(frozen=True)
class EnginePlan:
    roles: tuple[str, ...]  # that it serves
    spec: ModelSpec
    context: int  # in tokens
    budget: Budget | None  # its part of a GPU


def plan_engines(
    s: Workload, cluster: Cluster, judges: dict[str, str], images: Iterable[Path], commits: Mapping[str, str]
) -> list[EnginePlan]:
    """The policy's engine first, and then one for each model in `judges`. Refuses what wouldn't fit.

    `commits` pins hub models, by their names.
    """
    specs = {}
    for role, name in {"policy": s.policy, **judges}.items():
        specs[role] = ModelSpec(name, s.max_pixels, commits.get(name), s.packing)
    square = math.isqrt(s.max_pixels), math.isqrt(s.max_pixels)
    sizes = cluster.on_main(lambda: processed_sizes(images, s.max_pixels)) or [square]
    for role, spec in specs.items():
        if role != "completeness" or s.shows_images:
            text, shapes = (s.prompt, sizes) if role == "policy" else ("", [square, *sizes])
            _require_room(s, role, spec.name, spec.longest_prompt(text, shapes) if spec.sees else None, spec.context)

    # An engine also has room for images that weren't named, whose shape may take a little more than a square.
    longest = specs["policy"].longest_prompt
    prompt = max(longest(s.prompt, sizes), longest(s.prompt, [square]) * 9 // 8 + 16)
    contexts = {"policy": prompt + s.max_new_tokens} | dict.fromkeys(judges, s.judge_context)

    budgets = {}
    if cluster.device.type == "cuda":
        cluster.print(plan := fitting_plan(s, judges, _card_bytes(), cluster.size, {}))
        budgets = plan.engines
    else:
        keep_freed_memory()
        if s.precision == "bf16" and not has_bf16():
            cluster.print("warning: this CPU has no bf16 instructions, so --precision fp32 is faster")
    return [
        EnginePlan(roles, specs[roles[0]], contexts[roles[0]], budgets.get(roles)) for roles in engine_roles(judges)
    ]


def _require_room(s: Workload, role: str, name: str, prompt: int | None, context: int) -> None:
    """For a model that is shown images. `prompt` is the tokens of one with an image, or None if it can't see."""
    if prompt is None:
        flag = "--policy" if role == "policy" else f"--{role}-judge"
        other = ", or use --sampler-start captions or uniform" if role == "completeness" else ""
        raise UserError(f"{flag} {name} can't see images; name a vision-language model{other}")
    if role == "policy" and prompt + s.max_new_tokens > context:
        raise UserError(
            f"{name}: a prompt of {prompt} tokens and {s.max_new_tokens} new ones exceed its context of {context}; "
            "lower --max-new-tokens or --max-pixels"
        )
    if role != "policy" and prompt + _QUESTION_TOKENS > s.judge_context:
        raise UserError(
            f"An image takes up to {prompt} tokens of the {role} judge's {s.judge_context}, which leaves too few for a "
            "question; raise --judge-context or lower --max-pixels"
        )


def default_precision() -> Literal["bf16", "fp32"]:
    return "bf16" if torch.cuda.is_available() else "fp32"


def compute_dtype(precision: str | None) -> torch.dtype:
    return torch.bfloat16 if (precision or default_precision()) == "bf16" else torch.float32


def transformers_engine(plan: EnginePlan, policy: Policy) -> TransformersEngine:
    if "policy" in plan.roles and not policy.sharded:
        return TransformersEngine(plan.spec, plan.context, policy.model, policy.reuse_features, policy.dtype)
    # Beside an unsharded policy, a judge computes exactly as it does, so they can share image features.
    model = plan.spec.load(policy.dtype if policy.sharded else torch.float32).to(policy.cluster.device)
    return TransformersEngine(plan.spec, plan.context, model, dtype=policy.dtype)


def _card_bytes() -> int:
    return torch.cuda.get_device_properties(int(os.environ.get("LOCAL_RANK", 0))).total_memory
