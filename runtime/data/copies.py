"""Whether one image is a copy of another, even a resized or recompressed one.

A hash finds the images that look alike from afar. So do all tables of one layout, so the nearest few are then compared
at a size where text shows. docs/data.md measures both kinds of mistake.
"""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

from runtime.data.images import decode_image, load_image, read_image_bytes

_HASH_DISTANCE = 48  # of 256 bits; unrelated photos differ in about 128
_NEAREST = 4  # look-alikes that are compared closely, so that n tables of one layout don't take n² comparisons
_CLOSE_PIXELS = 2048**2  # a larger image is compared at a half, a third... of its size
_COLOUR_DISTANCE = 40  # of 255, in any of 16 × 16 blocks
_DETAIL_DISTANCE = 28  # of 255, at any pixel


@dataclass(frozen=True, eq=False)
class Fingerprint:
    name: str
    path: Path
    size: tuple[int, int]
    sha256: str
    bits: np.ndarray  # a perceptual hash, as four 64-bit words
    sketch: np.ndarray  # 32 × 32 grey levels

    @property
    def pixels(self) -> int:
        return self.size[0] * self.size[1]


def take_fingerprint(name: str, path: Path) -> Fingerprint:
    from scipy.fft import dctn  # --help shouldn't wait for it

    data = read_image_bytes(path)
    image = decode_image(data, "it")
    sketch = np.asarray(image.convert("L").resize((32, 32), Image.Resampling.BILINEAR))
    spectrum = dctn(sketch.astype(float))[:16, :16]
    bits = np.packbits(spectrum > np.median(spectrum)).view(np.uint64)
    return Fingerprint(name, path, image.size, hashlib.sha256(data).hexdigest(), bits, sketch.ravel())


class Gallery:
    """Images in which to look for the original of another."""

    def __init__(self, images: Sequence[Fingerprint]) -> None:
        self._images = images
        self._bits = np.stack([each.bits for each in images], axis=1)
        self._sketches = np.stack([each.sketch for each in images])

    def original_of(self, image: Fingerprint, among_first: int | None = None) -> Fingerprint | None:
        distances = np.bitwise_count(self._bits[:, :among_first] ^ image.bits[:, None]).sum(0, dtype=np.uint16)
        alike = np.flatnonzero(distances <= _HASH_DISTANCE)
        gaps = np.square(self._sketches[alike] - image.sketch.astype(np.float32)).sum(1)
        nearest = (self._images[i] for i in alike[np.argsort(gaps, kind="stable")[:_NEAREST]])
        return next((each for each in nearest if are_copies(image, each)), None)


def are_copies(first: Fingerprint, second: Fingerprint) -> bool:
    if first.sha256 == second.sha256:
        return True
    large, small = (load_image(each.path) for each in sorted((first, second), key=lambda each: -each.pixels))
    colours = [np.asarray(each.resize((16, 16)), dtype=int) for each in (large, small)]
    if abs(colours[0] - colours[1]).max() > _COLOUR_DISTANCE:
        return False
    details = _details(small.convert("L"))
    for resized in _resized(large.convert("L"), small.size):
        others = _details(resized)
        brightening = (details.mean() + 1) / (others.mean() + 1)
        if abs(details - np.minimum(brightening * others, 255)).max() <= _DETAIL_DISTANCE:
            return True
    return False


def _resized(image: Image.Image, size: tuple[int, int]) -> Iterator[Image.Image]:
    """As each common method would do it, since they disagree on thin lines by more than two digits do."""
    yield image.resize(size, Image.Resampling.BICUBIC)
    if size != image.size:
        yield image.resize(size, Image.Resampling.BOX)
        yield image.resize(size, Image.Resampling.NEAREST)
        # OpenCV's and PyTorch's bilinear doesn't smooth, and their nearest reads each pixel's corner.
        yield image.transform(size, Image.Transform.EXTENT, (0, 0, *image.size), Image.Resampling.BILINEAR)
        columns, rows = (np.arange(new) * old // new for new, old in zip(size, image.size, strict=True))
        yield Image.fromarray(np.asarray(image)[np.ix_(rows, columns)])


def _details(image: Image.Image) -> np.ndarray:
    """A blur of one pixel evens out JPEG's noise, and leaves the strokes of text."""
    factor = math.ceil(math.sqrt(image.width * image.height / _CLOSE_PIXELS))
    return np.asarray(image.reduce(factor).filter(ImageFilter.GaussianBlur(1)), dtype=np.float32)
