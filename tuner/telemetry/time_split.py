"""Where a request's time went, for those requests that ask."""

from dataclasses import dataclass
from weakref import WeakValueDictionary

from spectune.runtime.request import Request
from spectune.runtime.step import Step
from spectune.tuner.policy.costs.table import DRAFT_WIDTHS


@dataclass
class TimeSplit:
    """Holds a request's time after its first token.

    Requests that share a step each count all of it.
    """

    draft_seconds: float = 0.0
    draft_prefill_seconds: float = 0.0
    """The part of `draft_seconds` in which a drafter's model read text that it had not seen."""
    verify_seconds: float = 0.0
    """The time of the target's passes alone, without sampling or rolling back."""
    disturbed_steps: int = 0
    """The steps in that time which served other requests, beside this one or in its place."""
    last_step_number: int | None = None
    """The number of its latest step. None until its first token."""

    def note_turn(self, step: Step, step_number: int) -> None:
        """Takes each step that gave the request a token."""
        if self.last_step_number is not None:
            missed_steps = step_number - self.last_step_number - 1
            is_shared = len(step.rounds) > 1
            self.disturbed_steps += missed_steps + is_shared
        self.last_step_number = step_number

    def add(self, step: Step) -> None:
        self.draft_seconds += step.phase_seconds["draft"] + step.update_seconds
        self.verify_seconds += step.phase_seconds["verify"]
        self.draft_prefill_seconds += sum(
            draft_pass.seconds
            for draft_pass in step.draft_passes
            if draft_pass.width > DRAFT_WIDTHS
        )


class TimeSplits:
    def __init__(self) -> None:
        self._splits = WeakValueDictionary[Request, TimeSplit]()
        self._steps = 0

    def follow(self, request: Request) -> TimeSplit:
        """Returns a split that is kept up to date for as long as the caller holds it.

        Call this before the request is queued.
        """
        split = TimeSplit()
        self._splits[request] = split
        return split

    def observe(self, step: Step) -> None:
        self._steps += 1
        if not self._splits:
            return
        for round_ in step.rounds:
            split = self._splits.get(round_.request)
            if split and round_.tokens:
                split.note_turn(step, self._steps)
            if split and not step.is_prefill:
                split.add(step)
