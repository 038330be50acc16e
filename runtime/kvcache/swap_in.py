"""Puts a saved conversation in a slot, sharing the cells of any start that the context has."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import NamedTuple

from spectune.runtime.kvcache.blocks import Block
from spectune.runtime.kvcache.conversation import Conversation
from spectune.runtime.kvcache.slots import Slots
from spectune.runtime.kvcache.transfer import Moves, result_of

_BLOCKS_AHEAD = 4

Reading = Future[bytearray | None]


class Saved(NamedTuple):
    conversation: Conversation
    wanted_tokens: int
    read_block: Callable[[Block], Reading]


def swap_in(slots: Slots, slot: int, saved: Saved, make_room: Callable[[int], bool]) -> Moves[None]:
    """If a block is missing or has no room, the slot gets what it can of those before that."""
    conversation, count, read_block = saved
    count = conversation.reusable_tokens(count)
    target = slots.target
    entry = slots.entries[slot]
    shared = slots.match(entry.origin.owner, conversation.tokens[:count])
    source = max(slots.entries, key=lambda other: (shared.get(other, 0), other is entry))
    shared_tokens = shared.get(source, 0)
    missing = missing_blocks(conversation, count, shared_tokens)
    if missing:
        shared_tokens = missing[0].start

    entry.is_loading = True
    try:
        target.begin_load(slot, source.slot, shared_tokens)
        for block, reading in _read_ahead(missing, read_block):
            data = yield from result_of(reading)
            tokens = conversation.tokens[block.start : block.end]
            if not (data and make_room(len(tokens)) and target.load_block(slot, tokens, data)):
                count = conversation.reusable_tokens(block.start)
                break
        if count and (target.has_blocks or make_room(len(conversation.tokens))):
            slots.finish_load(slot, conversation, count)
        else:
            slots.clear(slot)
    except BaseException:  # It may have been cancelled.
        slots.clear(slot)
        raise
    finally:
        entry.is_loading = False


def missing_blocks(conversation: Conversation, count: int, shared_tokens: int) -> list[Block]:
    """Returns the blocks of its first `count` tokens, less those that the context has."""
    if shared_tokens >= count:
        return []
    return [
        block for block in conversation.blocks if block.end > shared_tokens and block.start < count
    ]


def _read_ahead(
    blocks: list[Block], read_block: Callable[[Block], Reading]
) -> Iterator[tuple[Block, Reading]]:
    started = deque[tuple[Block, Reading]]()
    for block in blocks:
        started.append((block, read_block(block)))
        if len(started) > _BLOCKS_AHEAD:
            yield started.popleft()
    while started:
        yield started.popleft()
