"""A daemon that is stopped for a while, and one whose worker is."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.daemon import eventually
from support.faults import FAULTY
from support.workers import Worker

PAUSE_SECONDS = 3
PLAIN = "-t", 1, "-c", 4096, "--spec-type", "none"
REQUEST = {"prompt": "a", "ignore_eos": True, "max_tokens": 3000}


@pytest.fixture
def slowness(tmp_path):
    """While this file is there, an answer takes minutes on any machine."""
    (tmp_path / "slow-steps").touch()
    return tmp_path / "slow-steps"


def counted_seconds(daemon, answer):
    """By the answer, and by the metrics."""
    return answer["timings"]["predicted_ms"] / 1000, daemon.metric("decode_seconds_total")


def test_time_under_sigstop_is_in_no_speed(serve, tiny_model, slowness):
    daemon = serve("-m", tiny_model, *PLAIN, command=FAULTY)
    with ThreadPoolExecutor() as pool:
        started, answer = time.monotonic(), pool.submit(daemon.complete, **REQUEST)
        eventually(lambda: daemon.metric("generation_tokens_total") > 20)
        daemon.process.send_signal(signal.SIGSTOP)
        time.sleep(PAUSE_SECONDS)
        slowness.unlink()
        daemon.process.send_signal(signal.SIGCONT)
        answer, seconds = answer.result(), time.monotonic() - started
    assert all(0 < each < seconds - 0.9 * PAUSE_SECONDS for each in counted_seconds(daemon, answer))
    assert "the daemon was paused" in daemon.log


def test_a_paused_worker_is_named_by_health_and_the_log_and_is_in_no_speed(
    serve, tiny_model, tmp_path, slowness
):
    worker = Worker(tmp_path).wait()
    with ThreadPoolExecutor() as pool:
        try:
            daemon = serve("-m", tiny_model, *PLAIN, "--rpc", worker.endpoint, command=FAULTY)
            started, answer = time.monotonic(), pool.submit(daemon.complete, **REQUEST)
            eventually(lambda: daemon.metric("generation_tokens_total") > 20)
            worker.process.send_signal(signal.SIGSTOP)
            eventually(lambda: "still waiting" in daemon.log)
            health = daemon.http.get("/health").json()
            slowness.unlink()
            worker.process.send_signal(signal.SIGCONT)
            answer, seconds = answer.result(), time.monotonic() - started
            counted = counted_seconds(daemon, answer)
            assert "waiting_for" not in daemon.http.get("/health").json()
        finally:
            worker.kill()
    assert health["waiting_for"] == f"the worker {worker.endpoint}"
    assert f'"waiting_for": "the worker {worker.endpoint}"' in daemon.log
    assert all(0 < each < seconds - 0.9 * health["waiting_seconds"] for each in counted)
