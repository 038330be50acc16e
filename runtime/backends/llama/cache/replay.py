"""Rolling back gated delta-net layers on our kernels, which keep one state and a journal."""

import ctypes

import llama_cpp

from spectune.runtime.backends.llama import native
from spectune.runtime.backends.llama.cache.rollback import Start, StateRollback
from spectune.runtime.backends.llama.model.weights import Weights
from spectune.runtime.errors import SpectuneError
from spectune.runtime.model import Feed

_ARCHITECTURES = ("qwen35", "qwen35moe", "qwen3next")
"""Their only recurrent memory is a delta-net state and one convolution's window in each layer."""
_HEAD_SIZE_MULTIPLE = 16
_POINTER = ctypes.c_void_p
_INT = ctypes.c_int


def can_replay(weights: Weights) -> bool:
    return (
        bool(weights.instructions)
        and weights.device == "CPU"
        and weights.architecture in _ARCHITECTURES
        and _setting(weights, "state_size") % _HEAD_SIZE_MULTIPLE == 0
    )


class ReplayRollback(StateRollback):
    """Takes back a draft of any length, with no snapshot. native/kernels/delta_net.h says how.

    llama.cpp does not know of the journal. So it is settled before a state is read, and cleared
    when one is replaced.
    """

    def __init__(
        self,
        handle: llama_cpp.llama_context_p,
        cached: list[list[int]],
        weights: Weights,
        *,
        drafts: bool,
    ) -> None:
        super().__init__(handle, cached, drafts=drafts)
        self._begin = native.function("states_begin", ctypes.c_bool, _POINTER, _INT, _INT, _INT)
        self._drop = native.function("states_drop", ctypes.c_bool, _POINTER, _INT, _INT)
        self._settle = native.function("states_settle", None, _POINTER, _INT)
        self._clear = native.function("states_clear", None, _POINTER, _INT)
        new_states = native.function("states_new", _POINTER, _POINTER, _INT, _INT)
        native.select(weights.instructions)
        window_columns = _setting(weights, "conv_kernel") - 1
        self._states = new_states(handle, _setting(weights, "state_size"), window_columns)
        if not self._states:
            raise SpectuneError(f"There is no memory for the states of {weights.path}.")

    def close(self) -> None:
        native.function("states_free", None, _POINTER)(self._states)

    def launch(self, feeds: list[Feed], start: Start) -> None:
        if self._drafts:
            super().launch(feeds, start)
            return
        self.starts = {feed.slot: len(self._cached[feed.slot]) for feed in feeds if feed.rows > 1}
        for feed in feeds:
            drafted = max(0, feed.rows - 1)
            if not self._begin(self._states, feed.slot, len(feed.tokens) - drafted, drafted):
                # With no memory for a journal, a rejected draft costs a return to a checkpoint.
                self._settle(self._states, feed.slot)
        start(feeds)

    def rewind(self, slot: int, count: int) -> int:
        rejected = len(self._cached[slot]) - count
        if self.is_in_last_feed(slot, count) and self._drop(self._states, slot, rejected):
            self._forget_checkpoints(slot, count)
            return count if self._remove(slot, count) else self.clear(slot)
        return super().rewind(slot, count)

    def clear(self, slot: int) -> int:
        self._clear(self._states, slot)
        return super().clear(slot)

    def _get(self, slot: int, flags: int) -> bytearray:
        self._settle(self._states, slot)
        return super()._get(slot, flags)

    def _set(self, slot: int, state: bytearray, flags: int) -> bool:
        self._clear(self._states, slot)
        return super()._set(slot, state, flags)


def _setting(weights: Weights, name: str) -> int:
    return int(weights.metadata(f"{weights.architecture}.ssm.{name}") or 0)
