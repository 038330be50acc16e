"""The first tier: the slots of the target's context, and the drafters' caches that follow them."""

from collections.abc import Mapping
from dataclasses import dataclass

from spectune.runtime.kvcache.conversation import ConversationState, DrafterState, Origin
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

    def load(self, slot: int, state: DrafterState) -> None:
        """May take back what `save` gave."""


class Slots:
    """Moves a conversation in the target's context and in every drafter's cache at once."""

    def __init__(self, target: Context, drafters: Mapping[str, DrafterCache]) -> None:
        self.target = target
        self.entries = [SlotEntry(self, slot, Origin("", 0)) for slot in range(len(target.cached))]
        self._drafters = drafters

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

    def drafter_bytes(self, slot: int) -> int:
        return sum(drafter.state_bytes(slot) for drafter in self._drafters.values())

    def save(self, slot: int, *, with_drafters: bool) -> ConversationState:
        drafter_states = {}
        for name, drafter in self._drafters.items():
            if with_drafters and (state := drafter.save(slot)):
                drafter_states[name] = state
        return ConversationState(
            origin=self.entries[slot].origin,
            tokens=list(self.target.cached[slot]),
            target=self.target.save(slot),
            floor=self.target.floor(slot, once_saved=True),
            checkpoints=list(self.target.checkpoints[slot]),
            drafters=drafter_states,
        )

    def load(self, slot: int, state: ConversationState, count: int) -> None:
        """Puts the first `count` tokens of a saved conversation in the slot."""
        self.target.load(slot, state.tokens, state.target, state.checkpoints)
        self.target.keep(slot, count)
        for name, drafter_state in state.drafters.items():
            self._drafters[name].load(slot, drafter_state)
            self._drafters[name].keep(slot, count)


@dataclass(slots=True, eq=False)
class SlotEntry:
    """Whatever conversation a slot holds. Another slot shares its cells, which takes no time."""

    slots: Slots
    slot: int
    origin: Origin
    overhead_tokens = 0
    new_cells = 0

    @property
    def tokens(self) -> list[int]:
        return self.slots.target.cached[self.slot]

    def reusable_tokens(self, shared_tokens: int) -> int:
        target = self.slots.target
        return reach(shared_tokens, target.floor(self.slot), target.checkpoints[self.slot])

    def restore(self, slot: int, shared_tokens: int) -> None:
        if slot == self.slot:
            self.slots.target.keep(slot, shared_tokens)
        else:
            self.slots.copy(self.slot, slot, shared_tokens)
