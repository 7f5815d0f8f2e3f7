"""The figures of a step's updates, pooled over micro-batches and ranks."""

import math
from collections import defaultdict
from typing import Any

from torch import Tensor

from runtime.cluster import Cluster


class UpdateLog:
    def __init__(self) -> None:
        self.grad_norms: list[float] = []  # one for each update
        self._sums: dict[str, Any] = defaultdict(float)  # left on the device, so that adding doesn't wait for it

    def add(self, loss: Tensor, per_token: dict[str, Tensor]) -> None:
        self._sums["loss"] += loss.detach()
        self._sums["tokens"] += len(next(iter(per_token.values())))
        for name, values in per_token.items():
            self._sums[name] += values.sum()

    def summary(self, cluster: Cluster) -> dict[str, Any]:
        """Means over tokens, but for the loss and the norm, which are means over updates."""
        ranks = cluster.gather([{name: float(value) for name, value in self._sums.items()}])
        totals = {name: sum(rank[name] for rank in ranks) for name in self._sums}
        loss, tokens = totals.pop("loss"), totals.pop("tokens")
        finite = list(filter(math.isfinite, self.grad_norms))
        return {name: total / tokens for name, total in totals.items()} | {
            "loss": loss / len(self.grad_norms),
            "grad_norm": sum(finite) / len(finite) if finite else None,
            "skipped_updates": len(self.grad_norms) - len(finite),
        }
