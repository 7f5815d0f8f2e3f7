"""Files as people and their programs save them, and each flag in each format."""

import base64
import contextlib
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from metrics.answers import match_answer
from metrics.benchmarks.captions import read_captions
from metrics.benchmarks.reading import read_benchmarks
from metrics.benchmarks.references import OpenQuestion
from runtime.data import load_dataset
from runtime.data.rows import MAX_JSON_BYTES, read_rows
from runtime.errors import UserError
from runtime.files import read_lines
from tests.evaluation import Endpoint, coco, encoded, paint, run, tsv, write
from tests.metrics.benchmarks.test_published import read, shard


def parquet(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path


def save(kind, folder, rows):
    """Rows of a name, a split and a caption in one format. A caption that isn't text makes a bad row."""
    path, plain = folder / "set", [{"image": name, "split": split, "caption": text} for name, split, text in rows]
    embedded = [row | {"image": encoded(row["image"].removesuffix(".png"))} for row in plain]
    match kind:
        case "JSON Lines":
            write(path, plain)
        case "JSON":
            write(path, json.dumps(plain))
        case "CSV":
            write(path, tsv(plain[0], *(row.values() for row in plain)).replace("\t", ","))
        case "VLMEvalKit":
            write(path, tsv(["index", *plain[0]], *([i, *row.values()] for i, row in enumerate(embedded))))
        case "Parquet":
            parquet(path, [row | {"caption": str(row["caption"])} for row in plain])
        case "shards" | "Spark":
            for row in embedded:
                name = "{}-00000-of-00001.parquet" if kind == "shards" else "{}/part-00000-3f2a-c000.snappy.parquet"
                fields = {"image": base64.b64decode(row["image"]), "caption": row["caption"]}
                parquet(path / name.format(row["split"]), [fields])
        case "subfolders":
            for name, split, text in rows:
                paint(path / split / name)
                write(path / split / "metadata.jsonl", [{"file_name": name, "text": text}])
        case "metadata":
            write(path / "metadata.jsonl", plain)
            for name, _, _ in rows:
                paint(path / name)
        case "Karpathy":
            write(path, {"images": [{"filename": n, "split": s, "sentences": [{"raw": t}]} for n, s, t in rows]})
        case "COCO":
            write(path, coco({name: [text] for name, _, text in rows}, captions=True))
        case "CapArena":
            write(path, {name: text for name, _, text in rows})
        case "Visual Genome":
            write(path, [{"id": i, "regions": [{"phrase": row[2]}]} for i, row in enumerate(rows)])
    return path


KINDS = ["JSON Lines", "JSON", "CSV", "VLMEvalKit", "Parquet", "shards", "Spark", "subfolders", "metadata", "Karpathy"]
SPLITLESS = ["COCO", "CapArena", "Visual Genome"]
ROWS = [("red.png", "train", "Red."), ("blue.png", "test", "Blue.")]


def descriptions(path, **flags):
    return sorted(text for image in read(path, **flags) for text in image.descriptions)


@pytest.mark.parametrize("kind", KINDS)
def test_a_split_is_chosen_in_every_format(tmp_path, kind):
    path = save(kind, tmp_path, ROWS)
    assert [descriptions(path, split=split) for split in ("train", "test")] == [["Red."], ["Blue."]]
    with pytest.raises(UserError, match="test, train"):
        read(path, split="dev")


@pytest.mark.parametrize("kind", SPLITLESS)
def test_a_format_without_splits_says_so(tmp_path, capsys, kind):
    try:
        read(save(kind, tmp_path, ROWS), split="test")
        assert "--split has no effect" in capsys.readouterr().err
    except UserError as error:
        assert "has no split 'test'" in str(error)


def test_a_split_may_be_spelled_in_several_ways(tmp_path):
    path = save("CSV", tmp_path, [("red.png", "Test", "Red."), *ROWS])
    assert descriptions(path, split="test") == ["Blue.", "Red."]


def test_a_files_name_may_be_its_split(tmp_path):
    path = write(tmp_path / "test.jsonl", [{"image": "a.png", "caption": "A."}])
    assert descriptions(path, split="test") == ["A."]
    with pytest.raises(UserError, match="has no split 'train'"):
        read(path, split="train")


@pytest.mark.parametrize("kind", KINDS + SPLITLESS)
def test_an_image_root_moves_the_images_or_says_that_it_does_not(tmp_path, capsys, kind):
    (image,) = read(save(kind, tmp_path, ROWS[:1]), image_root=tmp_path / "root")
    assert (image.path.parent == tmp_path / "root") != ("--image-root has no effect" in capsys.readouterr().err)


@pytest.mark.parametrize("kind", KINDS + SPLITLESS)
def test_a_bad_row_is_refused_or_else_skipped_and_counted(tmp_path, kind):
    bad = "['cut', 'short]" if kind in ("CSV", "VLMEvalKit", "Parquet") else {"not": "text"}
    path = save(kind, tmp_path, [ROWS[0], ("blue.png", "test", bad)])
    if kind in ("shards", "Spark"):  # into one split
        (train,), (test,) = (list(path.rglob(f"{name}*")) for name in ("train", "test"))
        moved = next(test.glob("*"), test)
        moved.rename(train / "part-00001-3f2a-c000.snappy.parquet" if train.is_dir() else path / "train-1.parquet")
    with pytest.raises(UserError, match="--skip-bad-rows"):
        read(path)
    images, left_out = read_benchmarks([path], tmp_path / "unpacked", skip_bad_rows=True)
    assert ([text for image in images for text in image.descriptions], left_out) == (["Red."], {"bad rows": 1})


@pytest.mark.parametrize(
    ("text", "answers"),
    [
        ("image,question,answers\na.png,City?,['New York' 'NYC']", ("New York", "NYC")),
        ("image,question,answers\na.png,How many?,[12]", ("12",)),
        ('image,question,answers\na.png,How many?,"[12, 13]"', ("12", "13")),
        ('image,question,answer\na.png,Range?,"[12, 13]"', ("[12, 13]",)),
        ('imgname,query,label\na.png,Years?,"[2014, 2016]"', ("[2014, 2016]",)),
        ("image,question,answers\na.png,How much?,[1.e-03 2.e+00]", ("1.e-03", "2.e+00")),
        ('image\tquestion\tanswers\na.png\tWhen?\t["1\\/2","\\ud83d\\ude00"]', ("1/2", "\U0001f600")),
        ('image, question, answer\na.png, "Colour, roughly?", "blue"', ("blue",)),
    ],
)
def test_gold_answers_in_cells(tmp_path, text, answers):
    assert read(write(tmp_path / "set.csv", text))[0].questions[0].answers == answers


def test_numbers_as_a_spreadsheet_saves_them(tmp_path):
    text = "image;question;answer\na.png;Gap?;0,25\na.png;Total?;12 000\na.png;Change?;0.0\n"
    questions = read(write(tmp_path / "chartqa.csv", text))[0].questions
    for question, reply in zip(questions, ("0.25", "12000", "0"), strict=True):
        assert match_answer(reply, question.answers, question.scoring) == 1
    for cell in ("1,234", "1.234", "1.234,5"):
        with pytest.raises(UserError, match=f"csv:5: .*'{cell}' could have thousands or decimals"):
            read(write(tmp_path / "chartqa.csv", f"{text}a.png;Sum?;{cell}"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("index,image_path,caption\n0,a.png,A bus.\n1,b.png,Dogs.", [["A bus."], ["Dogs."]]),
        ("index,image,caption\n0,a.png,A bus.\n0,b.png,Dogs.", [["A bus."], ["Dogs."]]),
        ("Image,Caption\na.png,A bus.\n\ufeffImage,Caption\nb.png,Dogs.", [["A bus."], ["Dogs."]]),
        ('image,caption\na.png,"Files:\nb.png,c.png"', [["Files:\nb.png,c.png"]]),
        ("filename,caption\na.png,A bus.", [["A bus."]]),
        ("image,caption\na.png,\"['A bus.', 'A blue bus.']\"", [["A bus.", "A blue bus."]]),
        ('image\tcaption\na.png\t"Stop" is on a sign.\nb.png\tDogs.', [['"Stop" is on a sign.'], ["Dogs."]]),
        ('image,caption\na.png,"A sign,\n""Stop"" on it"', [['A sign,\n"Stop" on it']]),
    ],
)
def test_descriptions_in_cells(tmp_path, text, expected):
    assert [image.descriptions for image in read(write(tmp_path / "set.csv", text))] == expected


def test_an_index_does_not_put_an_answer_in_a_captions_place(tmp_path):
    path = write(tmp_path / "set.csv", "index,image,caption,answer\n0,a.png,A bus.,yes")
    assert read_benchmarks([path], tmp_path)[0][0].descriptions == ["A bus."]


def test_captions_may_be_a_table(tmp_path):
    (caption,) = read_captions([write(tmp_path / "ours.csv", "filename,caption\na.png,A bus.")])
    assert (caption.image, caption.text) == ("a.png", "A bus.")


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        ("Line A: 3 cm. Line B: 5 cm. Which is longer?", "B"),
        ("Which is longer? Line A: 3 cm. Line B: 5 cm.", "B"),
        ("Points A(1,2) and B(3,4). Distance?", "2"),
        ("Is plot (a) higher than plot (b) at x=2?", "yes"),
        ("Which is higher, subplot (a) versus subplot (b) at x=2?", "b"),
        ("Which subplot, (a), (b) or (c), is highest?", "(b)"),
        ("Compare (A) with (B): which is higher?", "B"),
        ("Which is higher? Answer with (a) or (b).", "b"),
    ],
)
def test_letters_that_name_things_are_no_options(tmp_path, question, answer):
    path = write(tmp_path / "set.jsonl", [{"image": "a.png", "question": question, "answer": answer}])
    assert read(path)[0].questions == [OpenQuestion(question, (answer,), "judge")]


