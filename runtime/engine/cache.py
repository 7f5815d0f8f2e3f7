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

    def shrink(self, rows: int, gaps: Tensor, fillers: Tensor) -> None:
        """Keep the first `rows`, once later ones have filled the `gaps` among them. No other row is copied."""
        for each in self._store:
            each[gaps] = each[fillers]
        self._store = [each[:rows] for each in self._store]
