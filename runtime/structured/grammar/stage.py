"""A constraint behind a stage, which decides what it sees of the answer, and may force tokens."""

from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from spectune.runtime.errors import RequestError
from spectune.runtime.request import Constraint


class Stage(Protocol):
    """One place in an answer. It never changes, so a draft can be tried from it."""

    @property
    def forced(self) -> int | None: ...

    @property
    def binds(self) -> bool:
        """Whether the constraint behind it has a say in the next token."""

    def after(self, token: int) -> tuple[Self, tuple[int, ...]]:
        """The next place, and the tokens that the constraint is shown on the way."""


_Place = tuple[Stage, tuple[int, ...]]


class Staged:
    def __init__(self, stage: Stage, inner: Constraint | None, size: int) -> None:
        self._inner = inner
        self._size = size
        self._places: dict[tuple[int, ...], _Place | None] = {(): (stage, ())}
        self._stage = stage
        self._tried: list[int] = []

    def allows(self, tokens: list[int]) -> bool:
        place = self._place(tuple(tokens))
        is_allowed = place is not None and (not self._inner or self._inner.allows([*place[1]]))
        self._tried = [] if is_allowed or len(tokens) > 1 else tokens[:]
        return is_allowed

    def forced(self, after: list[int]) -> int | None:
        if not (place := self._place(tuple(after))):
            return None
        stage, shown = place
        if stage.forced is None and stage.binds and self._inner:
            return self._inner.forced([*shown])
        return stage.forced

    def mask(self) -> NDArray[np.bool_]:
        if (forced := self._stage.forced) is not None:
            return np.equal(np.arange(self._size), forced)
        if self._stage.binds and self._inner:
            return self._inner.mask()
        mask = np.ones(self._size, np.bool_)
        # A token may complete a trigger and break the grammar at once. The last that was tried is
        # the sampler's own, so the mask does not depend on the draft.
        mask[self._tried] = False
        return mask

    def accept(self, token: int) -> None:
        if not (place := self._place((token,))):
            raise RequestError(f"The grammar does not allow token {token} here.")
        self._stage, shown = place
        self._places, self._tried = {(): (self._stage, ())}, []
        if self._inner:
            for each in shown:
                self._inner.accept(each)

    def _place(self, path: tuple[int, ...]) -> _Place | None:
        known = len(path)
        while path[:known] not in self._places:
            known -= 1
        place = self._places[path[:known]]
        for at in range(known, len(path)):
            if place and place[0].forced in (None, path[at]):
                stage, shown = place[0].after(path[at])
                place = stage, place[1] + shown
            else:
                place = None
            self._places[path[: at + 1]] = place
        return place
