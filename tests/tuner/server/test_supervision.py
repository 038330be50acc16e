"""What a supervisor and a monitor see of the daemon, also when its engine is stuck."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.daemon import eventually
from support.faults import FAULTY
from support.supervisor import supervising

REQUEST = {"prompt": "a", "ignore_eos": True, "max_tokens": 20}


@pytest.fixture
def systemd():
    with supervising() as supervisor:
        yield supervisor


def test_systemd_hears_of_readiness_and_sigterm_saves_and_exits_0(serve, tiny_model, systemd):
    daemon = serve("-m", tiny_model, env=systemd.env, wait=False)
    assert "EXTEND_TIMEOUT_USEC=" in systemd.next()
    systemd.wait_for("READY=1\n")
    daemon.complete(**REQUEST)
    assert daemon.stop() == 0
    assert systemd.unread() == ["STOPPING=1\nEXTEND_TIMEOUT_USEC=80000000"]
    assert len(list(daemon.state_dir.glob("tuner-*.json"))) == 1


def test_an_idle_engine_feeds_the_watchdog_and_a_stuck_one_does_not(
    serve, tiny_model, systemd, tmp_path
):
    env = systemd.env | {"WATCHDOG_USEC": 10**6}
    daemon = serve("-m", tiny_model, env=env, command=FAULTY, wait=False)
    for _ in range(3):
        systemd.wait_for("WATCHDOG=1")
    (tmp_path / "stuck-step").touch()
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(daemon.complete, **REQUEST)

        def stuck_seconds():
            systemd.unread()
            return daemon.metric("step_running_seconds")

        try:
            eventually(lambda: stuck_seconds() > 1)
            systemd.unread()
            time.sleep(1)
            assert (daemon.status(), systemd.unread()) == (200, [])
        finally:
            (tmp_path / "stuck-step").unlink()
        assert answer.result()["usage"]["completion_tokens"] == 20
    systemd.wait_for("WATCHDOG=1")


def test_a_stuck_engine_does_not_keep_sigterm_from_saving_and_exiting(serve, tiny_model, tmp_path):
    daemon = serve("-m", tiny_model, "--drain-seconds", 0, command=FAULTY)
    daemon.complete(**REQUEST)
    (tmp_path / "stuck-step").touch()
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(daemon.http.post, "/v1/completions", json=REQUEST)
        eventually((tmp_path / "stuck-step.begun").exists)
        assert (daemon.stop(), answer.result().status_code) == (0, 503)
    assert len(list(daemon.state_dir.glob("tuner-*.json"))) == 1


def test_health_metrics_and_saving_go_on_while_requests_hold_every_worker_thread(
    serve, tiny_model, tmp_path
):
    (tmp_path / "stuck-write").touch()
    daemon = serve("-m", tiny_model, "--save-seconds", 0.1, command=FAULTY)
    daemon.complete(**REQUEST)
    (tmp_path / "stuck-tokenizer").touch()
    with ThreadPoolExecutor(48) as pool:
        try:
            answers = [pool.submit(daemon.complete, **REQUEST) for _ in range(48)]
            eventually((tmp_path / "stuck-tokenizer.begun").exists)
            eventually((tmp_path / "stuck-write.begun").exists)
            assert (daemon.status(), daemon.metric("requests_total")) == (200, 1)
            (tmp_path / "stuck-write").unlink()
            eventually(lambda: list(daemon.state_dir.glob("tuner-*.json")))
        finally:
            (tmp_path / "stuck-tokenizer").unlink()
        assert {each.result()["usage"]["completion_tokens"] for each in answers} == {20}
