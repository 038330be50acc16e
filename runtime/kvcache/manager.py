"""The prefix cache: a request prefills only what no earlier one of its owner's had in common."""

from collections.abc import Collection
from contextlib import suppress
from operator import itemgetter

from spectune.runtime.kvcache.host_cache import WORTH_KEEPING_TOKENS, Origin, Parking, is_outdated
from spectune.runtime.model import Context, shared_prefix
from spectune.runtime.request import Request
from spectune.runtime.retention import TAIL_TOKENS, reach, thin
from spectune.runtime.sampling.sequence import Sequence


class Prefixes:
    """An idle conversation is parked in RAM, or stays in its slot if it does not fit there.

    Attention runs over every cell of a shared cache, so an idle conversation that stays in the
    context slows down all the others.

    Two owners' texts are never compared. A hit would show in the counts and in the timing.
    """

    def __init__(self, context: Context, ram_bytes: float = 0) -> None:
        self.parking = Parking(context, ram_bytes)
        self._context = context
        self._by_age = list(range(len(context.cached)))
        self._origins = [Origin("", 0)] * len(context.cached)

    def best_slot(self, free: Collection[int], request: Request) -> int:
        """One that the request would overwrite little of, or else the one that is longest idle."""
        tokens, owner = list(request.prompt), request.owner

        def shared(slot: int) -> int:
            is_own = self._origins[slot].owner == owner
            return shared_prefix(self._context.cached[slot], tokens) if is_own else 0

        idle = [each for each in self._by_age if each in free]
        cheap = [each for each in idle if self._is_outdated(each, tokens, owner)]
        return max(cheap, key=shared, default=idle[0])

    def best_source(self, sequence: Sequence, slots: Collection[int]) -> tuple[int, int]:
        """Of those slots, the one whose cells it could share most of, and how many."""
        context, saved = self._context, {sequence.slot: 0}
        for slot in slots:
            if sequence.may_reuse(self._origins[slot].owner):
                count = shared_prefix(context.cached[slot], sequence.tokens[:-1])
                count = reach(count, context.floor(slot), context.checkpoints[slot])
                saved[slot] = context.cells.shareable(count)
        return max(saved.items(), key=itemgetter(1))

    def claim(self, sequence: Sequence, busy: Collection[int], source: int | None = None) -> int:
        """Leaves in its slot the longest start of its text that `source`, or any place, has.

        Returns the furthest place at which that text parts from an earlier prompt, or 0.
        """
        context, cached, parked = self._context, self._context.cached, list(self.parking.parked)
        slot, tokens, owner = sequence.slot, sequence.tokens, sequence.request.owner
        self._by_age.remove(slot)
        self._by_age.append(slot)
        # The last token is decoded again even if it is known, because its logits are not.
        wanted = tokens[:-1]
        texts = [*cached, *(each.tokens for each in parked)]
        origins = [*self._origins, *(each.origin for each in parked)]
        shared = [
            shared_prefix(text, wanted) if sequence.may_reuse(origin.owner) else 0
            for text, origin in zip(texts, origins, strict=True)
        ]
        if source is not None:
            shared = [count * (each == source) for each, count in enumerate(shared)]
        forks = [
            count
            for count, origin in zip(shared, origins, strict=True)
            if count + TAIL_TOKENS < origin.prompt_tokens
        ]
        live = [
            reach(count, context.floor(each), context.checkpoints[each])
            for each, count in enumerate(shared[: len(cached)])
        ]
        stored = [e.reach(count) for e, count in zip(parked, shared[len(cached) :], strict=True)]
        if not self._is_outdated(slot, tokens, owner):
            self._park(slot)
        if not shared[slot]:
            context.keep(slot, 0)
        self._origins[slot] = Origin(owner, len(tokens))
        if max(stored, default=0) >= max(live) + WORTH_KEEPING_TOKENS:
            best = parked[stored.index(max(stored))]
            context.keep(slot, 0)
            if self.make_room(len(best.tokens), {*busy, slot}):
                context.load(slot, best.tokens, best.state, best.checkpoints)
        elif max(live) > live[slot]:
            longest = live.index(max(live))
            context.copy(longest, slot, shared[longest])
        context.keep(slot, shared_prefix(cached[slot], wanted))
        for idle in self._idle({*busy, slot}):
            if len(cached[idle]) < WORTH_KEEPING_TOKENS or self._park(idle):
                context.keep(idle, 0)
        self.parking.shrink(slot)
        return max(forks, default=0)

    def checkpoint(self, slot: int, is_opening: bool) -> None:
        """Lets a later prompt start from all that the slot holds now."""
        with suppress(MemoryError):  # That prompt is then prefilled from further back.
            self._context.checkpoint(slot, is_opening)
        while len(own := self._context.checkpoints[slot]) > self._context.retention.checkpoints:
            thin(own)
        self.parking.shrink(slot)

    def make_room(self, tokens: int, busy: Collection[int]) -> bool:
        """Clears idle slots, oldest first, until so many more tokens fit. Says whether they do."""
        context = self._context
        while context.size - context.cells.held() < tokens:
            if not (idle := self._idle(busy)):
                return False
            self._park(idle[0])
            context.keep(idle[0], 0)
        return True

    def _idle(self, busy: Collection[int]) -> list[int]:
        return [each for each in self._by_age if each not in busy and self._context.cached[each]]

    def _is_outdated(self, slot: int, tokens: list[int], owner: str) -> bool:
        return is_outdated(self._context.cached[slot], self._origins[slot], tokens, owner)

    def _park(self, slot: int) -> bool:
        return self.parking.park(slot, self._origins[slot])
