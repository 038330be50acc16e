"""What the drafters that run no model have in common: each looks the last few tokens up."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from operator import itemgetter
from typing import Generic, TypeVar

from spectune.runtime.drafters.corpus import MAX_MATCH_TOKENS
from spectune.runtime.sequence import Sequence
from spectune.runtime.step import MIN_SHARE, DrafterName, DraftToken, Outcome, Pass

Found = TypeVar("Found")
Memory = TypeVar("Memory")

Shares = dict[int, float]
"""Of the vote, by token, the largest first."""

_MAX_OWNERS = 16
_KEPT_TOKENS = 12


@dataclass(slots=True)
class Place(Generic[Found]):
    """What a search found after some text, and the searches that went on from there."""

    found: Found
    guess: DraftToken | None
    children: "dict[int, Place[Found]]" = field(default_factory=dict)


class SearchingDrafter(ABC, Generic[Found]):
    """Searches each path of a draft once. It is graded on every token, drafted or not."""

    def __init__(self) -> None:
        self._roots: dict[int, Place[Found]] = {}
        self._graded_to: dict[int, int] = {}

    @abstractmethod
    def search(
        self, sequence: Sequence, suffix: list[int], parent: Place[Found] | None
    ) -> Place[Found]:
        """The place after `suffix`, whose last token follows `parent`."""

    def advance(self, sequence: Sequence, suffix: list[int], parent: Place[Found]) -> Place[Found]:
        """The same, for a last token that has come true."""
        drafted = parent.children.get(suffix[-1])
        return drafted if drafted and drafted.guess else self.search(sequence, suffix, parent)

    def start(self, sequence: Sequence) -> None:
        self._graded_to[sequence.slot] = len(sequence.tokens)
        self.search_again(sequence)

    def search_again(self, sequence: Sequence) -> None:
        self._roots[sequence.slot] = self.search(
            sequence, sequence.tokens[-MAX_MATCH_TOKENS:], None
        )

    def backlog(self, sequence: Sequence) -> int:
        return 0

    def read(self, sequence: Sequence, count: int, passes: list[Pass]) -> None:
        """It is never behind."""

    def guess(self, sequence: Sequence, after: list[int], passes: list[Pass]) -> DraftToken | None:
        place = self._roots[sequence.slot]
        for depth, token in enumerate(after, start=1):
            if token not in place.children:
                suffix = sequence.tokens[-MAX_MATCH_TOKENS:] + after[:depth]
                place.children[token] = self.search(sequence, suffix, place)
            place = place.children[token]
        return place.guess

    def grade(self, sequence: Sequence) -> list[Outcome]:
        slot, true, graded = sequence.slot, sequence.tokens, []
        for at in range(self._graded_to[slot], len(true)):
            if guess := self._roots[slot].guess:
                graded.append(Outcome(at - len(sequence.request.prompt), guess, true[at]))
            suffix = true[max(0, at - MAX_MATCH_TOKENS) : at + 1]
            self._roots[slot] = self.advance(sequence, suffix, self._roots[slot])
        self._graded_to[slot] = len(true)
        return graded

    def finish(self, sequence: Sequence) -> None:
        del self._roots[sequence.slot], self._graded_to[sequence.slot]


class Memories(Generic[Memory]):
    """One for each recent owner, so that no client's speed tells it of another's text."""

    def __init__(self, make: Callable[[], Memory]) -> None:
        self._make = make
        self._by_owner: OrderedDict[str, Memory] = OrderedDict()

    def of(self, owner: str | None) -> Memory:
        if owner is None:
            return self._make()
        if owner not in self._by_owner:
            self._by_owner[owner] = self._make()
        self._by_owner.move_to_end(owner)
        if len(self._by_owner) > _MAX_OWNERS:
            self._by_owner.popitem(last=False)
        return self._by_owner[owner]


def mixed(old: Shares, new: Shares, weight: float) -> Shares:
    shares = {token: share * (1 - weight) for token, share in old.items()}
    for token, share in new.items():
        shares[token] = shares.get(token, 0.0) + share * weight
    return dict(sorted(shares.items(), key=itemgetter(1), reverse=True)[:_KEPT_TOKENS])


def offer(
    drafter: DrafterName, shares: Shares, choices: int, match_tokens: int, support: int
) -> DraftToken | None:
    if not shares:
        return None
    best, *others = islice(shares.items(), choices)
    rivals = (
        DraftToken(drafter, *each, match_tokens, support) for each in others if each[1] >= MIN_SHARE
    )
    return DraftToken(drafter, *best, match_tokens, support, rivals=tuple(rivals))
