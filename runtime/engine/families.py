"""What packing needs to know of a model. One with no family works too, more slowly, through `plain.py`.

To add one, subclass `Family` and list it in `FAMILIES`.
"""

import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class VisionShape:
    """What the memory plan needs to know of a vision tower."""

    tokens: int  # the most that one image becomes
    patches_per_token: int
    layers: int
    saved: int  # values that a layer keeps of each patch for the backward pass


class Family:
    """A text model or one of no known family, and the defaults for the others."""

    placeholders: tuple[str, ...] = ()  # tokens that stand for pixels, which must never be sampled
    pixel_inputs: tuple[str, ...] = ()  # the processor's outputs that the vision tower reads
    pixel_dim = 0  # the dimension along which several images' inputs are joined
    position_axes = 1

    def image_options(self, image_processor: Any, max_pixels: int) -> dict[str, Any]:
        """Settings of the image processor that keep an image within `max_pixels`."""
        return {}

    def vision_shape(self, config: Any, max_pixels: int) -> VisionShape:
        """That of a plain ViT of a fixed resolution, whose every patch becomes a token."""
        vision = config.vision_config
        saved = 8 * vision.hidden_size + 2 * vision.intermediate_size
        return VisionShape((vision.image_size // vision.patch_size) ** 2, 1, vision.num_hidden_layers, saved)

    def adapt(self, model: Any) -> None:
        """Change how a loaded model computes, but not its results or the names of its weights."""

    def positions(self, model: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
        """The positions `[axes, tokens]` of a prompt up to the end of its image."""
        return torch.arange(inputs["input_ids"].shape[1])[None]

    def join_features(self, outputs: list[Any]) -> Any:
        """Join several images' results of `get_image_features` into what the model's forward takes."""
        return SimpleNamespace(pooler_output=torch.cat([output.pooler_output for output in outputs]))


class _QwenVL(Family):
    placeholders = ("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>")
    pixel_inputs = ("pixel_values", "image_grid_thw")
    position_axes = 3  # time, height and width

    def image_options(self, image_processor: Any, max_pixels: int) -> dict[str, Any]:
        # Despite their names, both edges are areas.
        min_pixels = min(image_processor.size["shortest_edge"], max_pixels)
        return {"size": {"shortest_edge": min_pixels, "longest_edge": max_pixels}}

    def vision_shape(self, config: Any, max_pixels: int) -> VisionShape:
        vision, merged = config.vision_config, config.vision_config.spatial_merge_size**2
        widths, mlp_widths = (15, 4) if config.model_type == "qwen2_5_vl" else (11, 2)  # its MLP is gated
        saved = widths * vision.hidden_size + mlp_widths * vision.intermediate_size
        return VisionShape(max_pixels // (merged * vision.patch_size**2), merged, vision.depth, saved)

    def adapt(self, model: Any) -> None:
        model.model.visual.patch_embed.proj.__class__ = _PatchProjection
        model.model.visual.register_forward_pre_hook(_lengths_on_host, with_kwargs=True)

    def positions(self, model: Any, inputs: dict[str, Tensor]) -> Tensor:
        positions, _ = model.model.get_rope_index(
            inputs["input_ids"], inputs["mm_token_type_ids"], image_grid_thw=inputs["image_grid_thw"]
        )
        return positions[:, 0]

    def join_features(self, outputs: list[Any]) -> Any:
        levels = zip(*(output.get("deepstack_features", []) for output in outputs), strict=True)
        return SimpleNamespace(
            pooler_output=[output.pooler_output[0] for output in outputs],
            deepstack_features=[[features[0] for features in level] for level in levels],
        )


class _PatchProjection(nn.Conv3d):
    """A kernel as large as its input is a linear layer. cuDNN's convolution is very slow or faulty on some cards."""

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return nn.functional.linear(input.flatten(1), weight.flatten(1), bias)[..., None, None, None]


def _lengths_on_host(tower: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Each layer reads where the images end, three times. From a GPU that is a wait, which stops FSDP's prefetch."""
    from transformers import vision_utils

    grid = (options["grid_thw"] if len(arguments) < 2 else arguments[1]).cpu()
    lengths = {"cu_seqlens": vision_utils.get_vision_cu_seqlens(grid)}
    if hasattr(tower, "window_size"):
        sizes = tower.spatial_merge_size, tower.window_size, tower.patch_size
        lengths["window_index"], lengths["cu_window_seqlens"] = vision_utils.get_vision_window_index(grid, *sizes)
    return arguments, lengths | options


class _SmolVLM(Family):
    placeholders = ("<image>", "<fake_token_around_image>", "<global-img>")
    pixel_inputs = ("pixel_values", "pixel_attention_mask")
    pixel_dim = 1  # tiles

    def image_options(self, image_processor: Any, max_pixels: int) -> dict[str, Any]:
        tile = image_processor.max_image_size["longest_edge"]
        tiles_across = max(1, min(math.isqrt(max_pixels), image_processor.size["longest_edge"]) // tile)
        return {"do_image_splitting": tiles_across > 1, "size": {"longest_edge": tiles_across * tile}}

    def vision_shape(self, config: Any, max_pixels: int) -> VisionShape:
        tile, merged = super().vision_shape(config, max_pixels), config.scale_factor**2
        across = min(math.isqrt(max_pixels) // config.vision_config.image_size, 4)  # the published processors' limit
        tiles = across**2 + 1 if across > 1 else 1  # with one for the whole image
        return VisionShape(tiles * tile.tokens // merged, merged, tile.layers, tile.saved)


class _Llava(Family):
    placeholders = ("<image>",)
    pixel_inputs = ("pixel_values",)

    def join_features(self, outputs: list[Any]) -> Any:
        return SimpleNamespace(pooler_output=[output.pooler_output[0] for output in outputs])


# By model type. Models of one type whose encoders differ, as LLaVA's do, are listed with the encoder's type.
FAMILIES: dict[str, Family] = {
    "qwen3_vl": _QwenVL(),
    "qwen2_5_vl": _QwenVL(),
    "idefics3": _SmolVLM(),
    "llava with siglip_vision_model": _Llava(),
}


def find_family(config: Any) -> Family | None:
    """None for a text model, and for one that sees but isn't listed."""
    encoder = getattr(getattr(config, "vision_config", None), "model_type", "")
    return FAMILIES.get(f"{config.model_type} with {encoder}") or FAMILIES.get(config.model_type)


def most_image_tokens(config: Any, max_pixels: int) -> int:
    """That one image becomes. For a model with no family it is a guess."""
    family = find_family(config)
    return family.vision_shape(config, max_pixels).tokens if family else 4096
