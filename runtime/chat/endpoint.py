"""A model behind an OpenAI-compatible endpoint, named NAME@URL."""

import base64
import dataclasses
import io
import os
import re
import sys
import time
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from runtime.chat.asks import Ask, Backend, ChatSettings, Reply
from runtime.chat.keys import gets_openai_variables, named_key, origin
from runtime.data.images import fit_image, load_image
from runtime.errors import UserError, import_extra

REFUSED = "the endpoint refused the request"

_TIMEOUT_SECONDS = 300
_FIRST_DELAY, _LONGEST_DELAY = 0.5, 8  # seconds between tries, as the client has them
_NO_KEY = "none"  # the client insists on one
_SECRET_HEADER = re.compile(r"^[^:\n]*(?:auth|key|token|secret)[^:\n]*:.*?(\S+)\s*$", re.IGNORECASE | re.MULTILINE)
_REASONING = re.compile(r"^<think>.*?(</think>|$)", re.DOTALL)
_REFUSED_REQUEST = (400, 413, 422)  # about this prompt, such as its length, whereas other codes are about all prompts


def split_endpoint(name: str) -> tuple[str, str] | None:
    """The model and the base URL in `name`, or None for a local model."""
    if "://" not in name:
        return None
    match = re.fullmatch(r"([^/@][^@]*)@(https?://\S+)", name)
    try:
        url = urlsplit(match[2] if match and "://" not in match[1] else "")
        usable = url.hostname and url.port != 0 and "@" not in url.netloc and not url.query
    except ValueError:
        usable = False
    if not (match and usable):  # the name is saved with the results, and isn't shown here in case it holds a key
        raise UserError(
            "Write an endpoint as NAME@URL, such as gpt-4o@https://api.openai.com/v1, with no password or query in "
            "the URL. The key goes in the environment: see --api-key-variable"
        )
    return match[1], match[2]


def without_reasoning(text: str) -> str:
    """Some servers leave a model's reasoning at the start of its reply."""
    return _REASONING.sub("", text).strip()


