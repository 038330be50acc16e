"""Clients take turns at the queue, the slots, the cells and the prefill. On the daemon's loop."""

import random
from collections import Counter

import pytest

from spectune.runtime.request import Request
from spectune.tuner.config import TunerConfig
from spectune.tuner.policy.tuner import Tuner
from spectune.tuner.server.job import Job
from spectune.tuner.server.loop import Loop
from spectune.tuner.telemetry.metrics import Metrics
from support.engines import UNENDING, fixed, letter_engine, letters, run, tokens_of


class Service:
    def __init__(self, parallel, size=8192):
        engine = letter_engine(slots=parallel + 1, spare_slots=1, size=size, ram_bytes=2**30)
        tuner = Tuner(TunerConfig(tuner_seed=0), engine.traits)
        self.loop = Loop(engine, tuner, Metrics(0.1), 10**6)
        self.loop.survey_if_untimed()
        self.rounds = {}
        self.jobs = []

    def ask(self, client, prompt_tokens=20, max_tokens=30, priority=0):
        prompt = letters(len(self.jobs), prompt_tokens)
        request = Request(prompt, max_tokens, UNENDING, client=client, priority=priority)
        rounds = self.rounds[request] = []
        self.jobs.append(Job(request, lambda reply: rounds.append(reply.round)))
        self.loop.waiting.put(self.jobs[-1])
        return self.jobs[-1]

    def step(self):
        self.loop.admit()
        self.loop.step()

    def steps_until(self, condition):
        for steps in range(10**5):
            if condition():
                return steps
            self.step()
        raise AssertionError("it never happened")

    def finish(self):
        self.steps_until(lambda: all(job.ending for job in self.jobs))

    def order_of_starts(self):
        return sorted(self.jobs, key=lambda job: job.started_at)


@pytest.mark.parametrize("steps_before", range(1, 40, 3))
def test_a_short_request_has_its_first_token_in_the_next_step(steps_before):
    service = Service(parallel=4)
    batch = [service.ask("batch", prompt_tokens=300) for _ in range(12)]
    for _ in range(steps_before):
        service.step()
    short = service.ask("editor", max_tokens=4)
    assert service.steps_until(lambda: short.generated_tokens) == 1
    service.finish()
    assert [job.prefilled_tokens + job.cached_tokens for job in batch] == [300] * 12


def test_a_batch_leaves_the_spare_slot_free():
    service = Service(parallel=2)
    batch = [service.ask("batch") for _ in range(6)]
    service.finish()
    assert {job.slot for job in batch} == {0, 1}


def test_waiting_clients_take_turns():
    service = Service(parallel=1)
    for client in "aaaabbbbcccc":
        service.ask(client)
    service.finish()
    counts = Counter()
    for job in service.order_of_starts():
        counts[job.request.client] += 1
        assert max(counts.values()) - min(counts[client] for client in "abc") <= 1


def test_priority_orders_a_clients_own_requests_and_nobody_elses():
    service = Service(parallel=1)
    jobs = [service.ask("a", priority=priority) for priority in (0, 5, -3, 0, -9)]
    other = service.ask("b", priority=99)
    service.finish()
    assert service.order_of_starts() == [jobs[4], other, jobs[2], jobs[0], jobs[3], jobs[1]]


def test_an_urgent_request_need_not_wait_for_its_clients_batch():
    service = Service(parallel=2)
    for _ in range(4):
        service.ask("a", prompt_tokens=300)
    service.step()
    urgent = service.ask("a", priority=-1)
    assert service.steps_until(lambda: urgent.generated_tokens) == 1


def test_a_batch_that_fills_the_context_makes_room_and_prefills_nothing_twice():
    service = Service(parallel=4, size=1024)
    batch = [service.ask("batch", prompt_tokens=200, max_tokens=200) for _ in range(4)]
    service.steps_until(lambda: all(job.generated_tokens > 40 for job in batch))
    short = service.ask("editor", prompt_tokens=100, max_tokens=4)
    service.steps_until(lambda: short.ending)
    assert not any(job.ending for job in batch)
    service.finish()
    assert max(job.prefilled_tokens for job in batch) <= 200


def test_a_stream_of_new_clients_does_not_starve_a_long_prompt():
    service = Service(parallel=4)
    long = service.ask("long", prompt_tokens=64 * 20)
    slots = len(service.loop.engine.target.cached)
    for number in range(2 * slots * 20):
        service.ask(f"client {number}", max_tokens=1)
        service.step()
    assert long.generated_tokens


@pytest.mark.parametrize("seed", range(8))
def test_turns_change_no_text(seed):
    rng = random.Random(seed)
    service = Service(parallel=rng.randint(1, 3), size=512)
    for _ in range(14):
        service.ask(rng.choice("abc"), rng.randint(1, 250), rng.randint(1, 60), rng.randint(-1, 1))
        for _ in range(rng.randrange(4)):
            if not all(job.ending for job in service.jobs):
                service.step()
    service.finish()
    for request, rounds in service.rounds.items():
        assert tokens_of(rounds) == tokens_of(run(letter_engine(), request, fixed()))
