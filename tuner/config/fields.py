"""The kinds of value that a setting can have."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from spectune.runtime.engine import MAX_DRAFT_TOKENS


@dataclass(frozen=True)
class Also:
    """Other spellings of a flag, as llama-server has them."""

    flags: str


def split_commas(value: Any) -> Any:
    return value.split(",") if isinstance(value, str) else value


def _layers(value: Any) -> Any:
    return {"all": -1, "auto": None}.get(value, value) if isinstance(value, str) else value


def _threads(value: Any) -> Any:
    return None if value in (-1, 0, "-1", "0") else value


def _switch(value: Any) -> Any:
    spellings = {"true": "on", "1": "on", "false": "off", "0": "off"}
    return spellings.get(str(value).lower(), value)


UserPath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
Share = Annotated[float, Field(ge=0, le=1)]
Weight = Annotated[float, Field(gt=0, le=1)]
Count = Annotated[int, Field(ge=0)]
Positive = Annotated[int, Field(ge=1)]
Length = Annotated[int, Field(ge=0, le=MAX_DRAFT_TOKENS)]
ContextSize = Annotated[int, Field(ge=0, lt=2**31)]
Layers = Annotated[Annotated[int, Field(ge=-1, lt=2**31)] | None, BeforeValidator(_layers)]
Threads = Annotated[Annotated[int, Field(ge=1, le=512)] | None, BeforeValidator(_threads)]
Switch = Annotated[Literal["on", "off", "auto"], BeforeValidator(_switch)]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )
