"""We replace or delete only a file that we wrote, and that nobody has edited since."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from runtime.errors import UserError
from runtime.files import append_lines, file_digest, move, recover_log, replacing, scratch_for, writing

MANIFEST = ".written.jsonl"
MANIFEST_FORMAT = 1


def row_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


class Manifest:
    """The digest of each file that one command wrote, by its path from the manifest's folder.

    A digest is logged before its file appears, so no kill leaves a file that we wrote and don't know. With it may go
    the digests of the file's rows, by their images' names.
    """

    def __init__(self, path: Path) -> None:
        self.path, lines = path, recover_log(path)
        if not all(isinstance(line, dict) and line.get("format") == MANIFEST_FORMAT for line in lines):
            raise UserError(f"{path} is another program's, or a later release's; use another --out")
        self._known, self.row_digests = set[tuple[str, str]](), set[str]()
        self._rows = defaultdict[str, list[dict[str, str]]](list)
        self._learn(lines)

    def files(self) -> list[Path]:
        """All that were written and are still there, edited or not."""
        paths = {Path(os.path.normpath(self.path.parent / name)) for name, _ in self._known}
        return sorted(filter(Path.exists, paths))

    def is_ours(self, path: Path) -> bool:
        with writing(path):
            return path.is_file() and (self._name(path), file_digest(path)) in self._known

    def rows(self, path: Path) -> list[dict[str, str]]:
        """The rows last written to `path`. After a kill there are several versions, any of which may be the file's."""
        return self._rows[self._name(path)]

    def refuse_foreign(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if path.exists() and not self.is_ours(path):
                raise UserError(
                    f"{path} wasn't written by this command, or was edited since; move it, or use another --out"
                )

    def record(self, digests: Mapping[Path, str], rows: Mapping[Path, dict[str, str]] | None = None) -> None:
        lines: list[dict[str, Any]] = []
        for path, digest in sorted(digests.items()):
            line = {"format": MANIFEST_FORMAT, "file": self._name(path), "sha256": digest}
            if rows and path in rows and self.rows(path)[-1:] != [rows[path]]:
                lines.append(line | {"rows": rows[path]})
            elif (line["file"], digest) not in self._known:
                lines.append(line)
        append_lines(self.path, lines)
        self._learn(lines)

    def adopt(self, paths: Iterable[Path]) -> None:
        """If there is no manifest yet, count these as ours. Earlier releases kept none."""
        if not self.path.exists():
            self.record({path: file_digest(path) for path in paths if path.is_file()})

    def remove(self, path: Path) -> None:
        """Delete this file, or the files in this folder, as far as they are ours."""
        for each in self.files():
            if Path(os.path.abspath(each)).is_relative_to(os.path.abspath(path)) and self.is_ours(each):
                each.unlink()

    @contextmanager
    def replacing(self, path: Path, rows: dict[str, str] | None = None) -> Iterator[Path]:
        """Yield a scratch path. The file made there takes the place of `path`, if that is ours."""
        with replacing(path) as scratch:
            yield scratch
            self.record({path: (digest := file_digest(scratch))}, None if rows is None else {path: rows})
            self.refuse_foreign([path])
        if len(self.rows(path)) > 1:
            line = {"format": MANIFEST_FORMAT, "file": self._name(path), "sha256": digest, "in_place": True}
            append_lines(self.path, [line])
            self._learn([line])

    @contextmanager
    def filling(self, folder: Path, last: str) -> Iterator[Path]:
        """Yield a scratch folder, whose files then replace all of ours in `folder`, which may be a link.

        Other files stay. Old and new ones never mix, and the file named `last` is there only when the rest are.
        """
        is_new = not folder.exists()
        with scratch_for(folder.resolve() if is_new else folder / last) as scratch:  # on the folder's own disk
            scratch.mkdir()
            yield scratch
            places = {folder / path.relative_to(scratch): path for path in scratch.rglob("*") if path.is_file()}
            self.record({place: file_digest(path) for place, path in places.items()})
            if is_new:
                move(scratch, folder.resolve())
                return
            self.refuse_foreign(places)
            self.remove(folder / last)
            self.remove(folder)
            for place in sorted(places, key=lambda path: path == folder / last):
                move(places[place], place)

    def _learn(self, lines: list[dict[str, Any]]) -> None:
        for line in lines:
            self._known.add((line["file"], line["sha256"]))
            if "rows" in line:
                self._rows[line["file"]].append(line["rows"])
                self.row_digests.update(line["rows"].values())
            if line.get("in_place"):
                del self._rows[line["file"]][:-1]

    def _name(self, path: Path) -> str:
        return os.path.relpath(path, self.path.parent)
