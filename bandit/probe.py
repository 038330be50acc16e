"""When a quarantined arm gets another look."""


class ProbeSchedule:
    """Every `interval_steps`, once serving has earned what the probe will cost.

    >>> probes = ProbeSchedule(interval_steps=2, max_share=0.1)
    >>> probes.served(10), probes.served(10), probes.allows(2.0), probes.allows(2.1)
    (None, None, True, False)
    """

    def __init__(self, *, interval_steps: int, max_share: float) -> None:
        self._interval_steps = interval_steps
        self._max_share = max_share
        self._steps = 0
        self.credit_passes = 0.0

    @property
    def is_due(self) -> bool:
        return self._steps >= self._interval_steps

    def allows(self, passes: float) -> bool:
        return self.is_due and passes <= self.credit_passes

    def served(self, passes: float) -> None:
        self._steps += 1
        self.credit_passes += passes * self._max_share

    def probed(self, passes: float) -> None:
        self._steps = 0
        self.credit_passes -= passes
