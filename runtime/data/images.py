"""Find, decode and size images in one place, so that the policy, the engine and the judge see the same one."""

import hashlib
import io
import math
import os
import re
import stat
import struct
import threading
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin

from runtime.data.values import parse_list, parse_text, pick_field
from runtime.errors import UserError, warn
from runtime.files import writing

MAX_IMAGE_PIXELS = 80_000_000
MAX_IMAGE_BYTES = 256 * 2**20
FIND_IMAGE = "correct the path, or name its folder with --image-root"
NO_IMAGE_ROOT = "--image-root has no effect on {}, which names no image by a relative path"
IMAGE_FIELDS = ("image", "image_path", "images", "file_name", "filename", "imgname")

# Pillow can't read HEIC or JPEG XL, which are here so that they are reported and not passed over.
IMAGE_SUFFIX = r"(?i:\.(a?png|avif|bmp|gif|hei[cf]|jfif|jp(2|e|eg|g)|jxl|p[bgnp]m|tga|tiff?|webp))"
_NO_IMAGE = {".txt", ".md", ".json", ".jsonl", ".csv", ".tsv", ".parquet", ".replies", ".incomplete", ".missing"}
_MAX_THREADS = 16
_MIN_SIDE = 32
_MAX_ASPECT = 20
_TOO_MANY_PIXELS = f"has over {MAX_IMAGE_PIXELS:,} pixels; shrink it"
_TOO_MANY_BYTES = f"is over {MAX_IMAGE_BYTES // 2**20} MiB; shrink it"
_T = TypeVar("_T")
_COMPUTING = threading.RLock()  # processors are not thread-safe, and the loader runs them in the background

PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # editors write over 1 MB of history into one chunk


@dataclass(frozen=True, eq=False)
class Picture:
    """The one image that the policy, its engine and the judges all see."""

    image: Image.Image
    path: Path | None = None
    _results: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    def cached(self, key: Hashable, compute: Callable[[], _T]) -> _T:
        """Run `compute` once for each key. The result lives as long as this object."""
        if key not in self._results:
            with _COMPUTING:
                if key not in self._results:
                    self._results[key] = compute()
        return self._results[key]


def load_picture(path: Path, max_pixels: int) -> Picture:
    """The image at its own size, so that a model's processor alone resizes it."""
    return Picture(make_processable(load_image(path), max_pixels), path)


def make_processable(image: Image.Image, max_pixels: int) -> Image.Image:
    """The image as it is, unless it is so thin or tiny that processors refuse it."""
    short, long = sorted(image.size)
    return image if short >= _MIN_SIDE and long <= _MAX_ASPECT * short else fit_image(image, max_pixels)


def processed_sizes(paths: Iterable[Path], max_pixels: int) -> set[tuple[int, int]]:
    """The sizes in which these images may reach a processor, from their headers. EXIF may turn any of them."""
    sizes = set()
    for path in paths:
        with Image.open(path) as header:
            sizes.add(header.size)
    sizes = {make_processable(Image.new("1", size, None), max_pixels).size for size in sizes}
    return sizes | {(height, width) for width, height in sizes}


def find_files(folder: Path) -> list[Path]:
    """The files under `folder` that aren't hidden. A folder that several links lead to is read once."""
    files, tops, seen = [], [folder], set(folder.resolve().parents)
    for top in tops:  # links join the end of the list, so that a folder is known by its own name if it can be
        for parent, folders, names in os.walk(top, onerror=lambda error: warn(f"a folder is passed over: {error}")):
            if (real := Path(parent).resolve()) in seen:
                folders.clear()
                continue
            seen.add(real)
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            tops += [Path(parent, name) for name in folders if Path(parent, name).is_symlink()]
            files += [Path(parent, name) for name in names if not name.startswith(".")]
    for file in files:
        if not file.suffix and not os.path.exists(file):  # as to a disk that isn't mounted
            warn(f"the link {file} leads nowhere, and is passed over")
    return sorted(files)


def is_image(file: Path) -> bool:
    return bool(re.fullmatch(IMAGE_SUFFIX, file.suffix))


def images_among(files: list[Path]) -> list[Path]:
    """Those that are named like images. Any other that might be one is reported."""
    if others := [file for file in files if not is_image(file) and file.suffix.lower() not in _NO_IMAGE]:
        warn(f"{len(others):,} files, such as {others[0]}, are passed over, since they aren't named like images")
    return list(filter(is_image, files))


def find_images(folder: Path) -> list[str]:
    """The paths, from `folder`, of its files that are named like images."""
    return [file.relative_to(folder).as_posix() for file in images_among(find_files(folder))]


def find_file(path: Path) -> Path:
    """`path` as the disk spells it. A Mac may save the "é" of a name as an "e" and an accent."""
    if str(path).isascii() or os.path.exists(path):
        return path
    folder = find_file(path.parent)
    spellings = [folder / unicodedata.normalize(form, path.name) for form in ("NFC", "NFD")]
    return next(filter(os.path.exists, spellings), folder / path.name)


def row_images(fields: dict[str, Any]) -> list[Any]:
    """MMMU has a column for each image of a row."""
    if (image := pick_field(fields, *IMAGE_FIELDS)) is not None:
        return parse_list(image) or [None]
    return [fields[f"image_{number}"] for number in range(1, 8) if fields.get(f"image_{number}")] or [None]


