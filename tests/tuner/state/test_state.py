import json
import os
import random
import shutil
from pathlib import Path

import pytest

from spectune.tuner.config import TunerConfig
from spectune.tuner.policy.export.report import make_report
from spectune.tuner.state.file import StateFile, read_state, saved_states
from spectune.tuner.state.snapshot import restore, snapshot
from spectune.tuner.tools.replay import Replay
from spectune.tuner.util.files import scratch_beside, write_atomically
from support.traces import CHEAP_WIDTH, COSTLY_WIDTH, JAGGED, prose

VERSION_1 = Path(__file__).parents[2] / "data" / "state-v1.json"


def state_of(replay, earlier=None):
    return snapshot(replay.tuner, make_report(replay.tuner, Path("t"), Path("d")), earlier)


def learned(costs=JAGGED, acceptance=0.75, **settings):
    replay = Replay(costs, TunerConfig(**settings))
    replay.run(prose(4, acceptance=acceptance))
    return replay


def restored(state, costs=JAGGED, **settings):
    replay = Replay(costs, TunerConfig(**settings))
    restore(replay.tuner, state)
    return replay


@pytest.fixture(scope="module")
def state():
    return state_of(learned())


def test_all_that_was_saved_comes_back(state, tmp_path):
    StateFile(tmp_path, "key").save(state)
    again = state_of(restored(StateFile(tmp_path, "key").load()))
    assert again == state


def test_what_was_learned_under_load_comes_back_too():
    replay = Replay(JAGGED, TunerConfig(), clients=4)
    replay.run(prose(8))
    state = state_of(replay)
    before, after = (e.learners["greedy"].loads[4] for e in (state, state_of(restored(state))))
    assert before.arms["adaptive"].is_scored
    assert after.leader == before.leader
    assert after.gain == pytest.approx(before.gain)
    assert [e.samples for e in after.arms.values()] == [e.samples for e in before.arms.values()]


@pytest.mark.parametrize(("speedup", "stored"), [(1e-9, 1e-6), (1e9, 1e6)])
def test_a_speedup_beyond_the_formats_range_does_not_prevent_a_save(state, speedup, stored):
    replay = restored(state)
    replay.tuner.regimes["greedy"].loads[1].bandit.speedups[1] = speedup
    assert list(state_of(replay).learners["greedy"].arms.values())[1].speedup == stored


@pytest.mark.parametrize("seed", range(30))
def test_what_a_thrashing_machine_has_taught_can_be_saved(seed):
    replay = Replay(CHEAP_WIDTH, TunerConfig(), seed=seed)
    rng = random.Random(seed)
    run = replay.target.run

    def stalling(feeds):
        replay.clock.slowdown = rng.choice([1, 300])
        return run(feeds)

    replay.target.run = stalling
    for step in replay.steps(prose(1, seed=seed, answer=30)):
        assert step.is_prefill or replay.tuner.costs.passes(step) > 0
    assert state_of(replay).learners["greedy"].served.seconds > 0


def test_a_file_of_format_1_opens_whole():
    state = read_state(VERSION_1)
    replay = restored(state, draft_lengths=(2, 4), draft_thresholds=(0.5,))
    again, stored = state_of(replay), json.loads(VERSION_1.read_text())["learners"]["greedy"]
    assert again.learners["greedy"].served.tokens == stored["served"]["tokens"] > 0
    assert again.learners["greedy"].totals == state.learners["greedy"].totals
    assert again.verify_costs == state.verify_costs


@pytest.mark.parametrize(("costs", "acceptance"), [(CHEAP_WIDTH, 0.9), (COSTLY_WIDTH, 0.3)])
def test_the_first_request_after_a_restart_uses_the_saved_winner(costs, acceptance):
    state = state_of(learned(costs, acceptance, arms="fixed"))
    steps = restored(state, costs, arms="fixed", epsilon=0).steps(prose(1, seed=1, answer=30))
    leader = state.learners["greedy"].leader
    assert (
        next(step for step in steps if not (step.is_prefill or step.plan.retry)).arm
        == leader
        != "n3-p0.5"
    )