@pytest.mark.parametrize(
    "question",
    [
        "Why?" + "\n" * 200_000 + "x",
        "A. " * 100_000,
        "Why?\nA. x\ny\nB. z" + "\n" * 200_000 + "x",
        "Why? A) x B) y" + " C. X" * 100_000,
    ],
    ids=["line breaks", "labels", "lines after an option", "initials"],
)
def test_a_long_question_is_read_or_refused(tmp_path, question):
    """Each would take many minutes if a pattern started again at every repeat."""
    path = write(tmp_path / "set.jsonl", [{"image": "a.png", "question": question, "answer": "B"}])
    assert len(read(path)[0].questions) == 1


def test_the_limit_on_a_row_holds_for_tables(tmp_path):
    with pytest.raises(UserError, match=r"set\.csv:2: the row has over 1,000,000 characters"):
        read(write(tmp_path / "set.csv", "image,caption\na.png," + "x" * 1_000_001))


@pytest.mark.parametrize(
    ("numbers", "fault"),
    [
        (["00000-of-00003", "00002-of-00003"], "train-00001-of-00003 is missing"),
        (["00000-of-00002-3f2a", "00000-of-00002-77b1"], "train-00000-of-00002 is there 2 times"),
        (["00000-of-00001", "00000-of-00002", "00001-of-00002"], "train-00000-of-00002 is there 2 times"),
        (["00001-of-00002", "00002-of-00002"], None),
    ],
)
def test_shards_are_counted_however_they_are_named(tmp_path, numbers, fault):
    files = [shard(tmp_path / "set" / f"train-{number}.parquet", "red") for number in numbers]
    pattern = tmp_path / "set" / "train-*"
    for reader, paths in ((read, files), (read, [pattern]), (read, [pattern.parent]), (load_dataset, [pattern])):
        with pytest.raises(UserError, match=fault) if fault else contextlib.nullcontext():
            reader(*paths)


