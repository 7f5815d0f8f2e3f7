"""Each command from its flags to its files, and the report."""

import json
import re
from html.parser import HTMLParser
from unittest import mock

import pytest

import grpo
from metrics.commands.settings import SMALL_READER
from runtime.files import read_lines
from runtime.report.page import mark
from runtime.report.plots import plot
from runtime.run.report import write_training_report
from tests.evaluation import Endpoint, any_loss, coco, encoded, paint, refusal, run, summary, tsv, write, write_wordnet

COLOURS = ("red", "blue")
HOSTILE = '<script>alert(1)</script><img src="http://127.0.0.1/x"> {{ 7 * 7 }}'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text, self.marked = [], [], "", []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.sources += [value[:15] for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data
        self.marked += [data] * (self.tags[-1:] == ["mark"])
        self.tags += ["text"]


@pytest.fixture
def images(tmp_path):
    for colour in COLOURS:
        paint(tmp_path / "images" / f"{colour}.png", colour)
    return tmp_path / "images"


def captions(path, *texts):
    return write(
        path, [{"image": f"{colour}.png", "caption": text} for colour, text in zip(COLOURS, texts, strict=False)]
    )


def test_caption_a_folder_with_a_local_model(models, images, tmp_path, capsys):
    out = tmp_path / "out" / "captions.jsonl"
    command = ["caption", "--model", models["qwen3_vl"], "--data", images, "--out", out, "--max-new-tokens", 6]
    write(images / "broken.jpg", "no image")
    assert "broken.jpg isn't an image" in refusal(*command)
    run(*command, "--skip-bad-rows", "--samples", 2, "--temperature", 1)
    lines = read_lines(out)
    assert [(line["image"], line["sample"]) for line in lines] == [
        (f"../images/{c}.png", i) for c in sorted(COLOURS) for i in (0, 1)
    ]
    assert len({line["caption"] for line in lines}) == 4 and "broken.jpg" in capsys.readouterr().err

    data = write(
        tmp_path / "data.jsonl", [{"image": "images/red.png", "question": "Q?", "options": ["x", "y"], "answer": "A"}]
    )
    run(
        "prism",
        "--judge",
        models["llama"],
        "--captions",
        out,
        "--data",
        data,
        "--out",
        tmp_path / "p",
        "--skip-unmatched",
    )
    result = summary(tmp_path / "p")
    assert (result["items"], result["images"], result["left_out"]) == (2, 1, {"captions of unknown images": 2})


def test_from_benchmark_tables_to_a_comparison(tmp_path, capsys):
    def script(text, colour):
        if text.startswith("Describe"):
            return f"It is {colour}."
        if text.startswith("Guess"):
            return f"It is red. {HOSTILE}"
        if colour:
            return {"answer": "Yes" if f"is {colour}" in text else "No"}
        seen = re.search(r"It is (\w+)", text)[1]
        return {"answer": "AB"[COLOURS.index(seen)] if "A. red" in text else seen}

    rows = [(i, encoded(colour), "Colour?") for i, colour in enumerate(COLOURS)]
    data = [
        write(
            tmp_path / "MMStar.tsv",
            tsv(("index", "image", "question", "A", "B", "answer"), *((*row, *COLOURS, "AB"[row[0]]) for row in rows)),
        ),
        write(tmp_path / "ChartQA.tsv", tsv(("index", "image", "question", "answer"), (*rows[1], "Blue"))),
    ]
    with Endpoint(script) as server:
        for name, prompt in (("blind", "Guess"), ("seeing", "Describe")):
            file = tmp_path / f"{name}.jsonl"
            run("caption", "--model", server.model, "--prompt", prompt, "--data", *data, "--out", file)
            common = ["--judge", server.model, "--captions", file, "--data", *data, "--name", name]
            run("prism", *common, "--out", tmp_path / name / "prism")
            run("hallucination", *common, "--splitter", "sentences", "--out", tmp_path / name / "hallucination")
    blind = summary(tmp_path / "blind" / "prism")
    assert (blind["accuracy"], blind["datasets"]["MMStar"]["accuracy"], blind["format"]) == (0.25, 0.5, 1)
    assert not list(tmp_path.rglob("*unpacked"))

    capsys.readouterr()
    results = [*sorted(tmp_path.glob("*/prism")), *sorted(tmp_path.glob("*/hallucination"))]
    run("compare", *results, "--allow-mismatch", "--out", tmp_path / "c")  # as the prompts differ
    assert re.search(r"mean +accuracy +25.0 .* 100.0 .* \+75.0\n", capsys.readouterr().out)
    assert "| mean | accuracy | 25.0 [0.0, 50.0] n=3 |" in (tmp_path / "c" / "compare.md").read_text()
    assert (
        json.loads((tmp_path / "c" / "compare.json").read_text())["prism"]["differences"][0]["accuracy"]["value"]
        == 0.75
    )
    page = Page(tmp_path / "c" / "report.html")
    assert page.sources == ["data:image/png;"] + ["data:image/jpeg"] * 3
    assert "script" not in page.tags and HOSTILE in page.text
    assert "It is red." in page.marked and "Missed: Colour? (blue)" in page.text
    onto_a_result = ["--allow-mismatch", "--out", tmp_path / "blind" / "prism"]
    assert "holds a result" in refusal("compare", *tmp_path.glob("*/prism"), *onto_a_result)


def test_arena_on_caparena_files(images, tmp_path):
    entries = {f"{c}.png": {"ref_model": "M", "captions": {"human": "by a person", "M": "grey"}} for c in COLOURS}
    data, ours = (
        write(tmp_path / "arena.json", entries),
        write(tmp_path / "ours.json", {"red.png": "red", "blue.png": "red"}),
    )
    command = ["arena", "--captions", ours, "--data", data, "--out", tmp_path / "out"]
    with Endpoint(lambda text, colour: next((x for x in "AB" if f"Caption {x}: {colour}" in text), "C")) as server:
        assert "--image-root" in refusal(*command, "--judge", server.model)
        run(*command, "--judge", server.model, "--image-root", images)
    assert (summary(tmp_path / "out")["arena"], len(server.requests)) == (0.5, 4)
    assert "by a person" in json.dumps(server.requests[0])


def test_a_row_without_baselines_is_left_out_where_others_have_them(images, tmp_path):
    rows = [{"image": "red.png", "baselines": {"M": "grey"}}, {"image": "blue.png", "caption": "by a person"}]
    files = ["--data", write(images / "arena.jsonl", rows), "--captions", captions(tmp_path / "c.jsonl", "x", "y")]
    with Endpoint(lambda *_: "A") as server:
        run("arena", *files, "--judge", server.model, "--out", tmp_path / "out")
    result = summary(tmp_path / "out")
    assert (result["counts"]["arena"], result["left_out"]) == (1, {"captions whose image has no baseline captions": 1})


def test_chair_counts_references_with_no_caption(tmp_path):
    data = write(tmp_path / "instances.json", coco({"red.png": ["dog", "bed"], "blue.png": ["cat"]}))
    command = ["chair", "--captions", captions(tmp_path / "c.jsonl", "A dog, a cat."), "--out", tmp_path / "out"]
    run(*command, "--data", data)
    result = summary(tmp_path / "out")
    assert (result["chair_i"], result["chair_s"], result["recall"], result["length"]) == (0.5, 1, 0.5, 4)
    assert result["left_out"] == {"images with no caption": 1}
    assert "has no COCO instance labels" in refusal(
        *command, "--data", write(tmp_path / "t.json", coco({"red.png": ["A dog."]}, True))
    )


def test_capture_and_halfscore(models, tmp_path):
    def script(text, _):
        if "Claims:" in text:
            return {"absent_objects": ["sofa"] * ("1. sofa" in text or "2. sofa" in text), "unsupported": []}
        words = re.findall("car|auto|sofa", text.rpartition("Text: ")[2])
        return {"objects": [{"name": word, "attributes": []} for word in words], "relations": []}

    data = write(tmp_path / "captions.json", coco({"red.png": ["A car and a sofa."]}, True))
    common = ["--captions", captions(tmp_path / "c.jsonl", "An auto."), "--data", data]
    with Endpoint(script) as server:
        options = ["--parser", server.model, "--embedder", models["llama"], "--wordnet", write_wordnet(tmp_path / "wn")]
        run("capture", *common, *options, "--out", tmp_path / "capture")
        run("halfscore", *common, "--judge", server.model, "--out", tmp_path / "half")
    assert summary(tmp_path / "capture")["capture"] == pytest.approx(5 * (2 / 3) / 12)
    assert summary(tmp_path / "half")["halfscore"] == pytest.approx(2 / 3)


@any_loss()
def test_judges_on_pairs(images, tmp_path):
    rows = [("red", "g5", "g1"), ("red", "g3", "g3"), ("blue", "g2", "g4"), ("blue", "g5", "gx")]
    data = write(images / "pairs.jsonl", [{"image": f"{c}.png", "kind": c, "true": t, "false": f} for c, t, f in rows])
    with Endpoint(lambda text, _: re.search(r"\bg([1-5x])\b", text)[1]) as server:
        run("judges", "--correctness-judge", server.model, "--data", data, "--out", tmp_path / "out")
    result = summary(tmp_path / "out")
    # 5 beats all of 1, 3 and 4; 3 beats one and ties one; 2 beats one.
    assert (result["auc"], result["pair_accuracy"], result["unparsed"]) == (pytest.approx(5.5 / 9), 0.5, 1)
    assert (result["pair_accuracy/red"], result["counts"]["auc"]) == (0.75, 3)


def test_judges_on_a_training_file(tmp_path):
    def script(text, _):
        stated = re.search(r"would answer: (\w+)", text)
        return re.search(rf"([A-D])\. {stated[1]}", text)[1] if stated else "B"

    query = {"question": "Which?", "options": ["ant", "bee", "cow", "doe"], "answer": "C"}
    fixed = query | {"options": ["ant", "bee", "Both A and B"]}
    data = write(tmp_path / "train.jsonl", [{"image": "a.png", "queries": [query, fixed]}])
    with Endpoint(script) as server:
        run("judges", "--completeness-judge", server.model, "--data", data, "--out", tmp_path / "out")
    result = summary(tmp_path / "out")
    assert result["left_out"] == {"questions whose options can't change places": 1}
    assert [result[key] for key in ("accuracy_stated", "accuracy_no_caption", "chance", "letter_bias")] == [
        1,
        0.25,
        0.25,
        1,
    ]


def test_mixed_option_counts_are_no_letter_bias(tmp_path):
    queries = [
        {"question": "Which of two?", "options": ["ant", "bee"], "answer": "A"},
        {"question": "Which of four?", "options": ["ant", "bee", "cow", "doe"], "answer": "C"},
    ]
    data = write(tmp_path / "train.jsonl", [{"image": "a.png", "queries": queries}])
    for bias, script in enumerate([lambda text, _: re.search(r"([A-D])\. ant", text)[1], lambda *_: "A"]):
        with Endpoint(script) as server:
            run("judges", "--completeness-judge", server.model, "--data", data, "--out", tmp_path / str(bias))
        assert summary(tmp_path / str(bias))["letter_bias"] == bias


@pytest.mark.parametrize(
    ("command", "wanted"),
    [
        ("prism --captions c", {"judge_style": "cloze", "engine": "transformers"}),
        ("hallucination --captions c", {"splitter": "sentences", "max_pixels": 512**2}),
        ("halfscore --captions c --max-new-tokens 9", {"judge": SMALL_READER, "max_new_tokens": 9}),
        ("judges", {"correctness_judge": grpo.PRESETS["small"].correctness_judge}),
        ("caption", {"model": grpo.PRESETS["small"].policy, "max_pixels": grpo.PRESETS["small"].max_pixels}),
    ],
)
def test_the_small_preset_gives_defaults_that_flags_override(command, wanted, monkeypatch):
    seen = {}
    monkeypatch.setattr("metrics.commands.main.evaluate", lambda _, s: seen.update(vars(s)))
    monkeypatch.setattr("metrics.commands.main.caption", lambda s: seen.update(vars(s)))
    run(*command.split(), "--preset", "small", "--data", "d", "--out", "o")
    assert {name: seen[name] for name in wanted} == wanted


def test_the_plot_turns_an_error_rate_into_correctness(tmp_path, monkeypatch):
    data = write(tmp_path / "instances.json", coco({"red.png": ["dog", "bed"]}))
    for name, text in (("a", "A dog, a dog, a dog and a cat."), ("b", "A dog on a bed.")):
        run("chair", "--captions", captions(tmp_path / f"{name}.jsonl", text), "--data", data, "--out", tmp_path / name)
    drawn = mock.Mock(wraps=plot)
    monkeypatch.setattr("metrics.results.report.plot", drawn)
    run("compare", tmp_path / "a", tmp_path / "b", "--out", tmp_path / "c")
    (panel,) = drawn.call_args.args[0]
    assert [(x[0], y[0]) for ((x, y),) in panel.series.values()] == [(50, 75), (100, 100)]


def test_user_errors(images, tmp_path):
    common = ["--captions", captions(tmp_path / "c.jsonl", "x"), "--data", images, "--out", tmp_path / "out"]
    assert "Name a command" in refusal()
    assert "--preset small" in refusal("prism", *common)
    assert "images has no questions" in refusal("prism", *common, "--preset", "small")
    assert "--concurrency must be at least 1" in refusal("prism", *common, "--concurrency", 0)
    assert "--preset small" in refusal("caption", *common[2:])
    assert "no summary.json" in refusal("compare", tmp_path, tmp_path)


def test_no_command_writes_over_its_input(images, tmp_path):
    labels = write(tmp_path / "instances.json", coco({"red.png": ["dog"]}))
    items, log = (captions(images / name, "A dog.") for name in ("items.jsonl", "c.replies"))
    before = {path: path.read_bytes() for path in images.iterdir()}
    with Endpoint(lambda *_: "Yes") as server:
        judge = ["--judge", server.model, "--splitter", "sentences"]
        for command in (
            ["hallucination", *judge, "--data", items, "--captions", log, "--out", images],
            ["chair", "--data", labels, "--captions", items, "--out", images / ".." / "images"],
            ["caption", "--model", server.model, "--data", items, "--out", items],
            ["caption", "--model", server.model, "--data", log, "--out", images / "c"],
            ["caption", "--model", server.model, "--data", images, "--out", images / "red.png"],
        ):
            assert "would write over it" in refusal(*command)
    assert {path: path.read_bytes() for path in before} == before


@any_loss()
def test_compare_sees_the_context_and_the_constraint_and_no_file_holds_the_key(images, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("OPENAI_API_KEY", key := "sk-test-0123456789")
    files = ["--data", images, "--captions", captions(tmp_path / "c.jsonl", "A wall.", "A sky.")]
    with Endpoint(lambda _, colour: {"red": "No", "blue": 400}.get(colour, {"propositions": [key]})) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.model.partition("@")[2])
        for name, flags in (("a", []), ("b", ["--context", 4096, "--no-constrain"])):
            run("hallucination", *files, "--judge", server.model, "--out", tmp_path / name, *flags)
    command = ["compare", tmp_path / "a", tmp_path / "b", "--out", tmp_path / "both"]
    assert re.search("constrain is True and False\n.*context is 16384 and 4096", refusal(*command))
    run(*command, "--allow-mismatch")
    for name in ("summary.json", "items.jsonl", "report.html", "replies.jsonl"):
        assert "[key]" in (tmp_path / "a" / name).read_text()
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and key.encode() in path.read_bytes()]
    assert key not in "".join(capsys.readouterr())


