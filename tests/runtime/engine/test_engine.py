"""Given the same logits, the same text. The target here has logits that no batch can change."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spectune.runtime.errors import ContextOverflowError
from spectune.runtime.request import Request
from spectune.runtime.sampling_params import GREEDY, Sampling
from spectune.tuner.config import TunerConfig
from spectune.tuner.policy.tuner import Tuner
from support.engines import END, fixed, letter_engine, one_step, run, run_tuned, text_of, tokens_of

ENDLESS = replace(GREEDY, logit_bias={END: -100})
prompts = st.lists(st.integers(1, 11), min_size=1, max_size=150).map(tuple)
samplings = st.just(GREEDY) | st.builds(
    Sampling,
    temperature=st.floats(0.2, 2),
    repeat_penalty=st.sampled_from([1.0, 1.3]),
    seed=st.integers(0, 2**64),
)
requests = st.builds(
    Request,
    prompts,
    st.integers(0, 60),
    samplings,
    st.lists(st.text("abc ", min_size=2)).map(tuple),
)


def outcome(rounds):
    return tokens_of(rounds), text_of(rounds), rounds[-1].finish_reason


def alone(request, **options):
    return outcome(run(letter_engine(**options), request, fixed()))


@pytest.mark.parametrize("sampling", [ENDLESS, Sampling(seed=5, logit_bias={END: -100})])
def test_every_arm_gives_the_target_only_text(sampling):
    request = Request((1, 2, 3), 60, sampling)
    expected = alone(request)
    for setting in Tuner(TunerConfig(), letter_engine().traits).arms.fixed:
        rounds = run(letter_engine(), request, fixed(setting.n_max, setting.p_min))
        assert outcome(rounds) == expected, setting


@given(st.lists(requests, min_size=1, max_size=3), st.integers(0, 99), st.sampled_from([0.15, 1]))
def test_the_tuner_gives_the_target_only_text_whatever_came_before(batch, seed, epsilon):
    engine = letter_engine()
    tuner = Tuner(
        TunerConfig(tuner_seed=seed, epsilon=epsilon, probe_steps=5), letter_engine().traits
    )
    for request in batch:
        assert outcome(run_tuned(engine, request, tuner)) == alone(request)


@given(requests, requests, st.integers(1, 16))
def test_two_requests_in_one_batch_each_get_the_text_they_get_alone(first, second, n_max):
    engine, rounds = letter_engine(slots=2), []
    engine.add(first)
    engine.add(second)
    while engine.sequences:
        rounds += one_step(engine, fixed(n_max)).rounds
    for request in first, second:
        assert outcome([each for each in rounds if each.request is request]) == alone(request)


@pytest.mark.parametrize("is_tuned", [False, True])
def test_one_pass_of_the_draft_model_serves_every_request(is_tuned):
    engine, shared = letter_engine(slots=4, blur=0.1), 0
    tuner = Tuner(TunerConfig(tuner_seed=0, recycle=False), {"model": engine.traits["model"]})
    for number in range(4):
        engine.add(Request((1 + number, 2), 120, ENDLESS))
    while len(engine.sequences) == 4:
        tuner.observe(
            step := one_step(
                engine, tuner.choose(engine.tuned_requests()) if is_tuned else fixed(5)
            )
        )
        if step.draft_passes and all(each.draft.nodes for each in step.rounds):
            assert len(step.draft_passes) <= 1 + max(
                len(each.outcomes) + len(each.draft.nodes) for each in step.rounds
            )
            assert is_tuned or len(step.draft_passes) == max(
                len(each.draft.nodes) for each in step.rounds
            )
            shared += step.draft_passes[0].width >= 4
    assert shared > 3


def test_a_draft_model_equal_to_the_target_has_every_token_accepted():
    rounds = run(
        letter_engine(blur=0), Request((1, 2), 41, replace(ENDLESS, logit_bias={})), fixed(7)
    )
    assert (
        sum(each.accepted for each in rounds) == sum(len(each.draft.nodes) for each in rounds) > 0
    )


def test_a_proposal_below_the_threshold_is_not_drafted():
    rounds = run(letter_engine(), Request((1, 2), 80, ENDLESS), fixed(16, 0.6))
    assert min(proposal.confidence for each in rounds for proposal in each.draft.nodes) >= 0.6


def test_nothing_after_a_stop_string_inside_a_draft_is_sent_counted_or_cached():
    request, cut_short = Request((1, 2, 3), 60, ENDLESS), 0
    text = alone(request)[1]
    for at in range(2, 12):
        stop, engine = text[at : at + 2], letter_engine(blur=0)
        stopping = replace(request, stops=(stop,))
        rounds = run(engine, stopping, fixed(16))
        assert text_of(rounds) == text.partition(stop)[0]
        assert tokens_of(rounds) == alone(stopping)[0]
        assert engine.target.cached[0] == [*request.prompt, *tokens_of(rounds)[:-1]]
        cut_short += rounds[-1].accepted < len(rounds[-1].draft.nodes)
    assert cut_short


def test_nothing_after_an_end_token_inside_a_draft_is_sent_counted_or_cached():
    cut_short = 0
    for seed in range(20):
        request, engine = Request((1, 2, 3), None, Sampling(2, min_p=0, seed=seed)), letter_engine()
        rounds = run(engine, request, fixed(16))
        tokens = tokens_of(rounds)
        assert tokens.index(END) == len(tokens) - 1
        assert engine.target.cached[0] == [*request.prompt, *tokens[:-1]]
        cut_short += rounds[-1].accepted < len(rounds[-1].draft.nodes)
    assert cut_short


@pytest.mark.parametrize("limit", [0, 1, 2, 5, 17, 18, 19])
def test_max_tokens_inside_a_draft_gives_exactly_that_many(limit):
    rounds = run(letter_engine(blur=0), Request((1, 2, 3), limit, ENDLESS), fixed(16))
    assert (len(tokens_of(rounds)), rounds[-1].finish_reason) == (limit, "length")


def test_an_answer_ends_when_the_context_is_full():
    rounds = run(letter_engine(size=40), Request((1,) * 10, None, ENDLESS), fixed(16))
    assert (len(tokens_of(rounds)), rounds[-1].finish_reason) == (30, "length")
    with pytest.raises(ContextOverflowError):
        letter_engine(size=40).add(Request((1,) * 40))


def test_a_conversation_that_outgrows_the_drafts_context_goes_on_without_it():
    request = Request((1, 2, 3), 80, ENDLESS)
    rounds = run(letter_engine(draft_size=30), request, fixed(5))
    assert outcome(rounds) == alone(request)
    assert any(each.draft.nodes for each in rounds if each.index < 27)
    assert not any(each.draft.nodes for each in rounds if each.index > 27)


def test_a_follow_up_turn_reads_only_its_new_tokens():
    engine, first = letter_engine(), Request((1, 2, 3) * 40, 20, ENDLESS)
    history = (*first.prompt, *tokens_of(run(engine, first, fixed(3))))
    engine.add(Request((*history, 4, 5), 5, ENDLESS))
    assert one_step(engine, fixed(3)).width == 3
    assert one_step(engine, fixed(3)).draft_passes[0].width <= 6


def test_the_draft_model_reports_on_every_token_once_it_is_caught_up():
    rounds = run(letter_engine(), Request((1, 2), 70, ENDLESS), *[fixed()] * 50, *[fixed(4)] * 50)
    outcomes = [each for r in rounds for each in r.outcomes if each.proposal.drafter == "model"]
    indices, tokens = [each.position for each in outcomes], tokens_of(rounds)
    assert indices == list(range(50 - 31, indices[-1] + 1))
    assert indices[-1] >= 67
    assert all(each.target_token == tokens[each.position] for each in outcomes)


def test_a_cancelled_request_does_not_wait_for_the_draft_model_to_read_its_prompt():
    engine, request = letter_engine(), Request((1, 2, 3) * 300, 20, ENDLESS)
    engine.add(request)
    while not engine.tuned_requests():
        one_step(engine, fixed(3))
    request.cancelled.set()
    assert one_step(engine, fixed(3)).draft_passes == ()
