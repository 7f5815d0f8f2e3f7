"""What keeps a score from flattering: like captions, few unscored items, and each data set's own rule."""

import json
import re

import pytest

import eval as evaluation
from metrics.benchmarks.captions import read_captions
from metrics.benchmarks.reading import read_benchmarks
from metrics.benchmarks.references import OpenQuestion
from metrics.items import Item
from metrics.results.folder import summarise_items
from metrics.results.intervals import OVERALL
from metrics.results.unscored import withheld
from runtime.errors import UserError
from runtime.files import read_lines
from tests.evaluation import METRICS, Endpoint, Scripted, case, coco, encoded, paint, refusal, run, summary, tsv, write
from tests.runtime.chat.test_endpoints import NO_TEMPERATURE

SETTINGS = {"prompt": "Say.", "max_pixels": 4096, "max_new_tokens": 96, "temperature": 0}


@pytest.fixture
def chair(tmp_path):
    """Scores captions that have these records, one image for each."""

    def score(name, *records):
        rows = [{"image": f"{i}.png", "caption": "A dog.", "captioning": each} for i, each in enumerate(records)]
        data = write(tmp_path / "instances.json", coco({row["image"]: ["dog"] for row in rows}))
        run("chair", "--data", data, "--captions", write(tmp_path / f"{name}.jsonl", rows), "--out", tmp_path / name)
        return tmp_path / name

    return score


def test_a_result_carries_the_settings_of_its_captions(tmp_path):
    paint(tmp_path / "a.png")
    data, out = write(tmp_path / "instances.json", coco({"a.png": ["dog"]})), tmp_path / "captions.jsonl"
    with Endpoint(lambda *_: "A dog.") as server:
        flags = ["--prompt", "Say.", "--max-pixels", 4096, "--max-new-tokens", 96]
        run("caption", "--model", server.model, "--data", data, "--out", out, *flags)
    run("chair", "--data", data, "--captions", out, "--out", tmp_path / "out")
    assert summary(tmp_path / "out")["captioning"] == read_lines(out)[0]["captioning"] == SETTINGS


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompt": "Tell."}, "--prompt is 'Say.' and 'Tell.'"),
        ({"max_pixels": 1024}, "--max-pixels is 4096 and 1024"),
        ({"max_new_tokens": 192}, "--max-new-tokens is 96 and 192"),
        ({"temperature": 0.7}, "--temperature is 0 and 0.7"),
    ],
)
def test_compare_names_a_setting_in_which_captions_differ(change, message, chair, tmp_path):
    command = ["compare", chair("a", SETTINGS), chair("b", SETTINGS | change), "--out", tmp_path / "out"]
    assert message in refusal(*command) and not (tmp_path / "out").exists()
    run(*command, "--allow-mismatch")
    assert message in (tmp_path / "out" / "compare.md").read_text()


def test_captions_with_no_record_compare_and_hide_no_difference(chair, tmp_path):
    old, new = chair("old", None, None), chair("new", SETTINGS, SETTINGS)
    mixed = chair("mixed", SETTINGS, SETTINGS | {"max_new_tokens": 192})
    run("compare", old, new, "--out", tmp_path / "out")
    assert "is 96 and [96, 192]" in refusal("compare", old, new, mixed, "--out", tmp_path / "out")


@pytest.mark.parametrize("record", ["greedy", {"prompt": 1}, {"max_pixels": [1]}, {"temperature": float("nan")}])
def test_a_damaged_record_is_a_bad_row(record, tmp_path):
    with pytest.raises(UserError, match=r'c\.jsonl:1: .*"captioning" must be'):
        read_captions([write(tmp_path / "c.jsonl", [{"image": "a.png", "caption": "x", "captioning": record}])])


def test_caption_fails_when_many_captions_are_missing_and_keeps_the_rest(tmp_path):
    for colour in ("red", "blue"):
        paint(tmp_path / "images" / f"{colour}.png", colour)
    with Endpoint(lambda _, colour: "Red." if colour == "red" else 400) as server:
        command = ["caption", "--model", server.model, "--data", tmp_path / "images", "--out", tmp_path / "c.jsonl"]
        assert "1 of 2 captions are missing" in refusal(*command)
    assert [row["caption"] for row in read_lines(tmp_path / "c.jsonl.incomplete")] == ["Red."]
    assert not (tmp_path / "c.jsonl").exists()  # or the next command of a script would score it


