"""What the daemon and its grammar processes agree on."""

from dataclasses import dataclass
from enum import Enum, auto

COMPILE_SECONDS = 2.0
COMPILE_SECONDS_PER_MIB = 8.0
"""CPU time, on top of the first. Generated schemas take about 4 s a MiB."""
STEP_SECONDS = 0.25
"""The most CPU time that a grammar can save up, and so the longest that it holds the engine."""
TOKEN_SECONDS = 0.05
"""What it earns with each token. A mask of 150,000 tokens for a recursive GBNF takes 10 ms."""
MEMORY_BYTES = 256 * 2**20


class Reply(Enum):
    STARTED = auto()
    """With the process's id."""
    DONE = auto()
    FAILED = auto()
    """With a `RequestError`."""
    TOKENIZE = auto()
    """A question in return: only the daemon has the model's tokenizer."""


@dataclass(frozen=True, slots=True)
class Pieces:
    """A vocabulary. A token that no text matches has no bytes."""

    tokens: list[bytes]
    end_tokens: frozenset[int]
