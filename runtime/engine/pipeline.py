"""Keeps the tuner and the other observers out of the way of the passes."""

from collections import deque
from collections.abc import Callable

from spectune.runtime.drafters.pool import DraftContext
from spectune.runtime.engine.engine import Engine
from spectune.runtime.engine.pending_step import Flight
from spectune.runtime.plan import Plan
from spectune.runtime.step import Step

_BATCH_SECONDS = 0.08


class Pipeline:
    """On a GPU, one step is observed and the next is planned while another runs.

    A CPU has no such time, and each pass empties its caches, after which any code runs several
    times slower. So quick steps there share one plan, and are observed together.
    """

    def __init__(
        self,
        engine: Engine,
        choose: Callable[[list[DraftContext]], Plan],
        observe: Callable[[Step], None],
    ) -> None:
        self._engine = engine
        self._choose = choose
        self._observe = observe
        self._unobserved: deque[Flight] = deque()
        self._next_plan: Plan | None = None

    def turn(self) -> None:
        engine, plan, self._next_plan = self._engine, self._next_plan, None
        if not plan and (not engine.target.is_async or engine.is_prefilling):
            self.settle()
        flight = engine.launch(plan or self._choose(engine.load))
        try:
            if engine.target.is_async:
                self.settle()
            if flight.overlaps:
                self._next_plan = self._choose(engine.load)
        finally:
            engine.collect(flight)
            self._unobserved.append(flight)
        if flight.overlaps and engine.sequences:
            self._next_plan = None if flight.changes_load else self._next_plan
        elif self._may_repeat(flight):
            self._next_plan = flight.plan
        else:
            self.settle()

    def replan(self) -> None:
        """Call it before a request is added, which may take long, so that no reply waits."""
        self.settle()

    def settle(self) -> None:
        """Leaves nothing for later. Call it before a request is removed."""
        self._next_plan = None
        while self._unobserved:
            if (step := self._unobserved.popleft().report()).rounds:
                self._observe(step)

    def _may_repeat(self, flight: Flight) -> bool:
        """If another such step would still end within the batch's time."""
        if flight.is_prefill or flight.changes_load or not flight.plan.is_repeatable:
            return False
        started, ended = flight.times[0], flight.times[-1]
        return 2 * ended - started - self._unobserved[0].times[0] < _BATCH_SECONDS
