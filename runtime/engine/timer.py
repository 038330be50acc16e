"""Times the phases of a step."""

from collections.abc import Callable
from typing import Self


class PhaseTimer:
    """Each phase is timed from the end of the one before, so that no moment goes uncounted."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.started_at = clock()
        self.ended_at = self.started_at
        self.phase_seconds: dict[str, float] = {}
        self._clock = clock
        self._phase = ""

    @property
    def seconds(self) -> float:
        return self.ended_at - self.started_at

    def phase(self, name: str) -> Self:
        """Use it in a `with` statement. A device waits for this, so it is no generator."""
        self._phase = name
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        now = self._clock()
        self.phase_seconds[self._phase] = now - self.ended_at
        self.ended_at = now
