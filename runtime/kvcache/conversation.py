"""A cached conversation: its state as one value, and how the prefix index offers it."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from spectune.runtime.images import whole_tiles
from spectune.runtime.kvcache.blocks import Block
from spectune.runtime.retention import TAIL_TOKENS, Checkpoint, reach

WORTH_KEEPING_TOKENS = 16
"""Fewer are prefilled again as quickly as they are moved."""


class Origin(NamedTuple):
    """What is known of the request that left a conversation in the cache."""

    owner: str
    prompt_tokens: int


class DrafterState(NamedTuple):
    """What one drafter holds of a conversation's tokens from `start` to `end`."""

    start: int
    end: int
    data: bytearray


@dataclass(frozen=True, slots=True, eq=False)
class Conversation:
    """All that the target and the drafters hold of one conversation, but for its blocks' data."""

    origin: Origin
    tokens: list[int]
    blocks: list[Block]
    """Each may be in the context, in RAM or on disk, or may have been lost."""
    rest: bytearray
    """What `Context.save_rest` gave."""
    floor: int
    """The fewest tokens that it can go back to without a checkpoint."""
    checkpoints: list[Checkpoint]
    drafters: dict[str, DrafterState]

    @property
    def own_bytes(self) -> int:
        """This leaves out the blocks and the checkpoints, since conversations share them."""
        return len(self.rest) + sum(len(state.data) for state in self.drafters.values())

    def reusable_tokens(self, shared_tokens: int) -> int:
        return reach(whole_tiles(self.tokens, shared_tokens), self.floor, self.checkpoints)


class Text(Protocol):
    @property
    def origin(self) -> Origin: ...

    @property
    def tokens(self) -> list[int]: ...


class Entry(Text, Protocol):
    """A conversation in a slot or in RAM."""

    def reusable_tokens(self, shared_tokens: int) -> int:
        """Returns how much a prompt that shares so many tokens need not prefill."""


def is_superseded(entry: Text, shared_tokens: int, new_tokens: int) -> bool:
    """Says whether a text of `new_tokens` makes the entry not worth keeping beside it.

    A later turn does, even if it has the last answer written otherwise, such as without thoughts.
    """
    lost_tokens = len(entry.tokens) - shared_tokens
    if lost_tokens < WORTH_KEEPING_TOKENS:
        return True
    prompt_tokens = entry.origin.prompt_tokens
    is_later_turn = shared_tokens + TAIL_TOKENS >= prompt_tokens and new_tokens > prompt_tokens
    return is_later_turn and lost_tokens < shared_tokens