def test_captions_record_that_the_endpoint_refused_their_temperature(tmp_path):
    paint(tmp_path / "images" / "red.png", "red")
    with Endpoint(lambda *_: NO_TEMPERATURE if "temperature" in server.requests[-1] else "Red.") as server:
        for _ in range(2):  # the second time from the saved reply
            run("caption", "--model", server.model, "--data", tmp_path / "images", "--out", tmp_path / "c.jsonl")
            assert read_captions([tmp_path / "c.jsonl"])[0].captioning["temperature"] == "the endpoint's own"
    assert len(server.requests) == 2


def test_with_too_much_unscored_no_output_has_a_figure_and_the_replies_are_kept(tmp_path, capsys):
    def script(text, colour):
        return "Yes" if colour else "no JSON" if "garbled" in text else {"propositions": ["It is red."]}

    def command(name, garbled):
        rows = [{"image": f"{i}.png", "caption": f"{'garbled' if i < garbled else 'fine'} {i}"} for i in range(20)]
        files = ["--data", tmp_path / "images", "--captions", write(tmp_path / f"{name}.jsonl", rows)]
        return ["hallucination", "--judge", server.model, *files, "--out", tmp_path / name, "--report-images", 0]

    for i in range(20):
        paint(tmp_path / "images" / f"{i}.png")
    with Endpoint(script) as server:
        run(*command("within", 1))
        capsys.readouterr()
        assert "no correct, correct_pooled for images, since 10.0% went unscored" in refusal(*command("over", 2))
        asked = len(server.requests)
        assert "10.0%" in refusal(*command("over", 2)) and len(server.requests) == asked
    over = summary(tmp_path / "over")
    assert summary(tmp_path / "within")["correct"] == 1
    assert [over["correct"], over["intervals"]["correct"], over["datasets"]["images"]["correct_pooled"]] == [None] * 3
    assert (over["length"], over["counts"]["correct"]) == (2, 18)
    assert "100.0" not in capsys.readouterr().out + (tmp_path / "over" / "report.html").read_text()

    write(tmp_path / "over" / "summary.json", over | {"correct": 1.0})  # as an earlier release left it
    for names in (["within", "over"], ["over", "within"]):
        folders = [tmp_path / name for name in names]
        assert "10.0% went unscored" in refusal("compare", *folders, "--allow-mismatch", "--out", tmp_path / "both")
        figures = json.loads((tmp_path / "both" / "compare.json").read_text())["hallucination"]
        assert [each["correct"] for each in figures["summaries"]] == [1 if name == "within" else None for name in names]
        assert figures["differences"][0]["correct"]["value"] is None and figures["length_matched"] == []


def item(name, lost=0, parts=1, dataset="set"):
    return Item(dataset, str(name), {"x": (parts - lost, parts - lost)}, unparsed=["cut off"] * lost, parts=parts)


@pytest.mark.parametrize(
    ("items", "share"),
    [
        ([item(i, 1, 20) for i in range(10)], None),
        ([item(i, 1, 10) for i in range(10)], 0.1),  # each caption has a score, on too few of its parts
        ([item("long", 50, 100), *map(item, range(100))], 0.25),  # one caption, with a quarter of all parts
        ([item("short", 1), *(item(i, 0, 100) for i in range(9))], 0.1),  # one part, but a tenth of the captions
    ],
)
def test_a_loss_is_counted_by_caption_and_by_part(items, share):
    assert withheld(items, {}) == ({"set": {"x": pytest.approx(share)}} if share else {})


def test_a_small_data_set_loses_its_score_and_the_mean_but_the_others_keep_theirs():
    scores = summarise_items([*map(item, range(100)), item("a", 1, dataset="small"), item("b", dataset="small")], {})
    assert {dataset: each["x"] for dataset, each in scores.items()} == {"set": 1, "small": None, OVERALL: None}


def test_a_grading_reply_doesnt_water_down_a_lost_question():
    questions = [OpenQuestion(f"Question {i}?", ("x",), "judge") for i in range(12)]
    judge = Scripted(lambda ask: "Yes" if ask.choices else "no JSON" if "0?" in ask.text[-99:] else {"answer": "x"})
    items = evaluation.prism([case("A.", questions=questions[1:])], judge, "")
    assert withheld(items, {}) == {"set": {"accuracy": pytest.approx(1 / 11)}}


def test_one_order_loses_its_battle_and_one_baseline_the_mean():
    judge = Scripted(lambda ask: "Hm" if "Caption A: garbled" in ask.text else "A")
    cases = [case("ours", str(i), baselines={"M": "m", "N": "n" if i else "garbled"}) for i in range(10)]
    assert withheld(evaluation.arena(cases, judge, ""), METRICS["arena"].derived) == {
        "set": {"arena": 0.1, "arena/N": 0.1}
    }


