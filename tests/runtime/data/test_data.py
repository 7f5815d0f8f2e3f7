import hashlib
import io
import json
import random
import shutil
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from runtime.data import Example, load_dataset
from runtime.data.prompts import read_prompts
from runtime.data.queries import Query, parse_query
from runtime.data.rows import MAX_ROW_CHARACTERS
from runtime.data.splits import load_splits
from runtime.errors import UserError, user_errors
from runtime.settings import RunSettings

QUERY = {"question": "Café colour?", "options": {"A": "red", "B": "blue"}, "answer": "B"}
PARSED = Query("Café colour?", ("red", "blue"), 1)
ROW = {"image": "a.png", "queries": [QUERY]}
LINE = json.dumps(ROW, ensure_ascii=False)


def png(seed):
    buffer = io.BytesIO()
    Image.frombytes("RGB", (16, 16), random.Random(seed).randbytes(768)).save(buffer, "PNG")
    return buffer.getvalue()


def line(image="a.png", **query):
    return json.dumps({"image": image, "queries": [QUERY | query]})


def problems(path, **options):
    with pytest.raises(UserError) as error:
        load_dataset(path, **options)
    return str(error.value).replace(f"{path.parent}/", "").splitlines()


@pytest.fixture
def write(tmp_path):
    (tmp_path / "a.png").write_bytes(png(0))
    (tmp_path / "b.png").write_bytes(png(1))

    def write(*lines, encoding="utf-8"):
        (tmp_path / "data").write_bytes("\n".join(lines).encode(encoding))
        return tmp_path / "data"

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    "text",
    [
        f"{LINE}\n{LINE}",
        f"\r\n{LINE}\r\n \r\n{LINE}\r\n",
        f"{LINE}\n\ufeff{LINE}\n",
        json.dumps([ROW, ROW | {"id": 7}]),
        "\n" + json.dumps([ROW, ROW], indent=2),
        json.dumps(ROW, indent=2) + "\n" + json.dumps(ROW, indent=2),
    ],
    ids=["lines", "crlf", "joined", "array", "indented array", "indented objects"],
)
def test_layouts_and_encodings(write, tmp_path, text, encoding):
    dataset = load_dataset(write(text, encoding=encoding))
    assert dataset.examples == [Example("a.png", tmp_path / "a.png", (PARSED,))] and dataset.rows == [0, 0]


@pytest.mark.parametrize("key", ["qa_list", "qas"])
def test_caprl(write, key):
    rows = [{"image_path": "a.png", key: [{"question": "Café colour?\n   - A) red\n   - B) blue", "answer": "B"}]}]
    assert load_dataset(write(json.dumps(rows))).examples[0].queries == (PARSED,)


@pytest.mark.parametrize(
    "query",
    [
        *({"answer": answer} for answer in ["b", "(B)", "[b]", " B. ", "**B**", "（Ｂ）", "B) blue", "blue", "Blue."]),
        {"options": ["red", "blue"]},
        {"options": ["A. red", "B. blue"]},
        {"options": {"b": "blue", "a": "red", "c": None}},
        {"options": None, "choices": ["red", "blue"]},
        {"options": None, "question": "Café colour? (A) red, (B) blue"},
        {"options": None, "question": "Café colour?\r\nA. red\r\nB. blue\r\nAnswer with a letter."},
        {"options": None, "question": "Café\xa0colour?\n\xa0– A)\xa0red\n\xa0– B)\xa0blue"},
        {"options": None, "question": "Café colour? Option A: red Option B: blue"},
        {"options": "['red' 'blue']"},
        {"question": "Café colour?\nA: red\nB: blue"},
    ],
    ids=str,
)
def test_spellings_of_one_query(write, query):
    assert load_dataset(write(line(**query))).examples[0].queries == (PARSED,)


@pytest.mark.parametrize(
    ("options", "answer", "index"),
    [
        (["2", "3", "4"], "3", 1),
        ([10, 20], 20, 1),
        ([10, 20], 20.0, 1),
        ([True, False], False, 1),
        (["B", "A"], "(A)", 0),
        ({"A": "B", "B": "A"}, "A", 0),
        (["X", "Y"], "y", 1),
        (["STOP", "stop"], "stop", 1),
        (["a dog", "A cat"], "A cat", 1),
        (["red", "red", "blue"], "C", 2),
        (list("qrstuvwxyz"), "J", 9),
    ],
)
def test_answers_among_tricky_options(write, options, answer, index):
    assert load_dataset(write(line(options=options, answer=answer))).examples[0].queries[0].answer == index


