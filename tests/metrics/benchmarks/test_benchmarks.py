"""Benchmark files as published, and the matching of captions to them."""

import base64
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from metrics.benchmarks.captions import match_captions, read_captions
from metrics.benchmarks.reading import read_benchmarks, require_images
from metrics.benchmarks.references import OpenQuestion
from runtime.data.images import load_image
from runtime.data.queries import Query
from runtime.data.values import parse_list
from runtime.errors import UserError
from tests.evaluation import coco, encoded, paint, tsv, write

HEADER = ("index", "image", "question", "hint", "A", "B", "C", "answer")
RED, BLUE = encoded("red"), encoded("blue")


def read(*paths, **options):
    return read_benchmarks(paths, paths[0].parent / "unpacked", wanted="questions", **options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_vlmevalkit_table(tmp_path, encoding):
    text = tsv(
        HEADER,
        (1, 2, '"Two\nlines, ""é""?"', "Look.", "None", "NA", "", "B"),
        (2.0, RED, "Long" + "g" * 200_000, "", "x", "", "z", "C"),
        (1000001, 2, "Rotated", "", "NA", "None", "", "A"),
        (3, [RED, BLUE], "Both?", "", "x", "y", "", "A"),
        (4, BLUE, "Open?", "", "", "", "", "['a', 'b']"),
        (5, "", "Text alone?", "", "x", "y", "", "A"),
    )
    (tmp_path / "MMBench.tsv").write_text(text, encoding=encoding, newline="\r\n")
    (red, blue), left_out = read(tmp_path / "MMBench.tsv")
    assert red.questions[0] == Query('Look.\nTwo\nlines, "é"?', ("None", "NA"), 1)
    assert (red.questions[1].options, red.questions[1].answer, len(red.questions)) == (("x", "z"), 1, 2)
    assert blue.questions == [OpenQuestion("Open?", ("a", "b"), "judge")]
    assert (red.name, load_image(red.path).getpixel((0, 0))) == ("MMBench.tsv#2", (255, 0, 0))
    assert matched(tmp_path, [red, blue], "MMBench.tsv#1", 4) == ["MMBench.tsv#2", "MMBench.tsv#4"]
    assert left_out == {"rotated copies of questions": 1, "rows with several images": 1, "rows with no image": 1}


@pytest.mark.parametrize(
    ("name", "category", "scoring"),
    [
        ("ChartQA_TEST", "", "relaxed"),
        ("InfoVQA_VAL", "", "anls"),
        ("OCRBench", "Regular Text Recognition", "contains"),
        ("OCRBench", "Handwritten Mathematical Expression Recognition", "contains-maths"),
        ("CharXiv", "", "judge"),
    ],
)
def test_the_name_decides_the_scoring(tmp_path, name, category, scoring):
    text = tsv(("index", "image", "question", "answer", "category"), (1, RED, "What?", "7", category))
    assert read(write(tmp_path / f"{name}.tsv", text))[0][0].questions[0].scoring == scoring


def test_options_inside_a_question_and_splits(tmp_path):
    rows = [(1, RED, '"Angle?\nChoices:\nA:40°\nB:60°"', "B", "val"), (2, BLUE, "Other?", "", "test")]
    path = write(tmp_path / "MathVerse.tsv", tsv(("index", "image", "question", "answer", "split"), *rows))
    (reference,), left_out = read(path, split="val")
    assert (reference.questions, left_out.total()) == ([Query("Angle?", ("40°", "60°"), 1)], 1)
    with pytest.raises(UserError, match="no split 'dev', only test, val"):
        read(path, split="dev")


def test_a_bad_embedded_image_is_named_by_its_row(tmp_path):
    path = write(tmp_path / "set.tsv", tsv(("index", "image"), (1, RED), (2, "A" * 100)))
    references, _ = read_benchmarks([path], tmp_path / "unpacked")
    assert [each.name for each in require_images(references, skip_bad=True)] == ["set.tsv#1"]
    with pytest.raises(UserError) as refusal:
        require_images(references)
    assert str(refusal.value).startswith(f"{path}:3: the embedded image isn't an image")
    assert references[1].name == "set.tsv#2"


def test_two_paths_of_one_name_are_refused(tmp_path):
    with pytest.raises(UserError, match="Two data paths are named 'val'"):
        read(*(write(tmp_path / folder / "val.jsonl", [{"image": "a.jpg"}]) for folder in "ab"))


def test_a_list_is_parsed_and_never_run(tmp_path):
    code = f"[open({str(tmp_path / 'ran')!r}, 'w')]"
    texts = ("['a', \"b's\"]", "['a b'\n 'c']", "[0, 1.50]", "[ 1. 12.]", "[]", "[a, b]", code)
    lists = [["a", "b's"], ["a b", "c"], ["0", "1.50"], ["1", "12"], [], ["[a, b]"], [code]]
    assert list(map(parse_list, texts)) == lists
    with pytest.raises(UserError, match="can't be read"):
        parse_list(f"['a', {code[1:]}")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            tsv(HEADER, (1, RED, '"a\nb"', "", "x", "y", "", "A"), (2, RED, "q", "", "x", "y", "", "C")),
            ":4: query 1: the answer 'C'",
        ),
        (tsv(HEADER, (1, 9, "q", "", "x", "y", "", "A")), ":2: the image cell '9' is neither"),
        (tsv(HEADER, (1, "%" * 99, "q", "", "x", "y", "", "A")), ":2: the image cell isn't base64"),
        (tsv(HEADER, (1, RED, "q", "", "x", "y", "", "A"), (1, RED)), ":3: the index 1 occurs twice"),
        (tsv(HEADER, (1, RED, "q", "", "x", "y", "", "A", "B")), ":2: more cells"),
        (tsv(HEADER, (1, RED, '"open')), ":2: invalid TSV"),
        (tsv(HEADER, (1, RED, "", "", "x", "y", "", "A")), ':2: query 1: "question" is missing'),
        (tsv(HEADER), "no usable image"),
        ("index,photo\n1,x\n", ":1: this is neither JSON, Parquet nor"),
        ("", "no usable image"),
        ('{"images": [\n{"id": 1,}]}', ":2: invalid JSON"),
        ({"images": [{"id": 1}], "annotations": []}, "image 1: 'file_name' is missing"),
        ({"images": [], "annotations": [{"image_id": 5, "caption": "x"}]}, "annotation 1: its image_id 5"),
        ({"a.jpg": {"ref_model": "M", "captions": {"human": "x"}}}, "'a.jpg': 'M' is missing"),
        ('{"a.jpg": "x", "a.jpg": "y"}', "'a.jpg' occurs twice"),
        ('{"a.jpg": "x"} {"b.jpg": "y"}', ":1: invalid JSON (Extra data"),
        ('{"image": "a.jpg"}\n{"image": \n', ":2: invalid JSON"),
        ({"https://example.com/a.jpg": "x"}, "is a URL"),
        ([{"image": "a.jpg"}, {"image": "b.jpg", "question": "Why?"}], ':2: query 1: "answer" is missing'),
        ([{"image": "a.jpg", "baselines": ["x"]}], ":1: a field has the wrong type"),
        ([{"image": "a\0.jpg"}], ":1: the image 'a\\x00.jpg' holds a NUL"),
        ([{"image": "a.jpg", "format": 2}], ":1: its format is 2"),
        ([{"images": ["a.jpg", "b.jpg"], "caption": "A."}], "no usable image in it; it has rows with several images"),
    ],
)
def test_bad_files_are_refused_by_place(tmp_path, content, message):
    with pytest.raises(UserError) as error:
        read(write(tmp_path / "data.txt", content))
    assert "data.txt" in str(error.value) and message in str(error.value)


