"""The KV cache's one manager. A request prefills only what its owner has nowhere in the cache.

There are three tiers: the slots of the context (`slots.py`), RAM (`host_cache.py`), and with
--slot-save-path a disk (`disk.py`). The first two keep their conversations in one index.

Say an agent's chat of 9,000 tokens lies idle in slot 0, and it starts four sub-agents that have
its system prompt of 8,000.

1. `best_slot` gives three of them the empty slots. Each one's `Claim` shares the chat's first
   8,000 cells, and copies nothing.
2. The fourth gets slot 0, so its claim swaps the chat out. That copies only the last 1,000 tokens,
   since other slots hold the rest. It takes a block at a time, while the other three run.
3. The chat's next turn matches 9,000 tokens of the conversation in RAM. Its claim shares a
   sub-agent's first cells, swaps in the other blocks, and only the new message is prefilled.

A conversation leaves the context when a request takes its slot or needs its cells. `_do_chores`
tries to have it copied before then. It leaves RAM when a later turn supersedes it, or for want of
room (`HostCache.shrink`), and then goes to the disk.
"""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from spectune.runtime.kvcache.claim import Claim
from spectune.runtime.kvcache.conversation import WORTH_KEEPING_TOKENS, Entry, is_superseded
from spectune.runtime.kvcache.disk import Disk
from spectune.runtime.kvcache.host_cache import HostCache
from spectune.runtime.kvcache.index import PrefixIndex
from spectune.runtime.kvcache.slots import DrafterCache, Slots
from spectune.runtime.kvcache.swap_out import SwapOut
from spectune.runtime.kvcache.transfer import Moves, Transfer, take_turns
from spectune.runtime.model import Context
from spectune.runtime.request import Request
from spectune.runtime.retention import thin
from spectune.runtime.sampling.sequence import Sequence

_SPARE_SHARE = 1 / 32
"""Idle conversations start to leave when running ones have under this share of cells to grow in."""


class Source(NamedTuple):
    """A slot whose cells a new request could share."""

    slot: int
    saved_cells: int


