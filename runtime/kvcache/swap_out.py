"""Copies to RAM, or else to disk, what would be lost with a slot's conversation."""

from spectune.runtime.kvcache.blocks import Block
from spectune.runtime.kvcache.conversation import WORTH_KEEPING_TOKENS, is_superseded
from spectune.runtime.kvcache.disk import Disk
from spectune.runtime.kvcache.host_cache import HostCache
from spectune.runtime.kvcache.slots import Slots
from spectune.runtime.kvcache.transfer import Moves


class SwapOut:
    """A block that another slot holds is left there, and is copied when the last of those goes."""

    def __init__(self, slots: Slots, host_cache: HostCache, disk: Disk | None) -> None:
        self._slots = slots
        self._host_cache = host_cache
        self._disk = disk

    def would_lose(self, slot: int) -> bool:
        """Says whether no tier has room for the slot's conversation."""
        if self._disk:
            return False
        blocks = self._unshared_blocks(slot, kept_tokens=0)
        return blocks is not None and not self._host_cache.has_room(slot, blocks)

    def leave(self, slot: int, *, kept_tokens: int = 0, is_patient: bool = False) -> Moves[bool]:
        """Copies a slot that is about to lose all but `kept_tokens`."""
        entry = self._slots.entries[slot]
        entry.is_leaving = True
        try:
            return (yield from self.copy(slot, kept_tokens=kept_tokens, is_patient=is_patient))
        finally:
            entry.is_leaving = False

    def copy(self, slot: int, *, kept_tokens: int = 0, is_patient: bool = False) -> Moves[bool]:
        """Returns whether the conversation is safe. Only a patient copy ever waits for the disk."""
        blocks = self._unshared_blocks(slot, kept_tokens)
        if blocks is None:
            return True
        try:
            is_in_ram = self._host_cache.offer(slot, blocks)
            if not (is_in_ram or self._disk):
                return False
            for block in blocks:
                if self._copy_block(slot, block):
                    yield self._disk.backlog() if self._disk and is_patient else None
            if not is_in_ram:
                self._host_cache.send_to_disk(self._slots.save(slot))
        except MemoryError:
            self._host_cache.recover_memory(slot)
            return False
        return True

    def _unshared_blocks(self, slot: int, kept_tokens: int) -> list[Block] | None:
        """Returns the blocks that would leave the context, or None if nothing of worth would."""
        entry = self._slots.entries[slot]
        if len(entry.tokens) < WORTH_KEEPING_TOKENS:
            return None
        shared = self._slots.match(entry.origin.owner, entry.tokens)
        for other in self._slots.entries:
            if other is entry or other.is_leaving or other not in shared:
                continue
            if is_superseded(entry, other.reusable_tokens(shared[other]), len(other.tokens)):
                return None
            kept_tokens = max(kept_tokens, shared[other])
        return [block for block in self._slots.blocks(slot) if block.end > kept_tokens]

    def _copy_block(self, slot: int, block: Block) -> bool:
        """Says whether it had to read the context."""
        if block.name in self._host_cache.blocks:
            return False
        save_block = self._slots.target.save_block
        if self._host_cache.wants(block):
            self._host_cache.put(block, save_block(slot, block.start, block.end))
            return True
        owner = self._slots.entries[slot].origin.owner
        if not self._disk or self._disk.holds(owner, block):
            return False
        self._disk.write_block(owner, block, save_block(slot, block.start, block.end))
        return True
