"""The example of docs/protocols.md, added as it is printed."""

import json
import re
import sys
import types

import pytest
from pytest import approx

import metrics
from tests.evaluation import run, summary, write
from tests.helpers import ROOT

PAGE = (ROOT / "docs" / "protocols.md").read_text().split("## Adding a metric")[1]


@pytest.fixture
def results(tmp_path, monkeypatch):
    """Two results of the new metric. From here on, `run` calls an eval.py that has the page's one line."""
    write(tmp_path / "fork" / "overlap.py", re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1])
    monkeypatch.setattr(metrics, "__path__", [*metrics.__path__, str(tmp_path / "fork")])
    before, added = re.search(r"```diff\n (.*\n)\+(.*\n)```", PAGE).groups()
    monkeypatch.setitem(sys.modules, "fork", fork := types.ModuleType("fork"))
    exec((ROOT / "eval.py").read_text().replace(before, before + added), vars(fork))
    monkeypatch.setattr("tests.evaluation.evaluation", fork)

    data = write(tmp_path / "data.jsonl", [{"image": "a.png", "caption": "A brown horse eats hay."}])
    for name, text in (("long", "A brown horse jumps over fences."), ("short", "A brown horse.")):
        captions = write(tmp_path / f"{name}.jsonl", [{"image": "a.png", "caption": text}])
        run("overlap", "--data", data, "--captions", captions, "--out", tmp_path / name)
    yield tmp_path / "long", tmp_path / "short"
    del sys.modules["metrics.overlap"], metrics.overlap


def test_it_has_its_own_scores_and_no_others(results):
    result = summary(results[0])
    assert list(result["intervals"]) == ["f1", "precision", "recall", "length"]
    assert (result["precision"], result["recall"], result["f1"]) == approx((2 / 5, 2 / 3, 1 / 2))


def test_it_has_its_flags_and_its_preset(results, tmp_path):
    command = ["overlap", "--data", tmp_path / "data.jsonl", "--captions", tmp_path / "long.jsonl", "--out", results[0]]
    run(*command, "--preset", "small")
    assert summary(results[0])["recall"] == 2 / 4
    run(*command, "--preset", "small", "--min-letters", 5)
    assert (summary(results[0])["recall"], summary(results[0])["judge"]) == (1, {"min_letters": 5})


def test_compare_cuts_it_and_plots_it(results, tmp_path):
    run("compare", *results, "--out", tmp_path / "both")
    figures = json.loads((tmp_path / "both" / "compare.json").read_text())["overlap"]
    assert figures["differences"][0]["f1"]["value"] == approx(4 / 5 - 1 / 2)
    (matched,) = figures["length_matched"]
    assert (matched["method"], matched["differences"]["f1"]["value"]) == ("cut", 0)
    assert 'alt="Correctness against coverage"' in (tmp_path / "both" / "report.html").read_text()
