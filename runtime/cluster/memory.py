"""How one GPU's memory is divided between the trainer and the engines, and what to change if they don't fit.

All is worked out from the models' configs. bench/gpu_check.py compares the trainer's part with a real run.
"""

import copy
import functools
import itertools
import math
import tomllib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Protocol

import torch
from torch import nn

from runtime.engine.families import VisionShape, find_family, most_image_tokens
from runtime.engine.models import auto_class, read_config
from runtime.engine.packing import LOGITS_PER_CHUNK
from runtime.engine.transformers_engine import CACHE_TOKENS
from runtime.engine.vllm_engine import MAX_SEQUENCES, Budget
from runtime.errors import UserError
from runtime.settings import flag

DIMENSIONS = tomllib.loads(Path(__file__).with_name("dimensions.toml").read_text("utf-8"))
GIB = 2**30
USABLE = 0.9  # the rest covers CUDA, NCCL and fragmentation
_ENGINE_WORKSPACE = 2 * GIB  # activations, sampling and CUDA graphs
_POLICY_CACHE_WEIGHT = 8  # against 1 for a judge, whose requests end after a single token
_NOT_SIZED = "+ activations, which the plan can't size without packing. It leaves them 3/4 of what is spare"


@dataclass(frozen=True, match_args=False)
class Workload(Protocol):
    """The fields of `grpo.Settings` that decide what a card holds."""

    policy: str
    prompt: str
    precision: Literal["bf16", "fp32"] | None
    freeze_vision: bool
    lora_rank: int
    beta: float
    max_pixels: int
    max_new_tokens: int
    group_size: int
    images_per_step: int
    judge_context: int
    micro_batch_tokens: int
    activation_checkpointing: bool
    packing: bool
    preset: Literal["paper", "one-gpu", "small"]
    engine: Literal["vllm", "transformers"] | None
    processes: int | None
    plan: str | None
    force: bool

    @property
    def shows_images(self) -> bool: ...

    @property
    def judge_models(self) -> dict[str, str]: ...


# ---- What one model takes ----


@dataclass(frozen=True)
class TrainerBytes:
    """One rank's part."""

    weights: int  # the policy's and the reference's
    optimizer: int  # the gradient, and AdamW's two moments
    activations: int  # all that the largest pass adds; 0 if the formula doesn't cover this model

    @property
    def total(self) -> int:
        return self.weights + self.optimizer + self.activations


@functools.cache
def skeleton(name: str) -> Any:
    """The model's layers without their values."""
    import transformers  # --help shouldn't wait for it

    known = copy.deepcopy(DIMENSIONS.get(name))
    config = transformers.AutoConfig.for_model(**known) if known else read_config(name)
    try:
        with torch.device("meta"):
            return auto_class(config).from_config(config)
    except ValueError as error:
        raise UserError(f"{name}: its type, {config.model_type}, isn't supported for training or judging") from error


def value_bytes(s: Workload) -> int:
    return 4 if s.precision == "fp32" else 2


def cache_bytes_per_token(name: str, s: Workload) -> int:
    text = skeleton(name).config.get_text_config()
    key_heads = getattr(text, "num_key_value_heads", text.num_attention_heads)
    head = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    return 2 * text.num_hidden_layers * key_heads * head * value_bytes(s)


def longest_sequence(s: Workload) -> int:
    """An image with its markers, the prompt at a token for each character, and a caption."""
    image = most_image_tokens(skeleton(s.policy).config, s.max_pixels)
    return image * 9 // 8 + 32 + len(s.prompt) + s.max_new_tokens


