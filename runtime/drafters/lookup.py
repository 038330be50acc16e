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
"""Maps each token to its share of the vote. The largest share comes first."""

_MAX_OWNERS = 16
_KEPT_TOKENS = 12
_MAX_SHARE = 0.95
"""A few tokens of context are never proof, however unanimous the vote."""


@dataclass(slots=True)
class Match(Generic[Found]):
    """Holds what a search found after some text, and the searches that went on from there."""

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
        """Returns the match after `suffix`, whose last token follows `parent`."""

    def advance(self, sequence: Sequence, suffix: list[int], parent: Match[Found]) -> Match[Found]:
        """Returns the match after `suffix`, whose last token has just become part of the text."""
        drafted = parent.children.get(suffix[-1])
        if drafted and drafted.proposal:
            return drafted
        return self.search(sequence, suffix, parent)

    def start(self, sequence: Sequence) -> None:
        self._reported_to[sequence.slot] = len(sequence.tokens)
        suffix = sequence.tokens[-MAX_MATCH_TOKENS:]
        self._roots[sequence.slot] = self.search(sequence, suffix, None)

    def propose(self, queries: list[Query], passes: list[Pass]) -> list[DraftToken | None]:
        return [self.follow(query.sequence, query.after) for query in queries]

    def follow(self, sequence: Sequence, after: list[int]) -> DraftToken | None:
        match = self._roots[sequence.slot]
        for depth, token in enumerate(after, start=1):
            if token not in match.children:
                suffix = sequence.tokens[-MAX_MATCH_TOKENS:] + after[:depth]
                match.children[token] = self.search(sequence, suffix, match)
            match = match.children[token]
        return match.proposal

    def update(self, sequence: Sequence) -> list[Outcome]:
        slot = sequence.slot
        text = sequence.tokens
        prompt_tokens = len(sequence.request.prompt)
        outcomes = []
        for position in range(self._reported_to[slot], len(text)):
            root = self._roots[slot]
            if root.proposal:
                outcomes.append(Outcome(position - prompt_tokens, root.proposal, text[position]))
            suffix = text[max(0, position - MAX_MATCH_TOKENS) : position + 1]
            self._roots[slot] = self.advance(sequence, suffix, root)
        self._reported_to[slot] = len(text)
        return outcomes

    def finish(self, sequence: Sequence) -> None:
        del self._roots[sequence.slot]
        del self._reported_to[sequence.slot]


class Memories(Generic[Memory]):
    """Keeps a memory for each recent owner, so that no client's speed reveals another's text."""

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
    """Returns the largest shares of `old × (1 − weight) + new × weight`."""
    shares = {token: share * (1 - weight) for token, share in old.items()}
    for token, share in new.items():
        shares[token] = shares.get(token, 0.0) + share * weight
    ranked = sorted(shares.items(), key=itemgetter(1), reverse=True)
    return dict(ranked[:_KEPT_TOKENS])


def best_of(
    drafter: str, shares: Shares, *, choices: int, match_tokens: int, support: int
) -> DraftToken | None:
    """Proposes the token with the largest share, with the runners-up as its alternatives."""
    if not shares:
        return None
    (winner, share), *runners_up = islice(shares.items(), choices)
    alternatives = [
        DraftToken(drafter, token, token_share, match_tokens, support)
        for token, token_share in runners_up
        if token_share >= MIN_SHARE
    ]
    # This runs for every token, and keywords would slow a named tuple's constructor.
    from_memory = False
    coupled = None
    return DraftToken(
        drafter, winner, share, match_tokens, support, from_memory, coupled, tuple(alternatives)
    )


def vote_features(proposal: DraftToken, is_alternative: bool) -> Features:
    vote_log_odds = log_odds(_MAX_SHARE * proposal.confidence)
    doubt = 1 / proposal.support
    log_length = math.log(min(proposal.match_tokens, MAX_MATCH_TOKENS))
    return Features(proposal.drafter, [vote_log_odds, log_length, doubt, vote_log_odds * doubt])
