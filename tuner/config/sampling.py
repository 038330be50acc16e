"""How tokens are drawn for a request that does not say."""

from typing import Annotated

from pydantic import Field

from spectune.tuner.config.fields import Also, Section, Share

Limit = Annotated[int, Field(ge=-1)]
Temperature = Annotated[float, Field(ge=0, le=1000)]
Penalty = Annotated[float, Field(ge=-100, le=100)]
RepeatPenalty = Annotated[float, Field(ge=0.001, le=1000)]


class SamplingConfig(Section):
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
