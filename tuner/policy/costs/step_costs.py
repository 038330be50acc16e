"""Learns from each step what things cost, and what is due to be timed again."""

from collections.abc import Sequence

from spectune.runtime.step import Step
from spectune.tuner.policy.costs.experts import Experts
from spectune.tuner.policy.costs.model import CostModel
from spectune.tuner.policy.costs.overhead import Overhead
from spectune.tuner.policy.costs.retry import RetrySchedule, Timed
from spectune.tuner.policy.costs.table import DRAFT_WIDTHS, change_passes


class StepCosts:
    """They belong to the machine, so every regime and load shares them."""

    def __init__(
        self, drafters: Sequence[str], optimism: float, experts: Experts | None = None
    ) -> None:
        self.model = CostModel(drafters, experts)
        self.retries = RetrySchedule()
        self.retries.expire(1)  # All else is measured by it, and it may have been timed badly.
        self._overhead = Overhead()
        self._optimism = optimism
        self._idle_seconds = 0.0
        self.refresh(0)

    def refresh(self, depth: int) -> None:
        self.expected = self.model.costs(
            depth,
            upkeep=self._overhead.upkeep,
            search=self._overhead.search,
            idle_seconds=self._idle_seconds,
        )
        self.optimistic = self.model.optimistic(self.expected, depth, self._optimism)

    def observe(self, step: Step, is_adaptive: bool) -> None:
        self._idle_seconds = step.idle_seconds
        seconds = self._overhead.verify_seconds(step, is_adaptive, self.expected.pass_seconds)
        if self.model.is_news(step.repeats, seconds) or step.draft_passes or step.plan.retry:
            is_surprise = self.model.observe(
                depth=step.depth,
                width=step.width,
                seconds=seconds,
                draft_passes=step.draft_passes,
                retry=step.plan.retry,
                repeats=step.repeats,
            )
            if is_surprise:  # Only a pass with no draft tells a new pace from a wrong curve.
                self.retries.expire(len(step.rounds))
            self.refresh(step.depth)
        self._overhead.observe(step, is_adaptive, self.expected.pass_seconds)

    def passes(self, step: Step) -> float:
        """Returns what its models' passes cost by the curves, free of the timings' noise."""
        costs = self.expected
        passes = costs.measured.item(step.width - 1) + change_passes(costs.change, step.repeats)
        for drafter, width, _, repeats in step.draft_passes:
            change = change_passes(costs.draft_change[drafter], repeats)
            passes += costs.draft_pass(drafter, width) + change
        return passes

    def target_only_passes(self, step: Step) -> float:
        """Returns what its tokens would have taken with no draft, at the same load."""
        return step.tokens * self.expected.token_passes(len(step.rounds))

    def target_only_seconds(self, step: Step) -> float:
        return self.target_only_passes(step) * self.expected.pass_seconds

    def pick_retry(self, requests: int, max_length: int, idle: list[str]) -> Timed | None:
        """Widths go in powers of two. The curve infers the others from those."""
        doublings = (max_length + 1).bit_length()
        widths = [requests << doubling for doubling in range(doublings)]
        suspects = [width for width in widths if self.expected.measured.item(width - 1) > width]
        return self.retries.pick([*widths, *idle], [requests, *suspects])

    def book_retries(self, step: Step, speedup: float) -> None:
        passes = self.passes(step)
        prefilled = [run.drafter for run in step.draft_passes if run.width > DRAFT_WIDTHS]
        self.retries.served(passes, [step.width, *prefilled])
        if step.plan.retry:
            ordinary_passes = self.target_only_passes(step) / max(1.0, speedup)
            self.retries.retried(step.plan.retry, passes - ordinary_passes)
