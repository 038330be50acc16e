"""How tokens are drawn for a request that does not say."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from spectune.runtime.sampling_params import BANNED, STAGES
from spectune.tuner.config.fields import Also, Repeated, Section, Share

_LONGEST_ORDER = 512
_NICKNAMES = {name.replace("_", ""): name for name in STAGES.values()}
_NICKNAMES |= {"nucleus": "top_p", "temp": "temperature", "typ": "typ_p", "typicalp": "typ_p"}


def _stages(value: Any) -> Any:
    """Reads an order of samplers, given as names or as a letter for each.

    Unknown names are dropped, because front ends name samplers that llama.cpp no longer has.
    """
    if isinstance(value, str | list) and len(value) > _LONGEST_ORDER:
        raise ValueError("that is too long for an order of samplers")
    if isinstance(value, str):
        value = _split_order(value)
    if not isinstance(value, list | tuple) or not all(isinstance(name, str) for name in value):
        return value
    names = (re.sub(r"[-_\s]", "", name[:_LONGEST_ORDER].lower()) for name in value)
    stages = [_NICKNAMES[name] for name in names if name in _NICKNAMES]
    if stages.count("dry") > 1:  # Each would read the whole vocabulary.
        raise ValueError("name dry at most once")
    return stages


def _split_order(text: str) -> list[str]:
    is_letters = text.isalpha() and set(text) <= {*STAGES, "f"} and text not in _NICKNAMES
    if is_letters:
        return [STAGES.get(letter, "") for letter in text]
    return re.split("[;,]", text)


def _breakers(value: Any) -> Any:
    if isinstance(value, str):
        value = [value]
    return [] if value in (["none"], ("none",)) else value


def _biases(value: Any) -> Any:
    if not isinstance(value, str | list | tuple):
        return value
    text = value if isinstance(value, str) else ",".join(map(str, value))
    pairs = [re.fullmatch(r"\s*(\d+)([-+].+)", word) for word in text.split(",")]
    if not all(pairs):
        raise ValueError("write a token's id, a sign and a number, as in 15043+1")
    return {pair[1]: max(float(pair[2]), BANNED) for pair in pairs if pair}


Limit = Annotated[int, Field(ge=-1)]
Few = Annotated[int, Field(ge=0, lt=2**31)]
Temperature = Annotated[float, Field(ge=0, le=1000)]
Penalty = Annotated[float, Field(ge=-100, le=100)]
RepeatPenalty = Annotated[float, Field(ge=0.001, le=1000)]
Strength = Annotated[float, Field(ge=0, le=100)]
Mirostat = Annotated[int, Field(ge=0, le=2)]
Stages = Annotated[tuple[str, ...], Field(max_length=32), BeforeValidator(_stages)]
Breaker = Annotated[str, Field(max_length=1024)]
Breakers = Annotated[tuple[Breaker, ...], Field(max_length=64, fail_fast=True)]
Bias = Annotated[float, Field(ge=BANNED, le=-BANNED)]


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
    repeat_penalty: RepeatPenalty | None = None
    """The default penalty on repeated tokens. By default the GGUF's, or else 1, which is off."""
    repeat_last_n: Limit | None = None
    """How many of the latest tokens the penalties look at; -1 is all. By default the GGUF's, or
    else 64."""
    frequency_penalty: Penalty = 0.0
    """The default penalty for each earlier use of a token."""
    presence_penalty: Penalty = 0.0
    """The default penalty for any earlier use of a token."""
    samplers: Annotated[Stages | None, Also("--sampler-seq --sampling-seq")] = None
    """The samplers in their order, as names between semicolons or a letter for each. By default
    the GGUF's, or else edskypmxt."""
    typical_p: Annotated[Share, Also("--typical")] = 1.0
    """The default typical-p; 1 is off."""
    top_n_sigma: Annotated[Penalty, Also("--top-nsigma")] = -1.0
    """Keeps the logits within this many standard deviations of the largest; -1 is off."""
    xtc_probability: Share | None = None
    """How often XTC removes the likeliest tokens. By default the GGUF's, or else 0."""
    xtc_threshold: Share | None = None
    """The probability from which XTC removes a token. By default the GGUF's, or else 0.1."""
    dry_multiplier: Strength = 0.0
    """DRY's penalty on a token that would extend a repeat; 0 is off."""
    dry_base: Strength = 1.75
    """What each further token of a repeat multiplies DRY's penalty by."""
    dry_allowed_length: Few = 2
    """The longest repeat that DRY allows."""
    dry_penalty_last_n: Limit = 64
    """How many of the latest tokens DRY looks at; -1 is all."""
    dry_sequence_breaker: Annotated[Breakers | None, BeforeValidator(_breakers), Repeated] = None
    """Text that ends a repeat, or none. Give it once for each. By default a newline, a colon, a
    double quote and a star."""
    dynatemp_range: Temperature = 0.0
    """How far the temperature follows the entropy, up and down; 0 is off."""
    dynatemp_exponent: Annotated[Strength, Also("--dynatemp-exp")] = 1.0
    """The power of the entropy that it follows."""
    mirostat: Mirostat | None = None
    """1 or 2 replaces all samplers but the temperature. By default the GGUF's, or else 0."""
    mirostat_tau: Annotated[Strength | None, Also("--mirostat-ent")] = None
    """The surprise that Mirostat aims at. By default the GGUF's, or else 5."""
    mirostat_eta: Annotated[Strength | None, Also("--mirostat-lr")] = None
    """Mirostat's learning rate. By default the GGUF's, or else 0.1."""
    adaptive_target: Penalty = -1.0
    """The probability that adaptive_p aims at, where --samplers names it; below 0 is off."""
    adaptive_decay: Share = 0.9
    """How long adaptive_p remembers."""
    logit_bias: Annotated[
        dict[int, Bias] | None, BeforeValidator(_biases), Repeated, Also("-l")
    ] = None
    """A token's id, a sign and what to add to its logit, as in 15043+1. Give it once for each."""
    ignore_eos: bool = False
    """Bans the end tokens for a request that does not say."""
