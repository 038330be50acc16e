"""Time in which the daemon or its worker was stopped is in no speed."""

import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from spectune.runtime.request import Request
from spectune.tuner.server.pauses import Pauses
from support.daemon import eventually
from support.engines import fixed, letter_engine, one_step
from support.faults import FAULTY
from support.workers import Worker

BEAT_SECONDS = 0.25
USUAL_SECONDS = 0.05


class Machine:
    """Runs steps on a fake clock, and returns how long each counts for."""

    def __init__(self, workers=()):
        self.now = 0.0
        self.pauses = Pauses(busy_since=lambda: None, clock=lambda: self.now)
        self.pauses.begin("CPU", workers)
        engine = letter_engine()
        engine.add(Request((1, 2, 3), 10))
        one_step(engine, fixed())
        self._step = one_step(engine, fixed())
        self.step(USUAL_SECONDS)

    def step(self, running_seconds, stopped_seconds=0.0):
        for _ in range(int(running_seconds / BEAT_SECONDS)):
            self.now += BEAT_SECONDS
            self.pauses.beat()
        self.now += running_seconds % BEAT_SECONDS + stopped_seconds
        phases = {"draft": 0.0, "verify": running_seconds + stopped_seconds, "accept": 0.0}
        return self.pauses.taken_out_of(replace(self._step, phase_seconds=phases)).seconds


@pytest.mark.parametrize("stopped_seconds", [2, 30, 3600])
def test_time_under_sigstop_is_taken_out_of_its_step_alone(stopped_seconds):
    machine = Machine()
    assert machine.step(USUAL_SECONDS, stopped_seconds) == pytest.approx(USUAL_SECONDS)
    assert machine.step(5) == 5


def test_a_slow_step_on_this_machine_counts_in_full():
    assert Machine().step(30) == 30


def test_a_pause_while_idle_is_not_taken_out_of_a_later_step():
    machine = Machine()
    machine.now += 30
    assert machine.pauses.beat()
    assert machine.step(5) == 5


def test_a_long_wait_for_a_worker_is_taken_out_and_a_short_one_is_not():
    machine = Machine(workers=["10.0.0.2:50052"])
    assert machine.step(0.5) == 0.5
    machine.step(USUAL_SECONDS)
    assert machine.step(30) == pytest.approx(USUAL_SECONDS)


def test_a_paused_worker_is_named_by_health_and_the_log(serve, tiny_model, tmp_path):
    slowness = tmp_path / "slow-steps"
    slowness.touch()  # While it is there, the answer takes most of a minute on any machine.
    worker = Worker(tmp_path).wait()
    flags = ["-m", tiny_model, "-t", 1, "-c", 4096, "--spec-type", "none", "--rpc", worker.endpoint]
    with ThreadPoolExecutor() as pool:
        try:
            daemon = serve(*flags, command=FAULTY)
            answer = pool.submit(daemon.complete, prompt="a", ignore_eos=True, max_tokens=1000)
            eventually(lambda: daemon.metric("generation_tokens_total") > 20)
            worker.process.send_signal(signal.SIGSTOP)
            eventually(lambda: "still waiting" in daemon.log)
            health = daemon.http.get("/health").json()
            slowness.unlink()
            worker.process.send_signal(signal.SIGCONT)
            assert answer.result()["usage"]["completion_tokens"] == 1000
            assert "waiting_for" not in daemon.http.get("/health").json()
        finally:
            worker.kill()
    assert health["waiting_for"] == f"the worker {worker.endpoint}"
    assert f'"waiting_for": "the worker {worker.endpoint}"' in daemon.log
