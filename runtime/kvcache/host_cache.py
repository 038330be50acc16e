"""The second tier: idle conversations in RAM, under one limit with everyone's checkpoints."""

from collections import Counter
from collections.abc import Iterable

from spectune.runtime.kvcache.blocks import Block
from spectune.runtime.kvcache.conversation import Conversation, Entry, is_superseded
from spectune.runtime.kvcache.disk import Disk
from spectune.runtime.kvcache.index import PrefixIndex
from spectune.runtime.kvcache.slots import Slots
from spectune.runtime.retention import Checkpoint, thin
from spectune.runtime.sandbox.memory import RESERVE_BYTES, usable_memory_bytes

_KEPT_CHECKPOINTS = 2
"""A conversation has so many whatever the limit: as a rule, its opening and its newest."""
_MAX_CONVERSATIONS = 64
_SIDE_SHARE = 0.25
_PROTECTED_OFFERS = 16
"""A conversation is not evicted to make room for one under that share of its length, until so many
others, of any length, have been offered after it."""


class HostCache:
    def __init__(
        self, slots: Slots, index: PrefixIndex[Entry], ram_bytes: float, disk: Disk | None
    ) -> None:
        self.conversations: dict[Conversation, int] = {}
        """Oldest first, each with the count of offers at the time of its own."""
        self.blocks: dict[str, bytearray] = {}
        self._users = Counter[str]()
        """For each block's name, how many of the conversations have it."""
        self._slots = slots
        self._target = slots.target
        self._index = index
        self._ram_bytes = ram_bytes
        self._disk = disk
        self._offers = 0

    @property
    def held_bytes(self) -> int:
        own_bytes = sum(conversation.own_bytes for conversation in self.conversations)
        return own_bytes + sum(map(len, self.blocks.values())) + self._checkpoint_bytes()

    def has_room(self, slot: int, blocks: list[Block]) -> bool:
        """Says whether the slot's conversation would fit, with those of its blocks."""
        return bool(self._ram_bytes) and self._spare_bytes(slot, blocks) >= 0

    def offer(self, slot: int, blocks: list[Block]) -> bool:
        """Takes the slot's conversation if it fits, and makes room for `put` to add the blocks."""
        if not self._ram_bytes:
            return False
        self._offers += 1
        spare_bytes = self._spare_bytes(slot, blocks)
        if spare_bytes < 0:
            return False
        with_drafters = self._slots.drafter_bytes(slot) <= spare_bytes
        superseded = self._superseded_by(slot)
        newcomer = self._slots.save(slot, with_drafters=with_drafters)
        self.conversations[newcomer] = self._offers
        self._users.update(block.name for block in newcomer.blocks)
        self._index.put(newcomer, newcomer.origin.owner, newcomer.tokens)
        for conversation in superseded:
            self._discard(conversation)
        if len(self.conversations) > _MAX_CONVERSATIONS:
            self._evict(next(iter(self.conversations)))
        self.shrink(slot, self._missing_bytes(slot, blocks), spared=newcomer)
        return True

    def wants(self, block: Block) -> bool:
        return block.name in self._users

    def put(self, block: Block, data: bytearray) -> None:
        self.blocks[block.name] = data

    def shrink(self, slot: int, wanted_bytes: int = 0, spared: Conversation | None = None) -> None:
        """Evicts the oldest conversations, on that slot's behalf, until `wanted_bytes` more fit.

        Checkpoints are thinned down to half of the limit before any conversation goes.
        """
        if not self.held_bytes and not wanted_bytes:
            return
        limit_bytes = self._limit_bytes()
        while self.held_bytes + wanted_bytes > limit_bytes:
            evictable = [
                conversation
                for conversation in self.conversations
                if conversation is not spared and not self._is_protected(conversation, slot)
            ]
            longest_list = max(self._checkpoint_lists(), key=len)
            should_thin = not evictable or self._checkpoint_bytes() > limit_bytes / 2
            if should_thin and len(longest_list) > _KEPT_CHECKPOINTS:
                thin(longest_list)
            elif evictable:
                self._evict(evictable[0])
            else:
                return

    def forget(self, slot: int) -> None:
        """Drops any copy of the slot's conversation, and of its earlier turns."""
        for conversation in self._superseded_by(slot):
            self._discard(conversation)

    def recover_memory(self, slot: int) -> None:
        """Call it when a copy of the slot has run out of memory. The older half goes with that."""
        self.forget(slot)
        for conversation in list(self.conversations)[: (len(self.conversations) + 1) // 2]:
            self._discard(conversation)

    def send_to_disk(self, conversation: Conversation) -> None:
        """Writes it, with whichever of its blocks are here, if there is a disk."""
        if not self._disk:
            return
        owner = conversation.origin.owner
        for block in conversation.blocks:
            if block.name in self.blocks and not self._disk.holds(owner, block):
                self._disk.write_block(owner, block, self.blocks[block.name])
        self._disk.write_conversation(conversation)

    def close(self) -> None:
        """Sends every conversation to the disk, and takes no more."""
        self._ram_bytes = 0
        for conversation in list(self.conversations):
            self._evict(conversation)

    def _evict(self, conversation: Conversation) -> None:
        self.send_to_disk(conversation)
        self._discard(conversation)

    def _discard(self, conversation: Conversation) -> None:
        del self.conversations[conversation]
        self._index.remove(conversation)
        self._users -= Counter(block.name for block in conversation.blocks)
        for block in conversation.blocks:
            if not self.wants(block):
                self.blocks.pop(block.name, None)

    def _superseded_by(self, slot: int) -> list[Conversation]:
        """Returns the earlier turns of the slot's conversation."""
        newcomer = self._slots.entries[slot]
        shared = self._index.match(newcomer.origin.owner, newcomer.tokens)
        return [
            conversation
            for conversation in self.conversations
            if is_superseded(conversation, shared.get(conversation, 0), len(newcomer.tokens))
        ]

    def _spare_bytes(self, slot: int, blocks: list[Block]) -> float:
        """Returns the room that the slot's conversation would leave, if `shrink` did its most."""
        superseded = self._superseded_by(slot)
        protected = [
            conversation
            for conversation in self.conversations
            if conversation not in superseded and self._is_protected(conversation, slot)
        ]
        staying_blocks = set(self._slots.blocks(slot))
        needed_bytes = self._target.rest_bytes(slot) + self._missing_bytes(slot, blocks)
        needed_bytes += _kept_checkpoint_bytes(self._target.checkpoints[slot])
        for conversation in protected:
            staying_blocks.update(conversation.blocks)
            needed_bytes += conversation.own_bytes
            needed_bytes += _kept_checkpoint_bytes(conversation.checkpoints)
        return self._limit_bytes() - needed_bytes - self._present_bytes(staying_blocks)

    def _present_bytes(self, blocks: Iterable[Block]) -> int:
        return sum(len(self.blocks.get(block.name, b"")) for block in blocks)

    def _missing_bytes(self, slot: int, blocks: list[Block]) -> int:
        tokens = sum(block.end - block.start for block in blocks if block.name not in self.blocks)
        if not tokens:
            return 0
        all_bytes = self._target.state_bytes(slot) - self._target.rest_bytes(slot)
        return all_bytes * tokens // len(self._target.cached[slot])

    def _is_protected(self, conversation: Conversation, slot: int) -> bool:
        """An agent's short side request, such as for a title, must not evict its conversation."""
        is_side_request = len(self._target.cached[slot]) < _SIDE_SHARE * len(conversation.tokens)
        is_recent = self._offers - self.conversations[conversation] <= _PROTECTED_OFFERS
        return is_side_request and is_recent

    def _limit_bytes(self) -> float:
        """A cgroup gives no MemoryError: past its limit, the kernel kills the daemon."""
        return min(self._ram_bytes, self.held_bytes + usable_memory_bytes() - RESERVE_BYTES)

    def _checkpoint_lists(self) -> list[list[Checkpoint]]:
        in_ram = [conversation.checkpoints for conversation in self.conversations]
        return in_ram + self._target.checkpoints

    def _checkpoint_bytes(self) -> int:
        """Counts a checkpoint once, however many conversations share it."""
        sizes = {
            id(checkpoint.state): len(checkpoint.state)
            for checkpoints in self._checkpoint_lists()
            for checkpoint in checkpoints
        }
        return sum(sizes.values())


def _kept_checkpoint_bytes(checkpoints: list[Checkpoint]) -> int:
    sizes = sorted(len(checkpoint.state) for checkpoint in checkpoints)
    return sum(sizes[-_KEPT_CHECKPOINTS:])
