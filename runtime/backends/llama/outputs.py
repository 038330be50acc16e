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
    """The index in the batch of the token that has the first row."""
    rows: int
    sequences: list[int]
    """The feed's slot, and the ids of a tree's other branches."""


class Outputs:
    """Runs llama.cpp's top-k sampler on the backend. The draw itself stays with our sampler."""

    def __init__(self, vocabulary_size: int, row_size: int, top_k: int | None, slots: int) -> None:
        """Rows are cut to `row_size`. With no `top_k`, they all leave whole."""
        self._stride = vocabulary_size
        self._row_size = row_size
        self._top_k = top_k if top_k and top_k < row_size else 0
        sampled_slots = slots if self._top_k else 0
        self._samplers = {slot: self._sampler() for slot in range(sampled_slots)}
        self._configs = (llama_cpp.llama_sampler_seq_config * len(self._samplers))()
        for config, (slot, sampler) in zip(self._configs, self._samplers.items(), strict=True):
            config.seq_id = slot
            config.sampler = ctypes.cast(sampler, ctypes.c_void_p)

    @property
    def is_on_device(self) -> bool:
        return bool(self._top_k)

    def configure(self, params: llama_cpp.llama_context_params) -> None:
        params.samplers = self._configs
        params.n_samplers = len(self._configs)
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
        """Returns the batch's rows, in its order.

        llama.cpp copies whole rows only for a micro-batch in which some sequence has no sampler,
        and it splits a recurrent model's batch into several. So each feed gets what is certain to
        be there: its sampler's pick, or whole rows if one of its sequences has none.
        """
        rows: list[Row] = []
        for is_sampled, group in groupby(spans, self._is_sampled):
            first, *others = group
            count = first.rows + sum([span.rows for span in others])
            sampled = self._sampled(handle, first.start, count) if is_sampled else None
            if sampled:
                rows += sampled
            else:
                logits = llama_cpp.llama_get_logits(handle)
                rows += self._whole(logits, skipped=len(rows), count=count)
        return rows

    def _is_sampled(self, span: Span) -> bool:
        return all(sequence in self._samplers for sequence in span.sequences)

    def _sampled(self, handle: llama_cpp.llama_context_p, first: int, count: int) -> list[Row]:
        """Returns the rows that the device's samplers picked.

        There are none if llama.cpp has left the samplers out, as when devices split tensors.
        """
        logits = llama_cpp.llama_get_sampled_logits_ith(handle, first)
        if not logits:
            return []
        if llama_cpp.llama_get_sampled_logits_count_ith(handle, first) != self._top_k:
            # This device has no top-k, so the sampler has passed everything on.
            return self._whole(logits, skipped=0, count=count)
        ids = llama_cpp.llama_get_sampled_candidates_ith(handle, first)
        # Copies, which outlive the next launch.
        tokens = self._view(ids, count, "i4")[:, : self._top_k].copy()
        values = self._view(logits, count, "f4")[:, : self._top_k].copy()
        if self._row_size < self._stride:
            values[tokens >= self._row_size] = -1e30  # Finite, in case they all are.
            tokens[tokens >= self._row_size] = 0
        return list(map(TopRow, tokens, values))

    def close(self) -> None:
        """Frees the samplers. The context must have been freed first."""
        while self._samplers:
            _, sampler = self._samplers.popitem()
            llama_cpp.llama_sampler_free(sampler)

    def _whole(self, logits: Any, skipped: int, count: int) -> list[Row]:
        rows = self._view(logits, skipped + count, "f4")[skipped:, : self._row_size]
        return list(map(LogitRow, rows))

    def _view(self, pointer: Any, rows: int, dtype: str) -> NDArray[Any]:
        return _rows_at(ctypes.addressof(pointer.contents), self._stride, dtype)[:rows]

    def _sampler(self) -> Any:
        chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
        llama_cpp.llama_sampler_chain_add(chain, llama_cpp.llama_sampler_init_top_k(self._top_k))
        return chain


@lru_cache(maxsize=256)
def _rows_at(address: int, stride: int, dtype: str) -> NDArray[Any]:
    """Returns a view of as many rows as a batch can have. Only those it does have may be read."""
    array_type = ctypes.c_int32 * ((MAX_DRAFT_TOKENS + 1) * stride)
    memory = array_type.from_address(address)
    return np.frombuffer(memoryview(memory), dtype).reshape(-1, stride)