class EndpointBackend(Backend):
    """Several threads may use it at once. The client retries with a growing delay, and obeys Retry-After."""

    def __init__(self, model: str, url: str, settings: ChatSettings) -> None:
        self._openai = import_extra("openai")
        self._model, self._url, self._settings = model, url, settings
        self._takes_temperature = True
        self._named_key = named_key(settings, f"{model}@{url}")
        # The client reads OPENAI_* variables as it is made, and would send them to any server.
        foreign = [] if gets_openai_variables(url) else [name for name in os.environ if name.startswith("OPENAI_")]
        hidden = {name: os.environ.pop(name) for name in foreign}
        try:
            key = self._named_key or os.environ.get("OPENAI_API_KEY", "").strip()
            if not (key.isascii() and key.isprintable()):
                raise UserError("The endpoint's key holds a character that no key has; copy it again")
            self._keys = list(filter(None, [key, *_SECRET_HEADER.findall(os.environ.get("OPENAI_CUSTOM_HEADERS", ""))]))
            self._client = self._openai.OpenAI(
                base_url=url,
                api_key=key or _NO_KEY,
                max_retries=settings.retries,
                timeout=_TIMEOUT_SECONDS,
                http_client=self._openai.DefaultHttpxClient(event_hooks={"request": [self._before_sending]}),
            )
        finally:
            os.environ.update(hidden)

    def _before_sending(self, request: Any) -> None:
        """This sees redirects too, which would take the prompt and most headers to another server."""
        if origin(str(request.url)) != origin(str(self._client.base_url)):
            elsewhere = self._clean(f"{request.url.scheme}://{request.url.netloc.decode()}")
            raise UserError(
                f"{self._url} redirects to {elsewhere}. If you trust that server, put it in the model's URL"
            )
        if self._named_key:  # over any in OPENAI_CUSTOM_HEADERS
            request.headers["Authorization"] = f"Bearer {self._named_key}"
        elif request.headers.get("Authorization") == f"Bearer {_NO_KEY}":
            del request.headers["Authorization"]

    def _write(self, asks: list[Ask]) -> list[Reply]:
        return [self._request(ask) for ask in asks]

    def _request(self, ask: Ask) -> Reply:
        content: Any = ask.text
        if ask.image:
            picture = {"type": "image_url", "image_url": {"url": self._data_url(ask.image)}}
            content = [picture, {"type": "text", "text": ask.text}]
        request = {
            "model": self._model,
            "messages": [{"role": "user", "content": content}],
            "max_completion_tokens": ask.max_new_tokens + self._settings.reasoning_tokens,
            "seed": ask.seed % 2**31,
        }
        if ask.schema and self._settings.constrain:
            shape = {"name": "reply", "strict": True, "schema": ask.schema}
            request["response_format"] = {"type": "json_schema", "json_schema": shape}
        try:
            for tries in range(self._settings.retries + 1):  # to the client, a gateway's failure with a 200 is none
                time.sleep(min(_FIRST_DELAY * (2**tries // 2), _LONGEST_DELAY))
                response = self._send(request, ask.temperature)
                if not (failure := _failure(response)):
                    return dataclasses.replace(self._read(response), own_temperature=not self._takes_temperature)
            return Reply(problem=f"the endpoint gave no reply ({self._clean(str(failure))[:300]})", final=False)
        except self._openai.APIError as error:
            cause = self._clean(str(error))[:300]
            if getattr(error, "status_code", None) in _REFUSED_REQUEST:
                return Reply(problem=f"{REFUSED} ({cause})", final=False)
            key = "the key" if self._keys else f"whether it needs a key ({self._settings.FLAG_PREFIX}api-key-variable)"
            raise UserError(
                f"{self._model}@{self._url} failed ({cause}). Check the URL, the model's name and {key}. "
                "Replies so far are saved, and the same command goes on from them"
            ) from None
        except (AttributeError, LookupError, TypeError, ValueError):
            raise UserError(f"{self._url} doesn't answer as a chat endpoint; most such URLs end in /v1") from None

    def _send(self, request: dict[str, Any], temperature: float) -> Any:
        """An error may only quote the word, so the temperature is given up for good only once that has helped."""
        if self._takes_temperature:
            try:
                return self._client.chat.completions.create(**request, temperature=temperature)
            except self._openai.APIStatusError as error:
                if error.status_code not in _REFUSED_REQUEST or "temperature" not in f"{error.param} {error}".lower():
                    raise
        response = self._client.chat.completions.create(**request)
        if self._takes_temperature:
            self._takes_temperature = False
            print(f"\nwarning: {self._model} refuses temperature {temperature}, and uses its own", file=sys.stderr)
        return response

    def _read(self, response: Any) -> Reply:
        choice = response.choices[0]
        if choice.finish_reason == "content_filter" or getattr(choice.message, "refusal", None):
            return Reply(problem="the endpoint filtered the reply", final=False)
        whole = self._clean(getattr(choice.message, "content", None) or "")
        text, truncated = without_reasoning(whole), choice.finish_reason == "length"
        if truncated and (not text or text != whole or _has_reasoned(response)):
            flag = f"{self._settings.FLAG_PREFIX}reasoning-tokens"
            more = max(4096, 2 * self._settings.reasoning_tokens)
            return Reply(problem=f"reasoning used up the reply's tokens; try {flag} {more}", final=False)
        return Reply(text, truncated=truncated) if text else Reply(problem="the endpoint gave no text", final=False)

    def _clean(self, text: str) -> str:
        """Servers may echo the key. One as short as "none" is a placeholder, and may be a word of the reply."""
        text = text.encode(errors="replace").decode().strip()
        for key in self._keys:
            text = text.replace(key, "[key]") if len(key) >= 8 else text
        return text

    def _data_url(self, path: Path) -> str:
        image = fit_image(load_image(path), self._settings.max_pixels)
        image.save(buffer := io.BytesIO(), "JPEG", quality=95, subsampling=0)
        return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _failure(response: Any) -> Any:
    """What went wrong in spite of a 200, if anything did."""
    if error := getattr(response, "error", None):
        return error
    if not response.choices:
        return "no choices"
    choice = response.choices[0]
    return getattr(choice, "error", "an error" if choice.finish_reason == "error" else None)


def _has_reasoned(response: Any) -> bool:
    """OpenAI counts the reasoning, and other servers send it beside the reply."""
    counts = getattr(getattr(response, "usage", None), "completion_tokens_details", None)
    message = response.choices[0].message
    signs = (counts, "reasoning_tokens"), (message, "reasoning"), (message, "reasoning_content")
    return any(getattr(part, name, None) for part, name in signs)