BAD_LINES = [
    *((line(answer=answer), "0-based or a 1-based") for answer in [0, 1, "1", 2, 1.0]),
    (line(options=["2", "3", "4"], answer=3), "0-based or a 1-based"),
    (line(options=["B", "A"], answer="A"), "could mean option A or B"),
    *((line(answer=answer), "matches no option") for answer in ["C", "Because", "A) blue", "A, B"]),
    (line(answer=None), '"answer" is missing'),
    (line(answer=["A"]), "write it as a string"),
    (line(options=["red", "red"]), "listed twice"),
    (line(options=["red"]), "give 2 to 10"),
    (line(options=list("abcdefghijk")), "give 2 to 10"),
    (line(options=["red", float("nan")]), "option 2 is nan"),
    (line(options={"A": "red", "C": "blue"}), "no gap"),
    (line(options="red, blue"), "write a list"),
    (line(options=None), "no options"),
    (line(options=None, question="Line A: 3 cm. Line B: 5 cm. Which is longer?"), "no options"),
    (json.dumps(ROW | {"queries": json.dumps([QUERY])[:-9]}), "are cut short"),
    (line(options=None, question="A) red\nB) blue"), '"question" is missing'),
    (line(question="\ud83d?"), "broken character"),
    (line(question="x" * MAX_ROW_CHARACTERS), "over 1,000,000 characters"),
    (line("gone.png"), "gone.png doesn't exist"),
    (line("a\0.png"), "holds a NUL"),
    (line("."), "isn't a file"),
    (line("https://example.com/a.png"), "is a URL"),
    (line(["a.png", "b.png"]), "has 2 images"),
    (line(None), "is missing"),
    ('{"image": "a.png", "queries": []}', "no queries"),
    ('{"image": "a.png", "queries": ["Colour?"]}', "query 1: it isn't an object"),
    (LINE.replace('"B": ', '"A": '), "the key 'A' occurs twice"),
    (LINE.replace('"B": ', '"A": ')[:-1], "invalid JSON"),  # its repeated key isn't held against the next row
    (LINE[:-1], "invalid JSON"),
    ("null", "isn't a JSON object"),
    ("[" * 200_000, "recursion depth"),
    ("9" * 5000, "value has 5000 digits"),
]


@pytest.mark.parametrize(("bad", "cause"), BAD_LINES, ids=[cause for _, cause in BAD_LINES])
def test_a_bad_row_is_named_and_can_be_skipped(write, bad, cause):
    path = write(LINE, "", bad, LINE)
    message, last = problems(path)
    assert message.startswith("data:3: ") and cause in message and "; " in message
    assert last.startswith("1 of 3 rows") and last.endswith("--skip-bad-rows")
    dataset = load_dataset(path, skip_bad_rows=True)
    assert len(dataset.rows) == 2 and len(dataset.skipped) == 1 and cause in dataset.skipped[0]


def test_rows_of_a_later_format_are_refused_and_never_skipped(write):
    first, other, later = (json.dumps(ROW | {"format": each}) for each in (1, "jpeg", 2))
    assert len(load_dataset(write(first, other)).rows) == 2
    assert problems(write(first, later), skip_bad_rows=True)[0].startswith("data:2: its format is 2")


def test_all_problems_come_together_in_order(write, tmp_path):
    (tmp_path / "cut.png").write_bytes(png(2)[:400])
    path = write(line("cut.png", answer="Z"), *[LINE] * 100, line("cut.png"))
    assert [message.split(": ")[0] for message in problems(path)[:-1]] == ["data:1", "data:1", "data:102"]
    assert "cut.png can't be decoded" in problems(path)[2]
    assert load_dataset(path, skip_bad_rows=True).summary()["skipped"] == 2


