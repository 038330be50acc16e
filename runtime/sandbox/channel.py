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
    """With the process's id."""
    DONE = auto()
    FAILED = auto()
    """With a `RequestError`, or only its cause."""


@dataclass(frozen=True, slots=True)
class ModelSource:
    """The model as the daemon loaded it. Its file may have been replaced or removed since."""

    libraries: list[str]
    """To load, in this order. The shims come last."""
    metadata: bytes
    """A GGUF file that has the model's metadata and none of its tensors."""
    kv_overrides: bytes
    """An array of `llama_model_kv_override`."""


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
