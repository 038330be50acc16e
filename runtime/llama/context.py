"""A loaded model's cache and batch: the real thing behind `model.Context`."""

import ctypes
from typing import Literal

import llama_cpp
import numpy as np

from spectune.runtime.engine import MAX_DRAFT_TOKENS
from spectune.runtime.errors import DecodeError, SpectuneError
from spectune.runtime.llama import library
from spectune.runtime.llama.branches import Branches
from spectune.runtime.llama.weights import Weights
from spectune.runtime.logits import LogitRow
from spectune.runtime.model import Feed, Row

FlashAttention = Literal["on", "off", "auto"]
_FLASH_ATTENTION = {"auto": -1, "off": 0, "on": 1}


class LlamaContext:
    def __init__(
        self,
        weights: Weights,
        *,
        size: int,
        threads: int,
        flash_attention: FlashAttention = "auto",
        batch_size: int = 512,
        slots: int = 1,
        shared_tokens: int | None = None,
        trees: bool = False,
    ) -> None:
        """`shared_tokens` is the size of the target's vocabulary, when this model drafts for it."""
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = size
        params.n_batch = params.n_ubatch = batch_size
        params.n_outputs_max = min(MAX_DRAFT_TOKENS + 1, batch_size)
        # llama.cpp sets a row of logits aside for each sequence id, so the rows limit the ids.
        params.n_seq_max = params.n_outputs_max if trees and not _is_recurrent(weights) else slots
        params.n_outputs_max_per_seq = 0
        params.n_threads = params.n_threads_batch = threads
        params.flash_attn_type = _FLASH_ATTENTION[flash_attention]
        params.kv_unified = params.swa_full = params.no_perf = True
        library.take_error()
        handle = llama_cpp.llama_init_from_model(weights.handle, params)
        if not handle:
            raise SpectuneError(
                f"Could not make a context of {size} tokens for {weights.path}: "
                f"{library.take_error()}. Try a smaller -c or -cd, or fewer GPU layers."
            )
        self.weights = weights
        self.size: int = min(size, llama_cpp.llama_n_ctx(handle))
        self.batch_size: int = llama_cpp.llama_n_batch(handle)
        self.branches: int = params.n_seq_max - slots
        self.cached: list[list[int]] = [[] for _ in range(slots)]
        self._handle = handle
        self._memory = llama_cpp.llama_get_memory(handle)
        self._batch = llama_cpp.llama_batch_init(self.batch_size, 0, 1 + self.branches)
        self._branches = Branches(self._memory, range(slots, slots + self.branches))
        self._row_size = min(weights.vocabulary.size, shared_tokens or weights.vocabulary.size)
        self.can_roll_back = self._probe_rollback()

    def keep(self, slot: int, count: int) -> None:
        if count >= len(self.cached[slot]):
            return
        if not llama_cpp.llama_memory_seq_rm(self._memory, slot, count, -1):
            count = 0
            llama_cpp.llama_memory_seq_rm(self._memory, slot, -1, -1)
        del self.cached[slot][count:]

    def follow(self, slot: int, node: int) -> None:
        start, tokens = self._branches.follow(slot, node)
        self.cached[slot][start:] = tokens

    def copy(self, source: int, slot: int) -> None:
        self.keep(slot, 0)
        llama_cpp.llama_memory_seq_cp(self._memory, source, slot, -1, -1)
        self.cached[slot] += self.cached[source]

    def state_bytes(self, slot: int) -> int:
        return int(llama_cpp.llama_state_seq_get_size(self._handle, slot))

    def save(self, slot: int) -> bytearray:
        state = bytearray(self.state_bytes(slot))
        llama_cpp.llama_state_seq_get_data(self._handle, _pointer(state), len(state), slot)
        return state

    def load(self, slot: int, tokens: list[int], state: bytearray) -> None:
        self.keep(slot, 0)
        if llama_cpp.llama_state_seq_set_data(self._handle, _pointer(state), len(state), slot):
            self.cached[slot] += tokens
        else:
            llama_cpp.llama_memory_seq_rm(self._memory, slot, -1, -1)

    def decode(self, feeds: list[Feed]) -> list[list[Row]]:
        self._branches.release()
        wanted = self._fill_batch(feeds)
        status = llama_cpp.llama_decode(self._handle, self._batch)
        if status:
            # Part of a failed batch may have been cached, so nothing in these slots is trusted.
            self._branches.release()
            for feed in feeds:
                llama_cpp.llama_memory_seq_rm(self._memory, feed.slot, -1, -1)
                self.cached[feed.slot].clear()
            raise DecodeError(f"llama_decode returned {status}: {library.take_error()}")
        llama_cpp.llama_synchronize(self._handle)
        for feed in feeds:
            self.cached[feed.slot] += feed.tokens  # For a tree, `follow` puts this right.
        return [[self._row(index) for index in indices] for indices in wanted]

    def set_threads(self, threads: int) -> None:
        llama_cpp.llama_set_n_threads(self._handle, threads, threads)

    def close(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._handle)

    def _fill_batch(self, feeds: list[Feed]) -> list[range]:
        """Returns the batch indices whose logits each feed wants."""
        batch, known, index, wanted = self._batch, self.weights.vocabulary.size, 0, []
        width = sum(len(feed.tokens) for feed in feeds)
        if width > self.batch_size:  # llama.cpp would abort the process.
            raise DecodeError(f"A batch of {width} tokens is over the limit of {self.batch_size}.")
        for feed in feeds:
            end = index + len(feed.tokens)
            wanted.append(range(end - feed.rows, end))
            places = self._branches.place(feed, len(self.cached[feed.slot]))
            for token, (position, sequences) in zip(feed.tokens, places, strict=True):
                # Only a draft model meets an unknown id: one of the target's padding tokens.
                batch.token[index] = token if token < known else 0
                batch.pos[index] = position
                batch.n_seq_id[index] = len(sequences)
                ids = batch.seq_id[index]
                for at, sequence in enumerate(sequences):
                    ids[at] = sequence
                batch.logits[index] = index >= end - feed.rows
                index += 1
        batch.n_tokens = width
        return wanted

    def _row(self, index: int) -> LogitRow:
        # A view, not a copy: the buffer is reused by the next decode.
        logits = llama_cpp.llama_get_logits_ith(self._handle, index)
        memory = (ctypes.c_float * self._row_size).from_address(ctypes.addressof(logits.contents))
        return LogitRow(np.frombuffer(memoryview(memory), np.float32))

    def _probe_rollback(self) -> bool:
        """Recurrent and hybrid models cannot. This first pass also brings the weights into RAM."""
        self.decode([Feed(0, [0, 0], 1)])
        self.keep(0, 1)
        can_roll_back = bool(self.cached[0])
        self.keep(0, 0)
        return can_roll_back


def _is_recurrent(weights: Weights) -> bool:
    model = weights.handle
    return bool(llama_cpp.llama_model_is_recurrent(model) or llama_cpp.llama_model_is_hybrid(model))


def _pointer(state: bytearray) -> "ctypes.Array[ctypes.c_uint8]":
    """An array type of the state's own length would be cached by ctypes for ever."""
    return (ctypes.c_uint8 * 1).from_buffer(state)
