"""Drafts by copying what followed the same words before: in the prompt, the output or memory."""

import math
from typing import NamedTuple

from spectune.runtime.draft import MIN_SHARE, DraftToken
from spectune.runtime.drafters import Features, Traits
from spectune.runtime.drafters.corpus import MAX_MATCH_TOKENS, Corpus, Use
from spectune.runtime.drafters.lookup import LookupDrafter, Match, Memories
from spectune.runtime.sampling.sequence import Sequence

_VOTERS = 12
"""So many earlier uses from each corpus get a vote."""
_TRUSTED_MATCH_TOKENS = 6
"""A match this long is followed without searching for others, which could only be shorter."""
_MEMORY_WEIGHT = 0.2
"""This request's own text is better evidence than another's."""
_ALTERNATIVES = 5

_Tally = tuple[float, int, int, bool]
"""Holds a token's votes, its longest match, its number of uses, and whether all are in memory."""


class _Sources(NamedTuple):
    text: Corpus
    memory: Corpus


def _features(proposal: DraftToken, is_alternative: bool) -> Features:
    match_tokens = min(proposal.match_tokens, MAX_MATCH_TOKENS)
    log_length = math.log(match_tokens)
    log_share = math.log(proposal.confidence)
    if is_alternative:
        return Features("copy rival", [log_share, log_length, proposal.from_memory])
    log_support = math.log(proposal.support)
    is_full_match = match_tokens == MAX_MATCH_TOKENS
    is_unanimous = proposal.confidence == 1
    values = [log_length, log_share, log_support, proposal.from_memory, is_full_match, is_unanimous]
    return Features("copy", values)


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
        last_token = suffix[-1]
        uses: list[Use] = []
        longest_match = 0
        parent_uses = parent.found if parent else ()
        for match_tokens, position, token, corpus in parent_uses:
            if token != last_token:
                continue
            next_token = corpus.at(position + 1)
            if next_token is not None:
                uses.append((match_tokens + 1, position + 1, next_token, corpus))
                longest_match = max(longest_match, match_tokens + 1)
        if longest_match < _TRUSTED_MATCH_TOKENS:
            uses = text.find(suffix, _VOTERS) + memory.find(suffix, _VOTERS)
        return Match(uses, _vote(uses, memory))

    def advance(
        self, sequence: Sequence, suffix: list[int], parent: Match[list[Use]]
    ) -> Match[list[Use]]:
        self._sources[sequence.slot].text.append(suffix[-1])
        return super().advance(sequence, suffix, parent)

    def finish(self, sequence: Sequence) -> None:
        super().finish(sequence)
        memory = self._sources.pop(sequence.slot).memory
        if self._memory_tokens and sequence.generated:
            memory.add_document(sequence.tokens[-sequence.generated :], self._memory_tokens)


def _vote(uses: list[Use], memory: Corpus) -> DraftToken | None:
    """Proposes the token with the most votes. A use weighs the cube of its match's length."""
    tallies: dict[int, _Tally] = {}
    total_votes = 0.0
    for match_tokens, _, token, corpus in uses:
        is_memory = corpus is memory
        weight = match_tokens**3 * (_MEMORY_WEIGHT if is_memory else 1.0)
        total_votes += weight
        if token in tallies:
            votes, longest, support, from_memory = tallies[token]
            if match_tokens > longest:
                longest = match_tokens
            tallies[token] = (votes + weight, longest, support + 1, from_memory and is_memory)
        else:
            tallies[token] = (weight, match_tokens, 1, is_memory)
    if not tallies:
        return None

    # Ties go to the newest use, which is listed first.
    ranked = sorted(tallies.items(), key=_votes, reverse=True)
    name = SuffixDrafter.name
    alternatives = [
        DraftToken(name, token, votes / total_votes, longest, support, from_memory)
        for token, (votes, longest, support, from_memory) in ranked[1 : 1 + _ALTERNATIVES]
        if votes >= MIN_SHARE * total_votes
    ]
    winner, (votes, longest, support, from_memory) = ranked[0]
    share = votes / total_votes
    coupled = None
    return DraftToken(
        name, winner, share, longest, support, from_memory, coupled, tuple(alternatives)
    )


def _votes(item: tuple[int, _Tally]) -> float:
    return item[1][0]