@pytest.mark.parametrize(
    ("content", "by_model"),
    [
        ([{"image": "a.jpg", "caption": "A."}], False),
        ({"a.jpg": {"ref_model": "M", "captions": {"human": "A.", "M": "B."}}}, False),
        ([{"image": "a.jpg", "caption": "A.", "model": "M"}], True),
        ([{"image": "a.jpg", "caption": "A.", "labels": "model-labelled"}], True),
        ({"a.jpg": "A."}, True),
    ],
)
def test_a_models_description_never_passes_for_a_persons(tmp_path, content, by_model):
    (reference,), _ = read(write(tmp_path / "data.txt", content))
    assert (reference.descriptions, reference.by_model) == (["A."], by_model)


def test_coco_files_form_one_data_set(tmp_path):
    paint(tmp_path / "val2017" / "a.jpg")
    instances = write(tmp_path / "annotations" / "instances_val2017.json", coco({"a.jpg": ["dog", "bed"], "b.jpg": []}))
    captions = write(tmp_path / "annotations" / "captions_val2017.json", coco({"a.jpg": ["One.", "Two."]}, True))
    (a, b), _ = read(captions, instances)
    assert (a.objects, a.descriptions, b.objects) == ({"dog", "bed"}, ["One.", "Two."], set())
    assert a.path == tmp_path / "val2017" / "a.jpg"


