"""Several requests, trees, grammars and reused prefixes, on logits that no batch can change."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spectune.runtime.draft import NO_DRAFT
from spectune.runtime.errors import RequestError
from spectune.runtime.plan import Decision, Plan
from spectune.runtime.request import Pinned, Request
from spectune.runtime.sampling_params import GREEDY, Sampling
from spectune.tuner.config import TunerConfig
from spectune.tuner.policy.tuner import Tuner
from support.engines import (
    BUSHY,
    END,
    PIECES,
    fixed,
    letter_engine,
    one_step,
    prefill_of,
    run,
    run_together,
    run_tuned,
    text_of,
    tokens_of,
)

ENDLESS = replace(GREEDY, logit_bias={END: -100})
OPENINGS = [(), (1, 2, 3) * 9, (4, 5) * 20]
requests = st.builds(
    Request,
    st.builds(
        lambda opening, rest: (*opening, *rest),
        st.sampled_from(OPENINGS),
        st.lists(st.integers(1, 11), min_size=1, max_size=50),
    ),
    st.integers(0, 70),
    st.just(ENDLESS) | st.builds(Sampling, seed=st.integers(0, 99)),
    pinned=st.none() | st.builds(Pinned, st.integers(0, 63)),
)


class Rhythm:
    """A grammar in which a vowel and then any consonant take turns with "ab"."""

    def __init__(self, fails_at=None):
        self.count, self._fails_at = 0, fails_at

    def allows(self, tokens):
        return all(token in self._choices(at) for at, token in enumerate(tokens))

    def forced(self, after):
        choices = self._choices(len(after))
        return choices[0] if len(choices) == 1 else None

    def mask(self):
        return np.isin(np.arange(len(PIECES)), self._choices(0))

    def accept(self, token):
        assert token in self._choices(0)
        self.count += 1
        if self.count == self._fails_at:
            raise RequestError("The grammar gave up.")

    def _choices(self, ahead):
        return [[1, 5], [2, 3, 4, 6, 7, 8], [1], [2]][(self.count + ahead) % 4]


def alone(request, size=4096):
    return tokens_of(run(letter_engine(size=size), replace(request, pinned=None), fixed()))


def tuned_together(engine, batch, **options):
    tuner = Tuner(TunerConfig(tuner_seed=0), engine.traits)
    return run_together(engine, batch, tuner.choose, tuner.observe, **options)


@given(
    st.lists(requests, min_size=2, max_size=6),
    st.sampled_from([100, 200, 4096]),
    st.sampled_from([0, 60, 10**6]),
    st.integers(1, 9),
    st.booleans(),
)
def test_each_request_gets_its_own_text_however_they_share_the_context(
    batch, size, ram_bytes, every, is_tuned
):
    engine = letter_engine(slots=3, size=size, draft_size=size, ram_bytes=ram_bytes)
    if is_tuned:
        rounds = tuned_together(engine, batch, every=every)
    else:
        rounds = run_together(engine, batch, lambda _: BUSHY, every=every)
    for request in batch:
        assert tokens_of(rounds[request]) == alone(request, size)


def test_a_tree_keeps_the_path_that_was_accepted_whichever_branch_it_is_on():
    engine, request = letter_engine(), Request((1, 2, 3), 80, ENDLESS)
    rounds = run(engine, request, BUSHY)
    assert tokens_of(rounds) == alone(request)
    assert engine.target.cached[0] == [*request.prompt, *tokens_of(rounds)[:-1]]
    assert any(len(each.path) > 1 and each.path[0] > 0 for each in rounds)


@pytest.mark.parametrize("ram_bytes", [0, 10**6])
def test_when_the_context_is_full_the_newer_request_waits_and_then_goes_on(ram_bytes):
    batch = [Request((token,) * 30, 60, ENDLESS) for token in (1, 2)]
    engine = letter_engine(slots=2, size=100, ram_bytes=ram_bytes)
    older, newer = run_together(engine, batch, lambda _: fixed(3)).values()
    assert len(tokens_of(older)) == len(tokens_of(newer)) == 60
    assert prefill_of(older) == 30
    assert (prefill_of(newer) == 30) == bool(ram_bytes)


def test_a_long_prompt_holds_up_neither_a_stream_nor_a_short_prompt():
    stream, long, short = (
        Request((n,) * count, 40, ENDLESS) for n, count in enumerate([5, 900, 9], 1)
    )
    steps = []
    run_together(letter_engine(slots=3), [stream, long, short], lambda _: fixed(), steps.append)
    speakers = [{each.request for each in step.rounds if each.tokens} for step in steps]
    reading = next(number for number, each in enumerate(speakers) if long in each)
    assert reading > 10
    assert all(stream in each for each in speakers[:reading])
    assert short in set().union(*speakers[:6])


@pytest.mark.parametrize(("slots", "ram_bytes"), [(1, 10**6), (2, 0), (4, 10**6)])
def test_interleaved_conversations_read_only_their_new_tokens(slots, ram_bytes):
    engine, histories = letter_engine(slots=slots, ram_bytes=ram_bytes), [(1, 2) * 90, (3,) * 150]
    for turn in range(3):
        for number, history in enumerate(histories):
            engine.add(Request(history, 20, ENDLESS))
            steps = []
            while engine.sequences:
                steps.append(one_step(engine, fixed(3)))
            rounds = [step.rounds[0] for step in steps]
            if turn:
                assert prefill_of(rounds) == 3
                assert max(each.width for step in steps for each in step.draft_passes) < 9
            histories[number] = (*history, *tokens_of(rounds), 4, 5)


def test_a_running_requests_opening_is_shared():
    opening, engine = (1, 2, 3) * 20, letter_engine(slots=2, ram_bytes=10**6)
    batch = [Request((*opening, token), 30, ENDLESS) for token in (4, 5)]
    rounds = run_together(engine, batch, lambda _: fixed(), every=5)
    assert [prefill_of(each) for each in rounds.values()] == [61, 1]


def test_swapped_out_conversations_stay_within_their_ram_and_the_oldest_goes_first():
    engine = letter_engine(ram_bytes=250)  # A byte a token.
    batch = [Request((token,) * 100, 1, ENDLESS) for token in (1, 2, 3, 4, 3, 1)]
    assert [prefill_of(run(engine, each, fixed())) for each in batch] == [100] * 4 + [1, 100]


@pytest.mark.parametrize(
    "sampling", [GREEDY, Sampling(seed=3), Sampling(logit_bias={1: -np.inf}, seed=4)]
)
def test_every_token_obeys_the_grammar_and_the_forced_ones_are_drafted(sampling):
    def request():
        return Request((1, 2, 3), 80, sampling, constraint=Rhythm())

    expected = alone(request())
    assert Rhythm().allows(expected)
    for plan in fixed(5), BUSHY:
        assert tokens_of(run(letter_engine(), request(), plan)) == expected
    (rounds,) = tuned_together(letter_engine(), [request()]).values()
    forced = [r.draft.nodes[node].drafter == "grammar" for r in rounds for node in r.path]
    assert tokens_of(rounds) == expected
    assert sum(forced) >= 20


@pytest.mark.parametrize("sampling", [GREEDY, Sampling(seed=3), Sampling(temperature=2, seed=4)])
def test_no_drafter_offers_a_token_that_the_grammar_forbids(sampling):
    engine, grammar, offered = letter_engine(), Rhythm(), []
    request = Request((1, 2, 3), 80, sampling, constraint=grammar)

    class AsksEveryone:
        def decide(self, views, drafters, width):
            (view,) = views
            proposals = [drafters.propose(name, {view: []}).get(view) for name in engine.drafters]
            proposals += [each.coupled for each in proposals if each]
            for proposal in filter(None, proposals):
                choices = (proposal, *proposal.alternatives)
                offered.extend(grammar.allows([choice.token]) for choice in choices)
            return Decision([NO_DRAFT])

    run(engine, request, Plan("everyone", AsksEveryone()))
    assert len(offered) > 80
    assert all(offered)


def test_the_adaptive_arm_drafts_within_a_sampled_requests_grammar():
    engine, grammar, drafted = letter_engine(), Rhythm(), []
    tuner = Tuner(TunerConfig(tuner_seed=0), engine.traits)
    engine.add(Request((1, 2, 3), 150, Sampling(seed=3), constraint=grammar))
    while engine.sequences:
        plan = tuner.choose(engine.tuned_requests())
        allowed = [token for token in range(len(PIECES)) if grammar.allows([token])]
        step = one_step(engine, plan)
        draft = step.rounds[0].draft
        for proposal, parent in zip(draft.nodes, draft.parents, strict=True):
            drafted += [proposal.token in allowed] * (parent < 0 and not plan.retry)
        tuner.observe(step)
    assert len(drafted) > 10
    assert all(drafted)


def test_a_grammar_that_fails_ends_its_own_request_alone():
    failing, other = Request((1,), 40, GREEDY, constraint=Rhythm(9)), Request((2,), 40, ENDLESS)
    rounds = tuned_together(letter_engine(slots=2), [failing, other])
    assert rounds[failing][-1].error == "The grammar gave up."
    assert tokens_of(rounds[other]) == alone(other)


def test_logprobs_are_the_targets_own_for_drafted_tokens_too():
    request = Request(
        (1, 2, 3), 40, replace(ENDLESS, temperature=0.7, seed=1), logprobs=len(PIECES)
    )
    plain, drafted = (run(letter_engine(blur=0), request, plan) for plan in (fixed(), fixed(7)))
    logprobs = [each for round_ in drafted for each in round_.logprobs]
    assert logprobs == [each for round_ in plain for each in round_.logprobs]
    assert sum(each.accepted for each in drafted) > 10
    for token, logprob, top in logprobs:
        assert logprob == pytest.approx(dict(top)[token])
        assert sum(np.exp(each) for _, each in top) == pytest.approx(1)


@pytest.mark.parametrize("n_max", [0, 4])
def test_a_pinned_request_keeps_its_setting_and_teaches_only_costs(n_max):
    engine = letter_engine()
    tuner = Tuner(TunerConfig(), engine.traits)
    rounds = run_tuned(engine, Request((1, 2), 41, ENDLESS, pinned=Pinned(n_max)), tuner)
    assert max(len(each.draft.nodes) for each in rounds) == n_max
    assert tuner.costs.model.verify.is_timed
    assert tuner.steps == tuner.regimes["greedy"].totals.tokens.sum() == 0


def test_a_control_token_is_spelled_out_on_request():
    request = Request((1, 2, 3), 20, ENDLESS)
    plain = text_of(run(letter_engine(), request, fixed()))
    token = max(range(1, 10), key=lambda each: plain.count(PIECES[each].decode()))
    shown = run(letter_engine(), replace(request, shown_tokens={token: b"<call>"}), fixed(3))
    assert text_of(shown) == plain.replace(PIECES[token].decode(), "<call>") != plain
