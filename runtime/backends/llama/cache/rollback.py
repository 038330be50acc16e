"""Rolling tokens back, in attention's cache and in a recurrent state. `window.py` has the third."""

import ctypes
from collections.abc import Callable

import llama_cpp

from spectune.runtime.backends.llama.cache.positions import Positions
from spectune.runtime.model import Feed
from spectune.runtime.retention import Checkpoint

PARTIAL = 1
"""This flag selects the recurrent state and the sliding window, without the whole-context cache."""
_ON_DEVICE = 2
"""This flag keeps a saved state in the device's memory, where each slot has room for one."""

Start = Callable[[list[Feed]], None]
"""Launches a batch. llama.cpp waits for it before it reads or writes a state."""


class Rollback:
    """Rolls back attention over the whole context, which forgets by position."""

    def __init__(self, handle: llama_cpp.llama_context_p, cached: list[list[int]]) -> None:
        self._handle = handle
        self._memory = llama_cpp.llama_get_memory(handle)
        self._cached = cached
        self.positions = Positions(cached)
        self.checkpoints: list[list[Checkpoint]] = [[] for _ in cached]
        self.starts: dict[int, int] = {}
        """Where each feed of the last batch began, until something else is written to the cache."""

    def close(self) -> None:
        """Call it before the context is freed."""

    def make_room(self, feeds: list[Feed]) -> bool:
        """Makes room for the feeds before a launch. If it fails, their slots cannot be trusted."""
        return True

    def launch(self, feeds: list[Feed], start: Start) -> None:
        self.starts = {feed.slot: len(self._cached[feed.slot]) for feed in feeds}
        start(feeds)

    def floor(self, slot: int, *, once_saved: bool = False) -> int:
        return 0

    def rewind(self, slot: int, count: int) -> int:
        """Returns how many tokens are left: `count`, or fewer if it cannot get to there."""
        self._forget_checkpoints(slot, count)
        if count and self._remove(slot, count):
            return count
        return self.clear(slot)

    def is_in_last_feed(self, slot: int, count: int) -> bool:
        return count > self.starts.get(slot, count)

    def clear(self, slot: int) -> int:
        llama_cpp.llama_memory_seq_rm(self._memory, slot, -1, -1)
        self.checkpoints[slot].clear()
        self.starts.pop(slot, None)
        return 0

    def checkpoint(self, slot: int, is_opening: bool = False) -> None:
        count = len(self._cached[slot])
        checkpoints = self.checkpoints[slot]
        newest_tokens = checkpoints[-1].tokens if checkpoints else 0
        if count > newest_tokens:
            checkpoints.append(Checkpoint(count, self._get(slot, PARTIAL), is_opening))

    def copy(self, source: int, slot: int) -> bool:
        llama_cpp.llama_memory_seq_cp(self._memory, source, slot, -1, -1)
        self.checkpoints[slot][:] = self.checkpoints[source]
        self.starts.clear()
        return True

    def detach(self, slot: int) -> bool:
        """Finishes a copy that has been cut to length. If it fails, the slot cannot be trusted."""
        return True

    def state_bytes(self, slot: int, flags: int = 0) -> int:
        return int(llama_cpp.llama_state_seq_get_size_ext(self._handle, slot, flags))

    def save(self, slot: int, flags: int = 0) -> bytearray:
        return self._get(slot, flags)

    def load(self, slot: int, state: bytearray, flags: int = 0) -> bool:
        self.starts.clear()
        return self._set(slot, state, flags)

    def _restore(self, slot: int, count: int) -> int:
        """Goes back to the newest checkpoint within so many tokens."""
        self._forget_checkpoints(slot, count)
        self.starts.clear()
        checkpoints = self.checkpoints[slot]
        if not checkpoints:
            return self.clear(slot)
        return self._put_back(slot, checkpoints[-1], PARTIAL)

    def _put_back(self, slot: int, checkpoint: Checkpoint, flags: int) -> int:
        # With the state put back, only the whole-context cache is ahead, and that can forget.
        count = checkpoint.tokens
        if count and self._set(slot, checkpoint.state, flags) and self._remove(slot, count):
            return count
        return self.clear(slot)

    def _forget_checkpoints(self, slot: int, count: int) -> None:
        checkpoints = self.checkpoints[slot]
        while checkpoints and checkpoints[-1].tokens > count:
            checkpoints.pop()

    def _remove(self, slot: int, count: int) -> bool:
        position = self.positions.after(slot, count)
        return bool(llama_cpp.llama_memory_seq_rm(self._memory, slot, position, -1))

    def _get(self, slot: int, flags: int) -> bytearray:
        state = bytearray(self.state_bytes(slot, flags))
        get = llama_cpp.llama_state_seq_get_data_ext
        get(self._handle, address_of(state), len(state), slot, flags)
        return state

    def _set(self, slot: int, state: bytearray, flags: int) -> bool:
        put = llama_cpp.llama_state_seq_set_data_ext
        return bool(put(self._handle, address_of(state), len(state), slot, flags))