def parse_image(image: Any) -> str | bytes:
    """An image's path as it was written, or the embedded file. It may be wrapped in a list or an object."""
    if isinstance(image, list):
        if len(image) != 1:
            raise UserError(f"the row has {len(image)} images; give it one")
        image = image[0]
    if isinstance(image, dict):
        image = image.get("bytes") or image.get("path") or image.get("image")
    if isinstance(image, bytes):
        return image
    name = parse_text(image, '"image"').removeprefix("file://")
    if "://" in name:
        raise UserError(f"the image {name[:200]!r} is a URL; download it and give its path")
    if "\0" in name:
        raise UserError(f"the image {name[:200]!r} holds a NUL character; correct its name")
    return os.path.expanduser(name) if name.startswith("~/") else name


def unpack_image(data: bytes, folder: Path) -> Path:
    """Write an embedded image once, named by its SHA-256."""
    target = folder / hashlib.sha256(data).hexdigest()
    with writing(folder):
        if not target.is_file() or target.stat().st_size != len(data):  # as after a kill
            folder.mkdir(parents=True, exist_ok=True)
            target.write_bytes(data)
    return target


def check_image(image: Path | bytes, embedded: bool) -> tuple[str, str | None]:
    """Decode an image. Gives the SHA-256 of its file, and its problem if it has one."""
    try:
        data = read_image_bytes(image) if isinstance(image, Path) else image
        decode_image(data, "the embedded image" if embedded else str(image))
    except UserError as error:
        return "", str(error)
    return hashlib.sha256(data).hexdigest(), None


def in_threads(function: Callable[[Any], _T], items: Iterable[Any]) -> Iterator[_T]:
    """`map` on several cores, for a function that spends its time decoding images."""
    with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as pool:
        yield from pool.map(function, items)


def load_image(path: str | Path) -> Image.Image:
    """An upright 8-bit RGB image, with transparency on white."""
    return decode_image(read_image_bytes(Path(path)), str(path))


def read_image_bytes(path: Path) -> bytes:
    """An image file's content, read only if its size is within the limit."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise UserError(f"{path} isn't a file; give the path of an image")
        if status.st_size > MAX_IMAGE_BYTES:
            raise UserError(f"{path} {_TOO_MANY_BYTES}")
        return path.read_bytes()
    except FileNotFoundError:
        raise UserError(f"{path} doesn't exist; {FIND_IMAGE}") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise UserError(f"{str(path)[:300]!r} can't be read ({cause}); check its path and permissions") from None


def decode_image(data: bytes, name: str) -> Image.Image:
    """As `load_image`, for a file's content. Messages call it `name`."""
    if len(data) > MAX_IMAGE_BYTES:
        raise UserError(f"{name} {_TOO_MANY_BYTES}")
    try:
        image = Image.open(io.BytesIO(data))
        if image.format == "EPS":  # a program, which Pillow would hand to Ghostscript
            raise Image.UnidentifiedImageError
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise Image.DecompressionBombError
        image.load()
        return upright_rgb(image)
    except Image.UnidentifiedImageError:
        raise UserError(f"{name} isn't an image in a known format; convert it to JPEG or PNG") from None
    except Image.DecompressionBombError:
        raise UserError(f"{name} {_TOO_MANY_PIXELS}") from None
    except Exception as error:  # Pillow's decoders raise many kinds of error on a damaged file
        if isinstance(error, MemoryError) or _lacks_memory():  # no UserError, which could be skipped
            raise MemoryError(f"There was too little to decode {name}; free some, or shrink the image") from None
        raise UserError(f"{name} can't be decoded ({error}); replace it with an intact copy") from None


def _lacks_memory() -> bool:
    """Some decoders report damage when they can't allocate, so this asks for what the largest image would need."""
    with suppress(MemoryError):
        np.empty(8 * MAX_IMAGE_PIXELS, np.uint8)
        return False
    return True


def fit_image(image: Image.Image, max_pixels: int) -> Image.Image:
    """Shrink to at most `max_pixels`, and pad with white the thin or tiny shapes that processors refuse."""
    if max_pixels < _MIN_SIDE**2:
        raise UserError(f"a limit of {max_pixels} pixels is too small; allow at least {_MIN_SIDE**2}")
    short, long = sorted(image.size)
    new_long = min(
        long,
        math.isqrt(max_pixels * long // short),
        max_pixels // _MIN_SIDE,  # this bound and the next leave room for the padding
        _MAX_ASPECT * math.isqrt(max_pixels // _MAX_ASPECT),
    )
    width, height = (max(1, side * new_long // long) for side in image.size)
    if new_long < long:
        image = image.resize((width, height), Image.Resampling.BICUBIC)

    least = max(_MIN_SIDE, math.ceil(new_long / _MAX_ASPECT))
    if min(width, height) >= least:
        return image
    canvas = Image.new("RGB", (max(width, least), max(height, least)), "white")
    canvas.paste(image, ((canvas.width - width) // 2, (canvas.height - height) // 2))
    return canvas


def upright_rgb(image: Image.Image) -> Image.Image:
    """In 8-bit RGB, with transparency on white. The image that is given is turned by its EXIF tag too."""
    with suppress(SyntaxError, TypeError, ValueError, struct.error):  # damaged EXIF leaves the pixels usable
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info.clear()  # so that no later reader applies the orientation again
    return image


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scale deep greyscale, which Pillow's own conversion would clip at 255."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    usual_whites = (1, 255, 65535) if image.mode == "F" else (65535,)
    peak = float(values.max())
    white = next((level for level in usual_whites if level >= peak), peak)
    grey = np.rint(values.clip(0) * (255 / white)).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
