"""What a cache keeps so that a later prompt can start from the middle of an earlier text."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Retention:
    swa_full: bool = True


DEFAULT_RETENTION = Retention()
