"""Put a run's models on the node: check that they fit, then load the policy, the reference and the engines."""

import math
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from runtime.cluster.footprint import DIMENSIONS
from runtime.cluster.memory import GIB, JudgesOf, Plan, engine_roles, fitting_plan
from runtime.cluster.policy import Policy
from runtime.cluster.ranks import Cluster
from runtime.data.images import processed_sizes
from runtime.engine import Engine
from runtime.engine.cpu import has_bf16, keep_freed_memory
from runtime.engine.models import ModelSpec
from runtime.engine.transformers_engine import TransformersEngine
from runtime.engine.vllm_engine import VllmEngine
from runtime.errors import UserError
from runtime.gpus import choose_engine, count_ranks, require_engine
from runtime.settings import flag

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


def plan_cards(s: Any, judges: JudgesOf, presets: Mapping[str, Any], chosen: Collection[str] = ()) -> Plan:
    """The plan for the cards that `s.plan` names, if it fits. `chosen` are the settings that the user gave."""
    named = re.fullmatch(r"([1-9]\d{0,4})x([1-9]\d{0,4}(?:\.\d+)?)", s.plan)
    if not named:
        raise UserError(f"--plan takes the number of cards and the GB of each, such as 8x80, not {s.plan!r}")
    return fitting_plan(s, judges, int(float(named[2]) * _CARD_GB), int(named[1]), _other_presets(s, presets, chosen))


def check_node(s: Any, judges: JudgesOf, presets: Mapping[str, Any], chosen: Collection[str] = ()) -> None:
    """Refuse what can't run here, before data is read or weights are downloaded."""
    if torch.cuda.device_count():
        ranks = int(os.environ.get("WORLD_SIZE") or count_ranks(s.processes))
        fitting_plan(s, judges, _card_bytes(), ranks, _other_presets(s, presets, chosen))
    elif large := sorted(DIMENSIONS.keys() & {s.policy, *judges(s).values()}):
        raise UserError(
            f"The paper's models ({', '.join(large)}) are too large for a machine with no GPU. Use --preset small "
            "with its own models, which run on a CPU. --preset one-gpu needs one card of 24 GB."
        )
    require_engine(choose_engine(s.engine))


def _other_presets(s: Any, presets: Mapping[str, Any], chosen: Collection[str]) -> dict[str, Any]:
    """Each as it would be under the user's own flags, and under the values that a resumed run took over."""
    usual = vars(presets[s.preset])
    own = {name: value for name, value in vars(s).items() if name in chosen or value != usual[name]}
    return {name: replace(preset, **own) for name, preset in presets.items() if name != s.preset}


class Node:
    """Loads the models of a `grpo.Settings`, once it has seen that they fit. `judges` names a model for each role.

    `commits` pins hub models, by their names.
    """

    def __init__(
        self, s: Any, cluster: Cluster, judges: dict[str, str], images: Iterable[Path], commits: Mapping[str, str]
    ) -> None:
        self._s, self._cluster, self._plan = s, cluster, None
        self._engine_roles = engine_roles(judges)
        on_gpu = cluster.device.type == "cuda"
        self._dtype = torch.bfloat16 if s.precision == "bf16" or (s.precision is None and on_gpu) else torch.float32
        if not on_gpu:
            keep_freed_memory()
        if self._dtype == torch.bfloat16 and not on_gpu and not has_bf16():
            cluster.print("warning: this CPU has no bf16 instructions, so --precision fp32 is faster")
        square = math.isqrt(s.max_pixels), math.isqrt(s.max_pixels)
        sizes = cluster.on_main(lambda: processed_sizes(images, s.max_pixels))
        self._spec = _viewer("policy", s, commits)
        own = self._spec.longest_prompt(s.prompt, sizes or [square])
        if own + s.max_new_tokens > (limit := self._spec.text_config.max_position_embeddings):
            raise UserError(
                f"{s.policy}: a prompt of {own} tokens and {s.max_new_tokens} new ones exceed its context of {limit}; "
                "lower --max-new-tokens or --max-pixels"
            )
        # An engine also has room for images that weren't named, whose shape may take a little more than a square.
        room = max(own, self._spec.longest_prompt(s.prompt, [square]) * 9 // 8 + 16)
        self._roles = {"policy": (self._spec, room + s.max_new_tokens)}
        for role, name in judges.items():
            if role == "completeness" and not (s.weighs_queries and s.sampler_start == "image"):
                self._roles[role] = ModelSpec(name, s.max_pixels, revision=commits.get(name)), s.judge_context
                continue
            spec = _viewer(f"{role}_judge", s, commits)
            if (tokens := spec.longest_prompt("", {square, *sizes})) + _QUESTION_TOKENS > s.judge_context:
                raise UserError(
                    f"An image takes up to {tokens} tokens of the {role} judge's {s.judge_context}, which leaves too "
                    "few for a question; raise --judge-context or lower --max-pixels"
                )
            self._roles[role] = spec, s.judge_context
        if on_gpu:
            self._plan = fitting_plan(s, lambda _: judges, _card_bytes(), cluster.size, {})
            cluster.print(self._plan)

    def load_policy(self) -> Policy:
        options = {name: getattr(self._s, name) for name in ("freeze_vision", "activation_checkpointing", "lora_rank")}
        return Policy(self._spec, self._cluster, self._dtype, seed=self._s.seed, **options)

    def load_reference(self, policy: Policy) -> Policy:
        if self._s.lora_rank:
            return policy.without_adapters()
        return Policy(self._spec, self._cluster, self._dtype, trainable=False)

    def start_engines(self, policy: Policy) -> dict[str, Engine]:
        engines: dict[str, Engine] = {}
        for roles in self._engine_roles:
            engines |= dict.fromkeys(roles, self._start_engine(roles, policy))
        return engines

    def _start_engine(self, roles: tuple[str, ...], policy: Policy) -> Engine:
        spec, context = self._roles[roles[0]]
        if choose_engine(self._s.engine) == "vllm":
            budget = self._plan.engines[roles] if self._plan else None
            return VllmEngine(
                spec, context, self._dtype, budget, self._s.cuda_graphs, timeout_minutes=self._s.timeout_minutes
            )
        if "policy" in roles and not policy.sharded:
            return TransformersEngine(spec, context, policy.model, policy.reuse_features, self._dtype)
        # Beside an unsharded policy, a judge computes exactly as it does, so they can share image features.
        model = spec.load(self._dtype if policy.sharded else torch.float32).to(self._cluster.device)
        return TransformersEngine(spec, context, model, dtype=self._dtype)


def _viewer(setting: str, s: Any, commits: Mapping[str, str]) -> ModelSpec:
    name = getattr(s, setting)
    spec = ModelSpec(name, s.max_pixels, revision=commits.get(name))
    if not spec.sees:
        other = ", or use --sampler-start captions or uniform" if setting == "completeness_judge" else ""
        raise UserError(f"{flag(setting)} {spec.name} can't see images; name a vision-language model{other}")
    return spec


def _card_bytes() -> int:
    return torch.cuda.get_device_properties(int(os.environ.get("LOCAL_RANK", 0))).total_memory
