"""A model behind an OpenAI-compatible endpoint, named NAME@URL.

Servers differ in the fields that they take. A request starts in the form that most of them know. If a refusal names one
of its fields, or the reply ignores one, it is sent again without that. The form that gets a reply serves from then on.
"""

import base64
import io
import itertools
import os
import re
import time
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from runtime.chat.asks import Ask, Backend, Reply
from runtime.chat.settings import ChatSettings
from runtime.data.images import fit_image, load_image
from runtime.errors import UserError, import_extra, warn

REFUSED, NO_REPLY = "the endpoint refused the request", "the endpoint gave no reply"
RESUMES = "Replies so far are saved, and the same command goes on from them"

_TIMEOUT_SECONDS = 300
_FIRST_DELAY, _LONGEST_DELAY = 0.5, 30  # seconds between tries
_NO_KEY = "none"  # the client insists on one
_OPENAI_HOST = re.compile(r"([a-z]+\.)?api\.openai\.com")  # with its regions
_SECRET_HEADER = re.compile(r"^[^:\n]*(?:auth|key|token|secret)[^:\n]*:.*?(\S+)\s*$", re.IGNORECASE | re.MULTILINE)
_REASONING = re.compile(r"""<think>.*?(</think>|$)|((?!<think>).)*?(?<!["'`])</think>""", re.DOTALL)
_OUTPUT_LIMIT = re.compile(r"output limit|higher max_")  # in a refusal
_TRIAL = Ask("Say hello.", max_new_tokens=1024)  # it gets a whole reply, which shows whether the model reasons
_STOPPED, _CUT = ("stop", "eos", "eos_token", "end_turn", "stop_sequence"), ("length", "max_tokens", "model_length")
_MALFORMED = (400, 413, 422)  # these and 403 may be about one prompt, whereas other codes are about all
_PASSING = (408, 409, 429)  # and all from 500


class _Answer(NamedTuple):
    text: str
    truncated: bool
    has_reasoned: bool
    refusal: str  # a filter's reason
    tokens: int  # 0 if the server doesn't say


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
    """Some servers leave it at the start of the reply. If the template opened it, there is only its closing tag."""
    return text[found.end() :].strip() if (found := _REASONING.match(text)) else text