def test_a_coco_id_that_was_saved_with_a_decimal_point(tmp_path):
    references, _ = read(write(tmp_path / "coco.json", {"images": [{"id": 12.0, "file_name": "a.jpg"}]}))
    assert matched(tmp_path, references, 12) == ["a.jpg"]


def test_visual_genome(tmp_path):
    relation = {"predicate": "ON", "subject": {"name": "cat"}, "object": {"names": ["mat"]}}
    files = {
        "objects": [{"image_id": 7, "objects": [{"object_id": 1, "names": ["cat", "pet"]}, {"names": []}]}],
        "attributes": [
            {"image_id": 7, "attributes": [{"names": ["cat"], "attributes": ["black "]}, {"names": ["sky"]}]}
        ],
        "relationships": [{"image_id": 7, "relationships": [relation, relation | {"predicate": ""}]}],
        "region_descriptions": [{"id": 7, "regions": [{"phrase": "a cat"}, {"phrase": "a mat."}, {"phrase": "a cat"}]}],
        "image_data": [{"image_id": 7, "url": "http://x/7.jpg", "coco_id": 42}, {"image_id": 8, "coco_id": None}],
    }
    references, _ = read(*(write(tmp_path / f"{name}.json", json.dumps(rows)) for name, rows in files.items()))
    graph = references[0].graph
    assert (graph.objects, graph.attributes) == ({"cat", "sky", "mat"}, {("cat", "black")})
    assert (graph.relations, references[0].descriptions) == ({("cat", "ON", "mat")}, ["a cat. a mat."])
    assert matched(tmp_path, references, "val2017/000000000042.jpg", "8.jpg") == ["7.jpg", "8.jpg"]


def test_a_visual_genome_scene_graph_refers_to_objects_by_id(tmp_path):
    objects = [{"object_id": 1, "names": ["cat"]}, {"object_id": 2, "names": ["mat"]}]
    relation = {"predicate": "on", "subject_id": 1, "object_id": 2}
    rows = [{"image_id": 7, "objects": objects, "relationships": [relation]}]
    (reference,), _ = read(write(tmp_path / "scene_graphs.json", json.dumps(rows)))
    assert reference.graph.relations == {("cat", "on", "mat")}


def test_caparena_files_of_any_length(tmp_path):
    entry = {"ref_model": "M", "captions": {"human": "h" * 1_100_000, "M": "theirs"}}
    references, _ = read(write(tmp_path / "arena.json", json.dumps({"a.jpg": entry}, indent=2)))
    (case,), _ = match_captions(read_captions([write(tmp_path / "ours.json", {"a.jpg": "ours"})]), references)
    assert (case.caption.text, case.reference.baselines) == ("ours", {"M": "theirs"})


