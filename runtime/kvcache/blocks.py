"""Outside the context, a conversation's keys and values are kept in blocks of tokens.

A block's name is a hash of its owner and of every token up to its end. So conversations that begin
alike share their first blocks, and a longer turn adds only its new ones.
"""

import hashlib
from array import array
from typing import NamedTuple

from spectune.runtime.images import is_within_tile

BLOCK_TOKENS = 256
"""Copying so many takes less than a step, and nothing holds up the loop for longer."""


class Block(NamedTuple):
    start: int
    end: int
    name: str


def blocks_of(owner: str, tokens: list[int]) -> list[Block]:
    """Cuts a text into blocks. One that would end within a tile takes all of it.

    >>> chat, edited = blocks_of("ann", [7] * 600), blocks_of("ann", [7] * 300 + [8] * 300)
    >>> [(block.start, block.end, block in edited) for block in chat]
    [(0, 256, True), (256, 512, False), (512, 600, False)]
    >>> chat[0] in blocks_of("bob", [7] * 600)
    False
    """
    hashed = hashlib.sha256(hashlib.sha256(owner.encode(errors="surrogatepass")).digest())
    blocks = []
    end = 0
    while end < len(tokens):
        start = end
        end = min(start + BLOCK_TOKENS, len(tokens))
        while end < len(tokens) and is_within_tile(tokens, end):
            end += 1
        hashed.update(array("i", tokens[start:end]))
        blocks.append(Block(start, end, hashed.hexdigest()))
    return blocks
