"""A cached conversation: its state as one value, and how any tier of the cache offers it."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from spectune.runtime.retention import TAIL_TOKENS, Checkpoint

WORTH_KEEPING_TOKENS = 16
"""Fewer are prefilled again as quickly as they are moved."""


class Origin(NamedTuple):
    """What is known of the request that left a conversation in the cache."""

    owner: str
    prompt_tokens: int


class DrafterState(NamedTuple):
    """What one drafter holds of a conversation. It may have read only the start."""

    tokens: list[int]
    data: bytearray


@dataclass(frozen=True, slots=True)
class ConversationState:
    """All that the target and the drafters hold of one conversation, outside their contexts."""

    origin: Origin
    tokens: list[int]
    target: bytearray
    floor: int
    """The fewest tokens that `target` can go back to without a checkpoint."""
    checkpoints: list[Checkpoint]
    drafters: dict[str, DrafterState]

    @property
    def size_bytes(self) -> int:
        """This leaves the checkpoints out, since conversations share them."""
        return len(self.target) + sum(len(state.data) for state in self.drafters.values())


class Entry(Protocol):
    """A conversation in one tier. Each tier keeps its entries in the manager's `PrefixIndex`."""

    @property
    def origin(self) -> Origin: ...

    @property
    def tokens(self) -> list[int]: ...

    @property
    def overhead_tokens(self) -> int:
        """Restoring it takes as long as prefilling so many tokens."""

    @property
    def new_cells(self) -> int:
        """The free cells of the target's context that restoring it takes."""

    def reusable_tokens(self, shared_tokens: int) -> int:
        """Returns how much a prompt that shares so many tokens need not prefill."""

    def restore(self, slot: int, shared_tokens: int) -> None:
        """Leaves those tokens in the slot, as far as the target can roll back to them."""


def is_superseded(entry: Entry, shared_tokens: int, new_tokens: int) -> bool:
    """Says whether a text of `new_tokens` makes the entry not worth keeping beside it.

    A later turn does, even if it has the last answer written otherwise, such as without thoughts.
    """
    lost_tokens = len(entry.tokens) - shared_tokens
    if lost_tokens < WORTH_KEEPING_TOKENS:
        return True
    prompt_tokens = entry.origin.prompt_tokens
    is_later_turn = shared_tokens + TAIL_TOKENS >= prompt_tokens and new_tokens > prompt_tokens
    return is_later_turn and lost_tokens < shared_tokens
