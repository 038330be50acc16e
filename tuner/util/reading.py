"""The one place where files that people write are read, and their faults are put into words."""

import json
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from spectune.runtime.errors import ConfigError

Model = TypeVar("Model", bound=BaseModel)

_MAX_QUOTED_CHARACTERS = 60


def read_text(path: Path) -> str:
    """Reads UTF-8, or UTF-16 as Windows saves it. The returned lines end in a bare \\n."""
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ConfigError(f"Could not read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        fault = f"{error.reason} at byte {error.start}"
        raise ConfigError(f"{path} is not UTF-8 ({fault}): save it as UTF-8.") from error
    if "\0" in text:
        raise ConfigError(f"{path} is not UTF-8 text (it has NUL bytes): save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_json_lines(model: type[Model], text: str, path: Path) -> list[Model]:
    return [
        parse_json(model, line, f"{path}, line {line_number}")
        for line_number, line in enumerate(text.split("\n"), start=1)
        if line.strip()
    ]


def parse_json(model: type[Model], text: str, source: str) -> Model:
    try:
        return model.model_validate_json(text)
    except ValidationError as error:
        raise ConfigError(f"{source}: {describe(error)}") from error


def describe(error: ValidationError) -> str:
    """Returns the error's first fault in words."""
    return describe_fault(error.errors()[0])


def describe_fault(fault: ErrorDetails, *, quotes_value: bool = True) -> str:
    """Returns where the fault is, what is wrong, and the value if it is short."""
    place = ".".join(map(str, fault["loc"]))
    message = fault["msg"].removeprefix("Value error, ").replace(" at line 1 column", " at column")
    if quotes_value and isinstance(fault["input"], str | int | float):
        value = repr(fault["input"])
        if len(value) <= _MAX_QUOTED_CHARACTERS:
            message += f" (got {value})"
    return f"{place}: {message}" if place else message
