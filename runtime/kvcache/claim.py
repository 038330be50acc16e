"""Gives a new request's slot the longest start of its text that any tier of the cache has."""

from collections.abc import Callable, Mapping

from spectune.runtime.kvcache.blocks import Block
from spectune.runtime.kvcache.conversation import (
    WORTH_KEEPING_TOKENS,
    Conversation,
    Entry,
    Origin,
    is_superseded,
)
from spectune.runtime.kvcache.disk import Disk
from spectune.runtime.kvcache.host_cache import HostCache
from spectune.runtime.kvcache.slots import Slots
from spectune.runtime.kvcache.swap_in import Reading, Saved, missing_blocks, swap_in
from spectune.runtime.kvcache.swap_out import SwapOut
from spectune.runtime.kvcache.transfer import Moves, done, result_of
from spectune.runtime.model import shared_prefix
from spectune.runtime.retention import TAIL_TOKENS
from spectune.runtime.sampling.sequence import Sequence


class Claim:
    def __init__(
        self,
        sequence: Sequence,
        slots: Slots,
        host_cache: HostCache,
        disk: Disk | None,
        source: int | None = None,
    ) -> None:
        """With a `source` it starts from that slot, since it fits only by sharing those cells."""
        self.fork_position = 0
        """The furthest position at which the text parts from an earlier prompt, or 0. The next
        prompt may well part there too."""
        self._sequence = sequence
        self._owner = sequence.request.owner
        self._slots = slots
        self._entry = slots.entries[sequence.slot]
        self._host_cache = host_cache
        self._disk = disk if sequence.may_reuse_cache else None
        self._source = source

    def known_tokens(self) -> int:
        """Returns how much of the text the context or RAM could give it now."""
        shared = self._shared()
        return max([entry.reusable_tokens(count) for entry, count in shared.items()], default=0)

    def moves(self, swap_out: SwapOut, make_room: Callable[[int], bool]) -> Moves[None]:
        slot = self._entry.slot
        try:
            shared = self._shared()
            self._note_forks(shared)
            saved = self._best_in_ram(shared)  # First, since making room in RAM may evict it.
            if self._source is not None:  # The slot's own cells go, so its text must come back.
                yield from swap_out.leave(slot)
                saved = self._best_in_ram(self._shared())
            elif not self._is_superseding():
                kept_tokens = self._entry.reusable_tokens(shared.get(self._entry, 0))
                yield from swap_out.leave(slot, kept_tokens=kept_tokens)
            self._start_from_context(self._source)
            if on_disk := (yield from self._better_on_disk(saved)):
                saved = on_disk
            if saved and saved.wanted_tokens >= len(self._entry.tokens) + WORTH_KEEPING_TOKENS:
                yield None  # Whoever was waiting only for the slot's old cells may go on.
                yield from swap_in(self._slots, slot, saved, make_room)
                self._start_from_context()  # That may have more, if a block was missing.
            self._host_cache.shrink(slot)
        except Exception:  # The slot may still hold another's text.
            self._slots.clear(slot)
            self._slots.assign(slot, Origin(self._owner, len(self._sequence.tokens)))
            raise

    def _shared(self) -> dict[Entry, int]:
        """The last token is left out even if it is cached, because its logits are not."""
        if not self._sequence.may_reuse_cache:
            return {}
        return self._slots.match(self._owner, self._sequence.cache_tokens[:-1])

    def _is_superseding(self) -> bool:
        """Says whether what the slot holds can go with no loss."""
        tokens = self._sequence.cache_tokens
        shared_tokens = self._slots.match(self._owner, tokens).get(self._entry, 0)
        return is_superseded(self._entry, shared_tokens, len(tokens))

    def _note_forks(self, shared: Mapping[Entry, int]) -> None:
        for entry, count in shared.items():
            if count + TAIL_TOKENS < entry.origin.prompt_tokens:
                self.fork_position = max(self.fork_position, count)

    def _start_from_context(self, source: int | None = None) -> None:
        own = self._entry
        shared = self._shared()
        entries = [own, *(entry for entry in self._slots.entries if entry in shared)]
        best = max(entries, key=lambda entry: entry.reusable_tokens(shared.get(entry, 0)))
        if source is not None and self._slots.entries[source] in shared:
            best = self._slots.entries[source]
        self._slots.cut_drafters(own.slot, shared.get(own, 0))
        if best is own:
            self._slots.target.keep(own.slot, shared.get(own, 0))
        else:
            self._slots.copy(best.slot, own.slot, shared[best])
        self._slots.assign(own.slot, Origin(self._owner, len(self._sequence.tokens)))

    def _best_in_ram(self, shared: Mapping[Entry, int]) -> Saved | None:
        in_context = max(shared.get(entry, 0) for entry in self._slots.entries)
        counts = {
            conversation: self._restorable_tokens(conversation, shared[conversation], in_context)
            for conversation in self._host_cache.conversations
            if conversation in shared
        }
        if not counts:
            return None
        best = max(counts, key=counts.__getitem__)
        return self._saved(best, counts[best])

    def _restorable_tokens(self, conversation: Conversation, count: int, in_context: int) -> int:
        """A block that is neither in the context nor in RAM is taken to be on any disk."""
        count = conversation.reusable_tokens(count)
        for block in missing_blocks(conversation, count, in_context):
            if block.name not in self._host_cache.blocks and not self._disk:
                return conversation.reusable_tokens(block.start)
        return count

    def _better_on_disk(self, in_ram: Saved | None) -> Moves[Saved | None]:
        tokens = self._sequence.cache_tokens[:-1]
        at_least = max(len(self._entry.tokens), in_ram.wanted_tokens if in_ram else 0)
        at_least += WORTH_KEEPING_TOKENS
        if not self._disk or at_least > len(tokens):
            return None
        conversation = yield from result_of(self._disk.find(self._owner, tokens, at_least))
        if not conversation:
            return None
        shared_tokens = shared_prefix(conversation.tokens, tokens)
        self._note_forks({conversation: shared_tokens})
        return self._saved(conversation, conversation.reusable_tokens(shared_tokens))

    def _saved(self, conversation: Conversation, count: int) -> Saved:
        """The blocks that RAM has now are held on to, until they have been read."""
        in_ram = self._host_cache.blocks
        held = {block: in_ram[block.name] for block in conversation.blocks if block.name in in_ram}

        def read_block(block: Block) -> Reading:
            data = held.pop(block, None) or in_ram.get(block.name)
            if data or not self._disk:
                return done(data)
            return self._disk.read_block(self._owner, block)

        return Saved(conversation, count, read_block)
