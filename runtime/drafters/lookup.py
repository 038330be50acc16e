"""What the drafters that run no model have in common: each looks the last few tokens up."""

import math
from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from operator import itemgetter
from typing import Generic, TypeVar

from spectune.runtime.draft import MIN_SHARE, DraftToken, Outcome, Pass
from spectune.runtime.drafters import Drafter, Features, Query, log_odds
from spectune.runtime.drafters.corpus import MAX_MATCH_TOKENS
from spectune.runtime.request import Request
from spectune.runtime.sampling.sequence import Sequence

Found = TypeVar("Found")
Memory = TypeVar("Memory")

Shares = dict[int, float]
"""Of the vote, by token, the largest first."""

_MAX_OWNERS = 16
_KEPT_TOKENS = 12
_MAX_SHARE = 0.95
"""A few tokens of context are never proof, however unanimous the vote."""


@dataclass(slots=True)
class Match(Generic[Found]):
    """What a search found after some text, and the searches that went on from there."""

    found: Found
    proposal: DraftToken | None
    children: "dict[int, Match[Found]]" = field(default_factory=dict)


class LookupDrafter(Drafter, Generic[Found]):
    """Searches each path of a draft once. It has an outcome at every token, drafted or not."""

    def __init__(self) -> None:
        self._roots: dict[int, Match[Found]] = {}
        self._reported_to: dict[int, int] = {}

    @abstractmethod
    def search(
        self, sequence: Sequence, suffix: list[int], parent: Match[Found] | None
    ) -> Match[Found]:
        """The match after `suffix`, whose last token follows `parent`."""

    def advance(self, sequence: Sequence, suffix: list[int], parent: Match[Found]) -> Match[Found]:
        """The same, for a last token that has come true."""
        drafted = parent.children.get(suffix[-1])
        return drafted if drafted and drafted.proposal else self.search(sequence, suffix, parent)

    def start(self, sequence: Sequence) -> None:
        self._reported_to[sequence.slot] = len(sequence.tokens)
        self._roots[sequence.slot] = self.search(
            sequence, sequence.tokens[-MAX_MATCH_TOKENS:], None
        )

    def propose(self, queries: list[Query], passes: list[Pass]) -> list[DraftToken | None]:
        return [self.follow(each.sequence, each.after) for each in queries]

    def follow(self, sequence: Sequence, after: list[int]) -> DraftToken | None:
        match = self._roots[sequence.slot]
        for depth, token in enumerate(after, start=1):
            if token not in match.children:
                suffix = sequence.tokens[-MAX_MATCH_TOKENS:] + after[:depth]
                match.children[token] = self.search(sequence, suffix, match)
            match = match.children[token]
        return match.proposal

    def update(self, sequence: Sequence) -> list[Outcome]:
        slot, true, outcomes = sequence.slot, sequence.tokens, []
        for at in range(self._reported_to[slot], len(true)):
            if proposal := self._roots[slot].proposal:
                outcomes.append(Outcome(at - len(sequence.request.prompt), proposal, true[at]))
            suffix = true[max(0, at - MAX_MATCH_TOKENS) : at + 1]
            self._roots[slot] = self.advance(sequence, suffix, self._roots[slot])
        self._reported_to[slot] = len(true)
        return outcomes

    def finish(self, sequence: Sequence) -> None:
        del self._roots[sequence.slot], self._reported_to[sequence.slot]


class Memories(Generic[Memory]):
    """One for each recent owner, so that no client's speed tells it of another's text."""

    def __init__(self, make: Callable[[], Memory]) -> None:
        self._make = make
        self._by_owner: OrderedDict[str, Memory] = OrderedDict()

    def of(self, request: Request) -> Memory:
        if not request.uses_memory:
            return self._make()
        owner = request.owner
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


def best_of(
    drafter: str, shares: Shares, choices: int, match_tokens: int, support: int
) -> DraftToken | None:
    if not shares:
        return None
    (token, share), *others = islice(shares.items(), choices)
    alternatives = [
        DraftToken(drafter, other, each, match_tokens, support)
        for other, each in others
        if each >= MIN_SHARE
    ]
    return DraftToken(drafter, token, share, match_tokens, support, False, None, (*alternatives,))


def vote_features(proposal: DraftToken, is_alternative: bool) -> Features:
    vote, doubt = log_odds(_MAX_SHARE * proposal.confidence), 1 / proposal.support
    length = math.log(min(proposal.match_tokens, MAX_MATCH_TOKENS))
    return Features(proposal.drafter, [vote, length, doubt, vote * doubt])
