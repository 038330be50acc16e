"""What a cache keeps so that a later prompt can start from the middle of an earlier text."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Retention:
    swa_full: bool = False
    checkpoints: int = 32
    """The most for one conversation."""
    spacing: int = 8192
    """Tokens between those in the middle of a prompt."""


DEFAULT_RETENTION = Retention()
