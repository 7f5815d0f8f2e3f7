"""The bytes that one model takes on a card, from its config alone. bench/gpu_check.py compares them with a real run."""

import copy
import functools
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

import torch
from torch import nn

from runtime.engine.families import VisionShape, find_family, most_image_tokens
from runtime.engine.models import auto_class, read_config
from runtime.engine.packing import LOGITS_PER_CHUNK
from runtime.errors import UserError

DIMENSIONS = tomllib.loads(Path(__file__).with_name("dimensions.toml").read_text("utf-8"))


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
