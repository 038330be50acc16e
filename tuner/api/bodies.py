"""The bodies of OpenAI's two completion requests. Unknown fields are ignored."""

import math
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, model_validator

from spectune.runtime.request import Request, Sampling
from spectune.tuner.chat.composer import Composer

_MAX_STOPS, _MAX_STOP_CHARACTERS = 64, 1024
_SAMPLING_FIELDS = set(Sampling.__dataclass_fields__) - {"logit_bias", "seed"}


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _bias(value: Any) -> Any:
    """llama-server also takes a list of pairs, and `false` to ban a token."""
    if isinstance(value, list) and all(isinstance(each, list) and len(each) == 2 for each in value):
        value = {str(token): bias for token, bias in value}
    if isinstance(value, dict):
        return {token: -1e9 if bias is False else bias for token, bias in value.items()}
    return value


def _text_of(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = [part.get("text") if isinstance(part, dict) else None for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("content parts other than text are not supported")
    return "\n".join(map(str, texts))


def _only_prompt(value: Any) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], str | list):
        if len(value) > 1:
            raise ValueError("several prompts in one request are not supported")
        return value[0]
    return value


Limit = Annotated[int, Field(ge=-1)]
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-100, le=100)]
Stop = Annotated[str, Field(max_length=_MAX_STOP_CHARACTERS)]


class StreamOptions(BaseModel):
    include_usage: bool | None = False


class Body(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    # Ignoring one of these would give an answer that looks right and is not what was asked for.
    # Each is listed with the values that ask for nothing.
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = {
        "n": [1],
        "best_of": [1],
        "echo": [False],
        "suffix": [""],
        "logprobs": [False],
        "tools": [[]],
        "functions": [[]],
        "grammar": [""],
        "json_schema": [],
        "response_format": [{}, {"type": "text"}],
    }

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    n_predict: Limit | None = None
    stop: Annotated[list[Stop], Field(max_length=_MAX_STOPS), BeforeValidator(_listed)] = []
    ignore_eos: bool = False
    seed: int | None = None
    temperature: Annotated[float, Field(ge=0, le=1000)] | None = None
    top_k: int | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    repeat_penalty: Annotated[float, Field(ge=0.001, le=1000)] | None = None
    repeat_last_n: Limit | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    logit_bias: Annotated[
        dict[int, Annotated[float, Field(ge=-1e9, le=1e9)]], BeforeValidator(_bias)
    ] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_refuse_the_unsupported(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        body = {name: value for name, value in body.items() if value is not None}
        for name, harmless in cls.UNSUPPORTED.items():
            is_switched_off = name == "tools" and body.get("tool_choice") == "none"
            if name in body and body[name] not in harmless and not is_switched_off:
                raise ValueError(f"{name} is not supported")
        return body

    def to_request(self, composer: Composer, owner: str) -> Request:
        """Tokenizes, so it belongs on a worker thread."""
        vocabulary = composer.vocabulary
        prompt = self._prompt(composer)
        bias = {vocabulary.check(token): value for token, value in self.logit_bias.items()}
        if self.ignore_eos:
            bias |= dict.fromkeys(vocabulary.end_tokens, -math.inf)
        chosen = self.model_dump(include=_SAMPLING_FIELDS, exclude_none=True)
        seed = None if self.seed == -1 else self.seed
        sampling = replace(composer.sampling, logit_bias=bias, seed=seed, **chosen)
        limits = (self.max_completion_tokens, self.max_tokens, self.n_predict)
        limit = next((each for each in limits if each is not None and each >= 0), None)
        return Request(tuple(prompt), limit, sampling, tuple(self.stop), owner)

    def _prompt(self, composer: Composer) -> list[int]:
        raise NotImplementedError


class Message(BaseModel):
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | None, BeforeValidator(_text_of)] = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        return self

    def for_template(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude_none=True) | {"role": role, "content": self.content or ""}


class ChatBody(Body):
    messages: Annotated[list[Message], Field(min_length=1)]

    def _prompt(self, composer: Composer) -> list[int]:
        return composer.prompt([each.for_template() for each in self.messages])


class CompletionBody(Body):
    prompt: Annotated[str | list[StrictInt], BeforeValidator(_only_prompt)]

    def _prompt(self, composer: Composer) -> list[int]:
        vocabulary = composer.vocabulary
        if isinstance(self.prompt, str):
            return vocabulary.tokenize(self.prompt, add_special=True)
        return [vocabulary.check(token) for token in self.prompt]
