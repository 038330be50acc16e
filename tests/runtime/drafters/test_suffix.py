from hypothesis import given
from hypothesis import strategies as st

from spectune.runtime.backends.recorded import RecordedVocabulary
from spectune.runtime.drafters.corpus import MAX_MATCH_TOKENS, Corpus
from spectune.runtime.drafters.suffix import SuffixDrafter
from spectune.runtime.request import Request
from spectune.runtime.sampling.sequence import Sequence

texts = st.lists(st.sampled_from([0, 1, 262_143]), min_size=1, max_size=400)


def write(drafter, prompt, output, owner=""):
    sequence = Sequence(Request(tuple(prompt), owner=owner), 0, RecordedVocabulary(), 10**6)
    drafter.start(sequence)
    outcomes = []
    for token in output:
        sequence.append(token)
        outcomes += drafter.update(sequence)
    return sequence, outcomes


def draft(drafter, sequence, length):
    tokens = []
    while len(tokens) < length and (proposal := drafter.follow(sequence, tokens)):
        tokens.append(proposal.token)
    return tokens


def remember(drafter, output, owner=""):
    drafter.finish(write(drafter, [0], output, owner)[0])


@given(texts, texts)
def test_the_longest_match_equals_a_brute_force_search(text, suffix):
    def matched(end):
        limit = min(end, len(suffix), MAX_MATCH_TOKENS)
        return max(n for n in range(limit + 1) if not n or text[end - n : end] == suffix[-n:])

    corpus = Corpus(text)
    length, end = max(((matched(end), end) for end in range(len(text))), default=(0, 0))
    found = corpus.find(suffix, 1)
    assert [(n, token) for n, _, token, _ in found] == ([(length, text[end])] if length else [])


def test_it_copies_what_followed_the_longest_match():
    drafter = SuffixDrafter(0)
    sequence, _ = write(drafter, [1, 2, 3, 4, 5, 6, 9, 3, 7, 7], [1, 2, 3])
    assert draft(drafter, sequence, 3) == [4, 5, 6]


def test_it_follows_a_token_that_another_drafter_chose():
    drafter = SuffixDrafter(0)
    sequence, _ = write(drafter, [1, 2, 3, 8, 9], [1])
    assert draft(drafter, sequence, 2) == [2, 3]
    assert drafter.follow(sequence, [8]).token == 9


def test_it_has_outcomes_for_tokens_that_it_never_drafted_without_seeing_them_first():
    _, outcomes = write(SuffixDrafter(0), [1, 2, 3], [1, 2, 4, 2, 4])
    assert [(each.position, each.proposal.token, each.target_token) for each in outcomes] == [
        (1, 2, 2),
        (2, 3, 4),
        (4, 4, 4),
    ]


def test_memory_serves_only_its_owner_and_stops_at_the_end_of_an_answer():
    drafter = SuffixDrafter(100)
    remember(drafter, [11, 12, 13], owner="first")
    remember(drafter, [21, 22], owner="first")
    assert draft(drafter, write(drafter, [0], [11], "first")[0], 5) == [12, 13]
    assert draft(drafter, write(drafter, [0], [11], "second")[0], 5) == []


def test_memory_can_be_turned_off():
    drafter = SuffixDrafter(0)
    remember(drafter, [11, 12, 13])
    assert draft(drafter, write(drafter, [0], [11])[0], 5) == []


def test_memory_forgets_the_oldest_answers_first():
    drafter = SuffixDrafter(50)
    for start in range(100, 300, 10):
        remember(drafter, range(start, start + 10))
    assert draft(drafter, write(drafter, [0], [200])[0], 2) == []
    assert draft(drafter, write(drafter, [0], [270])[0], 2) == [271, 272]
