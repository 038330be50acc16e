"""Learns from each step what things cost, and what is due to be timed again."""

from collections.abc import Sequence

from spectune.runtime.step import Step
from spectune.tuner.policy.costs.model import DRAFT_WIDTHS, CostModel
from spectune.tuner.policy.costs.overhead import Overhead
from spectune.tuner.policy.costs.retry import RetrySchedule, Timed


class StepCosts:
    """They belong to the machine, so every regime and load shares them."""

    def __init__(self, drafters: Sequence[str], optimism: float) -> None:
        self.model = CostModel(drafters)
        self.retries = RetrySchedule()
        self._overhead = Overhead()
        self._optimism = optimism
        self.is_async = False
        self.refresh(0)

    def refresh(self, depth: int) -> None:
        self.expected = self.model.costs(depth, self._overhead.upkeep, self._overhead.search)
        self.optimistic = self.model.optimistic(self.expected, depth, self._optimism, self.is_async)

    def observe(self, step: Step, is_adaptive: bool) -> None:
        self.is_async = step.is_async
        seconds = self._overhead.verify_seconds(step, is_adaptive, self.expected.pass_seconds)
        if self.model.is_news(step.repeats, seconds) or step.draft_passes or step.plan.retry:
            self.model.observe(
                step.depth, step.width, seconds, step.draft_passes, step.plan.retry, step.repeats
            )
            self.refresh(step.depth)
        self._overhead.observe(step, is_adaptive, self.expected.pass_seconds)

    def passes(self, step: Step) -> float:
        """What its models' passes cost by the curves, which is free of the timings' noise."""
        costs = self.expected
        passes = costs.measured.item(step.width - 1) + (*costs.change, 0.0)[step.repeats]
        for drafter, width, _, repeats in step.draft_passes:
            passes += costs.draft_pass(drafter, width) + (*costs.draft_change[drafter], 0)[repeats]
        return passes

    def target_only_passes(self, step: Step) -> float:
        """What its tokens would have taken with no draft, at the same load."""
        return step.tokens * self.expected.token_passes(len(step.rounds))

    def pick_retry(self, requests: int, max_length: int, idle: list[str]) -> Timed | None:
        """Widths go in powers of two. The curve infers the others from those."""
        widths = [requests << each for each in range((max_length + 1).bit_length())]
        suspects = [each for each in widths if self.expected.measured.item(each - 1) > each]
        return self.retries.pick([*widths, *idle], [*suspects])

    def book_retries(self, step: Step, speedup: float) -> None:
        passes = self.passes(step)
        prefilled = (each.drafter for each in step.draft_passes if each.width > DRAFT_WIDTHS)
        self.retries.served(passes, [step.width, *prefilled])
        if step.plan.retry:
            ordinary = self.target_only_passes(step) / max(1.0, speedup)
            self.retries.retried(step.plan.retry, passes - ordinary)
