"""Questions to any chat model, and its checked replies. The back ends run them."""

import dataclasses
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runtime.errors import import_extra

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)
_LEAD_IN = re.compile(r"^(answer|option)\b[*:\s]+")
_DECORATION = "*_`\"'()[] \n"


@dataclass(frozen=True)
class Ask:
    """One user turn, to be answered in free text, in JSON (`schema`) or with one of a few words (`choices`)."""

    text: str
    image: Path | None = None
    schema: dict[str, Any] | None = None
    choices: tuple[str, ...] = ()
    max_new_tokens: int = 64
    temperature: float = 0.0
    seed: int = 0
    reply: str = ""  # as in `Prompt`; this and `chat` matter only where `choices` are weighed
    chat: bool = True


@dataclass(frozen=True)
class Reply:
    text: str = ""
    value: Any = None  # the JSON that a schema asked for, or the probability of each choice
    truncated: bool = False
    problem: str = ""  # why the reply can't be used
    final: bool = True  # false if asking again might help, so that the reply isn't saved
    own_temperature: bool = False  # the endpoint refused the one that was asked for

    @property
    def choice(self) -> int | None:
        """The index of the likeliest choice."""
        return None if self.problem else self.value.index(max(self.value))


TOO_LONG = Reply(problem="the prompt exceeds the context")


class Backend(ABC):
    """A loaded model, or a connection to one."""

    def answer(self, asks: list[Ask]) -> list[Reply]:
        weighed = [i for i, ask in enumerate(asks) if ask.choices]
        replies = dict(zip(weighed, self._choose([asks[i] for i in weighed]), strict=True)) if weighed else {}
        if written := [i for i in range(len(asks)) if i not in replies]:
            texts = self._write([asks[i] for i in written])
            replies |= {i: parse_reply(asks[i], reply) for i, reply in zip(written, texts, strict=True)}
        return [replies[i] for i in range(len(asks))]

    def _choose(self, asks: list[Ask]) -> list[Reply]:
        """Without probabilities, the model names its choice, which then has probability 1."""
        forms = [
            dataclasses.replace(
                ask,
                text=f'{ask.text}\n\nWrite your reply as the JSON object {{"answer": X}}, where X is one of '
                f"{json.dumps(ask.choices, ensure_ascii=False)}.",
                schema=object_schema(answer={"type": "string", "enum": list(dict.fromkeys(ask.choices))}),
                max_new_tokens=32 + max(len(json.dumps(choice)) for choice in ask.choices),
            )
            for ask in asks
        ]
        return list(map(parse_reply, asks, self._write(forms)))

    @abstractmethod
    def _write(self, asks: list[Ask]) -> list[Reply]:
        """The text of each reply, unchecked."""


def object_schema(**properties: dict[str, Any]) -> dict[str, Any]:
    """A JSON object with exactly these keys, in the strict form that OpenAI's API requires."""
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def list_schema(items: dict[str, Any], most: int) -> dict[str, Any]:
    return {"type": "array", "items": items, "maxItems": most}


def regroup(flat: Iterable[Any], groups: Iterable[Sequence[Any]]) -> list[list[Any]]:
    """Cut `flat` into lists as long as the `groups` that it was made from."""
    values = iter(flat)
    return [[next(values) for _ in group] for group in groups]


def parse_reply(ask: Ask, reply: Reply) -> Reply:
    """The reply with the value that its text gives, or with the problem."""
    if reply.problem or not ask.choices:
        return _checked(reply, ask.schema)
    as_json = _checked(reply, object_schema(answer={"type": "string"}))
    said = reply.text if as_json.problem else as_json.value["answer"]
    meant = {said} if said in ask.choices else {each for each in ask.choices if _bare(each) == _bare(said)}
    if len(meant) != 1:
        return dataclasses.replace(reply, problem=as_json.problem or "the reply doesn't follow the schema")
    chosen = ask.choices.index(meant.pop())
    return Reply(reply.text, [float(i == chosen) for i in range(len(ask.choices))])


def _bare(text: str) -> str:
    """B, (B), **B.** and Answer: b are one choice."""
    return _LEAD_IN.sub("", text.lower().strip(_DECORATION)).lstrip(_DECORATION).rstrip(_DECORATION + ".")


def _checked(reply: Reply, schema: dict[str, Any] | None) -> Reply:
    if schema is None or reply.problem:
        return reply

    fenced = None if reply.text.startswith(("{", "[")) else _FENCED.search(reply.text)
    try:
        value = json.loads(fenced[1] if fenced else reply.text, strict=False)
        json.dumps(value, ensure_ascii=False).encode()  # half of a surrogate pair could never be saved
    except (ValueError, RecursionError):
        return dataclasses.replace(
            reply, problem="the reply was cut off" if reply.truncated else "the reply isn't JSON"
        )
    if not import_extra("jsonschema").Draft202012Validator(schema).is_valid(value):
        return dataclasses.replace(reply, problem="the reply doesn't follow the schema")
    return dataclasses.replace(reply, value=value)