def trainer_bytes(s: Workload, ranks: int) -> TrainerBytes:
    """Under FSDP."""
    model, size = skeleton(s.policy), value_bytes(s)
    if not hasattr(model.config, "vision_config"):
        raise UserError(f"--policy {s.policy} is a text model; name a model that can see images")
    family = find_family(model.config) if s.packing else None
    parts = [model.get_decoder() if s.freeze_vision else model.base_model]
    if s.lora_rank:  # the frozen model is the reference too
        layers = [layer for part in parts for layer in part.modules() if type(layer) is nn.Linear]
        trained = s.lora_rank * sum(layer.in_features + layer.out_features for layer in layers)
        weights = model.num_parameters() * size + trained * 4
    else:
        trained = sum(each.numel() for each in nn.ModuleList([*parts, model.get_output_embeddings()]).parameters())
        weights = model.num_parameters() * (4 + (size if s.beta > 0 else 0))
    activations = _activation_bytes(s, model, family.vision_shape(model.config, s.max_pixels)) if family else 0
    return TrainerBytes(weights // ranks, trained * 12 // ranks, activations)


def _activation_bytes(s: Workload, model: Any, vision: VisionShape) -> int:
    """Of the largest pass that `fill_passes` can make. The factors are those of Qwen3-VL's layers, rounded."""
    text, size, head = model.config.get_text_config(), value_bytes(s), model.get_output_embeddings().weight
    tokens = max(s.micro_batch_tokens, longest_sequence(s))
    patches = 0 if s.freeze_vision else max(vision.tokens, s.micro_batch_tokens // 4) * vision.patches_per_token
    text_layer = tokens * (18 * text.hidden_size + 4 * text.intermediate_size) * size
    vision_layer = patches * vision.saved * size
    kept = text.num_hidden_layers * text_layer + vision.layers * vision_layer  # for the backward pass
    recomputed = 0
    if s.activation_checkpointing:  # it keeps each layer's input, and computes one layer again at a time
        kept, recomputed = kept // 20, 3 * max(text_layer, vision_layer) // 2

    # On top comes a chunk of logits in five fp32 forms, or else the layer at work, whole and with its gradient.
    logits = 20 * min(LOGITS_PER_CHUNK, (tokens - vision.tokens) * len(head))
    layer = 4 * text.hidden_size * text.intermediate_size * (2 * size if s.lora_rank else 3 * size + 4)
    peak = kept + max(logits, recomputed + layer)
    # FSDP holds the embeddings and the output head whole through a pass. Their gradient is then reduced in fp32.
    ends = head.numel() * (1 if head is model.get_input_embeddings().weight else 2)
    return peak + ends * size if s.lora_rank else max(peak, ends * 8) + 2 * ends * size


# ---- The plan ----


@dataclass(frozen=True)
class Plan:
    ranks: int
    card_bytes: int
    trainer: TrainerBytes
    engines: dict[tuple[str, ...], Budget]  # by the roles that each serves
    workspace_bytes: int
    spare_bytes: int  # with the smallest caches that work; below 0 if the plan doesn't fit
    rollout_tokens: int  # the most that vLLM would keep in the policy's cache at once; 0 for the other engine
    warning: str = ""  # why it would be refused, but for --force

    def __str__(self) -> str:
        trainer, usable = self.trainer, self.card_bytes * USABLE
        lines = [
            f"Memory plan for {self.ranks} x {self.card_bytes / GIB:.1f} GiB, in GiB on each card (estimates):",
            f"  trainer: {trainer.weights / GIB:.1f} weights + {trainer.optimizer / GIB:.1f} gradient and optimizer "
            + (f"+ {trainer.activations / GIB:.1f} activations" if trainer.activations else _NOT_SIZED),
        ]
        for roles, budget in self.engines.items():
            cache = f"{budget.cache_bytes / GIB:.1f} cache ({budget.cache_tokens:,} tokens)"
            lines.append(f"  {' and '.join(roles)} engine: {budget.weight_bytes / GIB:.1f} weights + {cache}")
        lines.append(f"  engines' workspace: {self.workspace_bytes / GIB:.1f}")
        lines.append(f"  needed: {(usable - self.spare_bytes) / GIB:.1f} of the {usable / GIB:.1f} that a plan may use")
        if (share := self.engines["policy",].cache_tokens / max(1, self.rollout_tokens)) < 1:
            lines.append(
                f"The policy's cache holds {share:.0%} of the {self.rollout_tokens:,} tokens that a rollout can take. "
                "When it is full, vLLM preempts captions and computes them again, which costs only time. Whatever "
                "shrinks the trainer, such as --activation-checkpointing or a lower --micro-batch-tokens, enlarges it."
            )
        return "\n".join(filter(None, [*lines, self.warning]))


def engine_roles(judges: dict[str, str]) -> list[tuple[str, ...]]:
    """The roles of each engine. Judges of one model share it. The policy's weights change, so it has its own."""
    by_model: dict[Path, list[str]] = {}
    for role, name in judges.items():
        by_model.setdefault(Path(name).resolve(), []).append(role)
    return [("policy",), *map(tuple, by_model.values())]


def plan_memory(s: Workload, judges: dict[str, str], card_bytes: int, ranks: int) -> Plan:
    """vLLM's caches get whatever the rest leaves. The transformers engine has one only while it samples."""
    trainer, on_vllm = trainer_bytes(s, ranks), s.engine != "transformers"
    weights, per_token, least, claims = {}, {}, {}, {}
    for roles in engine_roles(judges):
        name = judges.get(roles[0], s.policy)
        weights[roles] = skeleton(name).num_parameters() * value_bytes(s)
        per_token[roles] = cache_bytes_per_token(name, s)
        if "policy" in roles:
            tokens, claims[roles] = 2 * longest_sequence(s) if on_vllm else CACHE_TOKENS, _POLICY_CACHE_WEIGHT
        else:
            tokens, claims[roles] = 2 * s.judge_context if on_vllm else 0, 1
        least[roles] = tokens * per_token[roles]
    workspace = _ENGINE_WORKSPACE * (len(weights) if on_vllm else 1)
    spare = int(card_bytes * USABLE) - trainer.total - sum(weights.values()) - sum(least.values()) - workspace

    budgets, for_caches = {}, max(spare, 0) // (1 if trainer.activations else 4) if on_vllm else 0
    for roles in weights:
        cache = least[roles] + for_caches * claims[roles] // sum(claims.values())
        # vLLM refuses to start unless this share is free, so a forced run doesn't claim the assumed workspace.
        share = min(1, (weights[roles] + cache + (_ENGINE_WORKSPACE if spare >= 0 else 0)) / card_bytes)
        budgets[roles] = Budget(weights[roles], cache, cache // per_token[roles], share)
    return Plan(ranks, card_bytes, trainer, budgets, workspace, spare, _rollout_tokens(s, ranks) if on_vllm else 0)


def _rollout_tokens(s: Workload, ranks: int) -> int:
    """With every caption at its longest. A group's captions share their prompt."""
    groups = math.ceil(min(s.images_per_step / ranks, MAX_SEQUENCES / s.group_size))
    return groups * (longest_sequence(s) + (s.group_size - 1) * s.max_new_tokens)


def fitting_plan(
    s: Workload, judges: dict[str, str], card_bytes: int, ranks: int, presets: Mapping[str, Workload]
) -> Plan:
    """The plan, or else an error that names changes. Each was planned in its turn, and fits.

    With `s.force` the error becomes the plan's last lines, so whoever prints the plan gives the warning.
    """

    def fits(s: Workload, ranks: int = ranks, judges: dict[str, str] = judges) -> bool:
        return plan_memory(s, judges, card_bytes, ranks).spare_bytes >= 0

    plan = plan_memory(s, judges, card_bytes, ranks)
    if plan.spare_bytes >= 0:
        return plan
    ways = _fewest_flags(s, fits)
    for name, preset in presets.items():
        with suppress(UserError):  # its models' configs can't be fetched
            if fits(preset, judges=preset.judge_models):
                ways.append(f"--preset {name}")
                break
    ways += [f"{more} such cards" for more in (2, 4, 8, 16, 32, 64) if more > ranks and fits(s, more)][:1]
    advice = "\n  ".join(["Any one of these lines makes it fit:", *ways]) if ways else "Use smaller models."
    excess = f"{-plan.spare_bytes / GIB:.1f} GiB more than fits."
    if s.force:
        warning = f"warning: this is {excess} --force goes on with the smallest caches, and may run out of memory."
        return replace(plan, warning=f"{warning} {advice}")
    plan = replace(plan, rollout_tokens=0)  # a run that doesn't start preempts nothing
    raise UserError(f"{plan}\nThis is {excess} It is an estimate, and --force tries all the same. {advice}")


def _fewest_flags(s: Workload, fits: Callable[[Workload], bool]) -> list[str]:
    """Up to three sets of flags. The flags that alter the experiment least come first."""
    wanted: dict[str, Any] = {
        "activation_checkpointing": True,
        "micro_batch_tokens": min(s.micro_batch_tokens, 2048),
        "precision": s.precision and "bf16",
        "freeze_vision": True,
        "lora_rank": min(s.lora_rank or 16, 16),
        "max_pixels": min(s.max_pixels, 512**2),
    }
    changes = [(name, value) for name, value in wanted.items() if getattr(s, name) != value]
    for count in range(1, len(changes) + 1):
        ways = []
        for chosen in itertools.combinations(changes, count):
            if fits(replace(s, **dict(chosen))):
                ways.append(
                    " ".join(flag(name) if value is True else f"{flag(name)} {value}" for name, value in chosen)
                )
        if ways:
            return ways[:3]
    return []
