"""A model's multi-token-prediction head, with a cache of its own."""

import ctypes
from itertools import islice
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

from spectune.runtime.draft import MAX_DRAFT_TOKENS
from spectune.runtime.errors import DecodeError
from spectune.runtime.llama import library, native, tensors
from spectune.runtime.llama.context import LlamaContext, open_handle
from spectune.runtime.llama.hidden import read_state
from spectune.runtime.llama.outputs import Outputs
from spectune.runtime.logits import CONFIDENCE_TOKENS
from spectune.runtime.model import HeadFeed, HeadOutput
from spectune.runtime.shape import ShapeHistory

_ARCHITECTURES = frozenset(
    """bailingmoe3 cohere2moe deepseek2 deepseek32 deepseek4 deepseek41 glm-dsa glm4moe glm5-next
    hy_v3 mellum mimo2 nemotron_h_moe qwen35 qwen35moe qwen3next qwen4exp step35 xing4_0""".split()  # noqa: SIM905
)
"""Those whose head this llama.cpp has a graph for. It would run any other's whole trunk."""


def has_head(path: Path) -> bool:
    """Some files list a head whose weights were left out."""
    return tensors.architecture(path) in _ARCHITECTURES and any(
        name.endswith(".nextn.eh_proj.weight") for name in tensors.tensor_bytes(path)
    )


class Head:
    """At each position it reads a token beside the hidden state of the position before."""

    def __init__(self, target: LlamaContext) -> None:
        self.target = target
        self.target_states = target.hidden.slots if target.hidden else []
        params = llama_cpp.llama_context_params.from_buffer_copy(target.params)
        params.ctx_type = llama_cpp.LLAMA_CONTEXT_TYPE_MTP
        params.n_ctx += MAX_DRAFT_TOKENS + 1  # Draft tokens that are rejected but not yet cut.
        params.n_rs_seq = 0
        known, top_k = target.weights.vocabulary.size, CONFIDENCE_TOKENS
        self._outputs = Outputs(
            known, known, top_k if target.outputs.is_on_device else None, len(target.cached)
        )
        self._outputs.configure(params)
        self.shapes = ShapeHistory()
        self.width: int = llama_cpp.llama_model_n_embd_out(target.weights.handle)
        self._handle = open_handle(target.weights, params)
        self._memory = llama_cpp.llama_get_memory(self._handle)
        self._batch = llama_cpp.llama_batch_init(target.batch_size, 0, 1)
        self.close = target.weights.closer(self._free)
        llama_cpp.llama_set_embeddings_nextn(self._handle, True, True)

    def cut(self, slot: int, position: int) -> None:
        """Forgets from there on. An empty slot may go on at any position."""
        if not llama_cpp.llama_memory_seq_rm(self._memory, slot, position, -1):
            llama_cpp.llama_memory_seq_rm(self._memory, slot, -1, -1)

    def decode(self, feeds: list[HeadFeed]) -> list[HeadOutput]:
        batch: Any = llama_cpp.llama_batch.from_buffer_copy(self._batch)
        beside = np.ascontiguousarray([each for feed in feeds for each in feed.states], np.float32)
        batch.embd = ctypes.cast(beside.ctypes.data, ctypes.POINTER(ctypes.c_float))
        index, wanted = 0, []
        for feed in feeds:
            end = index + len(feed.tokens)
            wanted.append(range(end - feed.rows, end))
            for position, token in enumerate(feed.tokens, start=feed.position):
                batch.token[index], batch.pos[index] = token, position
                batch.n_seq_id[index], batch.seq_id[index][0] = 1, feed.slot
                batch.logits[index] = index in wanted[-1]
                index += 1
        batch.n_tokens = index
        native.select(self.target.weights.instructions)
        if status := llama_cpp.llama_decode(self._handle, batch):
            for feed in feeds:
                self.cut(feed.slot, 0)
            raise DecodeError(f"The MTP head's decode returned {status}: {library.take_error()}")
        llama_cpp.llama_synchronize(self._handle)
        # Some architectures give states by token and others by row. llama.cpp takes it that they
        # are by row, which is safe only when the two are the same.
        has_states = index == sum(map(len, wanted))
        self.shapes.note(tuple([(each.slot, len(each.tokens), each.rows) for each in feeds]))
        indices, slots = [at for own in wanted for at in own], {e.slot for e in feeds if e.rows}
        rows = iter(
            self._outputs.read(self._handle, indices[0], len(indices), slots) if slots else ()
        )
        return [
            HeadOutput(
                list(islice(rows, len(own))),
                [read_state(self._handle, own[-1], self.width)] if has_states else [],
            )
            for own in wanted
        ]

    def _free(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._handle)
        self._outputs.close()
