"""Which key goes to which endpoint: --api-key-variable is VARIABLE for the only one, or URL=VARIABLE,URL=VARIABLE."""

import os
import re
from collections.abc import Collection
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from runtime.errors import UserError

if TYPE_CHECKING:  # it checks itself with this module
    from runtime.chat.asks import ChatSettings

_ENDPOINT = re.compile(r"[^\s@]+@https?://[^\s@?]+")
_OPENAI_HOST = re.compile(r"([a-z]+\.)?api\.openai\.com")  # with its regions


def check_keys(s: "ChatSettings") -> None:
    """Refuse `ChatSettings` whose keys aren't set, or don't fit the endpoints that its other fields name."""
    flag, variables = f"{s.FLAG_PREFIX}api-key-variable", _variables(s)
    for variable in variables.values():
        if not os.environ.get(variable, "").strip():
            shown = variable if re.fullmatch(r"[A-Z_][A-Z\d_]*", variable) else "a variable"  # it may be the key itself
            raise UserError(f"{flag} names {shown}, which isn't set. Put the key in the environment under that name")
    values = [each for value in vars(s).values() for each in (value if isinstance(value, tuple) else [value])]
    endpoints = {each.rstrip("/") for each in values if isinstance(each, str) and _ENDPOINT.fullmatch(each)}
    refuse_shared_key(s, endpoints)
    if endpoints and variables.keys() - {"", *endpoints, *map(_url, endpoints)}:
        raise UserError(f"{flag} has a URL that is no endpoint's. The endpoints are {', '.join(sorted(endpoints))}")


def refuse_shared_key(s: "ChatSettings", endpoints: Collection[str]) -> None:
    urls = sorted(set(map(_url, endpoints)))
    if "" in _variables(s) and len(urls) > 1:
        example = ",".join(f"{url}=VARIABLE" for url in urls)
        raise UserError(f"Say which endpoint a key is for: {s.FLAG_PREFIX}api-key-variable {example}")


def named_key(s: "ChatSettings", endpoint: str) -> str:
    """The key that the user named for this NAME@URL, or nothing."""
    variables = _variables(s)
    variable = variables.get(endpoint.rstrip("/")) or variables.get(_url(endpoint)) or variables.get("")
    return os.environ[variable].strip() if variable else ""


def gets_openai_variables(url: str) -> bool:
    """OpenAI does, and so does the server in OPENAI_BASE_URL."""
    scheme, host, port = origin(url)
    if (scheme, port) == ("https", 443) and _OPENAI_HOST.fullmatch(host):
        return True
    try:
        return origin(os.environ.get("OPENAI_BASE_URL", "").strip()) == (scheme, host, port)
    except ValueError:
        raise UserError("OPENAI_BASE_URL isn't a URL; mend it or unset it") from None


def origin(url: str) -> tuple[str, str, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)


def _variables(s: "ChatSettings") -> dict[str, str]:
    """By URL or NAME@URL. A variable that stands alone is under ""."""
    entries = [entry.rpartition("=") for entry in s.api_key_variable.split(",") if s.api_key_variable]
    variables = {place.strip().rstrip("/"): variable.strip() for place, _, variable in entries}
    if len(variables) < len(entries) or ("" in variables and len(variables) > 1):
        raise UserError(f"{s.FLAG_PREFIX}api-key-variable takes one VARIABLE, or one URL=VARIABLE for each endpoint")
    return variables


def _url(endpoint: str) -> str:
    return endpoint.partition("@")[2].rstrip("/")
