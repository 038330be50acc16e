"""Drives the engine: plan, step, report. It keeps the first and the last out of the passes' way.

Nothing else in the loop knows whether the target leaves the host free while it runs.

    On a GPU:   pass 1 | pass 2              | pass 3
                plan 2 | report 1, plan 3    | report 2, plan 4

    On a CPU:   plan | pass 1 | pass 2 | pass 3 | report 1, 2 and 3 | plan | pass 4 ...

Each pass empties a CPU's caches, after which any code runs several times slower. So quick steps
there share one plan and are reported together, and slow ones are reported at once.
"""

from collections import deque
from collections.abc import Callable

from spectune.runtime.engine.engine import Engine
from spectune.runtime.engine.pending_step import PendingStep
from spectune.runtime.plan import Plan, RequestView
from spectune.runtime.step import Step

_GROUP_SECONDS = 0.08
"""The steps that share a plan take no longer than this together."""


class Pipeline:
    def __init__(
        self,
        engine: Engine,
        choose: Callable[[list[RequestView]], Plan],
        observe: Callable[[Step], None],
    ) -> None:
        self._engine = engine
        self._choose = choose
        self._observe = observe
        self._unreported: deque[PendingStep] = deque()
        self._next_plan: Plan | None = None

    def step(self) -> None:
        """Runs one step of the engine, unless every request is waiting for the cache.

        It is observed now, or within the next few.
        """
        if self._engine.has_moves:
            self.flush()
            self._engine.move_conversations()
        if not self._engine.can_step:
            return
        if self._engine.target.is_async and not self._engine.is_prefilling:
            self._step_beside_reports()
        else:
            self._step_then_report()

    def flush(self) -> None:
        """Reports every step and drops the plan. Call it before adding or removing a request."""
        self._next_plan = None
        while self._unreported:
            self._observe(self._unreported.popleft().report())

    def _step_beside_reports(self) -> None:
        def report_and_plan() -> None:
            self.flush()
            self._next_plan = self._new_plan()

        plan = self._next_plan or self._new_plan()
        pending = self._run(plan, report_and_plan, is_overlapped=True)
        if not self._engine.sequences:
            self.flush()
        elif pending.changes_requests:
            self._next_plan = None

    def _step_then_report(self) -> None:
        plan = self._next_plan
        if not plan:
            self.flush()
            plan = self._new_plan()
        pending = self._run(plan, lambda: None, is_overlapped=False)
        if self._may_repeat(pending):
            self._next_plan = plan
        else:
            self.flush()

    def _run(self, plan: Plan, idle_work: Callable[[], None], is_overlapped: bool) -> PendingStep:
        self._next_plan = None
        pending = self._engine.step(plan, idle_work=idle_work, is_overlapped=is_overlapped)
        self._unreported.append(pending)
        if pending.idle_work_error:
            raise pending.idle_work_error
        return pending

    def _new_plan(self) -> Plan:
        return self._choose(self._engine.tuned_requests())

    def _may_repeat(self, pending: PendingStep) -> bool:
        """Says whether the plan still holds, and another such step fits in the group's time."""
        if pending.is_prefill or pending.changes_requests or not pending.plan.is_repeatable:
            return False
        next_end = pending.timer.ended_at + pending.timer.seconds
        return next_end - self._unreported[0].timer.started_at < _GROUP_SECONDS
