"""The fields that say how a request's tokens are drawn."""
# ruff: noqa: RUF012  (pydantic copies defaults)

from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator
from pydantic_core import from_json

from spectune.runtime.backends.llama.model.vocabulary import LlamaVocabulary
from spectune.runtime.backends.llama.samplers import with_chain
from spectune.runtime.sampling_params import BANNED, GREEDY, RANDOM_SEEDS, Sampling
from spectune.runtime.sandbox.cancellation import checked
from spectune.tuner.chat.composer import Composer
from spectune.tuner.config import sampling as kinds
from spectune.tuner.config.fields import Share
from spectune.tuner.server.api.protocols.common.shapes import Biases, Shape

_SAMPLING_FIELDS = set(GREEDY.settings()) - {"logit_bias", "seed"}
_LONGEST_PACKED = 2**16


def _unpacked(value: Any) -> Any:
    """Some front ends send the list as JSON in a string."""
    is_packed = isinstance(value, str) and len(value) <= _LONGEST_PACKED
    return from_json(value or "[]") if is_packed else value


class SamplingFields(Shape):
    ignore_eos: bool | None = None
    seed: int | None = None
    temperature: kinds.Temperature | None = None
    top_k: int | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    repeat_penalty: kinds.RepeatPenalty | None = None
    repeat_last_n: kinds.Limit | None = None
    frequency_penalty: kinds.Penalty | None = None
    presence_penalty: kinds.Penalty | None = None
    logit_bias: Biases = {}
    samplers: kinds.Stages | None = None
    min_keep: kinds.Few | None = None
    typical_p: kinds.Strength | None = None
    top_n_sigma: kinds.Penalty | None = None
    xtc_probability: Share | None = None
    xtc_threshold: Share | None = None
    dry_multiplier: kinds.Strength | None = None
    dry_base: kinds.Strength | None = None
    dry_allowed_length: kinds.Few | None = None
    dry_penalty_last_n: kinds.Limit | None = None
    dry_sequence_breakers: Annotated[kinds.Breakers | None, BeforeValidator(_unpacked)] = None
    dynatemp_range: kinds.Temperature | None = None
    dynatemp_exponent: kinds.Strength | None = None
    mirostat: kinds.Mirostat | None = None
    mirostat_tau: kinds.Strength | None = None
    mirostat_eta: kinds.Strength | None = None
    adaptive_target: kinds.Penalty | None = None
    adaptive_decay: Share | None = None

    def sampling(self, composer: Composer) -> Sampling:
        vocabulary, defaults = composer.vocabulary, composer.sampling
        bias = dict(defaults.logit_bias)
        if self.ignore_eos is False:
            bias = {t: by for t, by in bias.items() if by > BANNED or not vocabulary.is_end(t)}
        for key, value in checked(self.logit_bias.items()):
            bias |= dict.fromkeys(_biased_tokens(key, vocabulary), value)
        if self.ignore_eos:
            bias |= dict.fromkeys(vocabulary.end_tokens, BANNED)
        bias |= dict.fromkeys(vocabulary.suppressed_tokens, BANNED)
        chosen = self.model_dump(include=_SAMPLING_FIELDS, exclude_none=True)
        if self.seed is not None:
            chosen["seed"] = None if self.seed in RANDOM_SEEDS else self.seed
        return with_chain(replace(defaults, logit_bias=bias, **chosen), vocabulary)


def _biased_tokens(key: str, vocabulary: LlamaVocabulary) -> list[int]:
    """A key is a token's id, or else text, all of whose tokens are meant.

    Clients send ids from another model's vocabulary. Those that this one lacks are skipped.
    """
    try:
        token = int(key)
    except ValueError:
        return vocabulary.tokenize(key, add_special=False, limit=vocabulary.size)
    return [token] if 0 <= token < vocabulary.size else []
