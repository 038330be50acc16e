"""What the engine needs from a model. llama.cpp and recorded traces both stand behind this."""

from dataclasses import dataclass
from typing import Protocol

from spectune.runtime.sampler import Sampler
from spectune.runtime.step import Guess


@dataclass(frozen=True, slots=True)
class Feed:
    """Tokens to append to one slot, with a row of logits for each of the last `rows`."""

    slot: int
    tokens: list[int]
    rows: int


class Row(Protocol):
    """A model's opinion of one position. It is valid until that model's next decode."""

    def sample(self, sampler: Sampler, history: list[int]) -> int:
        """The token that follows `history`."""

    def guess(self, sampler: Sampler, position: int) -> Guess: ...


class Vocabulary(Protocol):
    def piece(self, token: int) -> bytes: ...

    def is_end(self, token: int) -> bool: ...


class Context(Protocol):
    """A model with a cache that its slots share. A slot holds one sequence."""

    @property
    def size(self) -> int:
        """Tokens that fit in the cache, all slots together."""

    @property
    def batch_size(self) -> int: ...

    @property
    def cached(self) -> list[list[int]]:
        """The tokens in each slot."""

    def keep(self, slot: int, count: int) -> None:
        """Forgets all but the first `count` tokens, or all of them if it cannot roll back."""

    def decode(self, feeds: list[Feed]) -> list[list[Row]]:
        """Runs one batch, and returns once the device has finished it."""


def shared_prefix(left: list[int], right: list[int], start: int = 0) -> int:
    """The length of the common prefix, given that it is at least `start`."""
    end = min(len(left), len(right))
    return next((at for at in range(start, end) if left[at] != right[at]), end)
