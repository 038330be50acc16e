"""What a request gets by default, and its limits."""

import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from spectune.tuner.config.fields import Also, Positive, Section, Share, UserPath


def _parsed(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


Limit = Annotated[int, Field(ge=-1)]
AnswerLimit = Annotated[int, Field(ge=-2)]
Temperature = Annotated[float, Field(ge=0, le=1000)]
Penalty = Annotated[float, Field(ge=-100, le=100)]
RepeatPenalty = Annotated[float, Field(ge=0.001, le=1000)]
ReasoningFormat = Literal["auto", "deepseek", "none"]


class RequestConfig(Section):
    alias: Annotated[Annotated[str, Field(min_length=1)] | None, Also("-a")] = None
    """The model's name in answers and in /v1/models. By default its file's name."""
    chat_template_file: UserPath | None = None
    """A Jinja chat template to use instead of the GGUF's."""
    chat_template_kwargs: Annotated[dict[str, Any] | None, BeforeValidator(_parsed)] = None
    """A JSON object of variables for the chat template. A request's own override them."""
    reasoning_format: ReasoningFormat = "auto"
    """With auto or deepseek, thinking goes to reasoning_content; with none it stays in content."""
    n_predict: Annotated[AnswerLimit, Also("-n --predict")] = -1
    """Tokens to generate for a request that sets no limit; below 0 is until the end."""
    temperature: Annotated[Temperature | None, Also("--temp")] = None
    """The default temperature. By default the GGUF's, or else 0.8."""
    top_k: int | None = None
    """The default top-k; 0 is off. By default the GGUF's, or else 40."""
    top_p: Share | None = None
    """The default top-p. By default the GGUF's, or else 0.95."""
    min_p: Share | None = None
    """The default min-p. By default the GGUF's, or else 0.05."""
    seed: Annotated[int, Also("-s")] = -1
    """The default seed; -1 is a random one for each request."""
    repeat_penalty: RepeatPenalty = 1.0
    """The default penalty on repeated tokens; 1 is off."""
    repeat_last_n: Limit = 64
    """How many of the latest tokens the penalties look at; -1 is all."""
    frequency_penalty: Penalty = 0.0
    """The default penalty for each earlier use of a token."""
    presence_penalty: Penalty = 0.0
    """The default penalty for any earlier use of a token."""
    max_body_bytes: Positive = 16 * 2**20
    """A larger request gets 413."""
    max_queue: Positive = 256
    """With this many requests waiting behind the running ones, the next gets 429."""
