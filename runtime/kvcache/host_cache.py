"""Idle conversations in RAM, under one limit with every conversation's checkpoints."""

from typing import NamedTuple

from spectune.runtime.model import Context, shared_prefix
from spectune.runtime.retention import TAIL_TOKENS, Checkpoint, reach, thin
from spectune.runtime.sandbox.memory import usable_memory_bytes

WORTH_KEEPING_TOKENS = 16
"""Fewer are prefilled again as quickly as they are moved."""
KEPT_CHECKPOINTS = 2
"""A conversation has so many whatever the limit: as a rule, its opening and its newest."""
_MAX_PARKED = 64
_RESERVE_BYTES = 2**28
"""The cache leaves so much of the process's memory free for everything else."""
_SIDE_SHARE = 0.25
_SIDE_REQUESTS = 16
"""A conversation is not evicted for one under that share of its length, until so many have come."""


class Origin(NamedTuple):
    """What is known of the request that left a conversation in the cache."""

    owner: str
    prompt_tokens: int


class Parked(NamedTuple):
    tokens: list[int]
    origin: Origin
    state: bytearray
    floor: int
    checkpoints: list[Checkpoint]
    number: int

    def reach(self, count: int) -> int:
        return reach(count, self.floor, self.checkpoints)


def is_outdated(old: list[int], origin: Origin, new: list[int], owner: str) -> bool:
    """Whether `new` is a later turn of `old`, which may have its last answer written otherwise."""
    shared = shared_prefix(old, new) if origin.owner == owner else 0
    lost = len(old) - shared
    follows = shared + TAIL_TOKENS >= origin.prompt_tokens and len(new) > origin.prompt_tokens
    return lost < WORTH_KEEPING_TOKENS or (follows and lost < shared)


class Parking:
    def __init__(self, context: Context, ram_bytes: float) -> None:
        self.parked: list[Parked] = []
        """Oldest first."""
        self._context = context
        self._ram_bytes = ram_bytes
        self._count = 0

    @property
    def held_bytes(self) -> int:
        return self._checkpoint_bytes() + sum(len(each.state) for each in self.parked)

    def park(self, slot: int, origin: Origin) -> bool:
        """Copies the slot's conversation, if there is room. Says whether to empty the slot."""
        context, tokens = self._context, self._context.cached[slot]
        if not self._ram_bytes:
            return False
        self._count += 1
        others = [
            each
            for each in self.parked[1 - _MAX_PARKED :]
            if not is_outdated(each.tokens, each.origin, tokens, origin.owner)
        ]
        size, spared = context.state_bytes(slot), [e for e in others if self._spares(e, slot)]
        needed = size + _kept_bytes(context.checkpoints[slot])
        needed += sum(len(each.state) + _kept_bytes(each.checkpoints) for each in spared)
        if needed > self._limit_bytes():
            return False
        self.parked = others
        self.shrink(slot, size)
        floor, checkpoints = context.floor(slot, once_saved=True), list(context.checkpoints[slot])
        try:
            state = context.save(slot)
        except MemoryError:  # This one is dropped, and the older half makes room for the next.
            del self.parked[: (len(self.parked) + 1) // 2]
            return True
        self.parked.append(Parked(list(tokens), origin, state, floor, checkpoints, self._count))
        return True

    def shrink(self, slot: int, spare_bytes: int = 0) -> None:
        """Gets back under the limit on that slot's behalf.

        Checkpoints are thinned down to half of it before any conversation is evicted.
        """
        if not self.held_bytes:
            return
        limit_bytes = self._limit_bytes()
        while self.held_bytes + spare_bytes > limit_bytes:
            richest = max(self._checkpoints(), key=len)
            oldest = next((each for each in self.parked if not self._spares(each, slot)), None)
            is_due = not oldest or self._checkpoint_bytes() > limit_bytes / 2
            if is_due and len(richest) > KEPT_CHECKPOINTS:
                thin(richest)
            elif oldest:
                self.parked = [each for each in self.parked if each is not oldest]
            else:
                return

    def _limit_bytes(self) -> float:
        """A cgroup gives no MemoryError: past its limit, the kernel kills the daemon."""
        return min(self._ram_bytes, self.held_bytes + usable_memory_bytes() - _RESERVE_BYTES)

    def _spares(self, parked: Parked, slot: int) -> bool:
        is_side_request = len(self._context.cached[slot]) < _SIDE_SHARE * len(parked.tokens)
        return is_side_request and self._count - parked.number <= _SIDE_REQUESTS

    def _checkpoints(self) -> list[list[Checkpoint]]:
        return [*(each.checkpoints for each in self.parked), *self._context.checkpoints]

    def _checkpoint_bytes(self) -> int:
        return sum({id(e.state): len(e.state) for own in self._checkpoints() for e in own}.values())


def _kept_bytes(checkpoints: list[Checkpoint]) -> int:
    return sum(sorted(len(each.state) for each in checkpoints)[-KEPT_CHECKPOINTS:])