class EndpointBackend(Backend):
    """Several threads may use it at once."""

    def __init__(self, model: str, url: str, settings: ChatSettings) -> None:
        self._openai = import_extra("openai")
        self._model, self._url, self._settings = model, url, settings
        self._left_out = frozenset[str]()  # fields; without max_tokens, the limit goes by its other name
        self._opens_reasoning: bool | None = None  # if its template does, reasoning that is cut off has no tag at all
        self._named_key = settings.named_key(f"{model}@{url}")
        # The client reads OPENAI_* variables as it is made, and would send them to any server.
        foreign = [] if _gets_openai_variables(url) else [name for name in os.environ if name.startswith("OPENAI_")]
        hidden = {name: os.environ.pop(name) for name in foreign}
        try:
            key = self._named_key or os.environ.get("OPENAI_API_KEY", "").strip()
            if not (key.isascii() and key.isprintable()):
                raise UserError("The endpoint's key holds a character that no key has; copy it again")
            self._keys = list(filter(None, [key, *_SECRET_HEADER.findall(os.environ.get("OPENAI_CUSTOM_HEADERS", ""))]))
            self._client = self._openai.OpenAI(
                base_url=url,
                api_key=key or _NO_KEY,
                max_retries=0,
                timeout=_TIMEOUT_SECONDS,
                http_client=self._openai.DefaultHttpxClient(event_hooks={"request": [self._before_sending]}),
            )
        finally:
            os.environ.update(hidden)

    def _before_sending(self, request: Any) -> None:
        """This sees redirects too, which would take the prompt and most headers to another server."""
        if _origin(str(request.url)) != _origin(str(self._client.base_url)):
            elsewhere = self._clean(f"{request.url.scheme}://{request.url.netloc.decode()}")
            raise UserError(
                f"{self._url} redirects to {elsewhere}. If you trust that server, put it in the model's URL"
            )
        if self._named_key:  # over any in OPENAI_CUSTOM_HEADERS
            request.headers["Authorization"] = f"Bearer {self._named_key}"
        elif request.headers.get("Authorization") == f"Bearer {_NO_KEY}":
            del request.headers["Authorization"]

    def _write(self, asks: list[Ask]) -> list[Reply]:
        replies = [self._request(ask) for ask in asks]
        if self._opens_reasoning is None and any(each.truncated for each in replies):
            self._request(_TRIAL)
            self._opens_reasoning = bool(self._opens_reasoning)
        cut = Reply(problem=self._used_up(), final=False)
        return [cut if each.truncated and self._opens_reasoning else each for each in replies]

    def _request(self, ask: Ask) -> Reply:
        content: Any = ask.text
        if ask.image:
            picture = {"type": "image_url", "image_url": {"url": self._data_url(ask.image)}}
            content = [picture, {"type": "text", "text": ask.text}]
        fields: dict[str, Any] = {"model": self._model, "messages": [{"role": "user", "content": content}]}
        if ask.schema and self._settings.constrain:
            shape = {"name": "reply", "strict": True, "schema": ask.schema}
            fields["response_format"] = {"type": "json_schema", "json_schema": shape}
        limit, left_out = ask.max_new_tokens + self._settings.reasoning_tokens, self._left_out
        while True:
            optional = {"max_tokens": limit, "seed": ask.seed % 2**31, "temperature": ask.temperature}
            optional = {name: value for name, value in optional.items() if name not in left_out}
            renamed = {"max_completion_tokens": limit} if "max_tokens" in left_out else {}
            status, body = self._send(fields | optional | renamed)
            if status == 200 and (answer := _read(body)):
                # The count may hold an end token, or reasoning that some servers don't hold to the limit.
                if answer.tokens <= limit + 1 or answer.has_reasoned or ask.schema:
                    return self._reply(answer, left_out)
                problem, suspects = f"the endpoint ignores the token limit ({answer.tokens} for {limit})", "max_tokens"
            else:
                problem, suspects = self._problem(status, body), str(body).lower() if status in _MALFORMED else ""
            # The first that it names, since it may go on to list the fields that it takes.
            if not (named := [word for word in re.findall(r"\w+", suspects) if word in optional]):
                return Reply(problem=problem, final=False)
            left_out |= {named[0]}

    def _send(self, request: dict[str, Any]) -> tuple[int, Any]:
        """The status and the body of a 200 or of a refusal. What may pass is tried again, and the rest is an error."""
        s, waited = self._settings, 0.0
        for tries in itertools.count():
            status, body, asked_delay = self._post(request)
            if status in (*_MALFORMED, 403) or (status == 200 and _read(body)):
                return status, body
            if status == 200 and str(body).lstrip().startswith("<"):
                raise UserError(f"{self._url} gives a page ({self._reason(0, body)}); most endpoints' URLs end in /v1")
            delay = min(_FIRST_DELAY * 2 ** min(tries, 10), _LONGEST_DELAY)
            delay = max(asked_delay, delay) if status == 429 else asked_delay or delay
            may_pass = status in (0, 200, *_PASSING) or status >= 500
            if not may_pass or waited + delay > 60 * s.retries or (tries >= s.retries and status != 429):
                break
            if delay >= _LONGEST_DELAY:
                warn(f"waiting {delay:.0f} seconds for {self._model} ({self._reason(status, body)})")
            time.sleep(delay)
            waited += delay
        if status == 200:
            return status, body
        key = "the key" if self._keys else f"whether it needs a key ({s.FLAG_PREFIX}api-key-variable)"
        remedy = f"Check the URL, which mostly ends in /v1, the model's name and {key}"
        if status and may_pass:
            remedy = f"Try later, or with more {s.FLAG_PREFIX}retries or a lower {s.FLAG_PREFIX}concurrency"
        raise UserError(f"{self._model}@{self._url} failed ({self._reason(status, body)}). {remedy}. {RESUMES}")

    def _post(self, request: dict[str, Any]) -> tuple[int, Any, float]:
        """The status, or 0 with no connection; the body; and the seconds that the server asks us to wait."""
        try:
            response = self._client.chat.completions.with_raw_response.create(**request).http_response
        except self._openai.APIStatusError as error:
            response = error.response
        except self._openai.APIConnectionError as error:
            return 0, f"{error} {error.__cause__}", 0
        delay = 0.0
        for header, unit in (("Retry-After", 1), ("Retry-After-Ms", 0.001)):
            if re.fullmatch(r"[0-9]+(\.[0-9]*)?", value := response.headers.get(header, "")):
                delay = float(value) * unit
        try:
            return response.status_code, response.json(), delay
        except ValueError:
            return response.status_code, response.text, delay

    def _reply(self, answer: _Answer, left_out: frozenset[str]) -> Reply:
        """A refusal may only quote a field's name, so that is left out for good only now that it has helped."""
        new, self._left_out = left_out - self._left_out, self._left_out | left_out
        for name in sorted(new - {"max_tokens"}):
            warn(f"{self._model} refuses {name}, and uses its own")
        if answer.refusal:
            return Reply(problem=f"the endpoint filtered the reply ({self._reason(0, answer.refusal)})", final=False)
        written = self._clean(answer.text)
        text = without_reasoning(written)
        if (text != written or not answer.truncated) and not self._opens_reasoning:
            self._opens_reasoning = text != written and not written.startswith("<think>")
        if answer.truncated and (answer.has_reasoned or text != written or not text):
            return Reply(problem=self._used_up(), final=False)
        if not text:
            return Reply(problem="the endpoint gave no text", final=False)
        return Reply(text, truncated=answer.truncated, own_temperature="temperature" in left_out)

    def _problem(self, status: int, body: Any) -> str:
        kind = {200: NO_REPLY, 403: f"{REFUSED}, which counts as filtered"}.get(status, REFUSED)
        if status == 400 and _OUTPUT_LIMIT.search(str(body)):
            kind = self._used_up()
        return f"{kind} ({self._reason(status, body)})"

    def _used_up(self) -> str:
        s = self._settings
        more = max(4096, 2 * s.reasoning_tokens)
        return f"reasoning used up the reply's tokens; try {s.FLAG_PREFIX}reasoning-tokens {more}"

    def _reason(self, status: int, body: Any) -> str:
        """The server's own words, in whatever shape it gave them."""
        return (f"{status}: " if status else "") + self._clean(repr(body))[:500]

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


