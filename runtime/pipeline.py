"""Keeps a device busy: one step is observed, and the next planned, while another runs."""

from collections.abc import Callable

from spectune.runtime.draft_context import DraftContext
from spectune.runtime.engine import Engine, Flight
from spectune.runtime.plan import Plan
from spectune.runtime.step import Step


class Pipeline:
    """On a CPU a launch returns when its pass has ended, so there each step is observed at once."""

    def __init__(
        self,
        engine: Engine,
        choose: Callable[[list[DraftContext]], Plan],
        observe: Callable[[Step], None],
    ) -> None:
        self._engine = engine
        self._choose = choose
        self._observe = observe
        self._unobserved: Flight | None = None
        self._next_plan: Plan | None = None

    def turn(self) -> None:
        engine, plan, self._next_plan = self._engine, self._next_plan, None
        flight = engine.launch(plan or self._choose(engine.load))
        try:
            self.settle()
            if flight.overlaps:
                self._next_plan = self._choose(engine.load)
        finally:
            engine.collect(flight)
            self._unobserved = flight
        if not (flight.overlaps and engine.sequences):
            self.settle()
        elif flight.changes_load:
            self.replan()

    def replan(self) -> None:
        """Call it when a request is added."""
        self._next_plan = None

    def settle(self) -> None:
        """Leaves nothing for later. Call it before a request is removed."""
        flight, self._unobserved, self._next_plan = self._unobserved, None, None
        if flight:
            self._observe(flight.report())
