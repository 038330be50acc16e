"""What the daemon and its grammar processes agree on."""

from dataclasses import dataclass
from enum import Enum, auto

COMPILE_SECONDS = 2.0
"""CPU time. A coding agent's hundred tools take about a twentieth of it."""
STEP_SECONDS = 0.25
"""The most CPU time that a grammar can save up, and so the longest that it holds the engine."""
TOKEN_SECONDS = 0.025
"""What it earns with each token of the answer."""
MEMORY_BYTES = 256 * 2**20


class Reply(Enum):
    DONE = auto()
    FAILED = auto()
    """With a message for the user."""
    TOKENIZE = auto()
    """A question in return: only the daemon has the model's tokenizer."""


@dataclass(frozen=True, slots=True)
class Pieces:
    """A vocabulary. A token that no text matches has no bytes."""

    tokens: list[bytes]
    end_tokens: frozenset[int]
