"""A frozen vision tower's results, kept for the later epochs, runs and evaluations of one process."""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from runtime.engine.models import vision_weights

_ROOM = 2**29  # bytes. Epochs come round in turn, so keeping the first serves better than keeping the latest
_kept: dict[tuple[bytes, bytes, bool], tuple[Any, int]] = {}  # the features, and their bytes


def kept_features(model: Any, pixels: dict[str, Tensor], encode: Callable[[], Any]) -> Any:
    """`encode()`, once for the same tower, pixels and precision, whatever the model's or file's name."""
    if "_tower_digest" not in vars(model):
        weights = map(model.get_parameter, sorted(vision_weights(model)))
        model._tower_digest = _digest(weights) + model.config.vision_config.to_json_string().encode()
    key = model._tower_digest, _digest(pixels.values()), torch.is_autocast_enabled("cpu")
    if key in _kept:
        return _kept[key][0]
    features = encode()
    if sum(size for _, size in _kept.values()) < _ROOM:
        _kept[key] = features, sum(each.nbytes for each in tree_leaves(features) if isinstance(each, Tensor))
    return features


def _digest(tensors: Iterable[Tensor]) -> bytes:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(f"{tensor.shape}{tensor.dtype}".encode())
        digest.update(tensor.detach().flatten().view(torch.uint8).numpy().data)
    return digest.digest()
