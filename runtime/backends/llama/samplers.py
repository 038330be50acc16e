"""llama.cpp's own samplers, for settings beyond the usual five. The draw stays with ours."""

import ctypes
import secrets
import weakref
from dataclasses import replace
from functools import partial
from itertools import filterfalse
from typing import Any

import llama_cpp as c
import numpy as np
from numpy.typing import NDArray

from spectune.runtime.backends.llama.model.vocabulary import LlamaVocabulary
from spectune.runtime.images import is_cell
from spectune.runtime.sampling_params import BANNED, Sampling

MAX_LOOK_BACK = 2**18
"""Tokens that the penalties and DRY look at. llama.cpp makes room for all of them at once."""

_Handle = Any
_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
_INFILL_CANDIDATES = 100
"""The infill sampler compares every pair of candidates, so it is given only this many."""
_MIROSTAT_TOKENS = 100


def with_chain(sampling: Sampling, vocabulary: LlamaVocabulary) -> Sampling:
    start = partial(_LlamaSamplerChain, vocabulary) if sampling.needs_chain else None
    return replace(sampling, start_chain=start)


def with_ready_chain(sampling: Sampling, vocabulary: LlamaVocabulary) -> Sampling:
    """Makes one answer's chain now, to spare the engine's thread.

    DRY reads the whole vocabulary for each of its breakers, which can take seconds.
    """
    ready = [_LlamaSamplerChain(vocabulary, sampling)]

    def start(sampling: Sampling) -> _LlamaSamplerChain:
        return ready.pop() if ready else _LlamaSamplerChain(vocabulary, sampling)

    return replace(sampling, start_chain=start)


class _LlamaSamplerChain:
    def __init__(self, vocabulary: LlamaVocabulary, sampling: Sampling) -> None:
        self.handle = c.llama_sampler_chain_init(c.llama_sampler_chain_default_params())
        weakref.finalize(self, c.llama_sampler_free, self.handle)
        for stage in _stages(sampling, vocabulary):
            c.llama_sampler_chain_add(self.handle, stage)
        dry_last_n = sampling.dry_penalty_last_n if sampling.uses_dry else 0
        self._look_back = max(_look_back(sampling.repeat_last_n), _look_back(dry_last_n), 1)
        self._accepted = 0

    def candidates(
        self, logits: NDArray[np.float32], history: list[int]
    ) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        start = max(self._accepted, len(history) - self._look_back)
        for token in filterfalse(is_cell, history[start:]):
            c.llama_sampler_accept(self.handle, token)
        self._accepted = len(history)
        # A banned token would count towards a mean, and llama.cpp aborts when it has none.
        (tokens,) = (logits > BANNED / 2).nonzero()
        if not len(tokens):
            tokens = np.array([logits.argmax()])
        data = np.zeros(len(tokens), _CANDIDATE)
        data["id"] = tokens
        data["logit"] = logits[tokens]
        pointer = data.ctypes.data_as(c.llama_token_data_p)
        array = c.llama_token_data_array(pointer, len(data), -1)
        c.llama_sampler_apply(self.handle, array)
        skipped = (ctypes.addressof(array.data[0]) - data.ctypes.data) // data.itemsize
        remaining = data[skipped : skipped + array.size]
        if array.selected >= 0:
            remaining = remaining[[array.selected]]
        return remaining["id"], remaining["logit"]


def _look_back(last_n: int) -> int:
    return MAX_LOOK_BACK if last_n < 0 else min(last_n, MAX_LOOK_BACK)


def _dry(sampling: Sampling, vocabulary: LlamaVocabulary) -> _Handle:
    texts = [breaker.encode(errors="replace") for breaker in sampling.dry_sequence_breakers]
    return c.llama_sampler_init_dry(
        vocabulary.handle,
        sampling.dry_multiplier,
        sampling.dry_base,
        sampling.dry_allowed_length,
        _look_back(sampling.dry_penalty_last_n),
        (ctypes.c_char_p * len(texts))(*texts),
        len(texts),
    )


def _stages(sampling: Sampling, vocabulary: LlamaVocabulary) -> list[_Handle]:
    seed = secrets.randbits(32) if sampling.seed is None else sampling.seed
    seed %= 2**32 - 1  # llama.cpp takes the largest seed to mean a random one.
    if sampling.mirostat in (1, 2):
        mirostat = _mirostat(sampling, vocabulary, seed)
        return [c.llama_sampler_init_temp(sampling.temperature), mirostat]
    stages = _named_stages(sampling, vocabulary, seed)
    if "adaptive_p" in sampling.samplers:  # It draws, so it is last wherever it was named.
        stages.append(
            c.llama_sampler_init_adaptive_p(sampling.adaptive_target, sampling.adaptive_decay, seed)
        )
    return stages


def _mirostat(sampling: Sampling, vocabulary: LlamaVocabulary, seed: int) -> _Handle:
    tau = sampling.mirostat_tau
    eta = sampling.mirostat_eta
    if sampling.mirostat == 1:
        return c.llama_sampler_init_mirostat(vocabulary.size, seed, tau, eta, _MIROSTAT_TOKENS)
    return c.llama_sampler_init_mirostat_v2(seed, tau, eta)


def _named_stages(sampling: Sampling, vocabulary: LlamaVocabulary, seed: int) -> list[_Handle]:
    """Returns the samplers that the request names, in its order, without adaptive-p."""
    stages = []
    for name in sampling.samplers:
        match name:
            case "penalties":
                stage = c.llama_sampler_init_penalties(
                    vocabulary.size,
                    _look_back(sampling.repeat_last_n),
                    sampling.repeat_penalty,
                    sampling.frequency_penalty,
                    sampling.presence_penalty,
                )
            case "dry" if sampling.uses_dry:
                stage = _dry(sampling, vocabulary)
            case "top_n_sigma":
                stage = c.llama_sampler_init_top_n_sigma(sampling.top_n_sigma)
            case "top_k":
                stage = c.llama_sampler_init_top_k(min(max(sampling.top_k, 0), vocabulary.size))
            case "typ_p":
                stage = c.llama_sampler_init_typical(sampling.typical_p, sampling.min_keep)
            case "top_p":
                stage = c.llama_sampler_init_top_p(sampling.top_p, sampling.min_keep)
            case "min_p":
                stage = c.llama_sampler_init_min_p(sampling.min_p, sampling.min_keep)
            case "xtc":
                stage = c.llama_sampler_init_xtc(
                    sampling.xtc_probability, sampling.xtc_threshold, sampling.min_keep, seed
                )
            case "temperature":
                stage = c.llama_sampler_init_temp_ext(
                    sampling.temperature, sampling.dynatemp_range, sampling.dynatemp_exponent
                )
            case "infill" if vocabulary.eos >= 0:
                stages.append(c.llama_sampler_init_top_k(_INFILL_CANDIDATES))
                stage = c.llama_sampler_init_infill(vocabulary.handle)
            case _:
                continue
        stages.append(stage)
    return stages
