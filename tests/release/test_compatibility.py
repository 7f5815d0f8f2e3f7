"""What the release's pages showed in use still works, or else CHANGELOG.md gives its upgrade step."""

import contextlib
import importlib
import pkgutil
import re
import sys

import pytest

from tests.helpers import ROOT
from tests.release.commands import RECORDED, read

FLAGS = read(RECORDED / "flags.json")  # of each command, those that the pages of e5b84d1 name
NAMES = """grpo.PRESETS grpo.Settings grpo.train grpo.load_reward judges.Judges judges.Verdict judges.PROMPTS
    rewards.EXTRA_TERMS rewards.Score metrics.commands.evaluation.Evaluation metrics.commands.settings.ScoreSettings
    metrics.items.LENGTH metrics.items.Item metrics.items.first_words metrics.items.scored metrics.metric.Axis
    metrics.metric.Derived metrics.metric.Metric metrics.metric.harmonic_mean"""
CHANGELOG = (ROOT / "CHANGELOG.md").read_text()


@pytest.mark.parametrize("name", NAMES.split())
def test_a_name_that_the_pages_showed_is_kept(name):
    assert name in CHANGELOG or pkgutil.resolve_name(name)


@pytest.mark.parametrize("command", FLAGS)
def test_a_flag_that_the_pages_showed_is_kept(command, monkeypatch, capsys):
    module, *words = command.split()
    monkeypatch.setattr(sys, "argv", [module, *words, "--help"])
    monkeypatch.setenv("COLUMNS", "400")
    with contextlib.suppress(SystemExit):
        importlib.import_module(module).main()
    named = set(re.findall(r"--[\w-]+", capsys.readouterr().out + CHANGELOG))
    assert set(FLAGS[command].split()) - named == set()
