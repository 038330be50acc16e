"""What the heads that have a cache share: room in it, and their part of a saved conversation."""

from collections import deque
from itertools import islice

import numpy as np

from spectune.runtime.drafters import Drafter
from spectune.runtime.kvcache.conversation import DrafterState
from spectune.runtime.model import Context, State
from spectune.runtime.sampling.sequence import Sequence

_SAVED_TOKENS = 512


class HeadDrafter(Drafter):
    """A conversation is saved with the target's last hidden states, to fill the cache from."""

    def __init__(self, target: Context, hidden_states: list[deque[State]], width: int) -> None:
        self._target = target
        self._hidden_states = hidden_states
        self._state_bytes = width * np.dtype(np.float32).itemsize
        self._running_slots: set[int] = set()

    def start(self, sequence: Sequence) -> None:
        self._running_slots.add(sequence.slot)

    def finish(self, sequence: Sequence) -> None:
        self._running_slots.discard(sequence.slot)

    def state_bytes(self, slot: int) -> int:
        return min(len(self._hidden_states[slot]), _SAVED_TOKENS) * self._state_bytes

    def save(self, slot: int) -> DrafterState | None:
        states = list(islice(reversed(self._hidden_states[slot]), _SAVED_TOKENS))
        if not states:
            return None
        end = len(self._target.cached[slot])
        data = bytearray(np.concatenate(states[::-1]).data)
        return DrafterState(end - len(states), end, data)

    def load(self, slot: int, state: DrafterState, tokens: list[int]) -> None:
        count = len(self._target.cached[slot]) - state.start
        is_same_width = len(state.data) == (state.end - state.start) * self._state_bytes
        if count > 0 and is_same_width:
            states = np.frombuffer(state.data, np.float32).reshape(state.end - state.start, -1)
            self._hidden_states[slot].clear()
            self._hidden_states[slot].extend(states[:count])

    def _make_room(self) -> bool:
        """Its cache has the target's size and shares no cells. Says whether the requests fit."""
        cells = self._target.cells
        slots = range(len(self._target.cached))
        if cells.fit_unshared(self._target.size, slots):
            return True
        for slot in slots:
            if slot not in self._running_slots:
                self.keep(slot, 0)
        return cells.fit_unshared(self._target.size, self._running_slots)
