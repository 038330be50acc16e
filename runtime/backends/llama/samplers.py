"""llama.cpp's own samplers, for settings beyond the usual five. The draw stays with ours."""

import ctypes
import secrets
import weakref
from dataclasses import replace
from functools import partial
from typing import Any

import llama_cpp as c
import numpy as np
from numpy.typing import NDArray

from spectune.runtime.backends.llama.model.vocabulary import LlamaVocabulary
from spectune.runtime.sampling_params import BANNED, Sampling

MAX_LOOK_BACK = 2**18
"""Tokens that the penalties and DRY look at. llama.cpp makes room for all of them at once."""

_Handle = Any
_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
_INFILL_CANDIDATES = 100
"""That sampler compares every pair."""
_MIROSTAT_TOKENS = 100


def with_chain(sampling: Sampling, vocabulary: LlamaVocabulary) -> Sampling:
    start = partial(_Chain, vocabulary) if sampling.needs_chain else None
    return replace(sampling, start_chain=start)


def with_ready_chain(sampling: Sampling, vocabulary: LlamaVocabulary) -> Sampling:
    """Makes one answer's chain now, to spare the engine's thread.

    DRY reads the whole vocabulary for each of its breakers, which can take seconds.
    """
    ready = [_Chain(vocabulary, sampling)]

    def start(sampling: Sampling) -> _Chain:
        return ready.pop() if ready else _Chain(vocabulary, sampling)

    return replace(sampling, start_chain=start)


class _Chain:
    def __init__(self, vocabulary: LlamaVocabulary, sampling: Sampling) -> None:
        self.handle = c.llama_sampler_chain_init(c.llama_sampler_chain_default_params())
        weakref.finalize(self, c.llama_sampler_free, self.handle)
        for stage in _stages(sampling, vocabulary):
            c.llama_sampler_chain_add(self.handle, stage)
        lengths = sampling.repeat_last_n, sampling.dry_penalty_last_n * sampling.uses_dry, 1
        self._look_back, self._accepted = max(map(_look_back, lengths)), 0

    def candidates(
        self, logits: NDArray[np.float32], history: list[int]
    ) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        for token in history[max(self._accepted, len(history) - self._look_back) :]:
            c.llama_sampler_accept(self.handle, token)
        self._accepted = len(history)
        # A banned token would count towards a mean, and llama.cpp aborts when it has none.
        (tokens,) = (logits > BANNED / 2).nonzero()
        tokens = tokens if len(tokens) else np.array([logits.argmax()])
        data = np.zeros(len(tokens), _CANDIDATE)
        data["id"], data["logit"] = tokens, logits[tokens]
        array = c.llama_token_data_array(data.ctypes.data_as(c.llama_token_data_p), len(data), -1)
        c.llama_sampler_apply(self.handle, array)
        skipped = (ctypes.addressof(array.data[0]) - data.ctypes.data) // data.itemsize
        left = data[skipped : skipped + array.size]
        left = left if array.selected < 0 else left[[array.selected]]
        return left["id"], left["logit"]


def _look_back(last_n: int) -> int:
    return MAX_LOOK_BACK if last_n < 0 else min(last_n, MAX_LOOK_BACK)


def _dry(sampling: Sampling, vocabulary: LlamaVocabulary) -> _Handle:
    texts = [each.encode(errors="replace") for each in sampling.dry_sequence_breakers]
    return c.llama_sampler_init_dry(
        vocabulary.handle,
        sampling.dry_multiplier,
        sampling.dry_base,
        sampling.dry_allowed_length,
        _look_back(sampling.dry_penalty_last_n),
        (ctypes.c_char_p * len(texts))(*texts),
        len(texts),
    )


def _stages(s: Sampling, vocabulary: LlamaVocabulary) -> list[_Handle]:
    # llama.cpp takes the largest seed to mean a random one.
    seed = (secrets.randbits(32) if s.seed is None else s.seed) % (2**32 - 1)
    size, mirostat = vocabulary.size, (seed, s.mirostat_tau, s.mirostat_eta)
    if s.mirostat == 1:
        last = c.llama_sampler_init_mirostat(size, *mirostat, _MIROSTAT_TOKENS)
        return [c.llama_sampler_init_temp(s.temperature), last]
    if s.mirostat == 2:
        last = c.llama_sampler_init_mirostat_v2(*mirostat)
        return [c.llama_sampler_init_temp(s.temperature), last]
    penalties = s.repeat_penalty, s.frequency_penalty, s.presence_penalty
    stages = []
    for name in s.samplers:
        match name:
            case "penalties":
                stage = c.llama_sampler_init_penalties(
                    size, _look_back(s.repeat_last_n), *penalties
                )
            case "dry" if s.uses_dry:
                stage = _dry(s, vocabulary)
            case "top_n_sigma":
                stage = c.llama_sampler_init_top_n_sigma(s.top_n_sigma)
            case "top_k":
                stage = c.llama_sampler_init_top_k(min(max(s.top_k, 0), size))
            case "typ_p":
                stage = c.llama_sampler_init_typical(s.typical_p, s.min_keep)
            case "top_p":
                stage = c.llama_sampler_init_top_p(s.top_p, s.min_keep)
            case "min_p":
                stage = c.llama_sampler_init_min_p(s.min_p, s.min_keep)
            case "xtc":
                stage = c.llama_sampler_init_xtc(
                    s.xtc_probability, s.xtc_threshold, s.min_keep, seed
                )
            case "temperature":
                stage = c.llama_sampler_init_temp_ext(
                    s.temperature, s.dynatemp_range, s.dynatemp_exponent
                )
            case "infill" if vocabulary.eos >= 0:
                stages.append(c.llama_sampler_init_top_k(_INFILL_CANDIDATES))
                stage = c.llama_sampler_init_infill(vocabulary.handle)
            case _:
                continue
        stages.append(stage)
    if "adaptive_p" in s.samplers:  # It draws, so it is last wherever it was named.
        stages.append(c.llama_sampler_init_adaptive_p(s.adaptive_target, s.adaptive_decay, seed))
    return stages