class KVCacheManager:
    def __init__(
        self,
        target: Context,
        drafters: Mapping[str, DrafterCache],
        ram_bytes: float,
        disk: Disk | None = None,
        spare_slots: int = 0,
    ) -> None:
        index = PrefixIndex[Entry]()
        self.slots = Slots(target, drafters, index)
        self.host_cache = HostCache(self.slots, index, ram_bytes, disk)
        self.swap_out = SwapOut(self.slots, self.host_cache, disk)
        self._target = target
        self._disk = disk
        self._first_spare = len(target.cached) - spare_slots
        self._slots_by_age = list(range(len(target.cached)))
        """The one that was claimed longest ago comes first."""
        self._busy: Collection[int] = ()
        self._wanted_cells = 0
        self._was_crowded = False
        self._claims: dict[int, Transfer] = {}
        self._actions: dict[int, Transfer] = {}
        self._chores = Transfer(self._do_chores())

    @property
    def reserved_slots(self) -> list[int]:
        """Returns the slots that an action is using."""
        return [slot for slot, action in self._actions.items() if not action.is_done]

    @property
    def is_awaited(self) -> bool:
        """Whether a request or an action is waiting for `work`."""
        return bool(self._awaited())

    @property
    def has_chores(self) -> bool:
        return not self._chores.is_done

    def best_slot(self, free: Collection[int], request: Request) -> int:
        """Picks the slot that the request names, or one that it would overwrite little of."""
        if request.slot is not None and request.slot in free:
            return request.slot
        shared = self.slots.match(request.owner, list(request.prompt))
        entries = [self.slots.entries[slot] for slot in self._slots_by_age if slot in free]
        superseded = [
            entry
            for entry in entries
            if is_superseded(entry, shared.get(entry, 0), len(request.prompt))
        ]
        if superseded:
            return max(superseded, key=lambda entry: shared.get(entry, 0)).slot
        return self._next_to_leave([entry.slot for entry in entries])

    def best_source(self, sequence: Sequence, slots: Collection[int]) -> Source:
        """Picks, of those slots, the one that shares most with the sequence, or else its own."""
        best = Source(sequence.slot, 0)
        if not sequence.may_reuse_cache:
            return best
        shared = self.slots.match(sequence.request.owner, sequence.cache_tokens[:-1])
        for slot in slots:
            entry = self.slots.entries[slot]
            saved_cells = self._target.cells.shareable(entry.reusable_tokens(shared.get(entry, 0)))
            if saved_cells > best.saved_cells:
                best = Source(slot, saved_cells)
        return best

    def known_tokens(self, sequence: Sequence) -> int:
        return Claim(sequence, self.slots, self.host_cache, self._disk).known_tokens()

    def note_running(self, busy: Collection[int], wanted_cells: int) -> None:
        """Takes the running requests' slots, and how many more cells their texts need."""
        has_changed = busy != self._busy
        self._busy = busy
        self._wanted_cells = wanted_cells
        if has_changed:
            for slot in self._claims.keys() - busy:
                self._claims.pop(slot).cancel()
        is_crowded = self._is_crowded()
        if has_changed or is_crowded > self._was_crowded:
            self._restart_chores()
        self._was_crowded = is_crowded

    def claim(self, sequence: Sequence, source: int | None = None) -> Claim:
        """Starts to fill the sequence's slot. With nothing to copy or look up, that ends now."""
        claim = Claim(sequence, self.slots, self.host_cache, self._disk, source)
        transfer = Transfer(claim.moves(self.swap_out, self.make_room))
        self._take(sequence.slot)
        self._claims[sequence.slot] = transfer
        transfer.advance()
        return claim

    def is_claiming(self, slot: int) -> bool:
        return slot in self._claims and not self._claims[slot].is_done

    def begin_action(self, slot: int, moves: Moves[None]) -> None:
        """Reserves an idle slot until those moves are done."""
        self._take(slot)
        self._actions[slot] = Transfer(moves)

    def work(self, clock: Callable[[], float], seconds: float, *, may_wait: bool) -> None:
        """Moves blocks for about so long. Chores get a turn only if nobody waits for anything."""
        transfers = self._awaited() or [self._chores]
        take_turns(transfers, clock, seconds, may_wait=may_wait)

    def checkpoint(self, slot: int, is_opening: bool) -> None:
        """Lets a later prompt start from all that the slot holds now."""
        try:
            self._target.checkpoint(slot, is_opening)
        except MemoryError:  # That prompt is then prefilled from further back.
            return
        checkpoints = self._target.checkpoints[slot]
        while len(checkpoints) > self._target.retention.checkpoints:
            thin(checkpoints)
        self.host_cache.shrink(slot)

    def make_room(self, cells: int) -> bool:
        """Evicts idle slots at once, until so many cells are free. Says whether they are."""
        while self._free_cells() < cells:
            if self._hurry_a_transfer():
                continue
            idle = self._idle_slots()
            if idle:
                self._restart_chores()
                slot = self._next_to_leave(idle)
                Transfer(self._evict(slot, is_patient=False)).finish()
            elif not self._abandon_a_load():
                return False
        return True

    def forget(self, owner: str) -> None:
        """Empties that owner's idle slots, and keeps nothing of them."""
        self._restart_chores()
        for slot in self._idle_slots():
            if self.slots.entries[slot].origin.owner == owner:
                self.slots.clear(slot)

    def close(self) -> None:
        """Hands every conversation to the disk, if there is one. No step may follow."""
        self.note_running((), 0)
        self._chores.cancel()
        for action in self._actions.values():
            action.cancel()
        if self._disk:
            self.host_cache.close()
            for slot in self._idle_slots():
                Transfer(self._evict(slot, is_patient=True)).finish()

    def _do_chores(self) -> Moves[None]:
        """Copies ahead of need, so that no request has to wait for it."""
        for slot in self._idle_slots():
            if not (self._busy and (self._target.prefers_empty_slots or self._is_crowded())):
                break
            if (yield from self.swap_out.leave(slot, is_patient=True)):
                self.slots.clear(slot)
        for slot in self._idle_slots():  # Whoever needs a spare slot next is in a hurry.
            if slot >= self._first_spare and (
                yield from self.swap_out.leave(slot, is_patient=True)
            ):
                self.slots.clear(slot)
        usual_slots = self._target.cached[: self._first_spare]
        has_empty_slot = any(len(tokens) < WORTH_KEEPING_TOKENS for tokens in usual_slots)
        if not self._busy and not has_empty_slot and (idle := self._idle_slots()):
            yield from self.swap_out.copy(self._next_to_leave(idle), is_patient=True)

    def _restart_chores(self) -> None:
        self._chores.cancel()
        self._chores = Transfer(self._do_chores())
        if not self._idle_slots():
            self._chores.cancel()

    def _evict(self, slot: int, *, is_patient: bool) -> Moves[None]:
        """Its conversation is lost if no tier has room."""
        yield from self.swap_out.leave(slot, is_patient=is_patient)
        self.slots.clear(slot)

    def _hurry_a_transfer(self) -> bool:
        """Advances one that is holding cells which no running request needs, if there is one."""
        for slot, claim in self._claims.items():
            if self.slots.entries[slot].is_leaving and not claim.is_done:
                claim.advance()
                return True
        for action in self._actions.values():
            if not (action.is_done or action.is_moving):
                action.finish()
                return True
        return False

    def _abandon_a_load(self) -> bool:
        """A load shares only whole blocks, and so may take more cells than it was admitted for."""
        for slot, claim in self._claims.items():
            if self.slots.entries[slot].is_loading and not claim.is_moving:
                claim.cancel()
                return True
        return False

    def _take(self, slot: int) -> None:
        self._restart_chores()
        self._slots_by_age.remove(slot)
        self._slots_by_age.append(slot)

    def _next_to_leave(self, slots_by_age: list[int]) -> int:
        """Picks the oldest that a lower tier has room for, or else the oldest."""
        safe = (slot for slot in slots_by_age if not self.swap_out.would_lose(slot))
        return next(safe, slots_by_age[0])

    def _awaited(self) -> list[Transfer]:
        transfers = (*self._claims.values(), *self._actions.values())
        return [transfer for transfer in transfers if not transfer.is_done]

    def _idle_slots(self) -> list[int]:
        taken = {*self._busy, *self.reserved_slots}
        cached = self._target.cached
        return [slot for slot in self._slots_by_age if slot not in taken and cached[slot]]

    def _free_cells(self) -> int:
        return self._target.size - self._target.cells.held()

    def _is_crowded(self) -> bool:
        return self._free_cells() < self._wanted_cells + _SPARE_SHARE * self._target.size