def test_empty_captions_dont_leave_the_score_to_the_rest():
    items = evaluation.hallucination([case("A cat.", "1"), case("", "2")], Scripted(lambda _: "Yes"), "", "sentences")
    assert withheld(items, {}) == {"set": {"correct": 0.5, "correct_pooled": 0.5}}


@pytest.mark.parametrize(
    ("path", "rule"),
    [
        ("ChartQA_TEST.jsonl", "relaxed"),
        ("test/test_human.json", "relaxed"),
        ("val_augmented.json", "relaxed"),
        ("ChartQA/data/test-00000-of-00001-e2cd0b7a0f9eb20d.jsonl", "relaxed"),
        (f"datasets--HuggingFaceM4--ChartQA/snapshots/{'b6' * 20}/data/test.jsonl", "relaxed"),
        ("InfoVQA_VAL.jsonl", "anls"),
        ("InfographicVQA-validation.jsonl", "anls"),
        ("infographicsVQA_val_v1.0_withQT.json", "anls"),
        ("infographicsvqa/val.jsonl", "anls"),
        ("DocVQA/InfographicVQA/validation-00000-of-00004.jsonl", "anls"),
        ("OCRBench.jsonl", "contains"),
        ("ChartQA/CharXiv_reasoning_val.jsonl", "judge"),
        ("ChartQA/mine/test.jsonl", "judge"),
        ("MathVerse_MINIVDom.jsonl", "judge"),
        ("We-Math2.0-Pro/data/pro-00000-of-00001.jsonl", "judge"),
    ],
)
def test_a_published_name_gets_its_rule(path, rule, tmp_path):
    data = write(tmp_path / path, [{"imgname": "a.png", "query": "How many?", "label": "12"}])
    ((reference,), _) = read_benchmarks([data], tmp_path / "unpacked", wanted="questions")
    assert reference.questions[0].scoring == rule


def test_refcocos_boxes_are_not_graded_as_words(tmp_path):
    data = write(tmp_path / "RefCOCO.jsonl", [{"image": "a.png", "question": "The dog", "answer": "[1.5, 2, 30, 40]"}])
    with pytest.raises(UserError, match="the answer is a box"):
        read_benchmarks([data], tmp_path / "unpacked", wanted="questions")


def test_each_data_sets_rule_is_printed_and_recorded(tmp_path, capsys):
    row = {"image": "a.png", "question": "How many?", "answer": "100"}
    data = [
        write(tmp_path / "test_human.jsonl", [row]),
        write(tmp_path / "mine.jsonl", [row, row | {"options": ["100", "7"], "answer": "A"}]),
    ]
    captions = write(tmp_path / "c.jsonl", [{"image": "a.png", "caption": "x"}])
    with Endpoint(
        lambda text, _: "No" if "Given" in text else "A" if "A. 100" in text else {"answer": "104"}
    ) as server:
        run("prism", "--judge", server.model, "--data", *data, "--captions", captions, "--out", tmp_path / "out")
    result = summary(tmp_path / "out")
    assert result["scoring"] == {"test_human": "relaxed", "mine": "judge, option"}
    assert [each["accuracy"] for each in result["datasets"].values()] == [1, 0.5]
    assert re.findall(r"scoring +(.*)", capsys.readouterr().out) == ["relaxed", "judge, option"]


def test_chair_reads_the_captions_file_beside_the_instances(tmp_path):
    instances = write(tmp_path / "instances_val2017.json", coco({"a.png": ["dog"]}))
    captions = write(tmp_path / "c.jsonl", [{"image": "a.png", "caption": "A dog on a bed."}])

    def scored(*data):
        run("chair", "--captions", captions, "--data", instances, *data, "--out", tmp_path / "out")
        return summary(tmp_path / "out")

    alone = scored()
    beside = write(tmp_path / "captions_val2017.json", coco({"a.png": ["A bed."]}, captions=True))
    assert (alone["chair_i"], alone["scoring"]) == (0.5, {"COCO": "instance labels alone"})
    assert scored() == scored(beside) and scored()["chair_i"] == 0


def test_every_image_of_a_row_can_be_had(tmp_path):
    cell = str([encoded("red"), encoded("blue")])
    table = write(tmp_path / "MMMU.tsv", tsv(("index", "image", "question", "answer"), (0, cell, "Q?", "x")))
    rows = write(tmp_path / "rows.jsonl", [{"image_1": "a.png", "image_2": "b.png"}])
    references, left_out = read_benchmarks([table, rows], tmp_path / "unpacked", wanted="every image")
    assert len({each.path for each in references}) == 4 and not left_out
