"""docs/compatibility.md against the code."""

import importlib
import inspect
import pkgutil
import re

from tests.helpers import ROOT

FOLDER_NAME = r"(?:runtime|metrics)\.\w+\.\w+"
KEPT = set(re.findall(FOLDER_NAME, (ROOT / "docs" / "compatibility.md").read_text()))


def public_callables():
    for path in ROOT.glob("*.py"):
        for name, each in vars(importlib.import_module(path.stem)).items():
            if not name.startswith("_") and getattr(each, "__module__", None) == path.stem:
                yield each
                yield from (m for n, m in vars(each).items() if inspect.isfunction(m) and not n.startswith("_"))


def test_every_name_that_is_promised_exists():
    assert KEPT and all(callable(pkgutil.resolve_name(name)) for name in KEPT)


def test_every_type_that_a_public_function_needs_is_promised():
    needed = {name for each in public_callables() for name in re.findall(FOLDER_NAME, str(inspect.signature(each)))}
    assert "runtime.queries.Query" in needed and needed - KEPT == set()