@pytest.mark.parametrize(
    ("names", "missing"),
    [("0000 0002", "0001"), ("0002 0003", "0001"), ("1 2 10", "3"), ("0 1", ""), ("1 2", ""), ("2019 2021", "")],
)
def test_a_gap_in_shards_named_by_number_is_noticed(tmp_path, names, missing):
    files = [shard(tmp_path / "train" / f"{name}.parquet", "red") for name in names.split()]
    for reader, paths in ((read, files), (read, [tmp_path / "train"]), (load_dataset, [tmp_path / "train/*"])):
        with (
            pytest.raises(UserError, match=f"shard {missing}.parquet is miss") if missing else contextlib.nullcontext()
        ):
            reader(*paths)


def test_sparks_parts_are_one_data_set(tmp_path):
    for number, colour in enumerate(("red", "blue")):
        shard(tmp_path / "hues" / f"part-0000{number}-3f2a-c000.snappy.parquet", colour)
    write(tmp_path / "hues" / "_SUCCESS", "")
    assert [image.dataset for image in read(tmp_path / "hues")] == ["hues", "hues"]
    assert len(load_dataset(tmp_path / "hues").examples) == 2


def test_parquet_beside_images_is_the_data_only_if_it_holds_images(tmp_path, capsys):
    shard(tmp_path / "set/data/train.parquet", "red")
    paint(tmp_path / "set/assets/logo.png")
    assert [image.name for image in read(tmp_path / "set")] == ["set/train.parquet#1"]
    assert "1 image files" in capsys.readouterr().err
    parquet(tmp_path / "photos/00000.parquet", [{"url": "x", "status": "success"}])
    parquet(tmp_path / "photos/metadata.parquet", [{"file_name": "a.png", "text": "A."}])
    paint(tmp_path / "photos/a.png")
    assert descriptions(tmp_path / "photos") == ["A."]


