"""The first tier: the slots of the target's context, and the drafters' caches that follow them."""

from collections.abc import Mapping
from dataclasses import dataclass

from spectune.runtime.images import as_text
from spectune.runtime.kvcache.blocks import Block, blocks_of
from spectune.runtime.kvcache.conversation import Conversation, DrafterState, Entry, Origin
from spectune.runtime.kvcache.index import PrefixIndex
from spectune.runtime.model import Context
from spectune.runtime.retention import reach


class DrafterCache:
    """A drafter's own cache. Each of its slots holds a start of the conversation in the target's.

    So a drafter matches no prefixes: it is told what happens to each slot. It may always hold less
    than it is offered, and then catches up. These defaults suit one that keeps nothing.
    """

    def keep(self, slot: int, count: int) -> None:
        """Forgets all but the first `count` tokens."""

    def copy(self, source: int, slot: int, count: int) -> None:
        """May take `count` tokens from another slot, whose conversation begins in the same way."""

    def state_bytes(self, slot: int) -> int:
        """Returns the most that `save` would take."""
        return 0

    def save(self, slot: int) -> DrafterState | None:
        return None

    def load(self, slot: int, state: DrafterState, tokens: list[int]) -> None:
        """May take back what `save` gave for those tokens, of which the target now has a start."""


@dataclass(slots=True, eq=False)
class SlotEntry:
    """Whatever conversation a slot holds. Another slot shares its cells, which takes no time."""

    target: Context
    slot: int
    origin: Origin
    is_leaving: bool = False
    """Whether it is being swapped out, so that nothing may count on its cells staying."""
    is_loading: bool = False
    """Whether it is being swapped in, and so is of no use yet."""

    @property
    def tokens(self) -> list[int]:
        return self.target.cached[self.slot]

    def reusable_tokens(self, shared_tokens: int) -> int:
        floor = self.target.floor(self.slot)
        return reach(shared_tokens, floor, self.target.checkpoints[self.slot])


class Slots:
    """Moves a conversation in the target's context and in every drafter's cache at once."""

    def __init__(
        self, target: Context, drafters: Mapping[str, DrafterCache], index: PrefixIndex[Entry]
    ) -> None:
        self.target = target
        self.entries = [
            SlotEntry(target, slot, Origin("", 0)) for slot in range(len(target.cached))
        ]
        self._drafters = drafters
        self._index = index

    def match(self, owner: str, tokens: list[int]) -> dict[Entry, int]:
        """Asks the whole index. Slots grow at every step, so they are put in it only now."""
        for entry in self.entries:
            if entry.is_loading:
                self._index.remove(entry)
            elif entry.origin.owner == owner:
                self._index.put(entry, owner, entry.tokens)
        return self._index.match(owner, tokens)

    def assign(self, slot: int, origin: Origin) -> None:
        self._index.remove(self.entries[slot])
        self.entries[slot].origin = origin

    def clear(self, slot: int) -> None:
        self.target.keep(slot, 0)
        self.cut_drafters(slot, 0)

    def cut_drafters(self, slot: int, count: int) -> None:
        for drafter in self._drafters.values():
            drafter.keep(slot, count)

    def copy(self, source: int, slot: int, count: int) -> None:
        self.target.copy(source, slot, count)
        for drafter in self._drafters.values():
            drafter.copy(source, slot, count)

    def blocks(self, slot: int) -> list[Block]:
        entry = self.entries[slot]
        return blocks_of(entry.origin.owner, entry.tokens) if self.target.has_blocks else []

    def drafter_bytes(self, slot: int) -> int:
        return sum(drafter.state_bytes(slot) for drafter in self._drafters.values())

    def save(self, slot: int, *, with_drafters: bool = True) -> Conversation:
        drafter_states = {}
        for name, drafter in self._drafters.items():
            if with_drafters and (state := drafter.save(slot)):
                drafter_states[name] = state
        return Conversation(
            origin=self.entries[slot].origin,
            tokens=list(self.target.cached[slot]),
            blocks=self.blocks(slot),
            rest=self.target.save_rest(slot),
            floor=self.target.floor(slot, once_saved=True),
            checkpoints=list(self.target.checkpoints[slot]),
            drafters=drafter_states,
        )

    def finish_load(self, slot: int, conversation: Conversation, count: int) -> None:
        """Leaves the first `count` tokens in a slot that has been given their blocks."""
        tokens = conversation.tokens
        self.target.load_rest(slot, tokens, conversation.rest, conversation.checkpoints)
        self.target.keep(slot, count)
        for name, drafter in self._drafters.items():
            if state := conversation.drafters.get(name):
                drafter.load(slot, state, as_text(tokens))
                drafter.keep(slot, count)