def test_marks_find_sub_captions_through_markdown():
    stretches, elsewhere = mark("A **red**\ncar. A carpet.", ["A red car.", "pet", "a blue sky"])
    assert stretches == [("A **red**\ncar.", True), (" A carpet.", False)]
    assert elsewhere == ["pet", "a blue sky"]


def test_the_training_report(images, tmp_path):
    parts = [{"text": "A ghost.", "score": 0.1}, {"text": "A wall.", "score": 0.9}]
    caption = {"text": f"A ghost. A wall. {HOSTILE}", "length": 9, "truncated": False, "reward": 0.5}
    caption |= {"completeness": 0.5, "correctness": None, "answers": [0, 1], "sub_captions": parts}
    queries = [{"question": question, "answer": "red"} for question in ("Hard?", "Easy?")]
    group = {"step": 1, "image": HOSTILE, "path": str(images / "red.png"), "queries": queries, "captions": [caption]}
    write(tmp_path / "config.json", {"settings": {"policy": HOSTILE, "alpha": 0.5}})
    write(tmp_path / "metrics.jsonl", [{"step": 1, "reward": 0.5, "kl": None}])
    write(tmp_path / "rollouts.jsonl", [group, group | {"path": "gone.png"}])
    write_training_report(tmp_path, {})
    page = Page(tmp_path / "report.html")
    assert (page.sources, page.marked) == (["data:image/png;", "data:image/jpeg"], ["A ghost."] * 2)
    assert "Hard? (red)" in page.text and "Easy?" not in page.text and "script" not in page.tags
