"""Notices that the text has become a different kind of text."""


class ChangeDetector:
    """Fires when the speed-up's moving average stays away from its mean since the last change.

    It is fed costs at learned prices and not the wall clock, so a slower machine is no change.
    A change for the better counts too, or long drafts would stay quarantined when chat turns
    into code.

    >>> detector = ChangeDetector(weight=0.05, margin=0.3, patience=30, cooldown=50)
    >>> [step for step in range(400) if detector.observe(1 if step < 200 else 3, 1.0)]
    [232]
    """

    def __init__(self, *, weight: float, margin: float, patience: int, cooldown: int) -> None:
        self._weight = weight
        self._margin = margin
        self._patience = patience
        self._cooldown = cooldown
        self._recent_tokens = self._recent_passes = 0.0
        self._restart()

    def observe(self, tokens: float, passes: float) -> bool:
        self._recent_tokens += self._weight * (tokens - self._recent_tokens)
        self._recent_passes += self._weight * (passes - self._recent_passes)
        self._observations += 1
        if self._observations <= self._cooldown or not self._is_away():
            # The reference is held still while the average is away, or it would follow it.
            self._reference_tokens += tokens + self._away_tokens
            self._reference_passes += passes + self._away_passes
            self._away, self._away_tokens, self._away_passes = 0, 0.0, 0.0
            return False
        self._away += 1
        self._away_tokens += tokens
        self._away_passes += passes
        if self._away < self._patience:
            return False
        self._restart()
        return True

    def _is_away(self) -> bool:
        if not self._reference_passes:
            return False
        recent = self._recent_tokens / self._recent_passes
        return abs(recent * self._reference_passes / self._reference_tokens - 1) > self._margin

    def _restart(self) -> None:
        self._observations = self._away = 0
        self._reference_tokens = self._reference_passes = 0.0
        self._away_tokens = self._away_passes = 0.0
