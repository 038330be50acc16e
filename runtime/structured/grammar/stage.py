"""A constraint behind a stage, which decides what it sees of the answer, and may force tokens."""

from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from spectune.runtime.errors import RequestError
from spectune.runtime.request import Constraint


class Stage(Protocol):
    """A stage is one position in an answer. It is immutable, so a draft can be tried from it."""

    @property
    def forced(self) -> int | None: ...

    @property
    def binds(self) -> bool:
        """Says whether the inner constraint restricts the next token."""

    def after(self, token: int) -> tuple[Self, tuple[int, ...]]:
        """Returns the next stage, and the tokens that the inner constraint is shown on the way."""


_State = tuple[Stage, tuple[int, ...]]
"""The stage after a draft, and the tokens that the draft has shown to the inner constraint."""


class Staged:
    def __init__(self, stage: Stage, inner: Constraint | None, size: int) -> None:
        self._inner = inner
        self._vocabulary_size = size
        self._states: dict[tuple[int, ...], _State | None] = {(): (stage, ())}
        self._stage = stage
        self._refused: list[int] = []

    def allows(self, tokens: list[int]) -> bool:
        state = self._state_after(tuple(tokens))
        is_allowed = state is not None
        if state and self._inner:
            _, shown = state
            is_allowed = self._inner.allows([*shown])
        self._refused = [] if is_allowed or len(tokens) > 1 else tokens[:]
        return is_allowed

    def forced(self, after: list[int]) -> int | None:
        state = self._state_after(tuple(after))
        if not state:
            return None
        stage, shown = state
        if stage.forced is None and stage.binds and self._inner:
            return self._inner.forced([*shown])
        return stage.forced

    def mask(self) -> NDArray[np.bool_]:
        forced = self._stage.forced
        if forced is not None:
            return np.equal(np.arange(self._vocabulary_size), forced)
        if self._stage.binds and self._inner:
            return self._inner.mask()
        mask = np.ones(self._vocabulary_size, np.bool_)
        # A token may complete a trigger and break the grammar at once. The last that was tried is
        # the sampler's own, so the mask does not depend on the draft.
        mask[self._refused] = False
        return mask

    def accept(self, token: int) -> None:
        state = self._state_after((token,))
        if not state:
            raise RequestError(f"The grammar does not allow token {token} here.")
        self._stage, shown = state
        self._states = {(): (self._stage, ())}
        self._refused = []
        if self._inner:
            for shown_token in shown:
                self._inner.accept(shown_token)

    def _state_after(self, path: tuple[int, ...]) -> _State | None:
        """Walks on from the longest cached prefix. Returns None if a stage forces another token."""
        cached_length = len(path)
        while path[:cached_length] not in self._states:
            cached_length -= 1
        state = self._states[path[:cached_length]]
        for index in range(cached_length, len(path)):
            if state:
                stage, shown = state
                if stage.forced in (None, path[index]):
                    stage, newly_shown = stage.after(path[index])
                    state = stage, shown + newly_shown
                else:
                    state = None
            self._states[path[: index + 1]] = state
        return state
