"""The target's hidden states at each token, which is what a head reads."""

import ctypes
from collections import deque
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from spectune.runtime.backends.llama.model.weights import Weights
from spectune.runtime.model import Feed, State

NEXTN = -1
"""A tap: the state that the architecture hands to its MTP head."""
FINAL = -2
"""A tap: what the output matrix multiplies. It is there only if every token has a row of logits.
Any tap from 0 up is the input of that layer."""

# These follow this llama.cpp's graphs. Asking one for a state that it lacks aborts the process.
_WITH_LAYER_AFTER_LAST = frozenset(
    "deepseek4 mimo2 minimax-m3 mistral-large4 nemotron_h nemotron_h_moe".split()  # noqa: SIM905
)
_WITH_LAYERS = _WITH_LAYER_AFTER_LAST | frozenset(
    """bailingmoe3 clover_moe deepseek41 flint gemma4 gpt-oss granite granite_swa granitehybrid
    granitemoe graniteswitch hunyuan-dense hunyuan_vl k2-horizon lfm2 lfm2moe lfm3 llama maion-coder
    minicpm minimax-01 minimax-m2 muse-glimmer muse-spark nanbeige qwen3 qwen35 qwen35moe qwen3moe
    qwen3next qwen3vl qwen4exp ricursive sensenova_u1 zaya1""".split()  # noqa: SIM905
)
_WITH_NEXTN = frozenset(
    """bailingmoe3 cohere2moe deepseek2 deepseek32 deepseek4 deepseek41 gemma4 glm-dsa glm4moe
    glm5-next gpt-oss hy_v3 mellum mimo2 mistral4 nemotron_h nemotron_h_moe qwen35 qwen35moe
    qwen3next qwen4exp step35 xing4_0""".split()  # noqa: SIM905
)

KEPT_TOKENS = 4096
_KEPT_BYTES = 2**28
"""These limits are for each slot. A head that is further behind starts from the oldest state that
is kept, and drafts with less context."""


def can_tap(weights: Weights, tap: int) -> bool:
    if tap < 0:
        return tap == FINAL or (tap == NEXTN and weights.architecture in _WITH_NEXTN)
    if tap == weights.layers:
        return weights.architecture in _WITH_LAYER_AFTER_LAST
    return tap < weights.layers and weights.architecture in _WITH_LAYERS


class HiddenStates:
    """Keeps the hidden states of each slot's last tokens, so that an idle head need not run."""

    def __init__(
        self,
        handle: llama_cpp.llama_context_p,
        slots: int,
        taps: tuple[int, ...],
        kept_tokens: int,
    ) -> None:
        """A token's state is the concatenation of its states at the taps."""
        model = llama_cpp.llama_get_model(handle)
        layer_width = llama_cpp.llama_model_n_embd(model)
        output_width = llama_cpp.llama_model_n_embd_out(model)
        self._widths: list[int] = [output_width if tap < 0 else layer_width for tap in taps]
        self.width = sum(self._widths)
        self._kept = min(kept_tokens, _KEPT_BYTES // (4 * self.width))
        self.slots = [deque[State](maxlen=self._kept) for _ in range(slots)]
        self._handle = handle
        self._taps = taps
        self._is_readable = True
        for tap in taps:
            if tap == NEXTN:
                llama_cpp.llama_set_embeddings_nextn(handle, True, False)
            elif tap >= 0:
                llama_cpp.llama_set_embeddings_layer_inp(handle, tap, True)

    def prepare(self, feeds: list[Feed]) -> None:
        if FINAL in self._taps:
            self._is_readable = all(feed.rows == len(feed.tokens) for feed in feeds)
            llama_cpp.llama_set_embeddings(self._handle, self._is_readable)

    def record(self, feeds: list[Feed]) -> None:
        if not self._is_readable:
            for feed in feeds:
                self.slots[feed.slot].clear()
            return
        count = sum([len(feed.tokens) for feed in feeds])
        rows_by_tap = [
            read_rows(self._buffer(tap), count, width)
            for tap, width in zip(self._taps, self._widths, strict=True)
        ]
        end = 0
        for feed in feeds:
            end += len(feed.tokens)
            start = end - min(len(feed.tokens), self._kept)
            for index in range(start, end):
                state = np.concatenate([rows[index] for rows in rows_by_tap])
                self.slots[feed.slot].append(state)

    def drop(self, slot: int, count: int) -> list[State]:
        """Removes the slot's last `count` states, and returns them in their order."""
        states = self.slots[slot]
        return [states.pop() for _ in range(min(count, len(states)))][::-1]

    def follow(self, slot: int, nodes: int, path: list[int]) -> None:
        """Of a tree's states, keeps those of one path."""
        if states := self.drop(slot, nodes):
            self.slots[slot] += [states[node] for node in path]

    def _buffer(self, tap: int) -> Any:
        if tap >= 0:
            return llama_cpp.llama_get_embeddings_layer_inp(self._handle, tap)
        if tap == NEXTN:
            return llama_cpp.llama_get_embeddings_nextn(self._handle)
        return llama_cpp.llama_get_embeddings(self._handle)


def read_rows(first: Any, count: int, width: int) -> NDArray[np.float32]:
    """Returns a copy of the rows, since llama.cpp's buffer is reused by the next decode."""
    data = ctypes.string_at(first, count * width * 4)
    return np.frombuffer(data, np.float32).reshape(-1, width)
