"""Padded, overlapped and device-sampled decoding, each held to the text of plain decoding."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spectune.runtime.draft import PADDING
from spectune.runtime.engine.pipeline import Pipeline
from spectune.runtime.plan import Plan
from spectune.runtime.request import Request
from spectune.runtime.sampling_params import GREEDY, Sampling
from spectune.tuner.config import TunerConfig
from spectune.tuner.policy.drafting.rules import PaddedRule
from spectune.tuner.policy.tuner import Tuner
from support.engines import (
    END,
    fixed,
    letter_engine,
    on_a_device,
    run,
    run_pipelined,
    text_of,
    tokens_of,
)

ENDLESS = replace(GREEDY, logit_bias={END: -100})
samplings = st.just(GREEDY) | st.builds(
    Sampling,
    temperature=st.floats(0.2, 2),
    top_k=st.sampled_from([0, 3, 40]),
    repeat_penalty=st.sampled_from([1.0, 1.0, 1.3]),
    seed=st.integers(0, 2**64),
)
requests = st.builds(
    Request,
    st.lists(st.integers(1, 11), min_size=1, max_size=80).map(tuple),
    st.integers(0, 60),
    samplings,
    st.lists(st.text("abc ", min_size=3), max_size=1).map(tuple),
)
batches = st.lists(st.tuples(requests, st.none() | st.integers(1, 12)), min_size=1, max_size=5)


def assert_plain(rounds):
    for request, own in rounds.items():
        plain = run(letter_engine(), replace(request, cancelled=Request(()).cancelled), fixed())
        if own and own[-1].finish_reason:
            assert (tokens_of(own), text_of(own)) == (tokens_of(plain), text_of(plain))
            assert own[-1].finish_reason == plain[-1].finish_reason
        else:
            assert request.cancelled.is_set()
            assert tokens_of(own) == tokens_of(plain)[: len(tokens_of(own))]
            assert text_of(plain).startswith(text_of(own))


def cancels_of(batch):
    for request, _ in batch:
        request.cancelled.clear()
    return dict(batch)


@pytest.mark.parametrize("way", ["padded", "overlapped", "device-sampled"])
@given(batch=batches, n_max=st.integers(0, 6))
def test_each_way_alone_gives_the_plain_text(way, batch, n_max):
    engine, plan, cancels = letter_engine(slots=3), fixed(n_max, 0.3), cancels_of(batch)
    for context in engine.target, engine.drafters["model"]._context:
        context.is_async, context.picks_on_device = way == "overlapped", way == "device-sampled"
    if way == "padded":
        plan = Plan(way, PaddedRule(plan.rule, 7))
    assert_plain(run_pipelined(engine, cancels, lambda _: plan, cancels=cancels))


@given(batches, st.integers(0, 99), st.sampled_from([60, 4096]))
def test_the_tuner_with_all_three_gives_the_plain_text(batch, seed, draft_size):
    engine, cancels = on_a_device(letter_engine(slots=3, draft_size=draft_size)), cancels_of(batch)
    tuner = Tuner(TunerConfig(tuner_seed=seed, probe_steps=5), engine.traits)
    assert_plain(run_pipelined(engine, cancels, tuner.choose, tuner.observe, cancels))


def test_that_tuner_does_pad_its_drafts_and_its_draft_models_passes():
    engine, steps = on_a_device(letter_engine()), []
    tuner = Tuner(TunerConfig(tuner_seed=0), engine.traits)
    batch = [Request((1, 2, seed), 200, Sampling(2, min_p=0, seed=seed)) for seed in range(1, 12)]
    assert_plain(
        run_pipelined(engine, batch, tuner.choose, lambda e: steps.append(e) or tuner.observe(e))
    )
    assert any(e.drafter == PADDING for step in steps for e in step.rounds[0].draft.nodes)
    assert sum(e.width == 4 for step in steps for e in step.draft_passes) > 20


@pytest.mark.parametrize("is_async", [False, True])
def test_a_step_is_observed_while_the_next_one_runs_if_the_device_allows(is_async):
    engine, seen = letter_engine(), []
    engine.target.is_async = is_async
    engine.add(Request((1, 2), 6, ENDLESS))
    pipeline = Pipeline(engine, lambda _: fixed(), lambda _: seen.append(engine.target._is_running))
    while engine.sequences:
        pipeline.step()
    # The first token and the last wait for nothing.
    assert seen == [False, *[is_async] * 4, False]


def test_a_fault_in_an_observer_leaves_no_pass_running():
    def observe(step):
        if not step.is_prefill:
            raise RuntimeError

    engine, request = on_a_device(letter_engine()), Request((1, 2), 30, GREEDY)
    with pytest.raises(RuntimeError):
        run_pipelined(engine, [request], lambda _: fixed(2), observe)
    engine.remove(request)
    assert_plain(run_pipelined(engine, [request], lambda _: fixed(2)))


@pytest.mark.parametrize("is_async", [False, True])
def test_no_step_is_left_unobserved_while_a_new_prompt_is_taken_on(is_async):
    engine, seen = letter_engine(slots=2), []
    engine.target.is_async = is_async
    engine.add(request := Request((1, 2), 60, ENDLESS))
    pipeline = Pipeline(engine, lambda _: fixed(), lambda step: seen.extend(step.rounds))
    for _ in range(2):
        pipeline.step()
    assert len(tokens_of(seen)) < engine.sequences[request].generated
    pipeline.flush()
    assert len(tokens_of(seen)) == engine.sequences[request].generated
