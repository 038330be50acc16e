"""The types that bodies are made of."""

from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    FailFast,
    Field,
    StrictInt,
    model_validator,
)

from spectune.runtime.checkpoints import checked, checkpoint
from spectune.runtime.sampling import BANNED
from spectune.tuner.config.sampling import Bias

_MAX_STOPS, _MAX_STOP_CHARACTERS = 64, 1024
_MAX_ALTERNATIVES = 100

_Item = TypeVar("_Item")


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _bias(value: Any) -> Any:
    """llama-server also takes a list of pairs, and `false` to ban a token."""
    if isinstance(value, list) and all(isinstance(each, list) and len(each) == 2 for each in value):
        value = {str(token): bias for token, bias in checked(value)}
    if isinstance(value, dict):
        return {key: BANNED if bias is False else bias for key, bias in checked(value.items())}
    return value


def _only_prompt(value: Any) -> Any:
    """A list that holds a token id is one prompt. Any other list is a list of prompts."""
    if isinstance(value, list) and value and all(isinstance(e, str | list) for e in checked(value)):
        if len(value) > 1:
            raise ValueError("several prompts in one request are not supported")
        return _listed(value[0])
    return _listed(value)


Many = Annotated[list[_Item], FailFast()]
"""A list that is refused at its first wrong item. Each fault found takes time and memory."""
Stop = Annotated[str, Field(max_length=_MAX_STOP_CHARACTERS)]
Stops = Annotated[Many[Stop], Field(max_length=_MAX_STOPS), BeforeValidator(_listed)]
Biases = Annotated[dict[str, Bias], FailFast(), BeforeValidator(_bias)]
Alternatives = Annotated[int, Field(ge=0, le=_MAX_ALTERNATIVES)]
Pieces = Annotated[Many[str | StrictInt], BeforeValidator(_listed)]
"""Text, token ids, or both in turn."""
Prompt = Annotated[Many[str | StrictInt], BeforeValidator(_only_prompt)]


class Shape(BaseModel):
    """An object in a body, where `null` means the default."""

    model_config = ConfigDict(allow_inf_nan=False)

    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = {}
    """Fields that cannot be ignored, because the answer would look right and not be what was
    asked for. Each is listed with the values that ask for nothing."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_refuse_the_unsupported(cls, body: Any) -> Any:
        checkpoint()
        if not isinstance(body, dict):
            return body
        body = {name: value for name, value in checked(body.items()) if value is not None}
        for name, harmless in cls.UNSUPPORTED.items():
            if name in body and body[name] not in harmless:
                raise ValueError(f"{name} is not supported")
        return body
