"""A model's last hidden state at each token, which is what a head inside it reads."""

import ctypes
from collections import deque

import llama_cpp
import numpy as np

from spectune.runtime.model import Feed, State

_KEPT_TOKENS = 4096
"""For each slot. A head that catches up later starts from there, and drafts with less context."""


class HiddenStates:
    """Those of each slot's last tokens. They wait here so that an idle head need not run."""

    def __init__(self, handle: llama_cpp.llama_context_p, slots: int) -> None:
        llama_cpp.llama_set_embeddings_nextn(handle, True, False)
        self.width: int = llama_cpp.llama_model_n_embd_out(llama_cpp.llama_get_model(handle))
        self.slots = [deque[State](maxlen=_KEPT_TOKENS) for _ in range(slots)]
        self._handle = handle

    def record(self, feeds: list[Feed]) -> None:
        owners = (feed.slot for feed in feeds for _ in feed.tokens)
        for index, slot in enumerate(owners):
            self.slots[slot].append(read_state(self._handle, index, self.width))

    def drop(self, slot: int, count: int) -> None:
        states = self.slots[slot]
        for _ in range(min(count, len(states))):
            states.pop()


def read_state(handle: llama_cpp.llama_context_p, index: int, width: int) -> State:
    """A copy, since the buffer is reused by the next decode."""
    first = llama_cpp.llama_get_embeddings_nextn_ith(handle, index)
    return np.frombuffer(ctypes.string_at(first, width * 4), np.float32)
