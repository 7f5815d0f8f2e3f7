"""A kill at any point leaves only files that the next command knows as its own."""

import itertools
from pathlib import Path

import pytest

from runtime.errors import UserError
from runtime.manifest import MANIFEST, Manifest


def fill(folder, **texts):
    with Manifest(folder.parent / MANIFEST).filling(folder, last="last") as scratch:
        for name, text in texts.items():
            (scratch / name).write_text(text)


def held(folder):
    return {path.name: path.read_text() for path in folder.glob("[!.]*")}


@pytest.mark.parametrize("changes", range(6))
def test_a_kill_never_mixes_old_and_new_files_and_the_next_try_mends_it(tmp_path, monkeypatch, changes):
    fill(folder := tmp_path / "final", a="old", last="old", stale="old")
    count, new = itertools.count(), dict.fromkeys(["a", "last", "z"], "new")

    def until_killed(change):
        return lambda *given: 1 / (next(count) < changes) and change(*given)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        for name in ("unlink", "replace"):
            patch.setattr(Path, name, until_killed(getattr(Path, name)))
        fill(folder, **new)
    assert len(set(held(folder).values())) <= 1 and ("last" not in held(folder) or len(held(folder)) == 3)
    fill(folder, **new)
    assert held(folder) == new


def test_a_file_that_came_meanwhile_is_kept_and_nothing_else_changes(tmp_path):
    fill(folder := tmp_path / "final", last="old")
    (folder / "a").write_text("mine")
    with pytest.raises(UserError, match="final/a wasn't written"):
        fill(folder, a="new", last="new")
    assert held(folder) == {"a": "mine", "last": "old"}
