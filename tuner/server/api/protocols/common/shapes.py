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

from spectune.runtime.sampling_params import BANNED
from spectune.runtime.sandbox.cancellation import cancellation_point, checked
from spectune.tuner.chat.images import MEDIA_MARKER, marked
from spectune.tuner.config.sampling import Bias
from spectune.tuner.server.api.protocols.common.content import join_parts

_MAX_STOPS = 64
_MAX_STOP_CHARACTERS = 1024
_MAX_ALTERNATIVES = 100
_MAX_NAME_CHARACTERS = 256
MAX_ANSWERS = 1024
"""This limits one request's prompts times its `n`."""

_Item = TypeVar("_Item")


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _bias(value: Any) -> Any:
    """llama-server also takes a list of pairs, and `false` to ban a token."""
    if isinstance(value, list) and all(isinstance(item, list) and len(item) == 2 for item in value):
        value = {str(token): bias for token, bias in checked(value)}
    if isinstance(value, dict):
        return {key: BANNED if bias is False else bias for key, bias in checked(value.items())}
    return value


def _prompts(value: Any) -> Any:
    """A list that holds a token id is one prompt. Any other list is a list of prompts."""
    has_items = isinstance(value, list) and len(value) > 0
    if not has_items or any(isinstance(item, int) for item in checked(value)):
        value = [value]
    if len(value) > MAX_ANSWERS:
        raise ValueError(f"a request may have at most {MAX_ANSWERS} prompts")
    return list(map(_unwrapped, value))


def _unwrapped(prompt: Any) -> Any:
    """Takes a prompt out of the object in which llama-server lets images stand beside the text."""
    if not isinstance(prompt, dict):
        return prompt
    text = prompt.get("prompt_string")
    sources = prompt.get("multimodal_data")
    if not sources or not isinstance(text, str):
        return text
    if not isinstance(sources, list) or not all(isinstance(source, str) for source in sources):
        raise ValueError("multimodal_data must be a list of base64 strings")
    first, *rest = text.split(MEDIA_MARKER)
    if len(rest) != len(sources):
        raise ValueError(f"prompt_string needs {MEDIA_MARKER} once for each of multimodal_data")
    pairs = zip(sources, rest, strict=True)
    return first + "".join(marked(source) + after for source, after in pairs)


def _text(value: Any) -> Any:
    return join_parts(value) if isinstance(value, list) else value


Many = Annotated[list[_Item], FailFast()]
"""A list that is refused at its first wrong item. Each fault found takes time and memory."""
Name = Annotated[str, Field(max_length=_MAX_NAME_CHARACTERS)]
Stop = Annotated[str, Field(max_length=_MAX_STOP_CHARACTERS)]
Stops = Annotated[Many[Stop], Field(max_length=_MAX_STOPS), BeforeValidator(_listed)]
Biases = Annotated[dict[str, Bias], FailFast(), BeforeValidator(_bias)]
Alternatives = Annotated[int, Field(ge=0, le=_MAX_ALTERNATIVES)]
Pieces = Annotated[Many[str | StrictInt], BeforeValidator(_listed)]
"""Text, token ids, or both in turn."""
Prompts = Annotated[Many[Pieces], BeforeValidator(_prompts)]
Text = Annotated[str, BeforeValidator(_text)]
"""A string, or parts. One that cannot be read becomes a placeholder."""


class Shape(BaseModel):
    """This is the base of every object in a body. In it, `null` means the default."""

    model_config = ConfigDict(allow_inf_nan=False)

    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = {}
    """Fields that cannot be ignored, because the answer would look right and not be what was
    asked for. Each is listed with the values that ask for nothing."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_refuse_the_unsupported(cls, body: Any) -> Any:
        cancellation_point()
        if not isinstance(body, dict):
            return body
        body = {name: value for name, value in checked(body.items()) if value is not None}
        for name, harmless in cls.UNSUPPORTED.items():
            if name in body and body[name] not in harmless:
                raise ValueError(f"{name} is not supported")
        return body
