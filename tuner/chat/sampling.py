"""Default sampling: llama-server's, under what the GGUF recommends, under the settings."""

from typing import Any

import structlog
from pydantic import ValidationError

from spectune.runtime.backends.llama.model.weights import Weights
from spectune.runtime.errors import ConfigError, RequestError
from spectune.runtime.sampling_params import BANNED, GREEDY, RANDOM_SEEDS, Sampling
from spectune.tuner.config.sampling import SamplingConfig

_SAME_KEYS = "top_k top_p min_p xtc_probability xtc_threshold mirostat mirostat_tau mirostat_eta"
_KEYS = {name: name for name in _SAME_KEYS.split()} | {
    "temperature": "temp",
    "samplers": "sequence",
    "repeat_last_n": "penalty_last_n",
    "repeat_penalty": "penalty_repeat",
}
"""Each setting's key in a GGUF, under `general.sampling`."""

_log = structlog.get_logger()


def default_sampling(config: SamplingConfig, weights: Weights) -> Sampling:
    chosen = _recommended(weights)
    chosen |= config.model_dump(include=set(GREEDY.settings()), exclude_none=True)
    chosen["seed"] = None if config.seed in RANDOM_SEEDS else config.seed
    if config.dry_sequence_breaker is not None:
        escaped = config.dry_sequence_breaker
        chosen["dry_sequence_breakers"] = tuple(breaker.replace("\\n", "\n") for breaker in escaped)
    vocabulary = weights.vocabulary
    requested_biases = config.logit_bias or {}
    try:
        biases = {vocabulary.check(token): bias for token, bias in requested_biases.items()}
    except RequestError as error:
        raise ConfigError(f"Bad setting --logit-bias: {error}") from None
    bans = dict.fromkeys(vocabulary.end_tokens if config.ignore_eos else (), BANNED)
    chosen["logit_bias"] = biases | bans
    return Sampling(**chosen)


def _recommended(weights: Weights) -> dict[str, Any]:
    chosen = {}
    for name, key in _KEYS.items():
        if value := weights.metadata(f"general.sampling.{key}"):
            try:
                chosen[name] = getattr(SamplingConfig.model_validate({name: value}), name)
            except ValidationError:
                _log.warning("ignoring what the GGUF recommends", setting=name, value=value)
    return chosen
