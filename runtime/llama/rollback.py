"""Rolling tokens back, in each kind of memory."""

import ctypes
import struct
from collections.abc import Callable
from typing import NamedTuple

import llama_cpp

from spectune.runtime.model import Feed

_STATE_ONLY = 1
"""The recurrent state, without the attention cache beside it."""
_ON_DEVICE = 2
"""It stays in the device's memory, where each slot has room for one."""
_TAIL_TOKENS = 8
"""A chat template can end a prompt with a few tokens that the next turn's prompt lacks."""
_CHECKPOINTS = 2
_TRAILER = struct.Struct("<qq")

Start = Callable[[list[Feed]], None]
"""Launches a batch. llama.cpp waits for it before it reads or writes a state."""


class _Checkpoint(NamedTuple):
    tokens: int
    state: bytearray
    flags: int


class Rollback:
    """For attention, which forgets by position, except where a sliding window has moved on."""

    def __init__(self, handle: llama_cpp.llama_context_p, cached: list[list[int]]) -> None:
        self._handle = handle
        self._memory = llama_cpp.llama_get_memory(handle)
        self._window: int = llama_cpp.llama_model_n_swa(llama_cpp.llama_get_model(handle))
        self._cached = cached
        self.starts: dict[int, int] = {}
        """Where each feed of the last batch began."""

    def launch(self, feeds: list[Feed], start: Start) -> None:
        self.starts = {feed.slot: len(self._cached[feed.slot]) for feed in feeds}
        start(feeds)

    def rewind(self, slot: int, count: int) -> int:
        """Returns how many tokens are left: `count`, or fewer if it cannot get to there."""
        # Even a full-size cache gives away cells that have left the window, and a saved slot has
        # none of them. A batch never takes those that its own first token needs.
        if self._window and not self.is_in_last_feed(slot, count):
            oldest = llama_cpp.llama_memory_seq_pos_min(self._memory, slot)
            if oldest > max(0, count - self._window + 1):
                return self.clear(slot)
        return count if self._remove(slot, count) else self.clear(slot)

    def is_in_last_feed(self, slot: int, count: int) -> bool:
        return count > self.starts.get(slot, count)

    def clear(self, slot: int) -> int:
        llama_cpp.llama_memory_seq_rm(self._memory, slot, -1, -1)
        self.starts.pop(slot, None)
        return 0

    def copy(self, source: int, slot: int) -> bool:
        llama_cpp.llama_memory_seq_cp(self._memory, source, slot, -1, -1)
        return True

    def state_bytes(self, slot: int) -> int:
        return int(llama_cpp.llama_state_seq_get_size(self._handle, slot))

    def save(self, slot: int) -> bytearray:
        return self._get(slot, 0)

    def load(self, slot: int, state: bytearray) -> bool:
        return self._set(slot, state, 0)

    def _remove(self, slot: int, count: int) -> bool:
        return bool(llama_cpp.llama_memory_seq_rm(self._memory, slot, count, -1))

    def _get(self, slot: int, flags: int) -> bytearray:
        state = bytearray(llama_cpp.llama_state_seq_get_size_ext(self._handle, slot, flags))
        llama_cpp.llama_state_seq_get_data_ext(self._handle, _at(state), len(state), slot, flags)
        return state

    def _set(self, slot: int, state: bytearray, flags: int) -> bool:
        put = llama_cpp.llama_state_seq_set_data_ext
        return bool(put(self._handle, _at(state), len(state), slot, flags))


