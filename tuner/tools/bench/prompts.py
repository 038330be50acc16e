"""Prompt files: JSON objects, each of which may be a whole chat request, or one prompt a line."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, RootModel, model_validator

from spectune.runtime.errors import ConfigError
from spectune.tuner.util.reading import parse_json, parse_json_lines, read_text

BUILT_IN = Path(__file__).with_name("prompts.jsonl")

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_OPENING = re.compile(r'[\s\[]*\{\s*"')
_NOT_SENT = {"source", "id", "name", "model", "stream", "stream_options"}
"""Labels, and what the race itself decides."""
_NOT_RECORDED = {"tools", "response_format", "json_schema", "grammar", "stop", "logit_bias"}


class Prompt(BaseModel):
    model_config = ConfigDict(frozen=True)

    prompt: Annotated[str, Field(min_length=1)]
    """The user's message. Beside `messages`, the last of those."""
    task: Annotated[str, Field(min_length=1)] = "default"
    request: dict[str, Any] = {}
    """The line's own fields of a chat request, which override the command's."""

    @model_validator(mode="before")
    @classmethod
    def _gathers_the_request(cls, line: Any) -> Any:
        if not isinstance(line, dict):
            return line
        own = {name: value for name, value in line.items() if name in cls.model_fields}
        request = {
            name: value
            for name, value in line.items()
            if name not in own and name not in _NOT_SENT and value is not None
        }
        if "messages" in request:
            if "prompt" in own:
                raise ValueError("give prompt or messages, not both")
            own["prompt"] = _last_text(request["messages"])
        if system := request.pop("system", None):
            asked = request.get("messages") or [{"role": "user", "content": own.get("prompt")}]
            request["messages"] = [{"role": "system", "content": system}, *asked]
        return {"request": request} | own

    @property
    def messages(self) -> list[dict[str, Any]]:
        return list(self.request.get("messages") or [{"role": "user", "content": self.prompt}])


class Conversation(Prompt):
    """What `spectune record` takes besides."""

    follow_ups: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0
    max_tokens: Annotated[int, Field(ge=2)] | None = None

    @model_validator(mode="after")
    def _can_be_recorded(self) -> Self:
        if names := sorted(self.request.keys() & _NOT_RECORDED):
            raise ValueError(f"a trace cannot be recorded with {', '.join(names)}")
        return self


def _last_text(messages: Any) -> str:
    if not (isinstance(messages, list) and messages and all(isinstance(e, dict) for e in messages)):
        raise ValueError("messages must be a list of objects")
    content = messages[-1].get("content")
    return content if content and isinstance(content, str) else json.dumps(content)


_Entry = TypeVar("_Entry", bound=Prompt)


class _Entries(RootModel[list[_Entry]]):
    pass


def read_prompts(path: Path | None) -> list[Prompt]:
    return _read(Prompt, path)


def read_conversations(path: Path | None) -> list[Conversation]:
    return _read(Conversation, path)


def _read(entry: type[_Entry], path: Path | None) -> list[_Entry]:
    """Without repeats: a contender that met a prompt again could copy its own answer."""
    path = path or BUILT_IN
    text = read_text(path)
    is_json = path.suffix.lower() in _JSON_SUFFIXES or _JSON_OPENING.match(text)
    prompts: list[_Entry]
    if is_json and text.lstrip().startswith("["):
        prompts = parse_json(_Entries[entry], text, str(path)).root  # type: ignore[valid-type]
    elif is_json:
        prompts = parse_json_lines(entry, text, path)
    else:
        prompts = [entry(prompt=line.strip()) for line in text.split("\n") if line.strip()]
    if not prompts:
        raise ConfigError(f"{path} holds no prompts.")
    return list({json.dumps(each.messages): each for each in prompts}.values())
