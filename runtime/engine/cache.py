"""The key-value cache of the transformers engine."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicLayer


class RoomyLayer(DynamicLayer):
    """A layer of the cache with room for the tokens to come. The stock one copies itself whole for each."""

    def __init__(self, prompts: DynamicLayer, source: Tensor, room: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.lazy_initialization(prompts.keys, prompts.values)
        self.keys, self.values = prompts.keys.to(dtype), prompts.values.to(dtype)
        self._store = [nn.functional.pad(each, (0, 0, 0, room))[source] for each in (self.keys, self.values)]

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.keys, self.values = (each[:, :, : self.get_seq_length() + 1] for each in self._store)
        self.keys[:, :, -1:], self.values[:, :, -1:] = keys, values
        return self.keys, self.values

    def batch_select_indices(self, indices: Tensor) -> None:
        """Only the rows whose place changes are copied."""
        moved = (indices != torch.arange(len(indices), device=indices.device)).nonzero()[:, 0]
        for each in self._store:
            each[moved] = each[indices[moved]]
        self._store = [each[: len(indices)] for each in self._store]
