"""A loaded image together with what models have computed from it."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from PIL import Image

from runtime.images import fit_image, load_image

_T = TypeVar("_T")
_COMPUTING = threading.RLock()  # processors are not thread-safe, and the loader runs them in the background


@dataclass(frozen=True, eq=False)
class Picture:
    """The one image that the policy, its engine and the judges all see."""

    image: Image.Image
    path: Path | None = None
    _results: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    def cached(self, key: Hashable, compute: Callable[[], _T]) -> _T:
        """Run `compute` once for each key. The result lives as long as the picture."""
        if key not in self._results:
            with _COMPUTING:
                if key not in self._results:
                    self._results[key] = compute()
        return self._results[key]


def load_picture(path: Path, max_pixels: int) -> Picture:
    return Picture(fit_image(load_image(path), max_pixels), path)