def _gets_openai_variables(url: str) -> bool:
    """OpenAI does, and so does the server in OPENAI_BASE_URL."""
    scheme, host, port = _origin(url)
    if (scheme, port) == ("https", 443) and _OPENAI_HOST.fullmatch(host):
        return True
    try:
        return _origin(os.environ.get("OPENAI_BASE_URL", "").strip()) == (scheme, host, port)
    except ValueError:
        raise UserError("OPENAI_BASE_URL isn't a URL; mend it or unset it") from None


def _origin(url: str) -> tuple[str, str, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)


def _read(body: Any) -> _Answer | None:
    """None for what else a 200 may bring: half a body, a gateway's error, or a reply that the server broke off."""
    try:
        choice, usage = body["choices"][0], body.get("usage") or {}
        message, finish = choice.get("message") or {}, str(choice.get("finish_reason", "stop")).lower()
        if body.get("error") or choice.get("error") or finish not in (*_STOPPED, *_CUT, "content_filter"):
            return None
        content = message.get("content") or ""
        parts = content if isinstance(content, list) else [{"text": content}]
        texts = [part["text"] for part in parts if part.get("type", "text") == "text"]
        # OpenAI counts the reasoning, and other servers send it beside the reply, or as a part of it.
        counted = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
        reasoned = any([counted, message.get("reasoning"), message.get("reasoning_content"), len(texts) < len(parts)])
        refusal = message.get("refusal") or (finish if finish == "content_filter" else "")
        return _Answer("".join(texts), finish in _CUT, reasoned, refusal, int(usage.get("completion_tokens") or 0))
    except (AttributeError, LookupError, TypeError, ValueError):
        return None
