"""What the drafters spend, booked to the step that it belongs to."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from spectune.runtime.draft import Pass, Work


@dataclass(slots=True)
class DrafterTimings:
    """One step's timings. `Step` explains them."""

    passes: list[Pass] = field(default_factory=list)
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    update_seconds: float = 0.0
    start_seconds: float = 0.0


class Stopwatch:
    """Each `charge` books the time since `started_at` to a drafter."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.timings = DrafterTimings()
        """The present step's."""
        self._starts = DrafterTimings()
        """What taking requests on has cost, until a step that decodes reports it."""

    def begin_step(self, is_prefill: bool) -> DrafterTimings:
        if is_prefill:
            self.timings = DrafterTimings()
        else:
            self.timings = self._starts
            self.forget_starts()
        return self.timings

    def forget_starts(self) -> None:
        self._starts = DrafterTimings()

    def charge(self, drafter: str, started_at: float) -> None:
        self.timings.seconds[drafter] += self.clock() - started_at

    def charge_update(self, drafter: str, started_at: float) -> None:
        seconds = self.clock() - started_at
        self.timings.seconds[drafter] += seconds
        self.timings.update_seconds += seconds

    def charge_start(self, drafter: str, started_at: float) -> None:
        seconds = self.clock() - started_at
        self._starts.seconds[drafter] += seconds
        self._starts.start_seconds += seconds

    def run_uncharged(self, works: Sequence[Work]) -> None:
        """Time beside a pass of the target delays nothing, so it is charged to nobody."""
        if not works:
            return
        timings = self.timings
        self.timings = DrafterTimings()
        try:
            for work in works:
                work()
        finally:
            self.timings = timings
