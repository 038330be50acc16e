"""What a cache keeps so that a later prompt can start from the middle of an earlier text.

A recurrent state cannot forget, and a sliding window has dropped what lay before it. Such a cache
goes back only to a checkpoint: a copy of that part of it, taken while the prompt was prefilled.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

TAIL_TOKENS = 8
"""A chat template can end a prompt with a few tokens that the next turn's prompt lacks."""


@dataclass(frozen=True, slots=True)
class Retention:
    swa_full: bool = False
    checkpoints: int = 32
    """The most checkpoints that one conversation keeps."""
    spacing: int = 8192
    """The number of tokens between checkpoints in the middle of a prompt."""


DEFAULT_RETENTION = Retention()
NO_CHECKPOINTS = Retention(checkpoints=0)


class Checkpoint(NamedTuple):
    tokens: int
    state: bytearray
    """The state is never changed, so conversations with one opening share it."""
    is_opening: bool = False
    """Whether other conversations are likely to start from it."""


def reach(count: int, floor: int, checkpoints: Sequence[Checkpoint]) -> int:
    """Returns the tokens left in a cache that goes back to `count`.

    Below `floor` the cache needs a checkpoint.

    >>> [reach(count, 90, [Checkpoint(40, bytearray())]) for count in (95, 89, 39)]
    [95, 40, 0]
    """
    if count >= floor:
        return count
    earlier = [checkpoint.tokens for checkpoint in checkpoints if checkpoint.tokens <= count]
    return max(earlier, default=0)


def thin(checkpoints: list[Checkpoint]) -> None:
    """Drops the checkpoint that leaves the smallest gap for its distance from the newest.

    The newest stays, and openings go last.

    >>> kept = [Checkpoint(at, bytearray(), at == 100) for at in range(100, 1001, 100)]
    >>> while len(kept) > 5:
    ...     thin(kept)
    >>> [checkpoint.tokens for checkpoint in kept]
    [100, 500, 800, 900, 1000]
    """
    positions = [0, *(checkpoint.tokens for checkpoint in checkpoints)]

    def worth(index: int) -> tuple[bool, float]:
        before = positions[index]
        after = positions[index + 2]
        return checkpoints[index].is_opening, (after - before) / (positions[-1] - before)

    least_useful = min(range(len(checkpoints) - 1), key=worth, default=0)
    del checkpoints[least_useful]
