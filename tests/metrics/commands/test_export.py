"""`caption --export`: what it writes, what it leaves, and that evaluation never takes it for a human's words."""

import json
import os
import shutil

import pytest

from metrics.benchmarks.exported import EXPORTS
from metrics.benchmarks.reading import read_benchmarks
from runtime.files import read_lines
from tests.evaluation import Endpoint, paint, refusal, run, write


@pytest.fixture
def photos(tmp_path):
    for name, colour in [("red.png", "red"), ("trip/grön.v2.jpg", "green"), ("trip/blue.png", "blue")]:
        paint(tmp_path / "photos" / name, colour)
    return tmp_path / "photos"


@pytest.fixture
def server():
    with Endpoint(lambda text, colour: f'{text} is "{colour}".\n\nIt is plain.') as endpoint:
        yield endpoint


@pytest.fixture
def caption(server, photos, tmp_path):
    def command(export, prompt="One", data=photos, out=tmp_path / "captions.jsonl"):
        return [
            "caption",
            "--model",
            server.model,
            "--data",
            data,
            "--out",
            out,
            "--prompt",
            prompt,
            "--export",
            export,
        ]

    return command


def descriptions(path):
    return {each.path.stem: each.descriptions for each in read_benchmarks([path], path)[0] if each.descriptions}


def added_to(photos):
    files = (path for path in photos.rglob("*") if path.is_file() and path.suffix not in (".png", ".jpg"))
    return {path.relative_to(photos).as_posix() for path in files}


def test_sidecars_are_written_and_replaced_but_for_the_users(caption, photos, tmp_path, capsys):
    mine = write(photos / "red.txt", "By me.")
    run(*caption("sidecars"))
    assert added_to(photos) == {EXPORTS, "red.txt", "trip/grön.v2.txt", "trip/blue.txt"}
    assert (photos / "trip/blue.txt").read_text() == 'One is "blue". It is plain.\n'
    assert len(read_lines(tmp_path / "captions.jsonl")) == 3 and str(mine) in capsys.readouterr().err
    write(photos / "trip/blue.txt", "Corrected.")
    moved = photos.rename(tmp_path / "moved")
    for prompt, data in [("Two", moved), ("Three", moved / "trip"), ("Four", moved)]:
        run(*caption("sidecars", prompt, data))
        assert (moved / "trip/grön.v2.txt").read_text().startswith(prompt)
        assert "blue.txt is left as it is" in capsys.readouterr().err
    assert descriptions(moved) == {"red": ["By me."], "blue": ["Corrected."]}


@pytest.mark.parametrize("subfolder", ["trip", "test"])
def test_the_datasets_library_loads_the_metadata(caption, photos, tmp_path, subfolder):
    import datasets

    (photos / "trip").rename(photos / subfolder)
    if subfolder == "test":
        os.renames(photos / "red.png", photos / "train/warm/red.png")
    run(*caption("metadata"))
    places = ["train/", "test/"] if subfolder == "test" else [""]
    assert added_to(photos) == {EXPORTS, *(f"{place}metadata.jsonl" for place in places)}
    loaded = datasets.load_dataset("imagefolder", data_dir=str(photos), cache_dir=str(tmp_path / "cache"))
    rows = [row for split in loaded.values() for row in split]
    assert len(rows) == 3 and all(row.keys() == {"image", "text"} for row in rows)
    for row in rows:
        pixel = row["image"].getpixel((0, 0))
        assert row["text"] == f'One is "{("red", "green", "blue")[pixel.index(max(pixel))]}".\n\nIt is plain.'


@pytest.mark.parametrize("is_ours", [False, True])
def test_a_subfolder_with_metadata_of_its_own_isnt_described_twice(caption, photos, tmp_path, is_ours):
    import datasets

    run(*caption("metadata", data=photos / "trip"))
    if not is_ours:
        write(path := photos / "trip/metadata.jsonl", [row | {"text": "By me."} for row in read_lines(path)])
    run(*caption("metadata", "Two"))
    loaded = datasets.load_dataset("imagefolder", data_dir=str(photos), cache_dir=str(tmp_path / "cache"))
    assert sorted(row["text"][:3] for row in loaded["train"]) == ["Two" if is_ours else "By "] * 2 + ["Two"]


