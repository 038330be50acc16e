"""The KV cache's one manager. A request prefills only what its owner has nowhere in the cache.

There are two tiers: the slots of the context (`slots.py`), and RAM (`host_cache.py`). Both keep
their conversations in one index (`index.py`), as an `Entry` each (`conversation.py`).

Say an agent's chat of 9,000 tokens lies idle in slot 0, and it asks for a title.

1. The title shares nothing with the chat, so `best_slot` gives it an empty slot.
2. `claim` then swaps the chat out to RAM. Attention runs over every cell of the context, so an
   idle conversation that stayed there would slow the running ones.
3. The chat's next turn matches 9,000 tokens of that entry. `claim` swaps them in, with the draft
   model's state, and only the new message is prefilled.

A conversation leaves the context when another request starts (`_swap_out_idle`), takes its slot
(`claim`) or needs its cells (`make_room`). Each of those first calls `_swap_out`. It leaves RAM
when a later turn supersedes it (`HostCache.offer`), or for want of room (`HostCache.shrink`).
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

from spectune.runtime.kvcache.conversation import WORTH_KEEPING_TOKENS, Entry, Origin, is_superseded
from spectune.runtime.kvcache.host_cache import HostCache
from spectune.runtime.kvcache.index import PrefixIndex
from spectune.runtime.kvcache.slots import DrafterCache, Slots
from spectune.runtime.model import Context
from spectune.runtime.request import Request
from spectune.runtime.retention import TAIL_TOKENS, thin
from spectune.runtime.sampling.sequence import Sequence


class Source(NamedTuple):
    """A slot whose cells a new request could share."""

    slot: int
    saved_cells: int


class KVCacheManager:
    def __init__(
        self, target: Context, drafters: Mapping[str, DrafterCache], ram_bytes: float
    ) -> None:
        self._target = target
        self._index = PrefixIndex[Entry]()
        self._slots = Slots(target, drafters)
        self.host_cache = HostCache(self._slots, self._index, ram_bytes)
        self._slots_by_age = list(range(len(target.cached)))
        """The one that was claimed longest ago comes first."""

    def best_slot(self, free: Collection[int], request: Request) -> int:
        """Picks a free slot that the request would overwrite little of, or else the oldest."""
        shared = self._match(request.owner, list(request.prompt))
        entries = [self._slots.entries[slot] for slot in self._slots_by_age if slot in free]
        superseded = [
            entry
            for entry in entries
            if is_superseded(entry, shared.get(entry, 0), len(request.prompt))
        ]
        return max(superseded, key=lambda entry: shared.get(entry, 0), default=entries[0]).slot

    def best_source(self, sequence: Sequence, slots: Collection[int]) -> Source:
        """Picks, of those slots, the one that shares most with the sequence, or else its own."""
        best = Source(sequence.slot, 0)
        if not sequence.may_reuse_cache:
            return best
        shared = self._match(sequence.request.owner, sequence.tokens[:-1])
        for slot in slots:
            entry = self._slots.entries[slot]
            saved_cells = self._target.cells.shareable(entry.reusable_tokens(shared.get(entry, 0)))
            if saved_cells > best.saved_cells:
                best = Source(slot, saved_cells)
        return best

    def claim(self, sequence: Sequence, busy: Collection[int], source: int | None = None) -> int:
        """Leaves in the sequence's slot the longest start of its text that the cache can give.

        With a `source`, only that slot may give it. Returns the furthest position at which the
        text parts from an earlier prompt, or 0. The next prompt may well part there too.
        """
        slot = sequence.slot
        own_entry = self._slots.entries[slot]
        busy = {*busy, slot}
        self._slots_by_age.remove(slot)
        self._slots_by_age.append(slot)

        matches = self._match(sequence.request.owner, sequence.tokens)
        shared = self._reusable_matches(sequence, matches, source)
        fork_position = _furthest_fork(shared)
        best = max([own_entry, *shared], key=lambda entry: _gain(entry, shared.get(entry, 0)))

        if not is_superseded(own_entry, matches.get(own_entry, 0), len(sequence.tokens)):
            self._swap_out(slot)
        self._index.remove(own_entry)
        self._slots.cut_drafters(slot, shared.get(own_entry, 0))
        if best is not own_entry or own_entry not in shared:
            self._target.keep(slot, 0)
        own_entry.origin = Origin(sequence.request.owner, len(sequence.tokens))
        if best in shared and self.make_room(best.new_cells, busy):
            best.restore(slot, shared[best])

        self._swap_out_idle(busy)
        self.host_cache.shrink(slot)
        return fork_position

    def checkpoint(self, slot: int, is_opening: bool) -> None:
        """Lets a later prompt start from all that the slot holds now."""
        with suppress(MemoryError):  # That prompt is then prefilled from further back.
            self._target.checkpoint(slot, is_opening)
        checkpoints = self._target.checkpoints[slot]
        while len(checkpoints) > self._target.retention.checkpoints:
            thin(checkpoints)
        self.host_cache.shrink(slot)

    def make_room(self, cells: int, busy: Collection[int]) -> bool:
        """Evicts idle slots, oldest first, until so many cells are free. Says whether they are."""
        while self._target.size - self._target.cells.held() < cells:
            idle = self._idle_slots(busy)
            if not idle:
                return False
            self._swap_out(idle[0])  # Its conversation is lost if no tier has room.
            self._slots.clear(idle[0])
        return True

    def clear(self) -> None:
        """Empties every slot, and keeps nothing of it. No request may be running."""
        for entry in self._slots.entries:
            self._index.remove(entry)
            self._slots.clear(entry.slot)

    def _swap_out(self, slot: int) -> bool:
        """Offers a slot's conversation to the tier below. Says whether the slot may be emptied."""
        return self.host_cache.offer(slot)

    def _swap_out_idle(self, busy: Collection[int]) -> None:
        """One that does not fit in RAM stays in its slot until its cells are needed."""
        for slot in self._idle_slots(busy):
            is_trivial = len(self._target.cached[slot]) < WORTH_KEEPING_TOKENS
            if is_trivial or self._swap_out(slot):
                self._slots.clear(slot)

    def _idle_slots(self, busy: Collection[int]) -> list[int]:
        cached = self._target.cached
        return [slot for slot in self._slots_by_age if slot not in busy and cached[slot]]

    def _match(self, owner: str, tokens: list[int]) -> dict[Entry, int]:
        """Slots grow at every step, so they are indexed only now, when somebody asks."""
        for entry in self._slots.entries:
            if entry.origin.owner == owner:
                self._index.put(entry, owner, entry.tokens)
        return self._index.match(owner, tokens)

    def _reusable_matches(
        self, sequence: Sequence, matches: Mapping[Entry, int], source: int | None
    ) -> dict[Entry, int]:
        """The last token is left out even if it is cached, because its logits are not."""
        most_tokens = len(sequence.tokens) - 1
        if not sequence.may_reuse_cache or not most_tokens:
            return {}
        return {
            entry: min(count, most_tokens)
            for entry, count in matches.items()
            if source is None or entry is self._slots.entries[source]
        }


def _gain(entry: Entry, shared_tokens: int) -> int:
    """Returns the prefill that starting from the entry saves, in tokens."""
    return entry.reusable_tokens(shared_tokens) - entry.overhead_tokens


def _furthest_fork(shared: Mapping[Entry, int]) -> int:
    forks = [
        count for entry, count in shared.items() if count + TAIL_TOKENS < entry.origin.prompt_tokens
    ]
    return max(forks, default=0)
