"""Prompt files: JSON lines with `prompt` and `task`, or plain text with one prompt a line."""

from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from spectune.runtime.errors import ConfigError
from spectune.tuner.reading import parse_json_lines, read_text

BUILT_IN = Path(__file__).with_name("prompts.jsonl")


class Prompt(BaseModel):
    model_config = ConfigDict(frozen=True)

    prompt: Annotated[str, Field(min_length=1)]
    task: Annotated[str, Field(min_length=1)] = "default"


def read_prompts(path: Path | None) -> list[Prompt]:
    """Without repeats: a contender that met a prompt again could copy its own answer."""
    path = path or BUILT_IN
    text = read_text(path)
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or text.lstrip().startswith('{"'):
        prompts = parse_json_lines(Prompt, text, path)
    else:
        prompts = [Prompt(prompt=line.strip()) for line in text.split("\n") if line.strip()]
    if not prompts:
        raise ConfigError(f"{path} holds no prompts.")
    return list({each.prompt: each for each in prompts}.values())
