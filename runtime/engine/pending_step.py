"""A step that has been launched and is not yet reported."""

from dataclasses import dataclass

from spectune.runtime.drafters.pool import Timings
from spectune.runtime.engine.batch import Entry
from spectune.runtime.plan import Plan
from spectune.runtime.request import Request
from spectune.runtime.step import Step


@dataclass(slots=True)
class Flight:
    plan: Plan
    entries: list[Entry]
    timings: Timings
    depth: int
    width: int
    repeats: int
    is_prefill: bool
    overlaps: bool
    """Whether the device is still at work when the launch returns."""
    start_seconds: float
    between_seconds: float
    times: list[float]
    """When it started, was launched, was verified and ended."""
    faults: dict[Request, Exception]
    """The engine's."""
    changes_load: bool = False

    def report(self) -> Step:
        """Once it is collected. One that `overlaps` is reported before the next is collected."""
        started, launched, verified, ended = self.times
        phases = {"prefill": ended - started}
        if not self.is_prefill:
            phases = {"draft": launched - started, "verify": verified - launched}
            phases["accept"] = ended - verified
        rounds = []
        for entry in self.entries:
            try:
                rounds.append(entry.report())
            except Exception as error:
                self.faults.setdefault(entry.context.request, error)
        return Step(
            plan=self.plan,
            rounds=tuple(rounds),
            depth=self.depth,
            width=self.width,
            repeats=self.repeats,
            is_async=self.overlaps,
            is_prefill=self.is_prefill,
            draft_passes=tuple(self.timings.passes),
            phase_seconds=phases,
            drafter_seconds=self.timings.seconds,
            update_seconds=self.timings.update_seconds,
            start_seconds=self.start_seconds,
            between_seconds=self.between_seconds,
        )