def test_an_arrays_rows_are_named_and_its_damage_cannot_be_skipped(write):
    first, second, _ = problems(write(f"[{LINE}, {line(answer='Z')}, {line(question='x' * MAX_ROW_CHARACTERS)}]"))
    assert first.startswith("data:row 2: query 1") and second.startswith("data:row 3: the row has over")
    assert problems(write("", "[", LINE, LINE, "]"), skip_bad_rows=True)[0].startswith("data:4: invalid JSON")


@pytest.mark.parametrize("text", ["[", f"[{LINE}", f"[{LINE},", f"[{LINE}] [{LINE}]"])
def test_a_cut_or_doubled_array_is_refused(write, text):
    assert problems(write(text), skip_bad_rows=True)[0].startswith("data:1: invalid JSON")


@pytest.mark.parametrize("text", ["", "\n", "[]", line("gone.png")])
def test_no_usable_row(write, text):
    assert "no usable row" in problems(write(text), skip_bad_rows=True)[-1]


def test_unreadable_files(write, tmp_path):
    assert problems(tmp_path / "gone")[0].startswith("gone: can't be read")
    assert "damaged Parquet" in problems(write("PAR1 and no more"))[0]
    assert problems(write(line(), LINE, encoding="cp1252"))[0].endswith("save the file as UTF-8")


def test_prompts_are_decoded_like_data_but_allow_no_stray_byte(write):
    assert read_prompts(write('ask = "Café?"', encoding="utf-16"), {"ask": "Tea?"}) == {"ask": "Café?"}
    with pytest.raises(UserError, match=r"data: can't be decoded .*save it as UTF-8"):
        read_prompts(write('ask = "Café?"', encoding="cp1252"), {"ask": "Tea?"})


def test_a_unicode_line_separator_stays_in_its_string(write):
    dataset = load_dataset(write(LINE.replace("Café ", "Café\u2028")))
    assert dataset.examples[0].queries[0].question == "Café\u2028colour?"


def test_image_root_and_backslashes(write, tmp_path, monkeypatch):
    (tmp_path / "root/photos").mkdir(parents=True)
    (tmp_path / "root/photos/c.png").write_bytes(png(2))
    write(line("photos\\c.png"))
    monkeypatch.chdir(tmp_path)
    examples = load_dataset(Path("data"), image_root=Path("root")).examples
    assert examples == [Example("photos\\c.png", tmp_path / "root/photos/c.png", (PARSED,))]


def test_an_image_root_that_changes_nothing_says_so(write, tmp_path, capsys):
    load_dataset(write(LINE), image_root=tmp_path)
    assert "--image-root" not in capsys.readouterr().err
    for path in (write(line(str(tmp_path / "a.png"))), write_parquet(tmp_path, [png(0)], [QUERY])):
        load_dataset(path, image_root=tmp_path)
        assert f"--image-root has no effect on {path}" in capsys.readouterr().err


def test_a_table_is_the_same_data(write):
    table = load_dataset(write("image;question;A;B;answer", "a.png;Café colour?;red;blue;B")).digest
    assert table == load_dataset(write(LINE)).digest


@pytest.mark.parametrize("error", [MemoryError(), OSError("could not create decoder object")], ids=["PNG", "WebP"])
def test_too_little_memory_is_never_skipped_as_damage(write, monkeypatch, error):
    monkeypatch.setattr("PIL.ImageFile.ImageFile.load", mock.Mock(side_effect=error))
    monkeypatch.setattr("runtime.data.images.MAX_IMAGE_PIXELS", 2**55)  # more than any computer has room for
    with pytest.raises(SystemExit, match=r"Out of memory.*a\.png"), user_errors():
        load_dataset(write(LINE), skip_bad_rows=True)


def test_each_image_is_decoded_once(write, monkeypatch):
    decoded = []
    monkeypatch.setattr("runtime.data.images.decode_image", lambda content, name: decoded.append(Path(name).name))
    load_dataset(write(*[line("a.png"), line("b.png")] * 100))
    assert sorted(decoded) == ["a.png", "b.png"]


def test_summary(write):
    summary = load_dataset(write(LINE, line("b.png"), line(answer="A"))).summary()
    assert summary == {"images": 2, "queries": 3, "answers": {"A": 1, "B": 2, "C": 0, "D": 0}, "skipped": 0}
    summary = load_dataset(write(line(options=list("vwxyz"), answer="E"))).summary()
    assert summary["answers"] == {"A": 0, "B": 0, "C": 0, "D": 0, "E": 1}


