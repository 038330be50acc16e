"""Drafts by copying what followed the same words before: in the prompt, the output or memory."""

import math
from typing import NamedTuple

from spectune.runtime.draft import MIN_SHARE, DraftToken
from spectune.runtime.drafters import Features, Traits
from spectune.runtime.drafters.corpus import MAX_MATCH_TOKENS, Corpus, Use
from spectune.runtime.drafters.lookup import LookupDrafter, Match, Memories
from spectune.runtime.sampling.sequence import Sequence

_VOTERS = 12
"""Earlier uses that get a vote, from each corpus."""
_TRUSTED_MATCH_TOKENS = 6
"""A match this long is followed without searching for others, which could only be shorter."""
_MEMORY_WEIGHT = 0.2
"""This request's own text is better evidence than another's."""
_ALTERNATIVES = 5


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


class SuffixDrafter(LookupDrafter[list[Use]]):
    name = "suffix"
    traits = Traits(spec_type="ngram-simple", features=_features)

    def __init__(self, memory_tokens: int) -> None:
        super().__init__()
        self._memory_tokens = memory_tokens
        self._memories = Memories(Corpus)
        self._sources: dict[int, _Sources] = {}

    def start(self, sequence: Sequence) -> None:
        memory = self._memories.of(sequence.request)
        self._sources[sequence.slot] = _Sources(Corpus(sequence.tokens), memory)
        super().start(sequence)

    def search(
        self, sequence: Sequence, suffix: list[int], parent: Match[list[Use]] | None
    ) -> Match[list[Use]]:
        text, memory = self._sources[sequence.slot]
        last, uses, longest = suffix[-1], list[Use](), 0
        for match_tokens, position, token, corpus in parent.found if parent else ():
            if token == last and (following := corpus.at(position + 1)) is not None:
                uses.append((match_tokens + 1, position + 1, following, corpus))
                longest = max(longest, match_tokens + 1)
        if longest < _TRUSTED_MATCH_TOKENS:
            uses = text.find(suffix, _VOTERS) + memory.find(suffix, _VOTERS)
        return Match(uses, _vote(uses, memory))

    def advance(
        self, sequence: Sequence, suffix: list[int], parent: Match[list[Use]]
    ) -> Match[list[Use]]:
        self._sources[sequence.slot].text.extend(suffix[-1:])
        return super().advance(sequence, suffix, parent)

    def finish(self, sequence: Sequence) -> None:
        super().finish(sequence)
        memory = self._sources.pop(sequence.slot).memory
        if self._memory_tokens and sequence.generated:
            memory.add_document(sequence.tokens[-sequence.generated :], self._memory_tokens)


def _vote(uses: list[Use], memory: Corpus) -> DraftToken | None:
    # By token: its votes, its longest match, its uses, and whether all of them are in memory.
    tallies: dict[int, tuple[float, int, int, bool]] = {}
    total = 0.0
    for match_tokens, _, token, corpus in uses:
        is_memory = corpus is memory
        weight = match_tokens**3 * (_MEMORY_WEIGHT if is_memory else 1.0)
        total += weight
        if token in tallies:
            votes, longest, count, all_memory = tallies[token]
            longest = longest if longest > match_tokens else match_tokens
            tallies[token] = votes + weight, longest, count + 1, all_memory and is_memory
        else:
            tallies[token] = weight, match_tokens, 1, is_memory
    if not tallies:
        return None
    # Ties go to the newest use, which is listed first.
    (winner, tally), *others = sorted(tallies.items(), key=_votes, reverse=True)
    alternatives = [
        DraftToken(SuffixDrafter.name, token, each / total, longest, count, all_memory)
        for token, (each, longest, count, all_memory) in others[:_ALTERNATIVES]
        if each >= MIN_SHARE * total
    ]
    votes, longest, count, all_memory = tally
    name, share = SuffixDrafter.name, votes / total
    return DraftToken(name, winner, share, longest, count, all_memory, None, tuple(alternatives))


def _votes(item: tuple[int, tuple[float, int, int, bool]]) -> float:
    return item[1][0]