def test_a_narrower_grid_does_not_lose_what_was_learned_of_the_rest(state):
    pinned = restored(state, tune=False, spec_draft_n_max=9)
    pinned.run(prose(1, seed=3))
    before, after = state.learners["greedy"], state_of(pinned, state).learners["greedy"]
    assert after.totals["n4-p0.5"] == before.totals["n4-p0.5"]
    assert after.totals["n9-p0"].steps > 0


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "",
        lambda text: "[1, 2]",
        lambda text: text.replace('"mean":[', '"mean":[0.0,', 1),
        lambda text: VERSION_1.read_text().replace('"gain"', '"lost"'),
    ],
    ids=["truncated", "empty", "other JSON", "wrong size", "format 1 with a part missing"],
)
def test_a_damaged_file_is_set_aside_and_not_overwritten(state, tmp_path, damage):
    file, damaged = StateFile(tmp_path, "key"), damage(state.model_dump_json())
    file.path.write_text(damaged)
    assert file.load() is None
    file.save(state)
    (aside,) = tmp_path.glob("*.damaged-*")
    assert (aside.read_text(), file.load()) == (damaged, state)


def test_a_file_from_a_newer_version_is_left_alone(state, tmp_path):
    file = StateFile(tmp_path, "key")
    file.path.write_text('{"version": 99}')
    assert file.load() is None
    with pytest.raises(OSError, match="format 99"):
        file.save(state)
    assert file.path.read_text() == '{"version": 99}'


def test_what_another_release_writes_meanwhile_is_left_alone_until_it_is_moved(state, tmp_path):
    file = StateFile(tmp_path, "key")
    file.save(state)
    file.path.write_text('{"version": 99}')
    with pytest.raises(OSError, match="format 99"):
        file.save(state)
    assert file.path.rename(tmp_path / "moved").read_text() == '{"version": 99}'
    file.save(state)
    assert file.load() == state


def test_a_file_that_is_damaged_meanwhile_is_set_aside_too(state, tmp_path):
    file = StateFile(tmp_path, "key")
    file.save(state)
    file.path.write_bytes(b"\xff\0")
    file.save(state)
    (aside,) = tmp_path.glob("*.damaged-*")
    assert (aside.read_bytes(), file.load()) == (b"\xff\0", state)


def test_a_file_that_could_not_be_read_is_not_replaced_by_a_cold_start(state, tmp_path):
    file = StateFile(tmp_path, "key")
    file.path.mkdir()
    assert file.load() is None
    file.path.rmdir()
    shutil.copy(VERSION_1, file.path)
    with pytest.raises(OSError, match="Is a directory"):
        file.save(state)
    assert file.path.read_bytes() == VERSION_1.read_bytes()


def test_a_scratch_file_is_discarded_only_when_its_writer_is_gone(tmp_path):
    path = tmp_path / "[a].json"
    abandoned = tmp_path / ".[a].json.0123abcd.part"
    with scratch_beside(path) as live:
        abandoned.touch()
        write_atomically(path, "text")
        assert (live.exists(), abandoned.exists()) == (True, False)


def test_the_contents_reach_the_disk_before_the_name_does(tmp_path, monkeypatch):
    path, synced = tmp_path / "file", []
    monkeypatch.setattr("os.fsync", lambda fd: synced.append((os.fstat(fd).st_ino, path.exists())))
    write_atomically(path, "text")
    assert synced == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


def test_a_failed_write_leaves_the_last_good_file_and_nothing_else(state, tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    file = StateFile(tmp_path, "key")
    file.save(state)
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        file.save(state_of(restored(state, tune=False)))
    assert (list(tmp_path.glob("*tuner*")), file.load()) == ([file.path], state)


def test_the_newest_readable_state_is_chosen(state, tmp_path):
    shutil.copy2(VERSION_1, tmp_path / "tuner-old.json")
    StateFile(tmp_path, "new").save(state)
    (tmp_path / "tuner-newest.json").write_text("{")
    assert next(saved_states(tmp_path))[1] == state