def test_the_digest_follows_content_alone(write, tmp_path):
    def digest(*lines, **options):
        return load_dataset(write(*lines, **options)).digest

    original = digest(LINE, line("b.png"))
    shutil.copy(tmp_path / "b.png", tmp_path / "moved.png")
    assert digest(f"[{LINE},", line("moved.png", answer="blue"), "]", encoding="utf-16") == original
    edits = [{"answer": "A"}, {"question": "Hue?"}, {"options": ["pink", "blue"]}]
    others = [digest(LINE, line("b.png", **edit)) for edit in edits] + [digest(line("b.png"), LINE)]
    (tmp_path / "b.png").write_bytes(png(2))
    assert len({original, *others, digest(LINE, line("b.png"))}) == 6


def write_parquet(folder, images, queries, schema=None):
    rows = [{"image": image, "queries": [query]} for image, query in zip(images, queries, strict=True)]
    pq.write_table(pa.Table.from_pylist(rows, schema), folder / "data.parquet")
    return folder / "data.parquet"


def test_parquet_unpacks_embedded_images_once(write, tmp_path):
    wide = {"options": {"A": "red", "B": "blue", "C": "green"}}
    images = [{"bytes": png(0), "path": "x.png"}, {"bytes": None, "path": "b.png"}, {"bytes": png(0), "path": None}]
    path = write_parquet(tmp_path, images, [QUERY, QUERY | wide, QUERY])
    before = set(tmp_path.iterdir())
    assert load_dataset(path).digest == load_dataset(write(LINE, line("b.png", **wide), LINE)).digest
    assert set(tmp_path.iterdir()) == before | {tmp_path / "data"}

    examples = load_dataset(path, unpack_to=tmp_path / "images").examples
    unpacked = tmp_path / "images" / hashlib.sha256(png(0)).hexdigest()
    assert examples[0] == Example("row 1", unpacked, (PARSED,)) and examples[1].image == tmp_path / "b.png"
    assert list(unpacked.parent.iterdir()) == [unpacked] and unpacked.read_bytes() == png(0)
    inode = unpacked.stat().st_ino
    load_dataset(path, unpack_to=tmp_path / "images")
    assert unpacked.stat().st_ino == inode
    assert "can't write" in problems(path, unpack_to=tmp_path / "a.png", skip_bad_rows=True)[0]


def test_an_embedded_image_wins_over_a_file_name_beside_it(tmp_path):
    row = {"images": [{"bytes": png(0)}], "file_name": "gone.jpg", "queries": [QUERY]}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "data.parquet")
    (example,) = load_dataset(tmp_path / "data.parquet", unpack_to=tmp_path / "images").examples
    assert example.image.read_bytes() == png(0)


def test_parquet_map_columns_and_row_numbers(tmp_path):
    query = pa.struct({"question": pa.string(), "options": pa.map_(pa.string(), pa.string()), "answer": pa.string()})
    schema = pa.schema({"image": pa.binary(), "queries": pa.list_(query)})
    queries = [QUERY] * 41 + [QUERY | {"question": "x" * MAX_ROW_CHARACTERS}]
    path = write_parquet(tmp_path, [png(0)] * 40 + [png(0)[:400], png(0)], queries, schema)
    assert problems(path)[0].startswith("data.parquet:row 41: the embedded image can't be decoded")
    assert problems(path)[1].startswith("data.parquet:row 42: the row has over")
    dataset = load_dataset(path, skip_bad_rows=True)
    assert dataset.rows == [0] * 40 and dataset.examples[0].queries == (PARSED,)


@pytest.mark.parametrize("names", [("Grant", "Robert E. Lee"), ("John F. Kennedy", "Ulysses C. Grant")])
def test_an_initial_in_an_option_is_no_label(names):
    assert parse_query({"question": f"Who? A) {names[0]} B) {names[1]}", "answer": "A"}).options == names


@pytest.mark.parametrize("question", ["Colour? A) red B) white Answer: B", "Colour?\nA) red\nB) green C) white"])
def test_a_last_option_that_runs_on_is_refused(question):
    with pytest.raises(UserError, match="runs on"):
        parse_query({"question": question, "answer": "A"})


