"""Training examples: texts, with the target's output at each token. Users know them as lessons."""

import zlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

CHOICES = 8
_HELD_OUT_ONE_IN = 16


class TargetOutput(NamedTuple):
    """Holds what the target computed at one token."""

    state: NDArray[np.float16]
    """Each tap is scaled to a mean square of 1."""
    choices: NDArray[np.int32]
    """The likeliest tokens to follow, best first."""
    shares: NDArray[np.float16]


class Example(NamedTuple):
    """Holds a text, and the outputs of its last tokens, one a row."""

    tokens: NDArray[np.int32]
    states: NDArray[np.float16]
    choices: NDArray[np.int32]
    shares: NDArray[np.float16]

    @classmethod
    def of(cls, tokens: list[int], outputs: list[TargetOutput]) -> "Example":
        return cls(
            tokens=np.array(tokens, np.int32),
            states=np.stack([output.state for output in outputs]),
            choices=np.stack([output.choices for output in outputs]),
            shares=np.stack([output.shares for output in outputs]),
        )

    @property
    def is_held_out(self) -> bool:
        """The text alone decides this, so that no later run can train on a held-out example."""
        return zlib.crc32(self.tokens.tobytes()) % _HELD_OUT_ONE_IN == 0

    @property
    def first(self) -> int:
        """Returns the position of the first token that has an output."""
        return len(self.tokens) - len(self.states)
