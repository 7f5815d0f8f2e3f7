"""Import a package that training doesn't need."""

import importlib
from typing import Any

from runtime.errors import UserError


def import_extra(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(f"This needs the package {error.name}: pip install '.[eval,queries]'") from None