@pytest.mark.parametrize(
    "fields",
    [
        {"queries": {name: [value] for name, value in QUERY.items()}},
        {"queries": {"question": ["Café colour?"], "options": [["red", "blue"]], "answer": ["B"], "notes": None}},
        {"reward_model": {"style": "rule", "ground_truth": [QUERY]}},
        {"reward_model": {"style": "rule", "ground_truth": json.dumps([QUERY])}},
        {"reward_model": {"style": "rule", "ground_truth": str([QUERY])}},
        {"reward_model": {"style": "rule", "ground_truth": [["Café colour?\n   - A) red\n   - B) blue", "B"]]}},
        {"images": [{"image": "a.png"}], "reward_model": {"style": "rule", "ground_truth": [QUERY]}},
        {"problem": "<image>\nCafé colour?", "choices": ["red", "blue"], "answer": "B"},
    ],
    ids=["Sequence", "Sequence of lists", "verl", "verl with JSON", "verl with str", "pairs", "image key", "EasyR1"],
)
def test_other_programs_layouts_of_queries(write, tmp_path, fields):
    pq.write_table(pa.Table.from_pylist([{"images": [{"bytes": png(0)}]} | fields]), tmp_path / "data.parquet")
    assert load_dataset(tmp_path / "data.parquet").examples[0].queries == (PARSED,)


def test_lists_of_different_lengths_are_refused(write):
    queries = {"question": ["A?", "B?"], "options": [["x", "y"]], "answer": ["A", "B"]}
    assert "lists of one length" in problems(write(LINE, json.dumps(ROW | {"queries": queries})))[0]


def test_captions_given_as_training_data_get_one_line(write):
    (message,) = problems(write(*[json.dumps({"image": f"{i}.png", "caption": "A cup."}) for i in range(30)]))
    assert "no usable row of training data" in message and "data:1: no queries" in message


def test_rows_about_one_image_are_merged_under_any_name(write, tmp_path):
    shutil.copy(tmp_path / "a.png", tmp_path / "copy.png")
    rows = [line("copy.png" if i % 2 else "a.png", question=f"Which {i}?") for i in range(10)]
    first, second = load_dataset(write(rows[0], line("b.png"), *rows)).examples
    assert (first.name, second.name) == ("a.png", "b.png")
    assert [query.question for query in first.queries] == [f"Which {i}?" for i in range(10)]


def test_validation_images_in_training_are_left_out(write, tmp_path, capsys):
    Image.open(tmp_path / "a.png").resize((128, 128), Image.Resampling.BICUBIC).save(tmp_path / "a.png")
    Image.open(tmp_path / "a.png").resize((96, 96)).save(tmp_path / "copy.jpg", quality=90)
    held_out = write(line("copy.jpg", answer="A"), line("b.png")).rename(tmp_path / "val")
    _, kept = load_splits(RunSettings(write(LINE), held_out), None)
    assert [each.name for each in kept.examples] == ["b.png"] and kept.left_out == 1
    assert "1 of its 2 images are in the training data too" in capsys.readouterr().err
    with pytest.raises(UserError, match="val: all its images are in the training data too"):
        load_splits(RunSettings(write(LINE, line("b.png")), held_out), None)


@pytest.mark.parametrize(
    ("splits", "training", "validation"),
    [
        (["train", "test", "restval"], "02", "1"),
        (["Test", "val2017", "train2017", None], "23", "1"),
        (["validation", "test"], "0", None),
        (["test", "test"], "01", None),
        (["human", "valley"], "01", None),
    ],
)
def test_a_file_that_mixes_splits_gives_each_flag_its_own_rows(write, tmp_path, capsys, splits, training, validation):
    for number in range(len(splits)):
        (tmp_path / f"{number}.png").write_bytes(png(number))
    path = write(*(json.dumps(ROW | {"image": f"{i}.png", "split": split}) for i, split in enumerate(splits)))
    loaded = load_splits(RunSettings(data=path, val_data=validation and path), None)
    assert [each and "".join(example.name[0] for example in each.examples) for each in loaded] == [training, validation]
    assert ("other splits are left out" in capsys.readouterr().err) == (len(training) < len(splits))
