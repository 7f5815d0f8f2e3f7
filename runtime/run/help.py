"""`grpo.py --help`: the flags under the headings, and with the comments, that their fields have in the source."""

import dataclasses
import inspect
import os
import re
import shutil
import typing
from pathlib import Path
from typing import Annotated, Any

import tyro

from runtime.settings import RunSettings

_FIRST = ("data", "preset", "out", "val_data", "steps", "check", "plan")  # what a newcomer needs
_CONFIG = "TOML file of settings, or a run's config.json to repeat it; flags override it"


def print_help(s: RunSettings, description: str) -> None:
    """Print it and exit. The defaults shown are the values in `s`."""
    hints = typing.get_type_hints(type(s), include_extras=True)
    comments, groups = {}, {"start here": [name for name in _FIRST if name in hints]}
    for cls in filter(dataclasses.is_dataclass, type(s).__mro__):
        heading = "experiment"
        for line in inspect.getsource(cls).splitlines():
            if found := re.fullmatch(r"    # (.+)", line):
                heading = found[1].lower().removeprefix("the ")
            elif found := re.fullmatch(r"    (\w+): .*?(?:  # (.+))?", line):
                comments[found[1]] = found[2]
                if found[1] not in _FIRST:
                    groups.setdefault(heading, []).append(found[1])

    def flag(name: str, hint: Any, value: Any, comment: str) -> Any:
        return name, Annotated[hint, tyro.conf.arg(help=comment)], dataclasses.field(default_factory=lambda: value)

    sections: list[Any] = []
    for number, (heading, names) in enumerate(groups.items()):
        fields = [flag(name, hints[name], getattr(s, name), comments[name]) for name in names]
        fields += [flag("config", Path | None, None, _CONFIG)] if number == 0 else []
        group = dataclasses.make_dataclass("Group", fields)
        sections.append((f"group{number}", Annotated[group, tyro.conf.arg(name=heading, help="")]))
    whole = dataclasses.make_dataclass("Flags", sections)
    description += " The defaults shown follow --preset."
    # On a wider screen, tyro would deal the groups out into columns, in another order.
    os.environ["COLUMNS"] = str(min(120, shutil.get_terminal_size().columns))
    tyro.cli(whole, args=["--help"], description=description, config=(tyro.conf.OmitArgPrefixes,))
