"""The command line."""

import json
import sys

import pytest

import grpo
from runtime.errors import UserError
from runtime.run.config import read_command_line
from tests.helpers import finish, start


def parse(monkeypatch, *words):
    monkeypatch.setattr(sys, "argv", ["grpo.py", *words])
    return read_command_line(grpo._defaults, "")[0]


def test_the_preset_follows_from_data_and_flags_override_it(monkeypatch):
    paper, example = parse(monkeypatch, "--data=x"), parse(monkeypatch)
    small = parse(monkeypatch, "--lr", "0.5", "--data", "x", "--preset", "small", "--no-freeze-vision")
    assert (paper.preset, paper.alpha, paper.lr, paper.group_size, paper.epochs) == ("paper", 0.05, 1e-6, 5, 20)
    assert (example.preset, example.out.name) == ("small", "example")
    assert (small.policy, small.lr, small.freeze_vision) == (example.policy, 0.5, False)


@pytest.mark.parametrize(("name", "value"), [("alpha", 1.5), ("group_size", 1), ("lr", float("nan")), ("steps", 0)])
def test_a_value_out_of_range_names_its_flag(name, value):
    with pytest.raises(UserError, match=f"--{name.replace('_', '-')} must be"):
        grpo.Settings(**{name: value})


def test_check_prints_one_json_object_and_loads_no_model(data, monkeypatch, capfd):
    monkeypatch.setattr(sys, "argv", ["grpo.py", "--data", str(data), "--check", "--policy", "/no/such/model"])
    grpo.main()
    output = capfd.readouterr().out
    assert json.loads(output) == {"images": 5, "queries": 15, "answers": {"A": 4, "B": 4, "C": 4, "D": 3}, "skipped": 0}


@pytest.mark.slow
def test_bad_rows_are_all_listed_before_a_model_loads(data, tmp_path):
    (bad := tmp_path / "bad.jsonl").write_text(data.read_text().replace("1.png", "gone.png") + "{\n")
    words = "--data", bad, "--image-root", data.parent, "--preset", "small", "--out", tmp_path / "run"
    output = finish(start("grpo.py", *words, "--policy", "/no/such/model"), status=1)
    assert "bad.jsonl:2:" in output and "bad.jsonl:6:" in output and "Traceback" not in output


def test_the_paper_preset_without_a_gpu_points_to_small(data, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["grpo.py", "--data", str(data), "--out", str(tmp_path / "run")])
    with pytest.raises(SystemExit, match=r"^error: .*no GPU.*--preset small"):
        grpo.main()
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_without_data_the_example_runs_and_says_so(models, tmp_path):
    tiny = (
        "--policy",
        models["idefics3"],
        "--correctness-judge",
        models["idefics3"],
        "--completeness-judge",
        models["llama"],
    )
    sizes = "--steps", 1, "--max-new-tokens", 4, "--max-pixels", 4096, "--force"
    output = finish(start("grpo.py", *tiny, *sizes, "--out", tmp_path, PYTHONIOENCODING="ascii"))
    assert "built-in example, with the small preset" in output.splitlines()[0]
    assert "they aren't held out" in output and not (tmp_path / "best").exists()
    assert "chelsea.png\n  before" in output and output.endswith(f"Report: {tmp_path / 'report.html'}\n")


def test_sigusr1_while_torch_is_imported_asks_to_be_queued_again(tmp_path):
    (tmp_path / "torch.py").write_text("import signal; signal.raise_signal(signal.SIGUSR1)")
    finish(start("grpo.py", PYTHONPATH=str(tmp_path)), status=75)