class StateRollback(Rollback):
    """For recurrent and hybrid models, whose state cannot forget: it can only be put back.

    A short draft is taken back with llama.cpp's own snapshots, where the architecture has them.
    A longer one has a checkpoint taken before it. So has the end of a prompt, for the next turn.
    """

    def __init__(
        self, handle: llama_cpp.llama_context_p, cached: list[list[int]], *, drafts: bool
    ) -> None:
        super().__init__(handle, cached)
        self._drafts = drafts
        self._snapshots: int = llama_cpp.llama_n_rs_seq(handle)
        self._has_snapshots = False
        self._before_feed: dict[int, _Checkpoint] = {}
        self._checkpoints: list[list[_Checkpoint]] = [[] for _ in cached]
        self._rewound: set[int] = set()

    def launch(self, feeds: list[Feed], start: Start) -> None:
        self._before_feed.clear()
        if self._drafts:
            self._launch_as_drafter(feeds, start)
            return
        prompts = [feed for feed in feeds if feed.rows == 1 < len(feed.tokens)]
        if heads := [
            Feed(feed.slot, feed.tokens[:-_TAIL_TOKENS], 0)
            for feed in prompts
            if len(feed.tokens) > _TAIL_TOKENS
        ]:
            start(heads)
        for feed in prompts:
            self._remember(feed.slot)
        feeds = [
            feed._replace(tokens=feed.tokens[-_TAIL_TOKENS:]) if feed in prompts else feed
            for feed in feeds
        ]
        # Feeds of different widths run as several passes, and a later pass can move an earlier
        # feed's state away from its snapshots. llama.cpp would then go back to another slot's.
        widths = {len(feed.tokens) for feed in feeds}
        self._has_snapshots = len(widths) == 1 and max(widths) - 1 <= self._snapshots
        for feed in feeds:
            if feed.rows > 1 and not self._has_snapshots:
                self._before_feed[feed.slot] = self._take(feed.slot, _STATE_ONLY | _ON_DEVICE)
        super().launch(feeds, start)

    def rewind(self, slot: int, count: int) -> int:
        self._rewound.add(slot)
        kept = self._checkpoints[slot] = [c for c in self._checkpoints[slot] if c.tokens <= count]
        if self.is_in_last_feed(slot, count):
            if self._has_snapshots and self._remove(slot, count):
                return count
            if slot in self._before_feed:
                kept = [self._before_feed[slot]]
        self.starts.pop(slot, None)
        if not kept or not kept[-1].tokens:
            return self.clear(slot)
        count, state, flags = kept[-1]
        # With the state put back, only the attention cache is ahead, and that can forget.
        is_back = self._set(slot, state, flags) and self._remove(slot, count)
        return count if is_back else self.clear(slot)

    def clear(self, slot: int) -> int:
        self._checkpoints[slot] = []
        return super().clear(slot)

    def copy(self, source: int, slot: int) -> bool:
        """llama.cpp's copy shares the state, and overlooks a snapshot that is yet to be applied."""
        state = self._get(source, _STATE_ONLY)
        self._checkpoints[slot] = list(self._checkpoints[source])
        return super().copy(source, slot) and self._set(slot, state, _STATE_ONLY)

    def state_bytes(self, slot: int) -> int:
        return super().state_bytes(slot) + len(self._newest(slot).state) + _TRAILER.size

    def save(self, slot: int) -> bytearray:
        saved, (count, state, _) = super().save(slot), self._newest(slot)
        saved += state + _TRAILER.pack(count, len(state))
        return saved

    def load(self, slot: int, state: bytearray) -> bool:
        end = len(state) - _TRAILER.size
        count, size = _TRAILER.unpack_from(state, end)
        self._checkpoints[slot] = [_Checkpoint(count, state[end - size : end], _STATE_ONLY)]
        return super().load(slot, state)

    def _launch_as_drafter(self, feeds: list[Feed], start: Start) -> None:
        """A drafter goes back to where it last caught up with the true text."""
        start(feeds)
        for feed in feeds:
            if feed.rows and (len(feed.tokens) > 1 or feed.slot in self._rewound):
                self._remember(feed.slot)
            self._rewound.discard(feed.slot)

    def _remember(self, slot: int) -> None:
        if len(self._cached[slot]) > self._newest(slot).tokens:
            older = self._checkpoints[slot][1 - _CHECKPOINTS :]
            self._checkpoints[slot] = [*older, self._take(slot, _STATE_ONLY)]

    def _newest(self, slot: int) -> _Checkpoint:
        return (self._checkpoints[slot] or [_Checkpoint(0, bytearray(), _STATE_ONLY)])[-1]

    def _take(self, slot: int, flags: int) -> _Checkpoint:
        count = len(self._cached[slot])
        return _Checkpoint(count, self._get(slot, flags) if count else bytearray(), flags)


def _at(state: bytearray) -> "ctypes.Array[ctypes.c_uint8]":
    """An array type of the state's own length would be cached by ctypes for ever."""
    return (ctypes.c_uint8 * 1).from_buffer(state)