@pytest.mark.parametrize("first", [{}, {"notes": "x" * 200_000}], ids=["short first row", "long first row"])
@pytest.mark.parametrize("reader", [read, lambda path: read_captions([path])], ids=["benchmark", "captions"])
def test_json_lines_are_never_in_memory_whole(tmp_path, reader, first):
    row = {"image": "a.jpg", "caption": "A.", "notes": "x" * 10_000}
    path = write(tmp_path / "data.jsonl", [row | first, *[row] * 1000])
    tracemalloc.start()
    try:
        reader(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 4


def test_json_lines_have_no_limit_on_size(tmp_path):
    """The file's tail is a hole that takes no disk. Reading gets as far as the bad row before it."""
    path = write(tmp_path / "data.jsonl", [*[{"image": "a.jpg", "notes": "x" * 1000}] * 200, {"image": None}])
    with path.open("ab") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(UserError, match=':201: "image" is missing'):
        read(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize(
    "text",
    [
        '{"image": "a.jpg", "caption": "A."}',
        '\n{"image": "a.jpg", "caption": "A."}\r\n\r\n{"image": "a.jpg"}',
        '{\n"image": "a.jpg",\n"caption": "A."\n}\n{\n"image": "a.jpg"\n}',
        '{"a.jpg":\n"A."}',
        '{"images": [\n{"id": 1, "file_name": "a.jpg"}\n], "annotations": [\n{"image_id": 1, "caption": "A."}]}',
    ],
    ids=["one row", "lines", "indented rows", "CapArena", "COCO"],
)
def test_rows_are_told_from_a_single_object(tmp_path, text, encoding):
    (tmp_path / "data").write_bytes(text.encode(encoding))
    (reference,), _ = read(tmp_path / "data")
    assert (reference.name, reference.descriptions) == ("a.jpg", ["A."])


def test_parquet_and_folders(tmp_path):
    row = {"image": {"bytes": base64.b64decode(RED), "path": None}, "question": "Q?", "answers": ["a"]}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "set.parquet")
    for name in ("b/x.JPG", "a.png", ".hidden/y.png"):
        paint(tmp_path / "photos" / name)
    write(tmp_path / "photos" / "notes.txt", "no image")
    references, _ = read(tmp_path / "set.parquet", tmp_path / "photos")
    assert [each.name for each in references] == ["set.parquet#1", "a.png", "b/x.JPG"]


def test_parquet_nulls_are_absent_fields(tmp_path):
    rows = [
        {"image": "a.png", "baselines": {"M": "m"}, "true": "t", "false": "f", "question": "Q?", "answer": "x"},
        {"image": "b.png", "baselines": {"N": "n"}},
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "set.parquet")
    (a, b), _ = read(tmp_path / "set.parquet")
    assert (a.baselines, a.pairs) == ({"M": "m"}, [("t", "f", "pair")])
    assert (b.baselines, b.pairs, b.questions) == ({"N": "n"}, [], [])


def matched(folder, references, *names):
    path = write(
        folder / "out" / "captions.jsonl", [{"image": name, "caption": str(i)} for i, name in enumerate(names)]
    )
    return [case.reference.name for case in match_captions(read_captions([path]), references)[0]]


def test_matching(tmp_path):
    references, _ = read(
        write(tmp_path / "data.jsonl", [{"image": name} for name in ("x/1.jpg", "y/1.jpg", "y/2.jpg")])
    )
    assert matched(tmp_path, references, "../y/1.jpg") == ["y/1.jpg"]
    assert matched(tmp_path, references, "x/1.jpg", "C:\\photos\\2.jpg") == ["x/1.jpg", "y/2.jpg"]
    for names, message in [
        (["1.jpg"], ":1: '1.jpg' could be any of 2"),
        (["2.jpg", "3.jpg"], ":2: '3.jpg' isn't an image of --data"),
        (["2.jpg", "y/2.jpg"], ":2: 'y/2.jpg' has a caption already"),
    ]:
        with pytest.raises(UserError, match=message):
            matched(tmp_path, references, *names)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": "a"}, '"caption" is missing'),
        ({"caption": ""}, '"image" is missing'),
        ({"image": "a", "format": 2}, "format is 2"),
    ],
)
def test_bad_captions(tmp_path, row, message):
    with pytest.raises(UserError, match=f"c.jsonl:1: .*{message}"):
        read_captions([write(tmp_path / "c.jsonl", [row])])


def test_a_name_does_not_match_another_image(tmp_path):
    for name, colour in (("dogs", "blue"), ("copy", "blue"), ("cats", "red")):
        paint(tmp_path / name / "1.png", colour)
    references, _ = read(tmp_path / "dogs")
    assert matched(tmp_path, references, "../copy/1.png") == matched(tmp_path, references, "gone/1.png") == ["1.png"]
    with pytest.raises(UserError, match="differs from the image of that name"):
        matched(tmp_path, references, "../cats/1.png")


def test_an_id_that_coco_and_visual_genome_give_to_different_images_is_refused(tmp_path):
    rows = [{"image_id": 42, "coco_id": None}, {"image_id": 7, "coco_id": 42}, {"image_id": 8, "coco_id": 99}]
    references, _ = read(write(tmp_path / "image_data.json", json.dumps(rows)))
    assert matched(tmp_path, references, "42.jpg", 7, 99) == ["42.jpg", "7.jpg", "8.jpg"]
    with pytest.raises(UserError, match="'42' could be any of 2"):
        matched(tmp_path, references, 42)
