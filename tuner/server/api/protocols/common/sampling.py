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
_MAX_PACKED_CHARACTERS = 2**16


def _unpacked(value: Any) -> Any:
    """Parses a list that comes as JSON in a string, as some front ends send it."""
    if isinstance(value, str) and len(value) <= _MAX_PACKED_CHARACTERS:
        return from_json(value or "[]")
    return value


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
        """Returns the daemon's default sampling, with this request's fields in their place."""
        vocabulary = composer.vocabulary
        defaults = composer.sampling
        logit_bias = self._merged_logit_bias(defaults, vocabulary)
        overrides = self.model_dump(include=_SAMPLING_FIELDS, exclude_none=True)
        if self.seed is not None:
            overrides["seed"] = None if self.seed in RANDOM_SEEDS else self.seed
        sampling = replace(defaults, logit_bias=logit_bias, **overrides)
        return with_chain(sampling, vocabulary)

    def _merged_logit_bias(
        self, defaults: Sampling, vocabulary: LlamaVocabulary
    ) -> dict[int, float]:
        biases = dict(defaults.logit_bias)
        if self.ignore_eos is False:  # This lifts the daemon's own ban on the end tokens.
            biases = {
                token: bias
                for token, bias in biases.items()
                if bias > BANNED or not vocabulary.is_end(token)
            }
        for key, bias in checked(self.logit_bias.items()):
            biases |= dict.fromkeys(_biased_tokens(key, vocabulary), bias)
        if self.ignore_eos:
            biases |= dict.fromkeys(vocabulary.end_tokens, BANNED)
        biases |= dict.fromkeys(vocabulary.suppressed_tokens, BANNED)
        return biases


def _biased_tokens(key: str, vocabulary: LlamaVocabulary) -> list[int]:
    """Returns the tokens that a key of `logit_bias` means: one id, or all the tokens of a text.

    Clients send ids from another model's vocabulary. Those that this one lacks are skipped.
    """
    try:
        token = int(key)
    except ValueError:
        return vocabulary.tokenize(key, add_special=False, limit=vocabulary.size)
    return [token] if 0 <= token < vocabulary.size else []
