"""What the daemon and its helper processes agree on."""

from dataclasses import dataclass
from enum import Enum, auto

from spectune.runtime.errors import RequestError, SpectuneError

MEMORY_BYTES = 256 * 2**20


class TooCostlyError(RequestError):
    """Some work ran out of time, of memory, or of its library's own fuel."""


class HelperError(SpectuneError):
    """A helper process could not be started. The next request tries again."""


class Reply(Enum):
    STARTED = auto()
    """It comes with the process's id."""
    DONE = auto()
    FAILED = auto()
    """It comes with a `RequestError`, or only its cause."""


@dataclass(frozen=True, slots=True)
class ModelSource:
    """The model as the daemon loaded it. Its file may have been replaced or removed since."""

    libraries: list[str]
    """The libraries to load, in this order. The shims come last."""
    metadata: bytes
    """A GGUF file that has the model's metadata and none of its tensors."""
    kv_overrides: bytes
    """An array of `llama_model_kv_override`."""


@dataclass(frozen=True, slots=True)
class Limits:
    """A helper process's limits. Times are in seconds of CPU time."""

    start_seconds: float
    """The time allowed for the first question."""
    step_seconds: float
    """The most time that can be saved up for later questions, and so the longest that one takes."""
    token_seconds: float
    """The time that each token of the answer earns."""
    memory_bytes: int = MEMORY_BYTES
