"""Drafts by copying what followed the same words before: in the prompt, the output or memory."""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from spectune.runtime.drafters.corpus import MAX_MATCH_TOKENS, Corpus
from spectune.runtime.model import shared_prefix
from spectune.runtime.sequence import Sequence
from spectune.runtime.step import Graded, Guess, Pass

_VOTERS = 12
"""Earlier uses that get a vote, from each corpus."""
_TRUSTED_MATCH_TOKENS = 6
"""A match this long is followed without searching for rivals, which could only be shorter."""
_MEMORY_WEIGHT = 0.2
"""This request's own text is better evidence than another's."""
_MAX_OWNERS = 16


class _Use(NamedTuple):
    """An earlier place where the current suffix occurs."""

    corpus: Corpus
    position: int
    match_tokens: int
    token: int


class _Node(NamedTuple):
    token: int
    uses: list[_Use]
    guess: Guess | None


@dataclass(slots=True)
class _Search:
    text: Corpus
    memory: Corpus
    path: list[_Node] = field(default_factory=list)
    """The last true token, then whatever has been drafted after it."""


class SuffixDrafter:
    def __init__(self, memory_tokens: int) -> None:
        self._memory_tokens = memory_tokens
        self._memories: OrderedDict[str, Corpus] = OrderedDict()
        self._searches: dict[int, _Search] = {}

    def start(self, sequence: Sequence) -> None:
        owner = sequence.request.owner
        memory = self._memories[owner] = self._memories.pop(owner, Corpus())
        if len(self._memories) > _MAX_OWNERS:
            self._memories.popitem(last=False)
        search = self._searches[sequence.slot] = _Search(Corpus(sequence.tokens), memory)
        search.path.append(_Node(sequence.tokens[-1], [], None))

    def backlog(self, sequence: Sequence) -> int:
        return 0

    def read(self, sequence: Sequence, count: int, passes: list[Pass]) -> None:
        """It is never behind."""

    def guess(self, sequence: Sequence, after: list[int], passes: list[Pass]) -> Guess | None:
        search = self._searches[sequence.slot]
        path = search.path
        known = [node.token for node in path[1 : len(after) + 1]]
        start = len(known) if known == after[: len(known)] else shared_prefix(known, after)
        for depth in range(start, len(after)):
            suffix = sequence.tokens[-MAX_MATCH_TOKENS:] + after[: depth + 1]
            path[depth + 1 :] = [_follow(search, path[depth], suffix)]
        return path[len(after)].guess

    def grade(self, sequence: Sequence) -> list[Graded]:
        search, true = self._searches[sequence.slot], sequence.tokens
        path, graded = search.path, []
        for at in range(len(search.text), len(true)):
            node = path.pop(0)
            if node.guess:
                graded.append(Graded(at - len(sequence.request.prompt), node.guess, true[at]))
            search.text.extend([true[at]])
            if not path or path[0].token != true[at] or not path[0].guess:
                path[:] = [_follow(search, node, true[max(0, at - MAX_MATCH_TOKENS) : at + 1])]
        return graded

    def finish(self, sequence: Sequence) -> None:
        memory = self._searches.pop(sequence.slot).memory
        if self._memory_tokens and sequence.generated:
            memory.add_document(sequence.tokens[-sequence.generated :], self._memory_tokens)


def _follow(search: _Search, parent: _Node, suffix: list[int]) -> _Node:
    """The node for `suffix`, whose last token follows `parent`."""
    places = [
        (use.corpus, use.position + 1, use.match_tokens + 1)
        for use in parent.uses
        if use.token == suffix[-1]
    ]
    uses = _uses(places)
    if not any(use.match_tokens >= _TRUSTED_MATCH_TOKENS for use in uses):
        uses = _uses(
            [
                (corpus, position, match_tokens)
                for corpus in (search.text, search.memory)
                for match_tokens, position in corpus.find(suffix, _VOTERS)
            ]
        )
    return _Node(suffix[-1], uses, _vote(uses, search.memory))


def _uses(places: list[tuple[Corpus, int, int]]) -> list[_Use]:
    return [
        _Use(corpus, position, match_tokens, token)
        for corpus, position, match_tokens in places
        if (token := corpus.at(position)) is not None
    ]


def _vote(uses: list[_Use], memory: Corpus) -> Guess | None:
    if not uses:
        return None
    if len(uses) == 1:
        corpus, _, match_tokens, token = uses[0]
        return Guess("suffix", token, 1.0, match_tokens, 1, corpus is memory)
    votes: dict[int, float] = {}
    for corpus, _, match_tokens, token in uses:
        weight = match_tokens**3 * (_MEMORY_WEIGHT if corpus is memory else 1.0)
        votes[token] = votes.get(token, 0.0) + weight
    winner = max(votes, key=votes.__getitem__)  # Ties go to the newest use, which is listed first.
    backers = [use for use in uses if use.token == winner]
    return Guess(
        "suffix",
        winner,
        votes[winner] / sum(votes.values()),
        match_tokens=max(use.match_tokens for use in backers),
        support=len(backers),
        remembered=all(use.corpus is memory for use in backers),
    )
