"""What the daemon and its helper processes agree on."""

from dataclasses import dataclass
from enum import Enum, auto

from spectune.runtime.errors import RequestError

MEMORY_BYTES = 256 * 2**20


class TooCostlyError(RequestError):
    """Some work ran out of time, of memory, or of its library's own fuel."""


class Reply(Enum):
    STARTED = auto()
    """With the process's id."""
    DONE = auto()
    FAILED = auto()
    """With a `RequestError`, or only its cause."""
    QUESTION = auto()
    """One in return, about what only the daemon has."""


@dataclass(frozen=True, slots=True)
class Limits:
    """In seconds of CPU time."""

    start_seconds: float
    """For the first question."""
    step_seconds: float
    """The most that can be saved up for the later ones, and so the longest that one takes."""
    token_seconds: float
    """What each token of the answer earns."""
    memory_bytes: int = MEMORY_BYTES
