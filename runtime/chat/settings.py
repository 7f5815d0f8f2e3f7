"""How models are run, and which key goes to which endpoint."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar, Literal

from runtime.errors import UserError
from runtime.settings import Checked

_ENDPOINT = re.compile(r"[^\s@]+@https?://[^\s@?]+")


@dataclass(frozen=True)
class ChatSettings(Checked):
    """How models are run. A model is a hub name, a folder, or NAME@URL for an OpenAI-compatible endpoint."""

    engine: Literal["vllm", "transformers"] | None = None  # by default vLLM on GPUs and transformers elsewhere
    processes: int | None = None  # copies of a model; by default as many as the visible GPUs hold
    tensor_parallel: int = 1  # GPUs that share one copy
    batch_size: int | None = None  # prompts handed to a copy at once; by default 256 for vLLM and 8 for transformers
    context: int = 16384  # tokens of a prompt and its reply; a prompt that doesn't fit counts as unparsed
    max_pixels: int = 1024**2  # larger images are shrunk
    concurrency: int = 8  # requests in flight to an endpoint
    retries: int = 5  # of a request that failed; a rate limit is waited out for as many minutes
    api_key_variable: str = ""  # holds the key of an endpoint that isn't OpenAI; for several, URL=VARIABLE,URL=VARIABLE
    constrain: bool = True  # hold replies to their JSON schema while decoding; they are validated either way
    reasoning_tokens: int = 0  # added to each reply's limit, for an endpoint that reasons

    FLAG_PREFIX: ClassVar[str] = "--"  # of these flags, in messages

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "processes", "tensor_parallel", "batch_size", "context", "concurrency")
        self._at_least(1024, "max_pixels")
        self._at_least(0, "retries", "reasoning_tokens")

        flag, variables = f"{self.FLAG_PREFIX}api-key-variable", self._key_variables()
        for variable in variables.values():
            if not os.environ.get(variable, "").strip():
                shown = variable if re.fullmatch(r"[A-Z_][A-Z\d_]*", variable) else "a variable"  # it may be the key
                raise UserError(f"{flag} names {shown}, which isn't set. Put the key in the environment by that name")
        values = [each for value in vars(self).values() for each in (value if isinstance(value, tuple) else [value])]
        endpoints = {each.rstrip("/") for each in values if isinstance(each, str) and _ENDPOINT.fullmatch(each)}
        self.refuse_shared_key(endpoints)
        if endpoints and variables.keys() - {"", *endpoints, *map(_url, endpoints)}:
            raise UserError(f"{flag} has a URL that is no endpoint's. The endpoints are {', '.join(sorted(endpoints))}")

    def refuse_shared_key(self, endpoints: Collection[str]) -> None:
        urls = sorted(set(map(_url, endpoints)))
        if "" in self._key_variables() and len(urls) > 1:
            example = ",".join(f"{url}=VARIABLE" for url in urls)
            raise UserError(f"Say which endpoint a key is for: {self.FLAG_PREFIX}api-key-variable {example}")

    def named_key(self, endpoint: str) -> str:
        """The key that the user named for this NAME@URL, or nothing."""
        variables = self._key_variables()
        variable = variables.get(endpoint.rstrip("/")) or variables.get(_url(endpoint)) or variables.get("")
        return os.environ[variable].strip() if variable else ""

    def _key_variables(self) -> dict[str, str]:
        """By URL or NAME@URL. A variable that stands alone is under ""."""
        entries = [entry.rpartition("=") for entry in self.api_key_variable.split(",") if self.api_key_variable]
        variables = {place.strip().rstrip("/"): variable.strip() for place, _, variable in entries}
        if len(variables) < len(entries) or ("" in variables and len(variables) > 1):
            flag = f"{self.FLAG_PREFIX}api-key-variable"
            raise UserError(f"{flag} takes one VARIABLE, or one URL=VARIABLE for each endpoint")
        return variables


def _url(endpoint: str) -> str:
    return endpoint.partition("@")[2].rstrip("/")
