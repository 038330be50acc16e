"""Images in a prompt. An encoder turns each into tiles, which take a run of the cache's cells.

Among tokens, such a cell is a negative number that holds a hash of its picture. So the cache finds,
shares and saves images as it does text, and two pictures never match. Two bits of the number say
whether the cell ends its tile, and whether it goes without a position of its own, as most of
Qwen-VL's do.

>>> text = [5, *cells_of(b"a cat", count=6, positions=3), 9]
>>> [shares_position(token) for token in text]
[False, False, False, False, True, True, True, False]
>>> [whole_tiles(text, count) for count in (1, 4, 7, 8)]
[1, 1, 7, 8]
>>> as_text(text)
[5, 0, 0, 0, 0, 0, 0, 9]
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_SHARES_POSITION = 1
_ENDS_TILE = 2
_HASH_BITS = 0x7FFF_FFFC


class Encoding(NamedTuple):
    embeddings: NDArray[np.float32]
    """A row for each cell."""
    positions: NDArray[np.int32]
    """A column for each cell. With M-RoPE there are four rows, and otherwise one."""


@dataclass(frozen=True, slots=True, eq=False)
class Tile:
    """The part of a picture that the encoder takes in one pass. Some families take all of it."""

    start: int
    end: int
    """Its cells are these of the prompt."""
    is_causal: bool
    """If not, its cells all attend to each other, and must be prefilled in one batch."""
    encode: Callable[[int], Encoding]
    """Runs the encoder, given the position of the first cell."""


def cells_of(identity: bytes, *, count: int, positions: int) -> list[int]:
    """Returns a tile's cells. `identity` must tell it from any tile that is encoded otherwise."""
    hashes = np.frombuffer(hashlib.shake_256(identity).digest(4 * count), "<i4")
    bits = hashes & _HASH_BITS
    bits[positions:] |= _SHARES_POSITION
    bits[-1] |= _ENDS_TILE
    cells: list[int] = (~bits).tolist()
    return cells


def is_cell(token: int) -> bool:
    return token < 0


def shares_position(token: int) -> bool:
    return token < 0 and bool(~token & _SHARES_POSITION)


def is_within_tile(tokens: Sequence[int], count: int) -> bool:
    """Says whether the first `count` tokens end in the middle of a tile."""
    return count > 0 and is_cell(tokens[count - 1]) and not ~tokens[count - 1] & _ENDS_TILE


def whole_tiles(tokens: Sequence[int], count: int) -> int:
    """Returns the longest start of at most `count` tokens that has no part of a tile alone."""
    while is_within_tile(tokens, count):
        count -= 1
    return count


def as_text(tokens: Iterable[int]) -> list[int]:
    """Returns the tokens as drafters see them, with an id of the vocabulary for each cell."""
    return [0 if token < 0 else token for token in tokens]
