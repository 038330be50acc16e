"""The prefix cache: a request prefills only what no earlier one had in common with it."""

from collections.abc import Collection
from typing import NamedTuple

from spectune.runtime.model import Context, shared_prefix

_WORTH_KEEPING_TOKENS = 16
"""Fewer are prefilled again as quickly as they are moved."""
_MAX_PARKED = 64


class _Parked(NamedTuple):
    tokens: list[int]
    state: bytearray


class Prefixes:
    """An idle conversation is parked in RAM, or stays in its slot if it does not fit there.

    Attention runs over every cell of a shared cache, so an idle conversation that stays in the
    context slows down all the others.
    """

    def __init__(self, context: Context, ram_bytes: float = 0) -> None:
        self._context = context
        self._ram_bytes = ram_bytes
        self._parked: list[_Parked] = []
        self._by_age = list(range(len(context.cached)))

    def best_slot(self, free: Collection[int], tokens: list[int]) -> int:
        """One that this text would overwrite little of, or else the one that is longest idle."""
        cached = self._context.cached
        shared = {
            each: shared_prefix(cached[each], tokens) for each in self._by_age if each in free
        }
        cheap = [
            each for each in shared if len(cached[each]) - shared[each] < _WORTH_KEEPING_TOKENS
        ]
        return max(cheap, key=shared.__getitem__) if cheap else next(iter(shared))

    def claim(self, slot: int, tokens: list[int], busy: Collection[int]) -> None:
        """Leaves in the slot the longest start of `tokens` that is known anywhere."""
        context, cached = self._context, self._context.cached
        self._by_age.remove(slot)
        self._by_age.append(slot)
        shared = [shared_prefix(each, tokens) for each in cached]
        count, parked = self._best_parked(tokens)
        if len(cached[slot]) - shared[slot] >= _WORTH_KEEPING_TOKENS:
            self._park(slot)
        if parked and count >= max(shared) + _WORTH_KEEPING_TOKENS:
            context.keep(slot, 0)
            if self.make_room(len(parked.tokens), {*busy, slot}):
                context.load(slot, *parked)
        elif (count := max(shared)) > shared[slot]:
            context.copy(shared.index(count), slot)
        # The last token is decoded again even if it is known, because its logits are not.
        context.keep(slot, min(shared_prefix(cached[slot], tokens), len(tokens) - 1))
        for idle in self._idle({*busy, slot}):
            if len(cached[idle]) < _WORTH_KEEPING_TOKENS or self._park(idle):
                context.keep(idle, 0)

    def make_room(self, tokens: int, busy: Collection[int]) -> bool:
        """Clears idle slots, oldest first, until so many more tokens fit. Says whether they do."""
        context = self._context
        while context.size - sum(map(len, context.cached)) < tokens:
            if not (idle := self._idle(busy)):
                return False
            self._park(idle[0])
            context.keep(idle[0], 0)
        return True

    def _idle(self, busy: Collection[int]) -> list[int]:
        return [each for each in self._by_age if each not in busy and self._context.cached[each]]

    def _best_parked(self, tokens: list[int]) -> tuple[int, _Parked | None]:
        found = ((shared_prefix(each.tokens, tokens), each) for each in self._parked)
        return max(found, key=lambda pair: pair[0], default=(0, None))

    def _park(self, slot: int) -> bool:
        tokens = self._context.cached[slot]
        if not self._ram_bytes or (size := self._context.state_bytes(slot)) > self._ram_bytes:
            return False
        # An earlier turn of the same conversation is outdated by this one.
        self._parked = [
            each
            for each in self._parked[1 - _MAX_PARKED :]
            if len(each.tokens) - shared_prefix(each.tokens, tokens) >= _WORTH_KEEPING_TOKENS
        ]
        while size + sum(len(each.state) for each in self._parked) > self._ram_bytes:
            del self._parked[0]
        self._parked.append(_Parked(list(tokens), self._context.save(slot)))
        return True
