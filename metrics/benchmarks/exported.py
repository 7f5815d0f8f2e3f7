"""Write captions beside their images for other tools, and know them again, so that none passes for a human's."""

import functools
import hashlib
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal

from runtime.data.images import find_file
from runtime.errors import UserError, list_problems, warn
from runtime.files import as_lines, read_lines, write_text
from runtime.manifest import MANIFEST, Manifest, row_digest

Export = Literal["sidecars", "metadata"]
EXPORTS = f".cccaption{MANIFEST}"
EXPORTED = "descriptions that `caption --export` wrote"  # as a reason for leaving them out
METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet")

# `datasets` takes a subfolder with such a name for a split, and then reads no metadata outside it.
_SPLIT = re.compile(r"(^|[-._ 0-9])(train(ing)?|val(id|idation)?|dev|test(ing)?|eval(uation)?)($|[-._ 0-9])")


def sidecar(image: Path) -> Path:
    return find_file(image.with_suffix(".txt"))


def _digest(caption: str) -> str:
    """Of its words, since an editor may change the spaces, the quotes, the capitals and the spelling of accents."""
    return row_digest(" ".join(re.findall(r"\w+", unicodedata.normalize("NFKC", caption).casefold())))


class Exported:
    """The manifests of earlier exports, each read once."""

    def __init__(self) -> None:
        self._over: dict[Path, list[Manifest]] = {}

    def over(self, folder: Path) -> list[Manifest]:
        """Those in this folder or above it, also where a link leads."""
        if folder not in self._over:
            own = [Manifest(folder.resolve() / EXPORTS)] if os.path.isfile(folder / EXPORTS) else []
            real = Path(os.path.realpath(folder))
            above = {folder.parent, real.parent} - {folder, real}
            self._over[folder] = list({*own, *(each for parent in above for each in self.over(parent))})
        return self._over[folder]

    def has(self, text: object, *files: Path) -> bool:
        """A caption is still known after its `files` are renamed or linked to, or another row is edited."""
        if not text or not isinstance(text, str):
            return False
        folders = {Path(find(file)).parent for file in files for find in (os.path.abspath, os.path.realpath)}
        return any(_digest(text) in each.row_digests for folder in folders for each in self.over(folder))


def plan_export(export: Export, folders: Iterable[Path], images: Iterable[Path]) -> dict[Path, list[Path]]:
    """Each file to write, with its images. It is a metadata file's own folder that their paths start from."""
    tops = {Path(os.path.abspath(folder)) for folder in folders}
    files = defaultdict[Path, list[Path]](list)
    for image in dict.fromkeys(images):
        if export == "sidecars":
            files[sidecar(image)].append(image)
        else:
            inside = image.parents[: next(i for i, each in enumerate(image.parents) if each in tops) + 1]
            # `datasets` would load an image twice if its subfolder's own metadata and ours both listed it.
            described = [each for each in inside[:-1] if any(os.path.lexists(each / name) for name in METADATA)]
            splits = [each for each in reversed(inside[:-1]) if _SPLIT.search(each.name)]
            files[[*described, *splits, inside[-1]][0] / METADATA[0]].append(image)
    shared = [f"{' and '.join(map(str, own))} would share {file.name}" for file, own in files.items() if own[1:]]
    if export == "sidecars" and shared:
        raise UserError(f"{list_problems(shared)}\nRename one of each, or use --export metadata")
    return files


def write_export(files: Mapping[Path, list[Path]], folders: Iterable[Path], captions: Mapping[str, str]) -> None:
    """`captions` go by their images' real paths. A file that isn't as we wrote it is left, and named."""
    tops, earlier, count = {Path(os.path.abspath(folder)) for folder in folders}, Exported(), 0
    manifest_of = functools.cache(lambda folder: Manifest(folder / EXPORTS))
    for file, images in files.items():
        found = {image.relative_to(file.parent).as_posix(): captions.get(os.path.realpath(image)) for image in images}
        if not (own := {name: text for name, text in found.items() if text is not None}):
            continue
        path = file.parent.resolve() / file.name
        # `datasets` refuses a folder that has its metadata in two formats.
        rivals = [path.with_name(name) for name in METADATA] if file.name in METADATA else [path]
        # A linked folder has its own manifest, since it can be read without the folder that links to it.
        manifest = manifest_of(next(each for each in file.parents if each in tops or each.is_symlink()).resolve())
        known = [manifest, *earlier.over(file.parent)]
        if others := [each for each in rivals if os.path.lexists(each) and not any(m.is_ours(each) for m in known)]:
            warn(f"{others[0]} is left as it is, since this command didn't write it, or it was edited since")
            continue
        count += len(own)
        if file.name in METADATA:
            own = _earlier_rows(path) | own
            content = as_lines([{"file_name": name, "text": text} for name, text in own.items()])
        else:  # trainers read only one line of a sidecar
            content = " ".join(own[images[0].name].split()) + "\n"
        rows = {name: _digest(text) for name, text in own.items()}
        manifest.record({path: hashlib.sha256(content.encode()).hexdigest()}, {path: rows})
        write_text(path, content)
    print(f"Exported {count:,} captions to the images' folders.")


def _earlier_rows(metadata: Path) -> dict[str, str]:
    """An image that gets no caption this time, as under `--limit`, keeps the one that it has."""
    rows = read_lines(metadata) if metadata.exists() else []
    return {row["file_name"]: row["text"] for row in rows if (metadata.parent / row["file_name"]).is_file()}
