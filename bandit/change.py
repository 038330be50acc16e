"""Notices that the text has become a different kind of text."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class _Sums:
    steps: int = 0
    tokens: float = 0.0
    passes: float = 0.0

    def __add__(self, other: "_Sums") -> "_Sums":
        return _Sums(
            self.steps + other.steps, self.tokens + other.tokens, self.passes + other.passes
        )


class ChangeDetector:
    """Fires when the speed-up's moving average stays away from its mean since the last change.

    It is fed learned costs and not the wall clock, so a slower machine is no change.
    A change for the better counts too, or long drafts would stay quarantined when chat turns
    into code.

    >>> detector = ChangeDetector(
    ...     weight=0.05, margin=0.3, patience=30, patience_tokens=0, cooldown=50
    ... )
    >>> [step for step in range(400) if detector.observe(1 if step < 200 else 3, 1.0)]
    [232]
    """

    def __init__(
        self, *, weight: float, margin: float, patience: int, patience_tokens: int, cooldown: int
    ) -> None:
        self._weight = weight
        self._margin = margin
        self._patience = patience
        self._patience_tokens = patience_tokens
        self._cooldown = cooldown
        self._recent_tokens = self._recent_passes = 0.0
        self._reference = _Sums()
        self._away = _Sums()

    def observe(self, tokens: float, passes: float) -> bool:
        self._recent_tokens += self._weight * (tokens - self._recent_tokens)
        self._recent_passes += self._weight * (passes - self._recent_passes)
        self._away += _Sums(1, tokens, passes)
        # The reference is held still while the average is away, or it would follow it.
        if self._reference.steps < max(1, self._cooldown) or not self._is_away():
            self._reference += self._away
            self._away = _Sums()
        if self._away.steps < self._patience or self._away.tokens < self._patience_tokens:
            return False
        self._reference = _Sums()
        self._away = _Sums()
        return True

    def _is_away(self) -> bool:
        recent = self._recent_tokens / self._recent_passes
        return abs(recent * self._reference.passes / self._reference.tokens - 1) > self._margin
