"""The numbers that `make explain` shows, recomputed from the page."""

import html
import math
import pkgutil
import re
import statistics
from dataclasses import replace

import pytest
from pytest import approx

from runtime.errors import UserError
from studies.explain.__main__ import explain, main


@pytest.fixture
def s(settings):
    return replace(settings, images_per_step=2, images_per_update=1, lr=0.002, beta=0.5, micro_batch_tokens=1)


def tables(page):
    """Each stage's rows, by the first word of its title."""
    found = {}
    for title, table in re.findall(r"<h2>\d+\. (.*?) <code>.*?<table>(.*?)</table>", page, re.DOTALL):
        header, *rows = (
            [html.unescape(cell).strip() for cell in re.split("<t[hd]>", row)[1:]] for row in table.split("<tr>")[1:]
        )
        found[title.split()[0]] = title, [dict(zip(header, row, strict=True)) for row in rows]
    return found


def test_the_loss_follows_from_what_is_shown(s, capsys):
    explain(s)
    page, printed = (s.out / "step.html").read_text(), capsys.readouterr().out
    shown = tables(page)
    scores, (title, tokens), losses = shown["Turn"][1], shown["Follow"], shown["Add"][1]

    rewards = [0.5 * float(row["completeness"]) + 0.5 * float(row["correctness"]) for row in scores]
    assert [float(row["reward"]) for row in scores] == approx(rewards, abs=2e-4)
    advantages = [(each - statistics.mean(rewards)) / statistics.stdev(rewards) for each in rewards]
    assert [float(row["advantage"]) for row in scores] == approx(advantages, abs=2e-4 / statistics.stdev(rewards))

    c = int(title.split()[1][1:]) - 1
    advantage, total, ratios = float(scores[c]["advantage"]), 0, []
    for row in tokens:
        d = float(row["log π_old"]) - float(row["log π"])  # π_ref is π_old in the first step
        ratios.append(ratio := math.exp(-d))
        kl, weight = math.exp(d) - d - 1, 1 / (3 * len(tokens))
        loss = weight * (0.5 * kl - min(ratio * advantage, min(max(ratio, 0.8), 1.2) * advantage))
        assert [float(row[key]) for key in ("ratio", "KL", "weight", "loss")] == approx(
            [ratio, kl, weight, loss], abs=1e-3
        )
        total += loss
    assert max(abs(ratio - 1) for ratio in ratios) > 0.2
    parts = [float(row["loss"]) for row in losses]
    assert parts[c] == approx(total, abs=1e-4) and sum(parts[:-1]) == approx(parts[-1], abs=1e-5)

    moved = shown["See"][1]
    assert float(moved[c]["log π before"]) == approx(sum(float(row["log π"]) for row in tokens), abs=2e-3)
    assert sum(float(row["advantage"]) * float(row["change"]) for row in moved) > 0
    assert page.count("<span title=") == sum(int(row["tokens"].split(",")[0]) for row in shown["Sample"][1])
    assert losses[-1]["loss"] in printed and "data:image/jpeg" in page
    for name in ", ".join(re.findall("<code>(.*?)</code>", page)).split(", "):
        assert callable(pkgutil.resolve_name(name))


def test_it_leaves_a_folder_of_other_files_alone(s):
    s.out.mkdir()
    (s.out / "step.html").write_text("mine")
    with pytest.raises(UserError, match="a folder of its own"):
        explain(s)


@pytest.mark.parametrize("words", ["--check", "--plan 8x80", "--steps 3", "--val-data val.jsonl", "--processes 2"])
def test_a_flag_without_effect_is_refused(words, tmp_path):
    with pytest.raises(UserError, match=f"takes no {words.split()[0]}$"):
        main([*words.split(), "--out", str(tmp_path)])
