"""A step from its start until it is reported, which may be during the next one."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from spectune.runtime.draft import Work
from spectune.runtime.drafters.timings import DrafterTimings
from spectune.runtime.engine.batch import BatchItem
from spectune.runtime.engine.timer import PhaseTimer
from spectune.runtime.plan import Plan
from spectune.runtime.request import Request
from spectune.runtime.step import Step


@dataclass(slots=True)
class PendingStep:
    """The engine fills it in as it goes. `Step` explains the fields that the two share."""

    plan: Plan
    is_prefill: bool
    is_overlapped: bool
    """Whether it will be reported beside the next pass, and so may leave work until then."""
    timer: PhaseTimer
    timings: DrafterTimings
    between_seconds: float
    items: list[BatchItem] = field(default_factory=list)
    idle_work: Sequence[Work] = ()
    depth: int = 0
    width: int = 0
    repeats: int = 0
    failures: dict[Request, Exception] = field(default_factory=dict)
    idle_work_error: Exception | None = None
    changes_requests: bool = False
    """Whether the next step has other requests, and so needs another plan."""

    def report(self) -> Step:
        rounds = []
        for item in self.items:
            request = item.running.request
            if request in self.failures:
                continue
            try:
                rounds.append(item.report())
            except Exception as error:
                self.failures[request] = error
        phase_seconds = self.timer.phase_seconds
        if self.is_prefill:
            phase_seconds = {"prefill": self.timer.seconds}
        return Step(
            plan=self.plan,
            rounds=tuple(rounds),
            failures=self.failures,
            depth=self.depth,
            width=self.width,
            repeats=self.repeats,
            is_prefill=self.is_prefill,
            draft_passes=tuple(self.timings.passes),
            phase_seconds=phase_seconds,
            idle_seconds=phase_seconds["verify"] if self.is_overlapped else 0.0,
            drafter_seconds=self.timings.seconds,
            update_seconds=self.timings.update_seconds,
            start_seconds=self.timings.start_seconds,
            between_seconds=self.between_seconds,
        )