def test_an_export_of_fewer_images_keeps_the_other_rows_but_for_deleted_images(caption, photos):
    run(*caption("metadata"))
    (photos / "trip/blue.png").unlink()
    run(*caption("metadata", "Two"), "--limit", 1)
    rows = read_lines(photos / "metadata.jsonl")
    assert {row["file_name"] for row in rows} == {"red.png", "trip/grön.v2.jpg"}
    assert sorted(row["text"][:3] for row in rows) == ["One", "Two"]
    assert descriptions(photos) == {}


def test_edited_or_foreign_metadata_is_left_and_only_its_human_rows_count(caption, photos, capsys):
    theirs = write(photos / "metadata.csv", "file_name,text\nred.png,By me.\n")
    run(*caption("metadata"))
    assert added_to(photos) == {"metadata.csv"} and "metadata.csv is left as it is" in capsys.readouterr().err
    theirs.unlink()
    run(*caption("metadata"))
    run(*caption("metadata", "Two"))
    red, *rest = read_lines(path := photos / "metadata.jsonl")
    assert red == {"file_name": "red.png", "text": 'Two is "red".\n\nIt is plain.'}
    write(path, rows := [red | {"text": "Corrected."}, *rest])
    run(*caption("metadata", "Three"))
    assert read_lines(path) == rows and "metadata.jsonl is left as it is" in capsys.readouterr().err
    assert descriptions(photos) == descriptions(path) == {"red": ["Corrected."]}


def test_what_cant_be_exported_is_refused_before_a_model_is_asked(caption, server, photos, tmp_path):
    assert "leave out --samples" in refusal(*caption("sidecars"), "--samples", 2, "--temperature", 1)
    assert "folders of images" in refusal(*caption("sidecars", data=write(tmp_path / "a.jsonl", [{"image": "a.png"}])))
    paint(photos / "red.jpg")
    assert "red.png would share red.txt" in refusal(*caption("sidecars"), "--limit", 1)
    assert not added_to(photos)
    assert "another --out" in refusal(*caption("metadata", out=photos / "metadata.jsonl"))
    assert not server.requests


def test_an_exported_caption_is_known_however_it_is_reached_or_saved(caption, photos, tmp_path):
    (photos / "link").symlink_to(paint(tmp_path / "elsewhere/far.png").parent)
    (photos / "twin.png").symlink_to(photos / "red.png")
    run(*caption("sidecars", "Olé"))
    run(*caption("metadata", "Two"))
    assert (
        (photos / "twin.txt").read_text() == (photos / "red.txt").read_text() == (photos / "link/far.txt").read_text()
    )
    (photos / "red.txt").write_text("Ole\u0301 is “red”.\nit is plain.", "utf-8-sig", newline="\r\n")
    for suffix in ("png", "txt"):
        os.renames(photos / f"trip/blue.{suffix}", photos / f"sorted/sky.{suffix}")
    (tmp_path / "shortcut").symlink_to(photos / "trip")
    copy = shutil.copytree(photos, tmp_path / "copy")
    (tmp_path / "subset").mkdir()
    for file in photos.glob("red.*"):
        (tmp_path / "subset" / file.name).symlink_to(file)
    write(tmp_path / "lists.jsonl", [{"image": "photos/red.png", "caption": [(photos / "twin.txt").read_text()]}])
    names = ("", "photos", "photos/trip", "photos/metadata.jsonl", "elsewhere", "shortcut", "copy", "subset")
    for name in (*names, "lists.jsonl"):
        assert descriptions(tmp_path / name) == {}, name
    elsewhere, _ = read_benchmarks([photos / "metadata.jsonl"], tmp_path, image_root=tmp_path / "resized")
    assert elsewhere and not any(each.descriptions for each in elsewhere)
    (copy / EXPORTS).unlink()
    assert len(descriptions(copy)["red"]) == 2


@pytest.mark.parametrize("export", ["sidecars", "metadata"])
def test_scoring_another_model_after_an_export_shows_the_judge_only_human_words(caption, server, photos, export):
    run(*caption(export))
    other = write(
        photos.parent / "other.jsonl", [{"image": name, "caption": "A cup."} for name in ("red.png", "blue.png")]
    )
    score = ["--data", photos, "--captions", other, "--judge", server.model, "--out"]
    assert "`caption --export` wrote don't count" in refusal("halfscore", *score, photos.parent / "half")
    write(photos / "red.txt", "Seen by me.")
    server.requests.clear()
    server.script = lambda _, colour: "yes" if colour else {"propositions": ["There is a cup."]}
    run("hallucination", *score, photos.parent / "result")
    asked = json.dumps(server.requests)
    assert "Seen by me." in asked and "It is plain" not in asked
