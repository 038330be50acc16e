"""Drafts what has followed the same words in a corpus, after REST (He et al., 2023)."""

from functools import lru_cache

from spectune.runtime.draft import DraftToken
from spectune.runtime.drafters import Traits
from spectune.runtime.drafters.datastore import Datastore, Node
from spectune.runtime.drafters.lookup import (
    LookupDrafter,
    Match,
    Shares,
    best_of,
    mixed,
    vote_features,
)
from spectune.runtime.sampling.sequence import Sequence

_CHOICES = 8
_SHORT_MATCH_TOKENS = 3
_DOUBT_USES = 10.0
"""A match with this many uses gets half the vote, and shorter matches share the rest."""
_CACHED_MATCHES = 2**13


class DatastoreDrafter(LookupDrafter[Node | None]):
    """Walks the trie of the longest match, and looks again after a token that it lacks.

    The longest match often has a single use, so what follows shorter ones is mixed in. Those are
    few and keep coming back, so they are cached.
    """

    name = "datastore"

    def __init__(
        self, store: Datastore, max_matches: int, continuation_tokens: int, max_draft_tokens: int
    ) -> None:
        super().__init__()
        self.traits = Traits(
            is_optional=True, max_draft_tokens=max_draft_tokens, features=vote_features
        )
        self._store = store
        self._max_matches = max_matches
        self._continuation_tokens = continuation_tokens
        self._cached_shares_after = lru_cache(_CACHED_MATCHES)(self._shares_after)

    def follow(self, sequence: Sequence, after: list[int]) -> DraftToken | None:
        if len(after) >= self._continuation_tokens:
            return None
        return super().follow(sequence, after)

    def search(
        self, sequence: Sequence, suffix: list[int], parent: Match[Node | None] | None
    ) -> Match[Node | None]:
        node = None
        if parent and parent.found:
            node = parent.found.child(suffix[-1])
        if not node:
            node = self._lookup(suffix)
        if not node:
            return Match(None, None)
        short_tokens = min(node.match_tokens, _SHORT_MATCH_TOKENS)
        shares = self._cached_shares_after(tuple(suffix[-short_tokens:]))
        if node.match_tokens > _SHORT_MATCH_TOKENS:
            shares = _with_match(shares, node)
        proposal = best_of(
            self.name, shares, choices=_CHOICES, match_tokens=node.match_tokens, support=node.count
        )
        return Match(node, proposal)

    def _lookup(self, suffix: list[int]) -> Node | None:
        return self._store.lookup(
            suffix, max_matches=self._max_matches, continuation_tokens=self._continuation_tokens
        )

    def _shares_after(self, suffix: tuple[int, ...]) -> Shares:
        """Returns what has followed the suffix, mixed with what has followed its shorter ends."""
        node = self._lookup(list(suffix)) if suffix else None
        if not node:
            return {}
        shorter = self._cached_shares_after(suffix[1:])
        return _with_match(shorter, node)


def _with_match(shorter: Shares, node: Node) -> Shares:
    shares = {token: uses / node.count for token, uses in node.likeliest(_CHOICES)}
    return mixed(shorter, shares, node.count / (node.count + _DOUBT_USES))
