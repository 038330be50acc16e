"""The daemon's own loop, with a fault in one request's part of a step."""

import itertools
import threading
from dataclasses import replace
from functools import partial

import pytest
import structlog
from hypothesis import given, settings
from hypothesis import strategies as st

from spectune.runtime.drafters.model import ModelDrafter
from spectune.runtime.drafters.suffix import SuffixDrafter
from spectune.runtime.engine.batch import BatchItem
from spectune.runtime.request import Request
from spectune.runtime.sampling.sequence import Sequence
from spectune.runtime.sampling_params import GREEDY
from spectune.tuner.config import TunerConfig
from spectune.tuner.policy.drafting.model_choice import ModelChoice
from spectune.tuner.policy.tuner import Tuner
from spectune.tuner.server.job import Job
from spectune.tuner.server.loop import Loop
from spectune.tuner.telemetry.metrics import Metrics
from spectune.tuner.telemetry.usage import Usage
from support.engines import END, FixedLogits, fixed, letter_engine, on_a_device, run, text_of

ENDLESS = replace(GREEDY, logit_bias={END: -100})
PROMPTS = [(1, 2, 3), (9, 9, 4), (4, 5) * 40, (6,)]
CULPRIT = PROMPTS[1]


def is_culprit(request):
    return request.prompt == CULPRIT


def feeds_culprit(context, feeds):
    texts = [context.cached[each.slot] + each.tokens for each in feeds]
    return context._pass_seconds > 0.01 and any(tuple(each[:3]) == CULPRIT for each in texts)


OWN = {
    (Sequence, "append"): lambda sequence, *_: is_culprit(sequence.request),
    (Sequence, "read"): lambda sequence, *_: is_culprit(sequence.request),
    (BatchItem, "roll_back"): lambda item, *_: is_culprit(item.running.request),
    (SuffixDrafter, "start"): lambda _, sequence: is_culprit(sequence.request),
    (Usage, "add"): lambda job, *_: is_culprit(job.request),
    (FixedLogits, "run"): feeds_culprit,
}
"""Where a request can fail, and whether a call there is the culprit's."""
SHARED = [
    (SuffixDrafter, "propose"),
    (ModelDrafter, "propose"),
    (ModelChoice, "_advantage"),
    (Tuner, "observe"),
]


def failing(function, applies, calls_before):
    calls = itertools.count()

    def wrapper(*arguments):
        if applies(*arguments) and next(calls) >= calls_before:
            raise RuntimeError("injected")
        return function(*arguments)

    return wrapper


def served(place, applies, calls_before, is_async, on_tuner_fault=lambda reason: None):
    """Each prompt's text, or None if it got an error."""
    engine = on_a_device(letter_engine(slots=3)) if is_async else letter_engine(slots=3)
    loop = Loop(engine, Tuner(TunerConfig(tuner_seed=0), engine.traits), Metrics(0.1), 10**6)
    loop.on_tuner_fault = on_tuner_fault
    replies = {prompt: [] for prompt in PROMPTS}

    def send(own, reply):
        own.append(reply)
        if all(each and each[-1].is_last for each in replies.values()):
            loop.stop()

    for prompt, own in replies.items():
        loop.waiting.put(Job(Request(prompt, 40, ENDLESS), partial(send, own)))
    timer = threading.Timer(120, loop.stop)
    timer.start()
    with pytest.MonkeyPatch.context() as patch, structlog.testing.capture_logs():
        patch.setattr(*place, failing(getattr(*place), applies, calls_before))
        try:
            loop.run()
        finally:
            timer.cancel()
    assert all(sum(each.is_last for each in own) == 1 for own in replies.values())
    assert not engine.sequences
    return {
        prompt: None if own[-1].error else "".join(each.text for each in own)
        for prompt, own in replies.items()
    }


@pytest.fixture(scope="module")
def plain():
    return {e: text_of(run(letter_engine(), Request(e, 40, ENDLESS), fixed())) for e in PROMPTS}


@pytest.mark.parametrize("place", OWN, ids=lambda place: place[1])
@settings(max_examples=6)
@given(calls_before=st.integers(0, 4), is_async=st.booleans())
def test_a_fault_in_one_requests_step_ends_only_that_one(plain, place, calls_before, is_async):
    calls_before *= place[1] != "start"
    assert served(place, OWN[place], calls_before, is_async) == plain | {CULPRIT: None}


@pytest.mark.parametrize("place", SHARED, ids=lambda place: place[0].__name__)
@settings(max_examples=6)
@given(calls_before=st.integers(0, 9), is_async=st.booleans())
def test_a_fault_in_a_drafter_or_in_learning_ends_none(plain, place, calls_before, is_async):
    assert served(place, lambda *_: True, calls_before, is_async) == plain


@pytest.mark.parametrize("method", ["choose", "observe"])
def test_a_fault_in_the_tuner_is_told_so_that_it_can_start_afresh(plain, method):
    reasons = []
    assert served((Tuner, method), lambda *_: not reasons, 3, False, reasons.append) == plain
    assert reasons == ["RuntimeError('injected')"]


def test_requests_that_fail_only_together_end_newest_first(plain):
    texts = served((FixedLogits, "run"), lambda _, feeds: len(feeds) > 1, 0, False)
    assert texts == dict.fromkeys(PROMPTS) | {PROMPTS[0]: plain[PROMPTS[0]]}
