"""Every link in the manual leads somewhere, and the commands for the paper's tables are valid."""

import importlib
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import tyro

from judges import PROMPTS
from runtime.data.prompts import read_prompts
from tests.helpers import ROOT


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_source_names_only_pages_that_exist():
    folders = ("runtime", "metrics", "studies", "bench")
    files = [*ROOT.glob("*.py"), *(path for name in folders for path in (ROOT / name).rglob("*.py"))]
    named = {page for path in files for page in re.findall(r"docs/[\w-]+\.md", path.read_text())}
    assert named and [page for page in named if not (ROOT / page).exists()] == []


REPRODUCE = (ROOT / "docs/reproduce.md").read_text()


def blocks(language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", REPRODUCE)


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    """The words of each command on the page, as bash expands them. With no PATH it finds no program, so none runs."""
    listing = 'PATH=/nowhere; source() { :; }; command_not_found_handle() { IFS="\t"; echo "$*"; }\n'
    script = ["bash", "-euc", listing + "".join(blocks("bash"))]
    printed = subprocess.check_output(script, cwd=tmp_path_factory.mktemp("empty"), text=True)
    return [line.split("\t") for line in printed.splitlines()]


class Parsed(BaseException):
    """Ends a command as soon as it has its settings."""


def test_the_way_to_the_papers_tables_passes_the_real_parsers(commands, monkeypatch):
    def parse_and_stop(*args, parse=tyro.cli, **kwargs):
        parse(*args, **kwargs)
        raise Parsed

    monkeypatch.setattr(tyro, "cli", parse_and_stop)
    lines = [words[1:] for words in commands if words[0] == "python"]
    lines.remove(["bench/gpu_check.py"])  # it has no flags, and its parser would start it
    assert {script for script, *_ in lines} == {"cccaption.py", "eval.py", "grpo.py"}
    for script, *flags in lines:
        monkeypatch.setattr(sys, "argv", [script, *flags])
        with pytest.raises(Parsed):
            importlib.import_module(Path(script).stem).main()


def test_the_way_to_the_papers_tables_scores_the_files_that_it_downloads(commands):
    def tables(program):
        return {Path(word).name for words in commands if words[0] == program for word in words if word.endswith(".tsv")}

    assert tables("python") - {"*.tsv"} == tables("wget") != set()


def test_the_way_to_the_papers_tables_installs_real_extras(commands):
    (extras,) = [re.fullmatch(r"\.\[(.*)\]", words[-1])[1].split(",") for words in commands if words[0] == "pip"]
    assert (
        set(extras) <= tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"].keys()
    )


def test_the_file_for_the_papers_prompts_is_accepted(tmp_path):
    (text,) = blocks("toml")
    (tmp_path / "prompts.toml").write_text(text)
    assert read_prompts(tmp_path / "prompts.toml", PROMPTS) != PROMPTS
