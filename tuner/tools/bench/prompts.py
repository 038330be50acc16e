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
"""These fields are labels, or are decided by the race itself."""
_NOT_RECORDED = {"tools", "response_format", "json_schema", "grammar", "stop", "logit_bias"}


class Prompt(BaseModel):
    model_config = ConfigDict(frozen=True)

    prompt: Annotated[str, Field(min_length=1)]
    """The user's message. If the line has `messages`, this is the text of the last."""
    task: Annotated[str, Field(min_length=1)] = "default"
    request: dict[str, Any] = {}
    """The line's own fields of a chat request, which override the command's."""

    @model_validator(mode="before")
    @classmethod
    def _gathers_the_request(cls, line: Any) -> Any:
        if not isinstance(line, dict):
            return line
        fields = {name: value for name, value in line.items() if name in cls.model_fields}
        request = {
            name: value
            for name, value in line.items()
            if name not in fields and name not in _NOT_SENT and value is not None
        }
        if "messages" in request:
            if "prompt" in fields:
                raise ValueError("give prompt or messages, not both")
            fields["prompt"] = _last_text(request["messages"])
        if system := request.pop("system", None):
            turns = request.get("messages") or [{"role": "user", "content": fields.get("prompt")}]
            request["messages"] = [{"role": "system", "content": system}, *turns]
        return {"request": request} | fields

    @property
    def messages(self) -> list[dict[str, Any]]:
        return list(self.request.get("messages") or [{"role": "user", "content": self.prompt}])


class Conversation(Prompt):
    """A prompt with the further fields that `spectune record` takes."""

    follow_ups: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    max_tokens: Annotated[int, Field(ge=2)] | None = None

    @model_validator(mode="after")
    def _can_be_recorded(self) -> Self:
        if names := sorted(self.request.keys() & _NOT_RECORDED):
            raise ValueError(f"a trace cannot be recorded with {', '.join(names)}")
        return self


def _last_text(messages: Any) -> str:
    is_filled_list = isinstance(messages, list) and messages
    if not is_filled_list or not all(isinstance(message, dict) for message in messages):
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
    """Returns the file's prompts without repeats, on which a contender could copy its answer."""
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
    by_messages = {json.dumps(prompt.messages): prompt for prompt in prompts}
    return list(by_messages.values())
