"""The kinds of value that a setting can have."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from spectune.runtime.draft import MAX_DRAFT_TOKENS


@dataclass(frozen=True)
class Also:
    """Other spellings of a flag, as llama-server has them."""

    flags: str


class Repeated:
    """Marks a flag that is given once for each of its values."""


def split_commas(value: Any) -> Any:
    return [item.strip() for item in value.split(",")] if isinstance(value, str) else value


def expand_home(path: str | Path) -> Path:
    """Expands ~ in a path. Unlike `Path.expanduser`, it leaves an unknown user's ~name alone."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def _usable_path(value: Any) -> Any:
    if value == "" or b"\0" in os.fsencode(str(value)):
        raise ValueError("that is not a path")
    return value


def _layers(value: Any) -> Any:
    return {"all": -2, "auto": None}.get(value, value) if isinstance(value, str) else value


def _threads(value: Any) -> Any:
    return None if value in (-1, 0, "-1", "0") else value


def _switch(value: Any) -> Any:
    spellings = {"true": "on", "enabled": "on", "1": "on", "-1": "auto"}
    spellings |= {"false": "off", "disabled": "off", "0": "off"}
    return spellings.get(str(value).lower(), value)


UserPath = Annotated[
    Path, BeforeValidator(_usable_path), AfterValidator(lambda path: expand_home(path).absolute())
]
Share = Annotated[float, Field(ge=0, le=1)]
Weight = Annotated[float, Field(gt=0, le=1)]
Count = Annotated[int, Field(ge=0)]
Mebibytes = Annotated[int, Field(ge=0, lt=2**31)]
Positive = Annotated[int, Field(ge=1)]
Length = Annotated[int, Field(ge=0, le=MAX_DRAFT_TOKENS)]
ContextSize = Annotated[int, Field(ge=0, lt=2**31)]
Layers = Annotated[Annotated[int, Field(ge=-2, lt=2**31)] | None, BeforeValidator(_layers)]
"""As in llama.cpp, -1 is as many as fit and -2 is all."""
Threads = Annotated[Annotated[int, Field(ge=1, le=512)] | None, BeforeValidator(_threads)]
Switch = Annotated[Literal["on", "off", "auto"], BeforeValidator(_switch)]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,  # Most sections only lend their fields to `Config`.
    )
