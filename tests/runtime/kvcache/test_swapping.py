"""A conversation is copied only where it differs, and not while a request waits."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spectune.runtime.kvcache.blocks import BLOCK_TOKENS
from spectune.runtime.request import Request
from support.engines import (
    UNENDING,
    fixed,
    letter_engine,
    letters,
    one_step,
    prefill_of,
    run,
    run_pipelined,
    tokens_of,
)

TEXT = letters(0, 10 * BLOCK_TOKENS)


def count_copies(engine, seconds=0.0):
    """Returns a list that gets the tokens of each block that is copied out of the context."""
    copied = []
    save_block = engine.target.save_block

    def counted(slot, start, end):
        copied.append(end - start)
        engine.clock.spend(seconds)
        return save_block(slot, start, end)

    engine.target.save_block = counted
    return copied


def ask(engine, *parts, max_tokens=20):
    return run(engine, Request(sum(parts, ()), max_tokens, UNENDING), fixed())


def rest(engine):
    while engine.has_moves:
        engine.move_conversations()


@pytest.mark.parametrize("slots", [1, 4])
def test_new_questions_on_one_text_copy_only_their_own_ends_and_all_come_back(slots):
    engine = letter_engine(slots=slots, ram_bytes=10**6)
    copied = count_copies(engine)
    questions = [(10, *letters(seed, 40)) for seed in range(1, 9)]
    for question in questions:
        ask(engine, TEXT, question)
    assert copied == [60] * (8 - slots)
    assert [prefill_of(ask(engine, TEXT, question)) for question in questions] == [1] * 8


def test_a_side_request_copies_nothing_while_a_slot_is_empty():
    engine = letter_engine(slots=2, ram_bytes=10**6)
    copied = count_copies(engine)
    answer = tuple(tokens_of(ask(engine, TEXT)))
    ask(engine, letters(1, 50))
    assert prefill_of(ask(engine, TEXT, answer)) == 1
    assert not copied


def test_the_next_conversation_to_leave_is_copied_while_the_daemon_is_idle():
    engine = letter_engine(slots=1, ram_bytes=10**6)
    copied = count_copies(engine)
    answer = tuple(tokens_of(ask(engine, TEXT)))
    rest(engine)
    assert sum(copied) == len(TEXT) + 19

    copied.clear()
    ask(engine, TEXT, answer, letters(1, 30))
    rest(engine)
    assert copied == [20 + 30 + 19]

    copied.clear()
    ask(engine, letters(2, 50))
    assert not copied
    assert prefill_of(ask(engine, TEXT, answer)) == 1


def test_an_answer_gets_a_token_after_each_block_of_anothers_swap():
    engine = letter_engine(slots=2, ram_bytes=10**6)
    ask(engine, TEXT)
    engine.add(Request(letters(1, 10), 100, UNENDING))
    one_step(engine, fixed())
    copied = count_copies(engine, seconds=0.02)
    engine.add(Request(letters(2, 10), 1, UNENDING))
    counts = [len(copied)]
    while len(engine.sequences) == 2:
        assert one_step(engine, fixed()).tokens
        counts.append(len(copied))
    assert counts[:11] == list(range(1, 12))


def test_idle_conversations_leave_a_context_in_which_they_would_slow_the_others():
    engine = letter_engine(slots=2, ram_bytes=10**6)
    engine.target.prefers_empty_slots = True
    ask(engine, TEXT)
    ask(engine, letters(1, 50))
    assert sum(map(len, engine.target.cached)) == 50 + 19
    assert prefill_of(ask(engine, TEXT)) == 1


def test_a_conversation_that_ram_cannot_hold_keeps_its_slot_among_side_requests():
    engine = letter_engine(slots=2, ram_bytes=1000)
    ask(engine, TEXT)
    for seed in range(1, 6):
        ask(engine, letters(seed, 50))
    assert prefill_of(ask(engine, TEXT)) == 1


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(1, 700), st.integers(0, 30)), max_size=9),
    st.sampled_from([800, 1500, 4096]),
    st.sampled_from([0, 600, 10**6]),
    st.integers(1, 3),
)
def test_cancelling_in_the_middle_of_swaps_changes_no_text(asked, size, ram_bytes, slots):
    engine = letter_engine(slots=slots, size=size, ram_bytes=ram_bytes)
    count_copies(engine, seconds=0.02)
    cancels = {
        Request((*letters(seed, length), *letters(turn, 20)), 6, UNENDING): turn
        for seed, length, turn in asked
    }
    rounds = run_pipelined(engine, list(cancels), lambda _: fixed(2), cancels=cancels)
    for request in cancels:
        expected = tokens_of(run(letter_engine(), request, fixed()))
        answer = tokens_of(rounds[request])
        assert answer == expected[: len(answer) if request.cancelled.is_set() else None]
