"""Drafts what has followed the same words in a corpus, after REST (He et al., 2023)."""

from spectune.runtime.datastore import Datastore, Node
from spectune.runtime.drafters.searching import Place, SearchingDrafter
from spectune.runtime.sequence import Sequence
from spectune.runtime.step import MIN_SHARE, Guess, Pass

_RIVALS = 5


class DatastoreDrafter(SearchingDrafter[Node | None]):
    """Walks the trie of the longest match, and looks again after a token that it lacks."""

    def __init__(self, store: Datastore, max_matches: int, continuation_tokens: int) -> None:
        super().__init__()
        self._store = store
        self._max_matches = max_matches
        self._continuation_tokens = continuation_tokens

    def guess(self, sequence: Sequence, after: list[int], passes: list[Pass]) -> Guess | None:
        is_near = len(after) < self._continuation_tokens
        return super().guess(sequence, after, passes) if is_near else None

    def search(
        self, sequence: Sequence, suffix: list[int], parent: Place[Node | None] | None
    ) -> Place[Node | None]:
        node = parent.found.child(suffix[-1]) if parent and parent.found else None
        node = node or self._store.lookup(
            suffix, max_matches=self._max_matches, continuation_tokens=self._continuation_tokens
        )
        if node is None:
            return Place(None, None)
        (token, uses), *others = node.likeliest(1 + _RIVALS)
        rivals = tuple(_guess(node, *each) for each in others if each[1] >= MIN_SHARE * node.count)
        return Place(node, _guess(node, token, uses, rivals))


def _guess(node: Node, token: int, uses: int, rivals: tuple[Guess, ...] = ()) -> Guess:
    return Guess("datastore", token, uses / node.count, node.match_tokens, uses, rivals=rivals)
