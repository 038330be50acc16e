"""A corpus of tokens on disk, indexed to answer: what has followed these last few tokens?"""

from spectune.runtime.datastore.layout import MAX_MATCH_TOKENS
from spectune.runtime.datastore.store import Datastore
from spectune.runtime.datastore.trie import Node

__all__ = ["MAX_MATCH_TOKENS", "Datastore", "Node"]
