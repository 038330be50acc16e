"""What a step spends outside the models even when it drafts nothing."""

from spectune.runtime.step import Step
from spectune.tuner.policy import fading

STALL_RATIO = 10
"""A step counts as at most this many times its cost: a suspended laptop is not a slow arm."""


class _Mean:
    def __init__(self) -> None:
        self.value = self._weight = 0.0

    def observe(self, value: float) -> None:
        self._weight = fading.KEPT_IN_A_REQUEST * self._weight + 1
        self.value += (min(value, STALL_RATIO) - self.value) / self._weight


class Overhead:
    """In passes, for each request in a step.

    It is kept out of the cost curve, whose first width is the target-only of every speed-up.
    What the drafters spend beyond it comes with a wider draft, and is part of that width's cost.
    """

    def __init__(self) -> None:
        self._between = _Mean()
        self._update = _Mean()
        self._search = _Mean()

    @property
    def upkeep(self) -> float:
        """Under any arm, the drafters follow the text and the tuner learns."""
        return self._between.value + self._update.value

    @property
    def search(self) -> float:
        """The adaptive arm also asks the drafters, and weighs what they offer."""
        return self._search.value

    def verify_seconds(self, step: Step, is_adaptive: bool, pass_seconds: float) -> float:
        """The part of a step that its width accounts for."""
        if step.width == len(step.rounds):
            return step.target_seconds
        usual = (self._update.value + is_adaptive * self.search) * len(step.rounds) * pass_seconds
        return step.target_seconds + max(0.0, step.update_seconds + _search_seconds(step) - usual)

    def observe(self, step: Step, is_adaptive: bool, pass_seconds: float) -> None:
        unit_seconds = pass_seconds * len(step.rounds)
        self._between.observe((step.start_seconds + step.between_seconds) / unit_seconds)
        if step.width == len(step.rounds):
            self._update.observe(step.update_seconds / unit_seconds)
            if is_adaptive:
                self._search.observe(_search_seconds(step) / unit_seconds)


def _search_seconds(step: Step) -> float:
    model_seconds = sum(run.seconds for run in step.draft_passes)
    return max(0.0, step.phase_seconds.get("draft", 0.0) - model_seconds)
