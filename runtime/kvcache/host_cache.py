"""The second tier: idle conversations in RAM, under one limit with everyone's checkpoints."""

from dataclasses import dataclass

from spectune.runtime.kvcache.conversation import (
    WORTH_KEEPING_TOKENS,
    ConversationState,
    Entry,
    Origin,
    is_superseded,
)
from spectune.runtime.kvcache.index import PrefixIndex
from spectune.runtime.kvcache.slots import Slots
from spectune.runtime.retention import Checkpoint, reach, thin
from spectune.runtime.sandbox.memory import usable_memory_bytes

_KEPT_CHECKPOINTS = 2
"""A conversation has so many whatever the limit: as a rule, its opening and its newest."""
_MAX_CONVERSATIONS = 64
_RESERVE_BYTES = 2**28
"""The cache leaves so much of the process's memory free for everything else."""
_SIDE_SHARE = 0.25
_PROTECTED_OFFERS = 16
"""A conversation is not evicted to make room for one under that share of its length, until so many
others, of any length, have been offered after it."""


@dataclass(frozen=True, slots=True, eq=False)
class HostEntry:
    slots: Slots
    state: ConversationState
    number: int
    """How many conversations had been offered to the host cache, this one included."""
    overhead_tokens = WORTH_KEEPING_TOKENS - 1

    @property
    def origin(self) -> Origin:
        return self.state.origin

    @property
    def tokens(self) -> list[int]:
        return self.state.tokens

    @property
    def new_cells(self) -> int:
        return len(self.state.tokens)

    def reusable_tokens(self, shared_tokens: int) -> int:
        return reach(shared_tokens, self.state.floor, self.state.checkpoints)

    def restore(self, slot: int, shared_tokens: int) -> None:
        """Swaps the conversation in. It stays here too, until a later turn supersedes it."""
        self.slots.load(slot, self.state, shared_tokens)


class HostCache:
    def __init__(self, slots: Slots, index: PrefixIndex[Entry], ram_bytes: float) -> None:
        self.entries: list[HostEntry] = []
        """Oldest first."""
        self._slots = slots
        self._target = slots.target
        self._index = index
        self._ram_bytes = ram_bytes
        self._offered = 0

    @property
    def held_bytes(self) -> int:
        return self._checkpoint_bytes() + sum(entry.state.size_bytes for entry in self.entries)

    def offer(self, slot: int) -> bool:
        """Copies the slot's conversation here, if it can fit. Says whether to empty the slot.

        If memory runs out during the copy, the conversation is dropped and the answer is still yes.
        """
        if not self._ram_bytes:
            return False
        self._offered += 1
        superseded = self._superseded_by(slot)
        others = [entry for entry in self.entries if entry not in superseded]
        excess = others[:1] if len(others) >= _MAX_CONVERSATIONS else []
        spare_bytes = self._limit_bytes() - self._unevictable_bytes(slot, superseded + excess)
        size_bytes = self._target.state_bytes(slot)
        if size_bytes > spare_bytes:
            return False
        drafter_bytes = self._slots.drafter_bytes(slot)
        with_drafters = size_bytes + drafter_bytes <= spare_bytes
        if with_drafters:
            size_bytes += drafter_bytes
        for entry in superseded:
            self._discard(entry)
        for entry in excess:
            self._evict(entry)
        self.shrink(slot, size_bytes)
        try:
            state = self._slots.save(slot, with_drafters=with_drafters)
        except MemoryError:  # This one is dropped, and the older half makes room for the next.
            for entry in self.entries[: (len(self.entries) + 1) // 2]:
                self._discard(entry)
            return True
        entry = HostEntry(self._slots, state, self._offered)
        self.entries.append(entry)
        self._index.put(entry, state.origin.owner, state.tokens)
        return True

    def shrink(self, slot: int, wanted_bytes: int = 0) -> None:
        """Evicts the oldest conversations, on that slot's behalf, until `wanted_bytes` more fit.

        Checkpoints are thinned down to half of the limit before any conversation goes.
        """
        if not self.held_bytes:
            return
        limit_bytes = self._limit_bytes()
        while self.held_bytes + wanted_bytes > limit_bytes:
            evictable = [entry for entry in self.entries if not self._is_protected(entry, slot)]
            longest_list = max(self._checkpoint_lists(), key=len)
            should_thin = not evictable or self._checkpoint_bytes() > limit_bytes / 2
            if should_thin and len(longest_list) > _KEPT_CHECKPOINTS:
                thin(longest_list)
            elif evictable:
                self._evict(evictable[0])
            else:
                return

    def _evict(self, entry: HostEntry) -> None:
        """Drops a conversation that is still worth having. A lower tier would be offered it."""
        self._discard(entry)

    def _discard(self, entry: HostEntry) -> None:
        self.entries.remove(entry)
        self._index.remove(entry)

    def _superseded_by(self, slot: int) -> list[HostEntry]:
        """Returns the earlier turns of the slot's conversation."""
        newcomer = self._slots.entries[slot]
        shared = self._index.match(newcomer.origin.owner, newcomer.tokens)
        return [
            entry
            for entry in self.entries
            if is_superseded(entry, shared.get(entry, 0), len(newcomer.tokens))
        ]

    def _unevictable_bytes(self, slot: int, replaced: list[HostEntry]) -> int:
        """Returns what would still be held after `shrink` had done all that it may for the slot."""
        total_bytes = _kept_checkpoint_bytes(self._target.checkpoints[slot])
        for entry in self.entries:
            if entry not in replaced and self._is_protected(entry, slot):
                total_bytes += entry.state.size_bytes
                total_bytes += _kept_checkpoint_bytes(entry.state.checkpoints)
        return total_bytes

    def _is_protected(self, entry: HostEntry, slot: int) -> bool:
        """An agent's short side request, such as for a title, must not evict its conversation."""
        is_side_request = len(self._target.cached[slot]) < _SIDE_SHARE * len(entry.tokens)
        return is_side_request and self._offered - entry.number <= _PROTECTED_OFFERS

    def _limit_bytes(self) -> float:
        """A cgroup gives no MemoryError: past its limit, the kernel kills the daemon."""
        return min(self._ram_bytes, self.held_bytes + usable_memory_bytes() - _RESERVE_BYTES)

    def _checkpoint_lists(self) -> list[list[Checkpoint]]:
        return [*(entry.state.checkpoints for entry in self.entries), *self._target.checkpoints]

    def _checkpoint_bytes(self) -> int:
        """Counts a checkpoint once, however many conversations share it."""
        sizes = {
            id(checkpoint.state): len(checkpoint.state)
            for checkpoints in self._checkpoint_lists()
            for checkpoint in checkpoints
        }
        return sum(sizes.values())


def _kept_checkpoint_bytes(checkpoints: list[Checkpoint]) -> int:
    sizes = sorted(len(checkpoint.state) for checkpoint in checkpoints)
    return sum(sizes[-_KEPT_CHECKPOINTS:])
