"""A head's cache and batch, whose entries may carry a vector beside a token or instead of one."""

import ctypes
from typing import NamedTuple

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from spectune.runtime.backends.llama import library, native
from spectune.runtime.backends.llama.context import LlamaContext
from spectune.runtime.backends.llama.hidden import read_rows
from spectune.runtime.backends.llama.model.weights import Weights
from spectune.runtime.backends.llama.opening import open_handle
from spectune.runtime.backends.llama.outputs import Outputs, Span
from spectune.runtime.backends.llama.threads import ThreadPools
from spectune.runtime.draft import MAX_DRAFT_TOKENS
from spectune.runtime.errors import DecodeError
from spectune.runtime.model import Row, State
from spectune.runtime.sampling.logits import CONFIDENCE_TOKENS


class Input(NamedTuple):
    """One entry of a head's batch. It is made for each token, so without the cost of keywords."""

    slot: int
    position: int
    token: int | None = None
    embedding: State | None = None
    state: State | None = None
    """llama.cpp has those two places for a vector, and each kind of head reads its own."""
    wants_row: bool = False


class HeadContext:
    def __init__(
        self,
        target: LlamaContext,
        weights: Weights,
        *,
        threads: int | None = None,
        is_mtp: bool = False,
        picks_on_device: bool = True,
    ) -> None:
        params = llama_cpp.llama_context_params.from_buffer_copy(target.params)
        if is_mtp:
            params.ctx_type = llama_cpp.LLAMA_CONTEXT_TYPE_MTP
        params.ctx_other = target.handle
        params.n_ctx += 2 * (MAX_DRAFT_TOKENS + 1)  # Draft tokens that are not yet cut.
        params.n_rs_seq = 0
        params.n_seq_max = len(target.cached)  # Each id would take a sliding window's room.
        params.n_threads = threads or params.n_threads
        params.n_threads_batch = params.n_threads
        is_on_device = picks_on_device and target.outputs.is_on_device
        self._outputs = Outputs(
            vocabulary_size=weights.vocabulary.size,
            row_size=min(weights.vocabulary.size, target.weights.vocabulary.size),
            top_k=CONFIDENCE_TOKENS if is_on_device else None,
            slots=len(target.cached),
        )
        self._outputs.configure(params)
        self.handle = open_handle(weights, params)
        self._pools = ThreadPools(self.handle)
        self._pools.use(params.n_threads, params.n_threads_batch)
        self.params = params
        self.width: int = llama_cpp.llama_model_n_embd_out(weights.handle)
        self._weights = weights
        # It may borrow the target's matrices, which only the kernels that packed them can read.
        self._instructions = target.weights.instructions or weights.instructions
        self._memory = llama_cpp.llama_get_memory(self.handle)
        self._batch = llama_cpp.llama_batch_ext_init(self.handle)
        self.close = weights.closer(self._free)

    def cut(self, slot: int, position: int) -> None:
        """Forgets the slot's cache from `position` on. An empty slot may go on at any position."""
        if not llama_cpp.llama_memory_seq_rm(self._memory, slot, position, -1):
            llama_cpp.llama_memory_seq_rm(self._memory, slot, -1, -1)

    def decode(self, inputs: list[Input]) -> list[Row]:
        """Runs a pass, and returns the rows that are wanted, which must be the last ones."""
        self._process(llama_cpp.LLAMA_PROCESS_TYPE_DECODE, inputs)
        spans = [Span(index, 1, [item.slot]) for index, item in enumerate(inputs) if item.wants_row]
        return self._outputs.read(self.handle, spans)

    def encode(self, states: list[State]) -> NDArray[np.float32]:
        """Runs states through the head's encoder, which reads neither the cache nor positions."""
        first_position = llama_cpp.llama_memory_seq_pos_max(self._memory, 0) + 1
        inputs = [
            Input(0, position, None, state, None, True)
            for position, state in enumerate(states, first_position)
        ]
        self._process(llama_cpp.LLAMA_PROCESS_TYPE_ENCODE, inputs)
        return self.states(len(states))

    def states(self, count: int) -> NDArray[np.float32]:
        """Returns the head's own hidden states, after a pass of `count` inputs."""
        return read_rows(llama_cpp.llama_get_embeddings_nextn(self.handle), count, self.width)

    def _process(self, kind: int, inputs: list[Input]) -> None:
        batch = self._batch
        vocabulary_size = self._weights.vocabulary.size
        llama_cpp.llama_batch_ext_clear(batch)
        for slot, position, token, embedding, state, wants_row in inputs:
            if token is None:
                index = llama_cpp.llama_batch_ext_add(batch, slot)
            else:  # An unknown id is one of the target's padding tokens.
                known_token = token if token < vocabulary_size else 0
                index = llama_cpp.llama_batch_ext_add_token(batch, slot, known_token)
            if embedding is not None:
                llama_cpp.llama_batch_ext_set_embd_token(batch, index, _vector(embedding))
            if state is not None:
                llama_cpp.llama_batch_ext_set_embd_state(batch, index, _vector(state))
            # A model with several axes of position takes text as the same on the first three.
            axes = (ctypes.c_int32 * 4)(position, position, position, 0)
            llama_cpp.llama_batch_ext_set_pos(batch, index, axes)
            llama_cpp.llama_batch_ext_set_output_logits(batch, index, wants_row)
        native.select(self._instructions)
        status = llama_cpp.llama_process(self.handle, kind, batch)
        if status:
            for slot in {item.slot for item in inputs}:
                self.cut(slot, 0)
            raise DecodeError(f"A head's pass returned {status}: {library.take_error()}")
        llama_cpp.llama_synchronize(self.handle)

    def _free(self) -> None:
        llama_cpp.llama_batch_ext_free(self._batch)
        llama_cpp.llama_free(self.handle)
        self._pools.close()
        self._outputs.close()


def _vector(values: State) -> llama_cpp.llama_embd:
    first = ctypes.cast(values.ctypes.data, ctypes.POINTER(ctypes.c_float))
    return llama_cpp.llama_embd(first, 1, len(values))
