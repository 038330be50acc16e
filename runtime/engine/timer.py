"""Times the phases of a step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


class PhaseTimer:
    """Each phase is timed from the end of the one before, so that no moment goes uncounted."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.started_at = clock()
        self.ended_at = self.started_at
        self.phase_seconds: dict[str, float] = {}
        self._clock = clock

    @property
    def seconds(self) -> float:
        return self.ended_at - self.started_at

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        yield
        now = self._clock()
        self.phase_seconds[name] = now - self.ended_at
        self.ended_at = now
