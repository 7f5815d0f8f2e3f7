"""Images as a packed pass takes them: their pixels, or a frozen vision tower's results, which are computed once."""

import functools
import hashlib
import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from runtime.data.images import Picture
from runtime.engine.models import ModelSpec, vision_weights

_ROOM = 2**29  # bytes. Epochs come round in turn, so keeping the first serves better than keeping the latest
_kept: dict[tuple[bytes, bytes, bool], tuple[Any, int]] = {}  # the features, and their bytes


def image_inputs(spec: ModelSpec, model: Any, pictures: list[Picture | None], reuse_features: bool) -> dict[str, Any]:
    """For rows about these `pictures`. `reuse_features` promises that the vision tower is as it was loaded."""
    if not (images := list(filter(None, pictures))):
        return {}
    # transformers ignores keywords that it doesn't know, and the model would then answer blind.
    if not reuse_features or "mm_encoder_outputs" not in inspect.signature(model.base_model.forward).parameters:
        return pixel_inputs(spec, images, model.device)

    def encode(image: Picture) -> Any:
        once = _encode_once if model.device.type == "cpu" else _encode  # a GPU is quick, and has no memory to spare
        return once(model, pixel_inputs(spec, [image], model.device))

    precision = model.dtype, torch.is_autocast_enabled(model.device.type)
    key = "features", spec.name, spec.max_pixels, precision, model.device
    features = [image.cached(key, functools.partial(encode, image)) for image in images]
    return {"mm_encoder_outputs": {"image": spec.family.join_features(features)}}


def pixel_inputs(spec: ModelSpec, images: list[Picture], device: torch.device) -> dict[str, Tensor]:
    return {
        key: torch.cat([spec.image_inputs(image)[key].to(device) for image in images], spec.family.pixel_dim)
        for key in spec.family.pixel_inputs
    }


@torch.no_grad()
def _encode(model: Any, pixels: dict[str, Tensor]) -> Any:
    output = model.base_model.get_image_features(**pixels, return_dict=True)
    output.last_hidden_state = output.last_hidden_state.new_empty(0)  # large, and never read
    return output


def _encode_once(model: Any, pixels: dict[str, Tensor]) -> Any:
    """For all epochs and runs of this process with the same tower, pixels and precision, whatever their names."""
    if "_tower_digest" not in vars(model):
        weights = map(model.get_parameter, sorted(vision_weights(model)))
        model._tower_digest = _digest(weights) + model.config.vision_config.to_json_string().encode()
    key = model._tower_digest, _digest(pixels.values()), torch.is_autocast_enabled("cpu")
    if key in _kept:
        return _kept[key][0]
    features = _encode(model, pixels)
    if sum(size for _, size in _kept.values()) < _ROOM:
        _kept[key] = features, sum(each.nbytes for each in tree_leaves(features) if isinstance(each, Tensor))
    return features


def _digest(tensors: Iterable[Tensor]) -> bytes:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(f"{tensor.shape}{tensor.dtype}".encode())
        digest.update(tensor.detach().flatten().view(torch.uint8).numpy().data)
    return digest.digest()
