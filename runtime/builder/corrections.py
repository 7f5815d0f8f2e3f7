"""What the user has done to the training files since they were written: rows that were edited, added or deleted."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runtime.data.images import find_file, find_images, row_images
from runtime.data.rows import at, open_text, read_rows
from runtime.data.values import parse_text
from runtime.files import file_digest
from runtime.manifest import Manifest, row_digest
from runtime.migrations import UNKNOWN_ROW, adopt_built_rows


@dataclass(frozen=True)
class StoredRow:
    file: Path
    photo: str  # its path from the folder of photos
    line: str  # as the user left it
    digest: str

    def agrees_with(self, built: dict[str, Any]) -> bool:
        """But for the order of the options."""
        try:
            return _unlettered(json.loads(self.line)) == _unlettered(built)
        except (AttributeError, KeyError, TypeError, ValueError):  # it was rewritten in another form
            return False


class Corrections:
    """The files as they are now, against the manifest's digests of their rows. A file that is gone starts afresh."""

    def __init__(self, manifest: Manifest, files: Sequence[Path], photos: Path) -> None:
        self._manifest, known = manifest, set(map(os.path.abspath, manifest.files()))
        manifest.refuse_foreign(path for path in files if os.path.abspath(path) not in known)
        self._as_read = {path: file_digest(path) for path in files if path.exists()}
        stored = {path: _read(path, photos, manifest) for path in self._as_read}
        digests = {path: {row.photo: row.digest for row in rows} for path, rows in stored.items()}
        adopt_built_rows(manifest, digests, lambda: {name: photos / name for name in find_images(photos)})

        self.rows = defaultdict[str, list[StoredRow]](list)  # by photo
        self.edited, expected = set[str](), set[str]()
        self._recorded = defaultdict[Path, dict[str, str]](dict)
        for path, rows in stored.items():
            versions = manifest.rows(path)
            ours = {digest: photo for version in versions for photo, digest in version.items()}
            for row in rows:
                self.rows[ours.get(row.digest, row.photo)].append(row)  # the folder of photos may have been renamed
                if row.digest not in ours:
                    self.edited.add(row.photo)
            expected |= set(versions[0]).intersection(*versions)
            self._recorded[path] = versions[0]
        self.deleted = expected - self.rows.keys()
        self.files = {photo: path for path, own in self._recorded.items() for photo in own}  # also of deleted rows
        self.files |= {photo: rows[0].file for photo, rows in self.rows.items()}
        # These count as edited until a build gives the same row.
        self.unknown = {
            photo
            for photo in self.edited
            if [self._recorded[row.file].get(photo) for row in self.rows[photo]] == [UNKNOWN_ROW]
        }

    def write(self, path: Path, built: dict[str, str]) -> int:
        """Replace a file with its edited rows and these lines, by photo. Returns the number of its images."""
        lines = {photo: [row.line for row in self.rows[photo] if row.file == path] for photo in self.edited}
        lines = {photo: own for photo, own in lines.items() if own}
        # A corrected row keeps its digest, so that undoing the correction makes it ours again.
        recorded = dict.fromkeys(lines, "") | self._recorded[path]
        digests = {photo: digest for photo, digest in recorded.items() if photo in self.edited or photo in self.deleted}
        for photo, line in built.items():
            lines[photo], digests[photo] = [line], _digest(line)
        if path in self._as_read:
            self._manifest.record({path: self._as_read[path]})  # a later edit stops the write
        with self._manifest.replacing(path, digests) as scratch:
            scratch.write_bytes("".join(f"{line}\n" for photo in sorted(lines) for line in lines[photo]).encode())
        return len(lines)


def _read(path: Path, photos: Path, manifest: Manifest) -> list[StoredRow]:
    with open_text(path, errors="strict") as file:
        lines = {f"{path}:{number}": line.strip("\ufeff\n") for number, line in enumerate(file, 1)}
    rows, is_built, start, photos = [], False, path.parent.resolve(), photos.resolve()
    for row in read_rows(path):
        with at(row.place):
            is_built |= "diversity" in row.fields
            image = find_file(start / parse_text(row_images(row.fields)[0], '"image"').replace("\\", "/"))
            line = lines.get(row.place, "")
            if not line.lstrip().startswith("{"):  # the file was indented, or saved as a table
                line = json.dumps(row.fields)
            rows.append(StoredRow(path, os.path.relpath(image, photos), line, _digest(line)))
    if rows and not is_built:
        manifest.refuse_foreign([path])
    return rows


def _digest(line: str) -> str:
    """Saving a row with other spacing, escapes or order of keys, or 0 for 0.0, is no edit."""
    return row_digest(json.dumps(json.loads(line.strip(), parse_int=float, strict=False), sort_keys=True))


def _unlettered(row: dict[str, Any]) -> dict[str, Any]:
    queries = [
        query | {"options": sorted(query["options"].values()), "answer": query["options"][query["answer"]]}
        for query in row["queries"]
    ]
    return row | {"queries": queries}
