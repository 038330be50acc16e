"""What the cache needs of storage. No method waits for it, and no future holds an `OSError`.

`tuner/conversations/` has the folder and the files that stand behind this.
"""

from concurrent.futures import Future
from typing import Protocol

from spectune.runtime.kvcache.blocks import Block
from spectune.runtime.kvcache.conversation import Conversation


class Disk(Protocol):
    def find(self, owner: str, tokens: list[int], at_least: int) -> Future[Conversation | None]:
        """Looks for the conversation that saves most prefill, if that is `at_least` tokens."""

    def read_block(self, owner: str, block: Block) -> Future[bytearray | None]:
        """The result is None if the block is missing or damaged."""

    def holds(self, owner: str, block: Block) -> bool:
        """Says whether the block is known to be there already. It may err towards no."""

    def write_block(self, owner: str, block: Block, data: bytearray) -> None: ...

    def write_conversation(self, conversation: Conversation) -> None:
        """Call it after its blocks, so that an earlier turn stays until this one is whole."""

    def backlog(self) -> Future[None] | None:
        """If many writes are waiting, returns what to wait for before adding more."""
