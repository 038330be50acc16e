"""Drafts by copying what followed the same words before: in the prompt, the output or memory."""

import math
from typing import NamedTuple

from spectune.runtime.draft import MIN_SHARE, DraftToken
from spectune.runtime.drafters import Features, Traits
from spectune.runtime.drafters.corpus import MAX_MATCH_TOKENS, Corpus
from spectune.runtime.drafters.lookup import LookupDrafter, Match, Memories
from spectune.runtime.sequence import Sequence

_VOTERS = 12
"""Earlier uses that get a vote, from each corpus."""
_TRUSTED_MATCH_TOKENS = 6
"""A match this long is followed without searching for others, which could only be shorter."""
_MEMORY_WEIGHT = 0.2
"""This request's own text is better evidence than another's."""
_ALTERNATIVES = 5


class _Use(NamedTuple):
    """An earlier place where the current suffix occurs."""

    corpus: Corpus
    position: int
    match_tokens: int
    token: int


class _Sources(NamedTuple):
    text: Corpus
    memory: Corpus


def _features(proposal: DraftToken, is_alternative: bool) -> Features:
    match_tokens, share = min(proposal.match_tokens, MAX_MATCH_TOKENS), proposal.confidence
    length = math.log(match_tokens)
    if is_alternative:
        return Features("copy rival", [math.log(share), length, proposal.from_memory])
    values = [length, math.log(share), math.log(proposal.support), proposal.from_memory]
    return Features("copy", [*values, match_tokens == MAX_MATCH_TOKENS, share == 1])


class SuffixDrafter(LookupDrafter[list[_Use]]):
    name = "suffix"
    traits = Traits(spec_type="ngram-simple", features=_features)

    def __init__(self, memory_tokens: int) -> None:
        super().__init__()
        self._memory_tokens = memory_tokens
        self._memories = Memories(Corpus)
        self._sources: dict[int, _Sources] = {}

    def start(self, sequence: Sequence) -> None:
        memory = self._memories.of(sequence.request.owner)
        self._sources[sequence.slot] = _Sources(Corpus(sequence.tokens), memory)
        super().start(sequence)

    def search(
        self, sequence: Sequence, suffix: list[int], parent: Match[list[_Use]] | None
    ) -> Match[list[_Use]]:
        sources = self._sources[sequence.slot]
        uses = _uses(
            [
                (use.corpus, use.position + 1, use.match_tokens + 1)
                for use in (parent.found if parent else [])
                if use.token == suffix[-1]
            ]
        )
        if not any(use.match_tokens >= _TRUSTED_MATCH_TOKENS for use in uses):
            uses = _uses(
                [
                    (corpus, position, match_tokens)
                    for corpus in sources
                    for match_tokens, position in corpus.find(suffix, _VOTERS)
                ]
            )
        return Match(uses, _vote(uses, sources.memory))

    def advance(
        self, sequence: Sequence, suffix: list[int], parent: Match[list[_Use]]
    ) -> Match[list[_Use]]:
        self._sources[sequence.slot].text.extend(suffix[-1:])
        return super().advance(sequence, suffix, parent)

    def finish(self, sequence: Sequence) -> None:
        super().finish(sequence)
        memory = self._sources.pop(sequence.slot).memory
        if self._memory_tokens and sequence.generated:
            memory.add_document(sequence.tokens[-sequence.generated :], self._memory_tokens)


def _uses(places: list[tuple[Corpus, int, int]]) -> list[_Use]:
    return [
        _Use(corpus, position, match_tokens, token)
        for corpus, position, match_tokens in places
        if (token := corpus.at(position)) is not None
    ]


def _vote(uses: list[_Use], memory: Corpus) -> DraftToken | None:
    if not uses:
        return None
    if len(uses) == 1:
        corpus, _, match_tokens, token = uses[0]
        return DraftToken(SuffixDrafter.name, token, 1.0, match_tokens, 1, corpus is memory)
    votes: dict[int, float] = {}
    for corpus, _, match_tokens, token in uses:
        weight = match_tokens**3 * (_MEMORY_WEIGHT if corpus is memory else 1.0)
        votes[token] = votes.get(token, 0.0) + weight
    total = sum(votes.values())

    def proposal(token: int, alternatives: tuple[DraftToken, ...] = ()) -> DraftToken:
        backers = [use for use in uses if use.token == token]
        return DraftToken(
            SuffixDrafter.name,
            token,
            votes[token] / total,
            match_tokens=max(use.match_tokens for use in backers),
            support=len(backers),
            from_memory=all(use.corpus is memory for use in backers),
            alternatives=alternatives,
        )

    # Ties go to the newest use, which is listed first.
    winner, *others = sorted(votes, key=votes.__getitem__, reverse=True)[: 1 + _ALTERNATIVES]
    return proposal(
        winner, tuple(proposal(each) for each in others if votes[each] >= MIN_SHARE * total)
    )
