"""The prefix index, against a scan of every conversation."""

from hypothesis import given, settings
from hypothesis import strategies as st

from spectune.runtime.kvcache.index import PrefixIndex
from spectune.runtime.model import shared_prefix

OWNERS = st.sampled_from(["ann", "bob"])
TOKENS = st.lists(st.integers(0, 2), max_size=8)
CHANGES = st.lists(st.tuples(st.integers(0, 5), OWNERS, st.none() | TOKENS), max_size=30)


@settings(max_examples=300)
@given(CHANGES, st.lists(st.tuples(OWNERS, TOKENS), min_size=1, max_size=4))
def test_after_any_changes_it_matches_what_a_scan_would(changes, prompts):
    index = PrefixIndex()
    conversations = {}
    for key, owner, tokens in changes:
        if tokens is None:
            index.remove(key)
            conversations.pop(key, None)
        else:
            index.put(key, owner, tokens)
            conversations[key] = owner, tokens
        for asker, prompt in [*prompts, *conversations.values()]:
            assert index.match(asker, prompt) == scan(conversations, asker, prompt)


def scan(conversations, asker, prompt):
    return {
        key: length
        for key, (owner, tokens) in conversations.items()
        if owner == asker and (length := shared_prefix(tokens, prompt))
    }


def test_it_keeps_its_own_copy_of_a_conversation_that_grows():
    index = PrefixIndex()
    tokens = [1, 2, 3]
    index.put("chat", "ann", tokens)
    tokens += [4, 5]
    assert index.match("ann", tokens) == {"chat": 3}
    index.put("chat", "ann", tokens)
    assert index.match("ann", tokens) == {"chat": 5}
