"""The photos of a folder that are worth training on, and why each of the others is left out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from runtime.data.copies import Fingerprint, Gallery, are_copies, take_fingerprint
from runtime.data.images import find_images, in_threads
from runtime.data.values import parse_text
from runtime.errors import UserError, list_problems, warn
from runtime.progress import progress
from runtime.seeds import derive_seed

_T = TypeVar("_T")
_R = TypeVar("_R")


@dataclass(frozen=True)
class LeftOut:
    image: str
    reason: str
    detail: str


@dataclass(frozen=True)
class Selection:
    """Photos go by their paths from the folder."""

    images: list[str]  # to label
    left_out: list[LeftOut]
    families: dict[str, str]  # for each photo, a name that it shares with its copies and theirs
    counts: dict[str, int]


def select_photos(
    folder: Path,
    min_side: int,
    keep_similar: bool,
    benchmarks: Sequence[Fingerprint] = (),
    limit: int | None = None,
    seed: int = 0,
) -> Selection:
    """Of several copies the largest stays, and none if a benchmark has one. A higher `limit` only adds photos."""
    if not folder.is_dir():
        raise UserError(f"{folder} isn't a folder; name the one that holds the photos")
    if not (names := find_images(folder)):
        raise UserError(f"{folder} holds no image, in any subfolder; hidden files aren't read")
    found = _for_each("Reading photos", lambda name: _inspect(folder, name, min_side), names)
    left_out = [each for each in found if isinstance(each, LeftOut)]
    photos = sorted((each for each in found if isinstance(each, Fingerprint)), key=lambda each: -each.pixels)

    families, copies = _find_copies(photos, keep_similar)
    excluded = {}  # by family: the benchmark's image
    if benchmarks:
        originals = _for_each("Looking for benchmarks' images", Gallery(benchmarks).original_of, photos)
        excluded = {families[each.name]: match.name for each, match in zip(photos, originals, strict=True) if match}
    usable = []
    for photo in photos:
        if match := excluded.get(families[photo.name]):
            left_out.append(LeftOut(photo.name, "excluded", f"it is a copy of {match}"))
        elif photo.name in copies:
            left_out.append(copies[photo.name])
        else:
            usable.append(photo.name)
    if not usable:
        raise UserError(list_problems([f"{each.image}: {each.detail}" for each in left_out]) + "\nNo photo is usable")

    chosen = sorted(usable, key=lambda name: derive_seed(seed, name), reverse=True)[:limit]
    counts = {"found": len(names), "usable": len(usable), "chosen": len(chosen), "benchmark_images": len(benchmarks)}
    return Selection(sorted(chosen), sorted(left_out, key=lambda each: each.image), families, counts)


def _find_copies(photos: list[Fingerprint], keep_similar: bool) -> tuple[dict[str, str], dict[str, LeftOut]]:
    """Each photo's family, and the photos that are copies of an earlier one."""
    if not photos:
        return {}, {}
    gallery = Gallery(photos)
    twins = _for_each("Looking for copies", lambda i: gallery.original_of(photos[i], i), range(len(photos)))
    families, copies, by_content = dict[str, str](), {}, dict[str, Fingerprint]()
    kept_for: dict[Fingerprint, Fingerprint] = {}  # the photo that stays in place of each near-duplicate
    for photo, twin in zip(photos, twins, strict=True):
        first = by_content.setdefault(photo.sha256, photo)
        twin = twin if first is photo else first
        families[photo.name] = families[twin.name] if twin else photo.name
        if first is not photo:
            copies[photo.name] = LeftOut(photo.name, "duplicate", f"it is a copy of {first.name}")
        # A copy of a copy is checked again, or a film that changes slowly would be left with one frame.
        elif twin and not keep_similar and (twin not in kept_for or are_copies(photo, kept_for[twin])):
            kept = kept_for[photo] = kept_for.get(twin, twin)
            copies[photo.name] = LeftOut(photo.name, "near-duplicate", f"it looks like {kept.name}")
    return families, copies


def fingerprint_benchmark(path: Path, images: Mapping[Path, str]) -> list[Fingerprint]:
    """`images` gives each file its name. One that can't be decoded is passed over, as no evaluation can use it."""

    def take(file: Path) -> Fingerprint | None:
        try:
            return take_fingerprint(images[file], file)
        except UserError as error:
            warn(f"can't exclude {images[file]}: {error}")
            return None

    if missing := [f"{name}: {file} doesn't exist" for file, name in images.items() if not file.exists()]:
        raise UserError(f"{list_problems(missing)}\nGive --exclude the folder that holds the images of {path}")
    if not (taken := [each for each in _for_each(f"Reading {path.name}", take, list(images)) if each]):
        raise UserError(f"{path} gives no image to exclude; name a benchmark's file, or a folder of images")
    return taken


def check_name(name: str, what: str) -> None:
    """Refuse a path that a training file wouldn't give back as it was written."""
    if "\\" in name or parse_text(name, what) != name:
        raise UserError(f"{what} holds a backslash or an odd space, which a training file would lose; rename it")


def _inspect(folder: Path, name: str, min_side: int) -> Fingerprint | LeftOut:
    try:
        check_name(name, "its name")
        photo = take_fingerprint(name, folder / name)
    except UserError as error:
        shown = (text.encode(errors="backslashreplace").decode() for text in (name, str(error)))
        return LeftOut(next(shown), "unreadable", next(shown))
    if min(photo.size) < min_side:
        return LeftOut(name, "too small", f"it is {photo.size[0]} × {photo.size[1]}, and --min-side is {min_side}")
    return photo


def _for_each(label: str, function: Callable[[_T], _R], images: Sequence[_T]) -> list[_R]:
    return list(progress(in_threads(function, images), label, total=len(images), unit=" images"))
