import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spectune.runtime.draft import DraftToken
from spectune.runtime.model import path_to
from spectune.tuner.policy.acceptance.estimator import Candidate
from spectune.tuner.policy.drafting.tree import Tree, TreeBuilder

DEPTH = 3
pairs = st.tuples(st.floats(0.01, 0.5), st.floats(0.01, 0.3))


def tree(probabilities, quota=99):
    """At every node, token i follows with `probabilities[i]`."""
    candidates = [
        Candidate(DraftToken("datastore", token, 1.0), probability)
        for token, probability in enumerate(probabilities)
    ]
    return Tree(lambda path: candidates * (len(path) < DEPTH), 20, DEPTH, {"datastore": quota})


def expected_tokens(draft, probabilities):
    paths = (path_to(node, draft.parents) for node in range(len(draft.nodes)))
    return sum(np.prod([probabilities[draft.nodes[node].token] for node in path]) for path in paths)


@given(
    st.lists(pairs, min_size=1, max_size=3),
    st.lists(st.floats(-0.1, 0.5), min_size=14, max_size=14),
)
def test_the_drafts_are_worth_as_much_as_any_that_a_full_search_finds(requests, steps):
    values = -np.cumsum([1.0, *steps])
    drafts = TreeBuilder([tree(each) for each in requests], branches=99).drafts(values.tolist())
    worth = sum(map(expected_tokens, drafts, requests)) + values[sum(len(d.nodes) for d in drafts)]
    reaches = [
        np.prod(path)
        for probabilities in requests
        for depth in range(1, DEPTH + 1)
        for path in itertools.product(probabilities, repeat=depth)
    ]
    best = np.cumsum([0, *sorted(reaches, reverse=True)[:14]]) + values
    assert worth == pytest.approx(best.max())


def test_width_goes_to_the_request_whose_proposals_are_likeliest():
    sure, unsure = TreeBuilder([tree([0.9]), tree([0.4])], 0).drafts([0, 0, 0, 0, -9.0])
    assert (len(sure.nodes), len(unsure.nodes)) == (3, 0)


@pytest.mark.parametrize("branches", [0, 1, 4])
def test_drafts_fork_no_more_than_the_context_allows(branches):
    drafts = TreeBuilder([tree([0.5, 0.4]), tree([0.6, 0.3])], branches).drafts([0.0] * 30)
    assert sum(len(each.parents) - len(set(each.parents)) for each in drafts) == branches


def test_a_drafter_keeps_to_its_quota():
    (draft,) = TreeBuilder([tree([0.5, 0.4], quota=5)], 9).drafts(
        [-0.01 * each for each in range(15)]
    )
    assert len(draft.nodes) == 5
