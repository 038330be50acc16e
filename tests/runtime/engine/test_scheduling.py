"""Bursts share a prefill, no prompt starves, and answers keep their drafts beside a prefill."""

import pytest

from spectune.runtime.engine.pipeline import Pipeline
from spectune.runtime.kvcache.conversation import WORTH_KEEPING_TOKENS
from spectune.runtime.request import Request
from spectune.tuner.config import Config
from spectune.tuner.loading import models
from support import families, tiny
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
from support.exact import ENDLESS, assert_is_the_targets_own, words

WRITERS = {"attention": tiny.write_llama} | families.WRITERS


@pytest.mark.device
@pytest.mark.parametrize("family", WRITERS)
def test_a_burst_prefills_its_system_prompt_once(tmp_path, family):
    path = WRITERS[family](tmp_path / "model.gguf")
    config = Config(model=path, state_dir=tmp_path, ctx_size=2048, ubatch_size=128, threads=1)
    burst = [Request((*words(0, 900), *words(n, 40)), 8, ENDLESS) for n in range(1, 5)]
    rounds = run_pipelined(models.load(config).engine(config), burst, lambda _: fixed())
    assert sum(map(prefill_of, rounds.values())) < 900 + 4 * (40 + WORTH_KEEPING_TOKENS)
    reference = models.load(config).target
    for request in burst:
        assert_is_the_targets_own(reference, request, tokens_of(rounds[request]))


def test_a_burst_goes_on_when_the_request_that_it_waits_for_is_cancelled():
    burst = [Request((*letters(0, 600), token), 5, UNENDING) for token in (1, 2, 3)]
    engine = letter_engine(slots=3)
    rounds = run_pipelined(engine, burst, lambda _: fixed(), cancels={burst[0]: 4})
    assert not tokens_of(rounds[burst[0]])
    assert sum(map(prefill_of, rounds.values())) == 602
    for request in burst[1:]:
        assert tokens_of(rounds[request]) == tokens_of(run(letter_engine(), request, fixed()))


def test_no_request_waits_for_another_owners_prefill():
    engine = letter_engine(slots=2)
    first = Request(letters(0, 900), 1, UNENDING, owner="a")
    second = Request(letters(0, 100), 1, UNENDING, owner="b")
    rounds = run_pipelined(engine, [first, second], lambda _: fixed())
    assert (rounds[second][0].depth, prefill_of(rounds[second])) == (0, 100)


@pytest.mark.parametrize("answer_tokens", [1, 10, 200])
@pytest.mark.parametrize("short_tokens", [20, 300])
def test_a_long_prompt_among_short_ones_waits_about_four_times_its_prefill(
    short_tokens, answer_tokens
):
    long = Request(letters(0, 2000), 1, UNENDING)
    idle = letter_engine(slots=4, size=8192)
    run(idle, long, fixed())

    engine = letter_engine(slots=4, size=8192)
    engine.add(long)
    seed = 0
    while long in engine.sequences:
        while engine.has_free_slot:
            seed += 1
            engine.add(Request(letters(seed, short_tokens), answer_tokens, UNENDING))
        one_step(engine, fixed())
    assert engine.clock() <= 4.5 * idle.clock()


def test_an_answer_keeps_its_drafts_and_half_of_the_time_beside_a_prefill():
    engine = letter_engine(slots=2, blur=0)
    answer = Request(letters(1, 10), 900, UNENDING)
    long = Request(letters(2, 2000), 1, UNENDING)
    engine.add(answer)
    engine.add(long)
    steps = []
    pipeline = Pipeline(engine, lambda _: fixed(3), steps.append)
    while long in engine.sequences:
        pipeline.step()
    pipeline.flush()
    drafting = [step for step in steps if not step.is_prefill]
    share = sum(step.seconds for step in drafting) / sum(step.seconds for step in steps)
    assert share == pytest.approx(0.5, abs=0.05)
    assert sum(step.rounds[0].accepted for step in drafting) > len(drafting)
