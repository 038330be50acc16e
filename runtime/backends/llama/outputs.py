"""What leaves the device after a pass: each row's likeliest tokens, or all of its logits."""

import ctypes
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from spectune.runtime.draft import MAX_DRAFT_TOKENS
from spectune.runtime.model import Row
from spectune.runtime.sampling.logits import LogitRow, TopRow

ROWS_A_SLOT = 32
"""llama.cpp builds a sampler for each row that a slot may have, in every graph."""


class Span(NamedTuple):
    """The rows of logits that one feed has in a batch."""

    start: int
    """The index in the batch of the token that has the first."""
    rows: int
    sequences: list[int]
    """Its slot, and the ids of a tree's other branches."""


class Outputs:
    """Runs llama.cpp's top-k sampler on the backend. The draw itself stays with our sampler."""

    def __init__(self, vocabulary_size: int, row_size: int, top_k: int | None, slots: int) -> None:
        """Rows are cut to `row_size`. With no `top_k`, they all leave whole."""
        self._stride, self._row_size = vocabulary_size, row_size
        self._top_k = top_k if top_k and top_k < row_size else 0
        self._samplers = {slot: self._sampler() for slot in range(slots if self._top_k else 0)}
        self._configs = (llama_cpp.llama_sampler_seq_config * len(self._samplers))()
        for config, (slot, sampler) in zip(self._configs, self._samplers.items(), strict=True):
            config.seq_id, config.sampler = slot, ctypes.cast(sampler, ctypes.c_void_p)

    @property
    def is_on_device(self) -> bool:
        return bool(self._top_k)

    def configure(self, params: llama_cpp.llama_context_params) -> None:
        params.samplers, params.n_samplers = self._configs, len(self._configs)
        params.n_outputs_max_per_seq = ROWS_A_SLOT if self._top_k else 0

    def want_whole(self, handle: llama_cpp.llama_context_p, slot: int, is_whole: bool) -> None:
        """A change makes llama.cpp plan its memory again, so a slot stays as it is until asked."""
        if is_whole and slot in self._samplers:
            llama_cpp.llama_set_sampler(handle, slot, None)
            llama_cpp.llama_sampler_free(self._samplers.pop(slot))
        elif not is_whole and self._top_k and slot not in self._samplers:
            self._samplers[slot] = self._sampler()
            llama_cpp.llama_set_sampler(handle, slot, self._samplers[slot])

    def read(self, handle: llama_cpp.llama_context_p, spans: list[Span]) -> list[Row]:
        """The batch's rows, in its order.

        llama.cpp copies whole rows only for a micro-batch in which some sequence has no sampler,
        and it splits a recurrent model's batch into several. So each feed gets what is certain to
        be there: its sampler's pick, or whole rows if one of its sequences has none.
        """
        rows: list[Row] = []
        for is_sampled, alike in groupby(spans, self._is_sampled):
            first, *others = alike
            count = first.rows + sum([each.rows for each in others])
            sampled = self._sampled(handle, first.start, count) if is_sampled else None
            rows += sampled or self._whole(llama_cpp.llama_get_logits(handle), len(rows), count)
        return rows

    def _is_sampled(self, span: Span) -> bool:
        return all(sequence in self._samplers for sequence in span.sequences)

    def _sampled(self, handle: llama_cpp.llama_context_p, first: int, count: int) -> list[Row]:
        """Empty if llama.cpp has left the samplers out, as it does when devices split tensors."""
        if not (logits := llama_cpp.llama_get_sampled_logits_ith(handle, first)):
            return []
        if llama_cpp.llama_get_sampled_logits_count_ith(handle, first) != self._top_k:
            # This device has no top-k, so the sampler has passed everything on.
            return self._whole(logits, 0, count)
        ids = llama_cpp.llama_get_sampled_candidates_ith(handle, first)
        # Copies, which outlive the next launch.
        tokens = self._view(ids, count, "i4")[:, : self._top_k].copy()
        values = self._view(logits, count, "f4")[:, : self._top_k].copy()
        if self._row_size < self._stride:
            values[tokens >= self._row_size] = -1e30  # Finite, in case they all are.
            tokens[tokens >= self._row_size] = 0
        return list(map(TopRow, tokens, values))

    def close(self) -> None:
        """After the context has been freed."""
        while self._samplers:
            llama_cpp.llama_sampler_free(self._samplers.popitem()[1])

    def _whole(self, logits: Any, skipped: int, count: int) -> list[Row]:
        rows = self._view(logits, skipped + count, "f4")[skipped:, : self._row_size]
        return list(map(LogitRow, rows))

    def _view(self, pointer: Any, rows: int, kind: str) -> NDArray[Any]:
        return _rows_at(ctypes.addressof(pointer.contents), self._stride, kind)[:rows]

    def _sampler(self) -> Any:
        chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
        llama_cpp.llama_sampler_chain_add(chain, llama_cpp.llama_sampler_init_top_k(self._top_k))
        return chain


@lru_cache(maxsize=256)
def _rows_at(address: int, stride: int, kind: str) -> NDArray[Any]:
    """As many as a batch can have. Only those that it does have may be read."""
    memory = (ctypes.c_int32 * ((MAX_DRAFT_TOKENS + 1) * stride)).from_address(address)
    return np.frombuffer(memoryview(memory), kind).reshape(-1, stride)
