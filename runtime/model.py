"""What the engine needs from a model. llama.cpp and recorded traces both stand behind this."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from spectune.runtime.draft import DraftToken
from spectune.runtime.sampler import Sampler

State = NDArray[np.float32]
"""A model's last hidden state at one token."""


class Logprob(NamedTuple):
    """The target's own, before any bias, penalty, grammar or temperature."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]


@dataclass(frozen=True, slots=True)
class Feed:
    """Tokens to append to one slot, with a row of logits for each of the last `rows`."""

    slot: int
    tokens: list[int]
    rows: int
    parents: tuple[int, ...] = ()
    """For a tree, the index of each token's parent, which comes before it; the root's is -1."""


class Row(Protocol):
    """A model's logits at one position. It is valid until that model's next decode."""

    def sample(self, sampler: Sampler, history: list[int]) -> int:
        """The token that follows `history`."""

    def proposal(self, drafter: str, sampler: Sampler, position: int) -> DraftToken:
        """What a drafter whose model gave this row proposes."""

    def likeliest(self, count: int) -> list[tuple[int, float]]:
        """Tokens and their shares of the probability that they have between them, best first."""

    def logprob(self, token: int, alternatives: int) -> Logprob: ...


class HeadFeed(NamedTuple):
    """Tokens for a head, each beside the hidden state of the position before."""

    slot: int
    position: int
    tokens: list[int]
    states: list[State]
    rows: int


class HeadOutput(NamedTuple):
    rows: list[Row]
    last_state: list[State]
    """The head's own, after the last token. Empty unless every token of the pass had a row."""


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
    def branches(self) -> int:
        """How many times the trees in one batch may fork. With 0 it takes only chains."""

    @property
    def cached(self) -> list[list[int]]:
        """The tokens in each slot."""

    def keep(self, slot: int, count: int) -> None:
        """Forgets all but the first `count` tokens, and more if it cannot roll back to there."""

    def follow(self, slot: int, node: int) -> None:
        """Of the tree just decoded, leaves in the slot only the path to that token."""

    def copy(self, source: int, slot: int) -> None:
        """Gives `slot` what `source` holds."""

    def state_bytes(self, slot: int) -> int: ...

    def save(self, slot: int) -> bytearray: ...

    def load(self, slot: int, tokens: list[int], state: bytearray) -> None:
        """Puts back what `save` gave. If that fails, the slot is left empty."""

    def decode(self, feeds: list[Feed]) -> list[list[Row]]:
        """Runs one batch, and returns once the device has finished it."""


def shared_prefix(left: list[int], right: list[int], start: int = 0) -> int:
    """The length of the common prefix, given that it is at least `start`."""
    end = min(len(left), len(right))
    return next((at for at in range(start, end) if left[at] != right[at]), end)


def path_to(node: int, parents: tuple[int, ...]) -> list[int]:
    """From the root down to the node."""
    path = []
    while node >= 0:
        path.append(node)
        node = parents[node]
    return path[::-1]
