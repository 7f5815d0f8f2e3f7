"""The architecture that docs/ablations.md draws."""

import ast
import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT, flags, fresh_environment

TRAINING = ["grpo", "judges", "rewards", "sampler"]
FOLDERS = ["data", "engine", "cluster", "report", "run", "chat", "builder"]
LAYERS = [
    "runtime",
    *(f"runtime.{name}" for name in FOLDERS),
    "training",
    "metrics",
    "eval",
    "cccaption",
    "studies",
    "bench",
]


def layer(module):
    parts = module.split(".")
    for name in (".".join(parts[:2]), "training" if parts[0] in TRAINING else parts[0]):
        if name in LAYERS:
            return LAYERS.index(name)
    return -1  # a library


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, path
            yield from (f"{node.module}.{each.name}" for each in node.names)


def test_imports_point_one_way():
    folders = ("runtime", "metrics", "studies", "bench")
    files = [*ROOT.glob("*.py"), *(path for name in folders for path in (ROOT / name).rglob("*.py"))]
    pairs = [(".".join(path.relative_to(ROOT).with_suffix("").parts), name) for path in files for name in imports(path)]
    assert ("grpo", "runtime.cluster.Cluster") in pairs
    assert [(module, name) for module, name in pairs if layer(name) > layer(module)] == []


def test_each_folder_says_what_it_holds():
    assert {path.parent.name for path in (ROOT / "runtime").glob("*/__init__.py")} <= set(FOLDERS)  # each has a layer
    for path in [*(ROOT / "runtime").rglob("__init__.py"), *(ROOT / "metrics").rglob("__init__.py")]:
        assert ast.get_docstring(ast.parse(path.read_text())), path


@pytest.mark.slow
def test_training_needs_neither_metrics_nor_chat_nor_the_builder(settings, tmp_path):
    shutil.copytree(ROOT / "runtime", tmp_path / "runtime", ignore=shutil.ignore_patterns("chat", "builder"))
    for name in TRAINING:
        shutil.copy(ROOT / f"{name}.py", tmp_path)
    (tmp_path / "metrics.py").write_text("raise SystemExit('the user has a module of this name')")
    options = {"cwd": tmp_path, "env": fresh_environment(PYTHONPATH=str(tmp_path))}
    subprocess.run([sys.executable, "grpo.py", *flags(settings)], check=True, **options)
    assert "data:image/png" in (settings.out / "report.html").read_text()
