"""What a head is taught from: stretches of text, with what the target made of each token."""

import zlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

CHOICES = 8
_HELD_OUT_ONE_IN = 16


class Reading(NamedTuple):
    """The target at one token."""

    state: NDArray[np.float16]
    """Each tap scaled to a mean square of 1."""
    choices: NDArray[np.int32]
    """The likeliest tokens to follow, best first."""
    shares: NDArray[np.float16]


class Lesson(NamedTuple):
    """A text, and the readings of its last tokens, one a row."""

    tokens: NDArray[np.int32]
    states: NDArray[np.float16]
    choices: NDArray[np.int32]
    shares: NDArray[np.float16]

    @classmethod
    def of(cls, tokens: list[int], readings: list[Reading]) -> "Lesson":
        return cls(np.array(tokens, np.int32), *map(np.stack, zip(*readings, strict=True)))

    @property
    def is_held_out(self) -> bool:
        """By its text alone, so that no later run can teach it."""
        return zlib.crc32(self.tokens.tobytes()) % _HELD_OUT_ONE_IN == 0

    @property
    def first(self) -> int:
        """The position of the first token that has a reading."""
        return len(self.tokens) - len(self.states)
