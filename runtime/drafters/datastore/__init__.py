"""A corpus of tokens on disk, indexed to answer: what has followed these last few tokens?"""

from spectune.runtime.drafters.datastore.layout import MAX_MATCH_TOKENS
from spectune.runtime.drafters.datastore.store import Datastore
from spectune.runtime.drafters.datastore.trie import Node

__all__ = ["MAX_MATCH_TOKENS", "Datastore", "Node"]
