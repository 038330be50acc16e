"""The prefix index: which cached conversations begin as a prompt does, and for how many tokens.

It is a radix tree for each owner, so two owners' texts are never compared. A hit between them would
show in the counts and in the timing. Tokens are only hashed and tested for equality.
"""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

from spectune.runtime.model import shared_prefix

Key = TypeVar("Key")


@dataclass(slots=True)
class _Node(Generic[Key]):
    tokens: list[int]
    """The tokens on the edge from its parent."""
    keys: dict[Key, None]
    """The conversations that hold all of those tokens, oldest first."""
    children: "dict[int, _Node[Key]]" = field(default_factory=dict)
    """By the first token on each one's edge."""

    def split(self, length: int) -> None:
        """Hands all but the first `length` tokens down to a new child."""
        rest = _Node(self.tokens[length:], dict(self.keys), self.children)
        self.tokens = self.tokens[:length]
        self.children = {rest.tokens[0]: rest}

    def merge_with_child(self) -> None:
        """Undoes a split at which no conversation ends or parts any more."""
        if len(self.children) != 1:
            return
        (child,) = self.children.values()
        if len(child.keys) == len(self.keys):
            self.tokens = self.tokens + child.tokens
            self.children = child.children


class PrefixIndex(Generic[Key]):
    """A lookup reads each token of the prompt once, however many conversations there are.

    >>> index = PrefixIndex()
    >>> index.put("chat", owner="ann", tokens=[1, 2, 3, 4])
    >>> index.put("title", owner="ann", tokens=[1, 2, 9])
    >>> index.match("ann", [1, 2, 3, 7])
    {'chat': 3, 'title': 2}
    >>> index.match("bob", [1, 2, 3, 7])
    {}
    """

    def __init__(self) -> None:
        self._roots: dict[str, _Node[Key]] = {}
        self._texts: dict[Key, tuple[str, list[int]]] = {}
        """Each conversation's owner and tokens."""

    def put(self, key: Key, owner: str, tokens: list[int]) -> None:
        """Adds a conversation, or replaces what the index holds under that key."""
        if self._texts.get(key) == (owner, tokens):
            return
        self.remove(key)
        if not tokens:
            return
        self._texts[key] = (owner, list(tokens))
        node = self._roots.setdefault(owner, _Node([], {}))
        position = 0
        while position < len(tokens):
            if tokens[position] not in node.children:
                node.children[tokens[position]] = _Node(tokens[position:], {})
            node = node.children[tokens[position]]
            length = _matched_length(node, tokens, position)
            if length < len(node.tokens):
                node.split(length)
            node.keys[key] = None
            position += length

    def remove(self, key: Key) -> None:
        if key not in self._texts:
            return
        owner, tokens = self._texts.pop(key)
        root = self._roots[owner]
        path = [root]
        position = 0
        while position < len(tokens):
            node = path[-1].children[tokens[position]]
            del node.keys[key]
            if not node.keys:
                del path[-1].children[tokens[position]]
                break
            path.append(node)
            position += len(node.tokens)
        for node in reversed(path[1:]):
            node.merge_with_child()
        if not root.children:
            del self._roots[owner]

    def match(self, owner: str, tokens: list[int]) -> dict[Key, int]:
        """Returns how many first tokens each of the owner's conversations shares, if it has any."""
        lengths: dict[Key, int] = {}
        node = self._roots.get(owner)
        position = 0
        while node and position < len(tokens):
            node = node.children.get(tokens[position])
            if not node:
                break
            length = _matched_length(node, tokens, position)
            position += length
            lengths.update(dict.fromkeys(node.keys, position))
            if length < len(node.tokens):
                break
        return lengths


def _matched_length(node: _Node[Key], tokens: list[int], start: int) -> int:
    return shared_prefix(node.tokens, tokens[start : start + len(node.tokens)])