def test_captioning_a_folder_needs_none_of_its_text(tmp_path):
    photos = paint(tmp_path / "photos" / "a.png").parent
    (photos / "a.txt").write_bytes("Un café.".encode("cp1252"))
    write(photos / "metadata.csv", 'file_name,text\ngone.png,B.\na.png,"A.\n')
    with Endpoint(lambda *_: "Red.") as model:
        run("caption", "--data", photos, "--model", model.model, "--out", tmp_path / "ours.jsonl")
    assert [row["image"] for row in read_lines(tmp_path / "ours.jsonl")] == ["photos/a.png"]


def test_stale_and_foreign_metadata_are_passed_over_aloud(tmp_path, capsys):
    paint(tmp_path / "a.png")
    write(tmp_path / "metadata.csv", "file_name,text\na.png,A.\ngone.png,B.\n")
    write(tmp_path / "camera" / "metadata.csv", "lens,date\n")
    (image,), left_out = read_benchmarks([tmp_path], tmp_path / "unpacked")
    assert (image.descriptions, left_out.total()) == (["A."], 1) and "camera/metadata.csv" in capsys.readouterr().err


@pytest.mark.parametrize("column", ["answer", "answers"])
@pytest.mark.parametrize("cell", ["[True, False]", "[ True False]", "[true, false]"])
def test_a_list_of_booleans_is_several_answers(tmp_path, column, cell):
    (image,) = read(write(tmp_path / "set.tsv", tsv(["image", "question", column], ["a.png", "Which?", cell])))
    assert image.questions[0].answers == ("true", "false")


@pytest.mark.parametrize(
    "cell",
    [
        "array(['a', 'b'], dtype=object)",
        "[np.str_('a')]",
        "('a', 'b')",
        "[ 'a', nan ]",
        "[None, 'a']",
        "(True, False)",
        '{"a", "b"}',
        '("a", "b")',
        "{'a'}",
        """{'a', "b's"}""",
    ],
)
def test_a_list_in_another_notation_is_never_one_answer(tmp_path, cell):
    with pytest.raises(UserError, match=r"tsv:2: .*the list .* can't be read"):
        read(write(tmp_path / "set.tsv", tsv(["image", "question", "answers"], ["a.png", "Which?", cell])))


def test_a_stray_quote_swallows_no_row(tmp_path):
    with pytest.raises(UserError, match=r"tsv:2: .*runs on into the next row"):
        read(write(tmp_path / "set.tsv", 'image\tcaption\na.png\t"Stop, it says\nb.png\tA rule of 12"\n'))


def test_two_images_with_one_id_are_refused(tmp_path):
    content = coco({"a.png": ["A."], "b.png": []}, captions=True)
    content["images"][1]["id"] = 1
    with pytest.raises(UserError, match="image 2: its id 1 is another image's too"):
        read(write(tmp_path / "set.json", content))


def test_a_tilde_in_a_row_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    path = write(tmp_path / "sets/set.csv", "image,question,A,B,answer\n~/a.png,Which?,x,y,A")
    assert paint(tmp_path / "a.png") == read(path)[0].path == load_dataset(path).examples[0].image


def test_a_file_that_may_be_an_image_is_passed_over_aloud(tmp_path, capsys):
    for name in ("b.dng", "download", "a.txt"):
        write(tmp_path / "photos" / name, "")
    assert len(read(paint(tmp_path / "photos/a.png").parent)) == 1
    assert "2 files, such as" in capsys.readouterr().err


def test_two_stars_reach_every_depth(tmp_path):
    for folder, colour in (("set", "red"), ("set/a", "green"), ("set/a/b", "blue")):
        shard(tmp_path / folder / "train.parquet", colour)
    assert len(load_dataset(tmp_path / "set/**/*.parquet").examples) == 3


def test_an_array_takes_little_more_memory_than_its_text(tmp_path):
    path = write(tmp_path / "set.json", json.dumps([{"objects": [{"x": 300, "names": ["man"]}] * 20}] * 500))
    tracemalloc.start()
    count, peak = sum(1 for _ in read_rows(path)), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 500 and peak < 3 * path.stat().st_size


@pytest.mark.parametrize("text", ['[{"a": 1}', '[{"a": 1} {"a": 1}]', '[{"a": 1},]', '[,{"a": 1}]', '[{"a": 1}][]'])
def test_a_damaged_array_is_refused(tmp_path, text):
    with pytest.raises(UserError, match=r"set\.json:1: invalid JSON"):
        list(read_rows(write(tmp_path / "set.json", text)))


@pytest.mark.parametrize("text", ['[{"image": "a.png"},\n', '{"images": [\n'])
def test_a_json_file_over_the_limit_is_refused_unread(tmp_path, text):
    with write(path := tmp_path / "set.json", text + "\n" * 2**18).open("a") as file:
        file.truncate(MAX_JSON_BYTES + 1)  # sparse
    with pytest.raises(UserError, match="4 GiB at most"):
        read(path)
