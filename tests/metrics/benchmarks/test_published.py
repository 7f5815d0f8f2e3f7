"""The shapes that published benchmarks have, and the ways that their rows go wrong."""

import base64
import json
import subprocess
import sys
import tracemalloc
import unicodedata
import zipfile

import pyarrow
import pyarrow.parquet
import pytest

from metrics.benchmarks.captions import read_captions
from metrics.benchmarks.reading import read_benchmarks
from metrics.benchmarks.references import OpenQuestion
from runtime.data import load_dataset
from runtime.data.queries import Query
from runtime.errors import UserError
from runtime.files import read_lines
from tests.evaluation import Endpoint, coco, encoded, paint, refusal, run, summary, tsv, write

RED, BLUE = encoded("red"), encoded("blue")
PETS = Query("Pet?", ("cat", "dog", "fish"), 1)


def read(*paths, **options):
    return read_benchmarks(paths, paths[0].parent / "unpacked", wanted="questions", **options)[0]


def shard(path, *colours):
    """Each row's right option is the first, unless the image is blue."""
    rows = [
        {"image": {"bytes": base64.b64decode(encoded(colour))}, "question": "Warm?", "options": ["yes", "no"]}
        | {"answer": "B" if colour == "blue" else "A"}
        for colour in colours
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path


@pytest.mark.parametrize(
    ("fields", "query"),
    [
        ({"question": "Pet?\nChoices:\nA.cat\nB.dog\nC.fish"}, PETS),
        ({"question": "Pet?\nChoice:\nA:cat\nB:dog\nC:fish", "answer": "dog"}, PETS),
        ({"question": "Pet?\nA. cat\nB. dog\nC) fish"}, PETS),
        ({"question": "Pet?\nA. cat\nB. dog\nC.fish"}, PETS),
        ({"question": "Pet? A. cat B. dog C.fish"}, PETS),
        ({"question": "Pet?（A）cat（B）dog（C）fish"}, PETS),
        ({"question": "Pet?\nOptions: A: cat, B: dog, C: fish, D: nan"}, PETS),
        ({"option": "A. cat;B．dog;  ; C. fish"}, PETS),
        ({"options": "['cat', 'dog', 'fish']"}, PETS),
        ({"Options": ["A.cat", "B.dog", "C.fish"]}, PETS),
        ({"A": "cat", "B": "dog", "C": "fish", "D": None}, PETS),
        ({"Option A": "cat", "Option B": "dog", "Option C": "fish"}, PETS),
        ({"choice_a": "cat", "choice_b": "dog", "choice_c": "fish"}, PETS),
        ({"question": "Pet?\nOptions: A: (A), B: (B)"}, Query("Pet?", ("(A)", "(B)"), 1)),
        ({"options": "['B', 'A']"}, Query("Pet?", ("B", "A"), 1)),
        ({"question": "Pets? A: two, B: nan, C: nan"}, Query("Pets?", ("two", "None"), 1)),
        ({"question": "City? A. Rome B. Washington D.C."}, Query("City?", ("Rome", "Washington D.C."), 1)),
        (
            {"question": "Code?\nOptions: A: x = 0\nf(x), B: x = 1\ng(x)\nAnswer with a letter."},
            Query("Code?", ("x = 0\nf(x)", "x = 1\ng(x)"), 1),
        ),
    ],
    ids=str,
)
def test_training_and_evaluation_read_the_same_options(tmp_path, fields, query):
    paint(tmp_path / "a.png")
    path = write(tmp_path / "set.jsonl", [{"image": "a.png", "question": "Pet?", "answer": "B"} | fields])
    assert read(path)[0].questions == list(load_dataset(path).examples[0].queries) == [query]


@pytest.mark.parametrize(
    "fields",
    [
        {"question": "Pet?\nA. cat\nB. dog\nD. fish"},
        {"question": "Pet?\nA. cat\nB. dog\nC fish"},
        {"question": "Pet?\nA cat\nB dog\nC fish"},
        {"question": "Pet?\nA - cat\nB - dog\nC - fish"},
        {"question": "Pet? A) cat B) dog C. fish"},
        {"question": "Pet?\nA. cat\nB. dog", "answer": "C"},
        {"question": "Pet?\nA. cat\nB. dog", "answer": "A, B"},
        {"question": "Pet?\nA. cat\nB. dog\nC. fish", "answer": "horse"},
        {"question_type": "multi-choice"},
        {"A": "cat", "B": None},
        {"A": "C", "B": "D", "C": "", "answer": "C"},
        {"option": "cat; dog"},
        {letter: f"pet {letter}" for letter in "ABCDEFGHIJK"},
        {"question": None},
    ],
    ids=str,
)
def test_a_broken_multiple_choice_row_is_an_error_and_never_an_open_question(tmp_path, fields):
    path = write(tmp_path / "set.jsonl", [{"image": "a.png", "question": "Pet?", "answer": "B"} | fields])
    with pytest.raises(UserError, match=r"set\.jsonl:1: query 1"):
        read(path)


@pytest.mark.parametrize(
    "fields",
    [
        {"question": "Which letter is on the cap?"},
        {"question": "Is panel (A) or (B) darker?"},
        {"question": "Is (A), (B) or (C) darker?"},
        {"question": "Which point?", "options": "[]", "A": None, "B": None, "question_type": "open"},
    ],
    ids=str,
)
def test_an_open_answer_may_be_a_letter(tmp_path, fields):
    path = write(tmp_path / "OCRBench.jsonl", [{"image": "a.png", "answer": "B"} | fields])
    assert read(path)[0].questions == [OpenQuestion(fields["question"], ("B",), "contains")]


def test_a_question_that_is_drawn_in_the_image(tmp_path):
    text = tsv(
        ("index", "image", "question", "question_for_eval", "answer"), (1, RED, "", "Pet? A.cat B.dog C.fish", "B")
    )
    assert read(write(tmp_path / "MathVerse.tsv", text))[0].questions == [PETS]


@pytest.mark.parametrize(
    ("fields", "question"),
    [
        (
            {
                "question": "See image.",
                "problem_version": "Vision Only",
                "question_for_eval": "Pet? A.cat B.dog C.fish",
            },
            PETS,
        ),
        (
            {"options": "['cat', 'dog', 'fish']"},
            Query("What is the answer to the question in the image?", PETS.options, 1),
        ),
        ({"query": "Total?", "label": ["14"], "answer": None}, OpenQuestion("Total?", ("14",), "judge")),
    ],
    ids=["MathVerse", "MMMU-Pro", "ChartQA"],
)
def test_other_places_for_the_question(tmp_path, fields, question):
    assert read(write(tmp_path / "vision.jsonl", [{"imgname": "a.png", "answer": "B"} | fields]))[0].questions == [
        question
    ]


def test_a_lost_column_of_questions_is_an_error(tmp_path):
    with pytest.raises(UserError, match='"question" is missing'):
        read(write(tmp_path / "set.jsonl", [{"image": "a.png", "option": "A. cat; B. dog", "answer": "B"}]))


def test_mmmu_has_a_column_for_each_image(tmp_path):
    rows = [{"image_1": "a.png", "image_2": other, "question": "Why?", "answer": "so"} for other in (None, "b.png")]
    references, left_out = read_benchmarks([write(tmp_path / "set.jsonl", rows)], tmp_path)
    assert ([each.name for each in references], left_out) == (["a.png"], {"rows with several images": 1})


def test_either_copy_of_the_right_option_is_right(tmp_path):
    data = write(
        tmp_path / "set.tsv", tsv(("index", "image", "question", "answer"), (1, RED, "N? (A) 4 (B) 4 (C) 5", "A"))
    )
    ours = write(tmp_path / "ours.jsonl", [{"image": 1, "caption": "Four."}])
    with Endpoint(lambda *_: "B") as judge:
        run("prism", "--data", data, "--captions", ours, "--judge", judge.model, "--out", tmp_path / "out")
    (item,) = read_lines(tmp_path / "out" / "items.jsonl")
    assert item["details"]["questions"] == [{"question": "N?", "gold": "4", "reply": "4", "score": 1}]


def test_bad_rows_are_named_or_else_left_out_and_counted(tmp_path):
    rows = [
        (1, RED, "Red?", "yes", "no", "A"),
        (2, BLUE, "Blue?", "yes", "no", "C"),
        (3, 1, "Green?", "yes", "no", "no"),
    ]
    data = write(tmp_path / "set.tsv", tsv(("index", "image", "question", "A", "B", "answer"), *rows, (4, "%" * 99)))
    ours = write(tmp_path / "ours.jsonl", [{"image": 1, "caption": "A."}, {"image": 2, "caption": "B."}, {"image": 3}])
    with Endpoint(lambda *_: "A") as judge:
        words = ["prism", "--data", data, "--captions", ours, "--judge", judge.model, "--out", tmp_path / "out"]
        message = refusal(*words)
        assert "set.tsv:3: " in message and "set.tsv:5: " in message and message.endswith("--skip-bad-rows")
        run(*words, "--skip-bad-rows")
    result = summary(tmp_path / "out")
    assert (result["accuracy"], result["counts"]["accuracy"]) == (0.5, 2)
    assert result["left_out"] == {"bad rows": 2, "bad rows of captions": 1, "captions of unknown images": 1}
    run("compare", tmp_path / "out", tmp_path / "out", "--out", tmp_path / "both")
    assert "left out 2 bad rows" in (tmp_path / "both" / "compare.md").read_text()


def test_an_unreadable_image_is_a_bad_row(tmp_path):
    paint(tmp_path / "a.png")
    data = write(tmp_path / "set.jsonl", [{"image": name, "caption": "A cup."} for name in ("a.png", "gone.png")])
    with Endpoint(lambda *_: "Yes") as judge:
        flags = ["--data", data, "--skip-bad-rows"]
        run("caption", *flags, "--model", judge.model, "--out", tmp_path / "ours.jsonl")
        flags += ["--captions", data, "--splitter", "sentences"]
        run("hallucination", *flags, "--judge", judge.model, "--out", tmp_path / "out")
    assert [row["image"] for row in read_lines(tmp_path / "ours.jsonl")] == ["a.png"]
    assert (summary(tmp_path / "out")["items"], summary(tmp_path / "out")["left_out"]) == (1, {"unreadable images": 1})


@pytest.mark.parametrize("one_by_one", [False, True])
def test_shards_are_one_data_set(tmp_path, one_by_one):
    first = shard(tmp_path / "Hues/data/test-00000-of-00002.parquet", "red", "orange", "yellow")
    second = shard(tmp_path / "Hues/data/test-00001-of-00002.parquet", "blue")
    data, ours = [second, first] if one_by_one else [tmp_path / "Hues"], tmp_path / "ours.jsonl"
    with Endpoint(lambda *_: "A") as judge:
        run("caption", "--data", tmp_path / "Hues/data", "--model", judge.model, "--out", ours)
        run("prism", "--data", *data, "--captions", ours, "--judge", judge.model, "--out", tmp_path / "out")
    assert (summary(tmp_path / "out")["accuracy"], list(summary(tmp_path / "out")["datasets"])) == (0.75, ["Hues-test"])
    whole = shard(tmp_path / "whole.parquet", "red", "orange", "yellow", "blue")
    assert load_dataset(tmp_path / "Hues").digest == load_dataset(whole).digest


def test_shards_of_two_benchmarks_keep_their_images_apart(tmp_path):
    for name, colour in (("One", "red"), ("Two", "blue")):
        shard(tmp_path / name / "test-00000-of-00001.parquet", colour)
    names = [each.name for each in read(tmp_path / "One", tmp_path / "Two")]
    assert names == ["One/test-00000-of-00001.parquet#1", "Two/test-00000-of-00001.parquet#1"]


@pytest.mark.parametrize("name", ["{}-00000-of-00001.parquet", "{}.parquet", "{}/0000.parquet"])
def test_splits_are_never_mixed(tmp_path, name):
    shard(tmp_path / "set" / name.format("train"), "red", "orange")
    shard(tmp_path / "set" / name.format("test"), "blue")
    for reader in (read, load_dataset):
        with pytest.raises(UserError, match=r"several splits or subsets \(test, train\)") as error:
            reader(tmp_path / "set")
    assert len(load_dataset(tmp_path / str(error.value).split("'")[1]).examples) == 1
    assert len(read(tmp_path / "set", split="train")) == 2


def test_a_missing_shard_is_noticed(tmp_path):
    shard(tmp_path / "set/train-00001-of-00002.parquet", "red")
    with pytest.raises(UserError, match="the shard train-00000-of-00002 is missing"):
        load_dataset(tmp_path / "set")


KARPATHY = [{"filename": "a.png", "split": "test", "sentences": [{"raw": "A cup."}]}]


@pytest.mark.parametrize(
    ("name", "content", "as_folder"),
    [
        ("splits.json", {"images": KARPATHY}, False),
        ("metadata.jsonl", [{"file_name": "a.png", "text": "A cup."}], False),
        ("metadata.jsonl", [{"file_name": "a.png", "text": "A cup."}], True),
        ("metadata.csv", "file_name,text\na.png,A cup.\n", False),
        ("metadata.csv", "```csv\nFile Name,Text\na.png,A cup.\n```\n", False),
        ("metadata.csv", '\ufeffsep=;\r\nMy photos;\r\n"File_name";"Text"\r\na.png;A cup.\r\n;\r\n', True),
        ("a.txt", "\ufeffA cup.\r\n", True),
        ("COCO_VAL.tsv", tsv(("index", "image_path", "question", "answer"), (0, "a.png", "Go.", ["A cup."])), False),
        ("Flickr.tsv", tsv(("index", "image_path", "answer"), (0, "a.png", ["A cup."])), False),
    ],
)
def test_layouts_of_descriptions(tmp_path, name, content, as_folder):
    paint(tmp_path / "a.png")
    path = write(tmp_path / name, content)
    (image,) = read(tmp_path if as_folder else path)
    assert (image.path, image.descriptions, image.questions) == (tmp_path / "a.png", ["A cup."], [])


def test_the_first_version_of_visual_genome(tmp_path):
    rows = [{"id": 3, "attributes": [{"object_names": ["door"], "attributes": ["oak"]}]}]
    assert read(write(tmp_path / "attributes.json", json.dumps(rows)))[0].graph.attributes == {("door", "oak")}


@pytest.mark.parametrize(("on_disk", "in_file"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_accents_match_whether_composed_or_not(tmp_path, on_disk, in_file):
    image = paint(tmp_path / unicodedata.normalize(on_disk, "été/crème.png"))
    name = unicodedata.normalize(in_file, "été/crème.png")
    data = write(tmp_path / "set.jsonl", [{"image": name} | PETS.as_fields()])
    assert load_dataset(data).examples[0].image.samefile(image) and read(data)[0].path.samefile(image)

    instances = write(tmp_path / "coco.json", coco({unicodedata.normalize(on_disk, "thé.jpg"): ["cup"]}))
    ours = write(tmp_path / "ours.json", {unicodedata.normalize(in_file, "thé.jpg"): "A cup."})
    run("chair", "--data", instances, "--captions", ours, "--out", tmp_path / "out")
    assert summary(tmp_path / "out")["recall"] == 1


@pytest.mark.parametrize("reader", [read, load_dataset, lambda path: read_captions([path])])
def test_a_file_of_the_wrong_kind_gets_one_line(tmp_path, reader):
    with zipfile.ZipFile(tmp_path / "book.xlsx", "w") as book:
        book.writestr("sheet.xml", "<row/>\n" * 99)
    files = {
        tmp_path / "book.xlsx": "neither JSON.* begins 'PK",
        paint(tmp_path / "a.png"): "neither JSON.*PNG",
        write(tmp_path / "prices.csv", "item,price\n" * 99): "neither JSON",
        write(tmp_path / "prices.jsonl", [{"item": "tea"}] * 99): "row of",
    }
    for path, cause in files.items():
        with pytest.raises(UserError, match=cause) as error:
            reader(path)
        assert path.name in str(error.value) and "\n" not in str(error.value)


def test_cocos_outlines_never_pile_up_in_memory(tmp_path):
    content = coco({"a.jpg": ["dog"] * 500})
    for annotation in content["annotations"]:
        annotation["segmentation"] = [[1.5] * 1000]
    path = write(tmp_path / "instances.json", content)
    tracemalloc.start()
    try:
        (image,) = read(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert image.objects == {"dog"} and peak < 4 * path.stat().st_size


@pytest.mark.slow
def test_the_commands_start_without_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, eval, metrics.judge_accuracy; assert 'torch' not in sys.modules"],
        check=True,
    )