class StateRollback(Rollback):
    """Rolls back recurrent and hybrid models, whose state cannot forget: it can only be put back.

    A short draft is taken back with llama.cpp's own snapshots, where the architecture has them.
    A longer one has a checkpoint taken before it.
    """

    def __init__(
        self, handle: llama_cpp.llama_context_p, cached: list[list[int]], *, drafts: bool
    ) -> None:
        super().__init__(handle, cached)
        self._drafts = drafts
        self._snapshots: int = llama_cpp.llama_n_rs_seq(handle)
        self._has_snapshots = False
        self._before_feed: dict[int, Checkpoint] = {}
        self._rewound: set[int] = set()

    def launch(self, feeds: list[Feed], start: Start) -> None:
        if self._drafts:
            self._launch_as_drafter(feeds, start)
            return
        # Feeds of different widths run as several passes, and a later pass can move an earlier
        # feed's state away from its snapshots. llama.cpp would then go back to another slot's.
        widths = {len(feed.tokens) for feed in feeds}
        self._has_snapshots = len(widths) == 1 and max(widths) - 1 <= self._snapshots
        self.starts = {feed.slot: len(self._cached[feed.slot]) for feed in feeds if feed.rows > 1}
        before_feed = {}
        if not self._has_snapshots:
            for slot, count in self.starts.items():
                state = self._get(slot, PARTIAL | _ON_DEVICE) if count else bytearray()
                before_feed[slot] = Checkpoint(count, state)
        self._before_feed = before_feed
        start(feeds)

    def floor(self, slot: int, *, once_saved: bool = False) -> int:
        return len(self._cached[slot])

    def rewind(self, slot: int, count: int) -> int:
        self._rewound.add(slot)
        if self.is_in_last_feed(slot, count):
            self._forget_checkpoints(slot, count)
            if self._has_snapshots and self._remove(slot, count):
                return count
            if slot in self._before_feed:
                del self.starts[slot]
                return self._put_back(slot, self._before_feed[slot], PARTIAL | _ON_DEVICE)
        return self._restore(slot, count)

    def copy(self, source: int, slot: int) -> bool:
        """llama.cpp's copy shares the state, and overlooks a snapshot that is yet to be applied."""
        try:
            state = self._get(source, PARTIAL)
        except MemoryError:
            return False
        return super().copy(source, slot) and self._set(slot, state, PARTIAL)

    def _launch_as_drafter(self, feeds: list[Feed], start: Start) -> None:
        """A drafter goes back to one of the last two places where it caught up with the text."""
        start(feeds)
        for feed in feeds:
            if feed.rows and (len(feed.tokens) > 1 or feed.slot in self._rewound):
                self.checkpoint(feed.slot)
                del self.checkpoints[feed.slot][:-2]
            self._rewound.discard(feed.slot)


def address_of(state: bytearray) -> "ctypes.Array[ctypes.c_uint8]":
    """An array type of the state's own length would be cached by ctypes for ever."""
    return (ctypes.c_uint8 * 1).from_buffer(state)
