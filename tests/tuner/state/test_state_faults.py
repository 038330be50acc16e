"""What was learned outlives each fault, in a real daemon."""

import os
import resource
from concurrent.futures import ThreadPoolExecutor

import pytest

from spectune.tuner.state.file import read_state
from support.daemon import SPECTUNE, eventually
from support.faults import FAULTY


@pytest.fixture
def start(serve, tiny_model):
    """With no draft, a request is a known number of steps."""
    flags = ["-m", tiny_model, "-t", 1, "--arms", "fixed", "--save-seconds", 0.05]
    return lambda **options: serve(*flags, **options)


def work(daemon, steps=10):
    answer = daemon.complete("a", ignore_eos=True, max_tokens=steps + 1)
    assert answer["usage"]["completion_tokens"] == steps + 1


def steps_served(daemon):
    return daemon.http.get("/best").json()["served_steps"]


def saved(daemon):
    """Waits until the file holds all that the daemon has served."""
    (path,) = eventually(lambda: list(daemon.state_dir.glob("tuner-*.json")))
    eventually(lambda: read_state(path).report.served_steps == steps_served(daemon))
    return path


def scratch_files(daemon):
    return list(daemon.state_dir.glob(".*.part"))


def test_kill_9_in_the_middle_of_a_save_keeps_the_save_before_it(start, tmp_path):
    daemon = start(command=FAULTY)
    work(daemon)
    saved(daemon)
    (tmp_path / "stuck-write").touch()
    work(daemon)
    eventually((tmp_path / "stuck-write.begun").exists)
    daemon.kill()
    assert scratch_files(daemon)

    restarted = start()
    assert steps_served(restarted) == 10
    work(restarted)
    assert read_state(saved(restarted)).report.served_steps == 20
    assert not scratch_files(restarted)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_full_disk_keeps_the_last_good_file_and_saving_resumes_when_there_is_room(start):
    daemon = start()
    work(daemon)
    path = saved(daemon)
    good = path.read_bytes()
    # The kernel cuts each write short and then refuses it, the log's as well.
    room = resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (100, room[1]))
    work(daemon)
    eventually(lambda: daemon.metric("state_save_failures_total") > 1)
    work(daemon)
    assert path.read_bytes() == good

    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, room)
    assert read_state(saved(daemon)).report.served_steps == 30
    assert (daemon.stop(), scratch_files(daemon)) == (0, [])


def test_a_read_only_folder_is_read_and_left_as_it_is(start, program):
    first = start()
    work(first)
    path = saved(first)
    first.stop()
    good = path.read_bytes()
    # Root ignores a folder's mode until it gives up the right to.
    humble = ["--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    command = [program("setpriv"), *humble, *SPECTUNE] if os.geteuid() == 0 else SPECTUNE
    first.state_dir.chmod(0o555)
    try:
        daemon = start(command=command)
        work(daemon)
        eventually(lambda: daemon.metric("state_save_failures_total"))
        work(daemon)
        assert (steps_served(daemon), daemon.stop(), path.read_bytes()) == (30, 0, good)
        assert "Permission denied" in daemon.log
        daemon = start(command=command)
        for route in "/freeze", "/unfreeze", "/reset":
            refused = daemon.http.post(route)
            assert (refused.status_code, path.read_bytes()) == (500, good)
            assert "was not saved" in refused.json()["error"]["message"]
    finally:
        first.state_dir.chmod(0o755)


def test_two_daemons_on_one_folder_only_ever_leave_a_whole_file(start):
    daemons = [start(), start()]
    work(daemons[0])
    path = saved(daemons[0])
    with ThreadPoolExecutor() as pool:

        def each_has_met_the_other():
            working = [pool.submit(work, each, 200) for each in daemons]
            while not all(each.done() for each in working):
                assert read_state(path).report.served_steps > 0
            assert not any(each.exception() for each in working)
            return all("another daemon saves" in each.log for each in daemons)

        eventually(each_has_met_the_other)
    steps = [steps_served(each) for each in daemons]
    assert [each.metric("state_save_failures_total") for each in daemons] == [0, 0]
    assert [each.stop() for each in daemons] == [0, 0]
    assert read_state(path).report.served_steps in steps
    assert [each for each in path.parent.iterdir() if each.name != ".lock"] == [path]


def test_a_damaged_file_is_set_aside_and_a_newer_one_is_left_alone_with_a_message(start):
    first = start()
    work(first)
    path = saved(first)
    first.stop()
    path.write_bytes(damaged := path.read_bytes()[:999])

    second = start()
    work(second, 5)
    (aside,) = path.parent.glob("*.damaged-*")
    assert (read_state(saved(second)).report.served_steps, second.stop()) == (5, 0)
    assert (aside.read_bytes(), aside.name in second.log) == (damaged, True)
    path.write_text('{"version": 99}')

    third = start()
    work(third)
    eventually(lambda: third.metric("state_save_failures_total"))
    assert (third.stop(), path.read_text()) == (0, '{"version": 99}')
    assert "has format 99" in third.log


def test_a_reset_forgets_on_disk_too_and_even_arms_that_are_not_in_the_grid(serve, tiny_model):
    flags = ["-m", tiny_model, "-md", tiny_model, "-t", 1, "--no-tune", "--spec-draft-n-max"]
    first = serve(*flags, 9)
    work(first, 50)
    first.stop()
    (path,) = first.state_dir.glob("tuner-*.json")
    assert "n9-p0" in path.read_text()
    second = serve(*flags, 2)
    assert second.http.post("/reset").status_code == 200
    second.kill()
    assert (read_state(path).report.served_steps, "n9-p0" in path.read_text()) == (0, False)


def test_freezing_and_unfreezing_outlast_a_kill(start):
    daemon = start()
    for route in "/freeze", "/unfreeze":
        daemon.http.post(route)
        daemon.kill()
        daemon = start()
        assert daemon.http.get("/status").json()["is_frozen"] == (route == "/freeze")


def test_a_tuner_that_fails_on_what_it_restored_sets_that_aside_and_serves(start, tmp_path):
    daemon = start()
    work(daemon, 30)
    before = saved(daemon).read_bytes()
    assert daemon.stop() == 0
    restarted = start(command=FAULTY)
    (tmp_path / "broken-tuner").touch()
    work(restarted)
    (aside,) = restarted.state_dir.glob("*.damaged-*")
    assert aside.read_bytes() == before
    assert read_state(saved(restarted)).report.served_steps <= 10
