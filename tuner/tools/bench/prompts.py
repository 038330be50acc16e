"""Prompt files: JSON objects with `prompt` and `task`, or plain text with one prompt a line."""

import re
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import BaseModel, ConfigDict, Field, RootModel

from spectune.runtime.errors import ConfigError
from spectune.tuner.util.reading import parse_json, parse_json_lines, read_text

BUILT_IN = Path(__file__).with_name("prompts.jsonl")

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_OPENING = re.compile(r'[\s\[]*\{\s*"')


class Prompt(BaseModel):
    model_config = ConfigDict(frozen=True)

    prompt: Annotated[str, Field(min_length=1)]
    task: Annotated[str, Field(min_length=1)] = "default"


class Conversation(Prompt):
    """What `spectune record` takes besides."""

    follow_ups: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0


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
    return list({each.prompt: each for each in prompts}.values())
