"""Every file that release 6584c26 wrote opens whole."""

import json
import shutil
import sys
from pathlib import Path
from string import Template

import pytest

from spectune.runtime.backends.llama import library
from spectune.runtime.backends.llama.devices.device import Device, local_gpus
from spectune.tuner.config import Config
from spectune.tuner.loading import models, setup
from spectune.tuner.policy.export.report import make_report
from spectune.tuner.state.file import read_state
from spectune.tuner.state.snapshot import restore, snapshot
from spectune.tuner.tools.replay import Replay
from spectune.tuner.tools.traces import read_costs, read_traces
from support.daemon import ROOT, spectune

RELEASE = Path(__file__).with_name("6584c26")


def stored(name):
    return json.loads((RELEASE / name).read_text())


def printed(*words):
    ended = spectune(*words)
    assert ended.returncode == 0, ended.stderr
    return json.loads(ended.stdout)


def cut_to(released, today):
    """Today's JSON without the fields that have been added since."""
    if isinstance(released, dict) and isinstance(today, dict):
        return {key: cut_to(each, today[key]) for key, each in released.items() if key in today}
    if isinstance(released, list) and isinstance(today, list) and len(released) == len(today):
        return list(map(cut_to, released, today))
    # The last digits of a computed figure depend on the CPU.
    return pytest.approx(today, rel=1e-4) if isinstance(today, float) else today


def assert_holds(today, released):
    assert cut_to(released, today) == released


def without_change_terms(curve):
    def cut(values):
        return [*values[:-5], *values[-3:]]

    assert curve["mean"][-5:-3] == [0, 0]
    return {"mean": cut(curve["mean"]), "matrix": list(map(cut, cut(curve["matrix"])))}


def test_best_says_of_a_state_what_the_release_said(tmp_path):
    shutil.copy(RELEASE / "state.json", tmp_path / "tuner-released.json")
    assert_holds(printed("best", "--state-dir", tmp_path, "--format", "json"), stored("best.json"))


def test_a_tuner_restored_from_a_state_knows_all_that_the_release_had_learned():
    config = Config(draft_lengths=(2, 4), draft_thresholds=(0, 0.5))
    tuner = Replay(read_costs(RELEASE / "costs.json"), config).tuner
    restore(tuner, read_state(RELEASE / "state.json"))
    report = make_report(tuner, Path("target"), Path("draft"))
    sampled = tuner.regimes.pop("sampled")  # That release reported on one kind of request.
    greedy_winner = make_report(tuner, Path("target"), Path("draft")).winner
    tuner.regimes["sampled"] = sampled
    now, then = snapshot(tuner, report).model_dump(mode="json"), stored("state.json")
    assert without_change_terms(now["verify_costs"]) == then["verify_costs"]
    assert without_change_terms(now["draft_costs"]["model"]) == then["draft_costs"]
    assert_holds(greedy_winner.model_dump(mode="json"), then["report"]["winner"])
    renamed = {"both": "model agreed", "outvoted copy": "model outvoted"}
    renamed |= {"pooled copy": "pooled suffix", "pooled": "pooled recycled"}
    for regime, before in then["learners"].items():
        before["calibrators"] = {renamed.get(k, k): e for k, e in before["calibrators"].items()}
        before |= {key: {"model": before[key]} for key in ("gain", "outlook")}
        assert_holds(now["learners"][regime], before)


def test_the_releases_acceptance_weights_are_used_and_not_started_afresh():
    replay = Replay(read_costs(RELEASE / "costs.json"), Config(spec_draft_n_max=3, optimism=5))
    restore(replay.tuner, read_state(RELEASE / "state.json"))
    regressions = replay.tuner.regimes["greedy"].acceptance.regressions
    restored = {kind: (each, each.weights) for kind, each in regressions.items()}
    replay.run(read_traces(RELEASE / "traces.jsonl"))
    assert regressions == {kind: each for kind, (each, _) in restored.items()}
    assert sum(each.weights != weights for each, weights in restored.values()) >= 4


def test_traces_and_a_cost_table_keep_every_value():
    lines = (RELEASE / "traces.jsonl").read_text().splitlines()
    traces = [each.model_dump(mode="json") for each in read_traces(RELEASE / "traces.jsonl")]
    assert_holds(traces, list(map(json.loads, lines)))
    assert_holds(read_costs(RELEASE / "costs.json").model_dump(mode="json"), stored("costs.json"))


def test_traces_replay_on_their_cost_table():
    replayed = printed(
        "replay", RELEASE / "traces.jsonl", "--costs", RELEASE / "costs.json", "--json"
    )
    tasks = {each.task for each in read_traces(RELEASE / "traces.jsonl")}
    assert replayed["tuned"].keys() == {"all", *tasks}


def test_info_says_of_a_datastore_what_the_release_said():
    facts = printed("datastore", "info", ROOT / "tests" / "data" / "datastore-v1.store", "--json")
    assert_holds(facts, stored("datastore-info.json"))


@pytest.fixture
def with_paths(tmp_path, tiny_model):
    paths = {"PYTHON": sys.executable, "MODEL": tiny_model, "OUTPUT": tmp_path}
    return lambda name: json.loads(Template((RELEASE / name).read_text()).safe_substitute(paths))


@pytest.fixture
def resume(tmp_path, tiny_model):
    def run(race):
        (tmp_path / "race.json").write_text(json.dumps(race))
        (tmp_path / "prompts.json").write_text(json.dumps(race["prompts"]))
        flags = ["-m", tiny_model, "-md", tiny_model, "-t", 1, "-c", 256, "-ngl", 0, "-ngld", 0]
        flags += ["--prompts", tmp_path / "prompts.json", "--max-tokens", 8]
        standings = printed("bench", *flags, "--state-dir", tmp_path, "-o", tmp_path, "--json")
        return standings, json.loads((tmp_path / "race.json").read_text())

    return run


def test_a_finished_race_keeps_its_results_and_its_standings(with_paths, resume):
    standings, saved = resume(with_paths("race.json"))
    assert_holds(standings, with_paths("standings.json"))
    assert_holds(saved, with_paths("race.json") | {"version": saved["version"]})


def test_an_interrupted_race_runs_only_the_turn_that_is_missing(with_paths, resume):
    race = with_paths("race.json")
    del race["results"][-1], race["heats"][-1]
    _, saved = resume(race)
    assert_holds(saved["results"][:-1], race["results"])
    assert_holds(saved["heats"][:-1], race["heats"])


@pytest.fixture
def settle(tmp_path, monkeypatch):
    """On stock kernels, and on the imagined machine that `keys.json` was made for."""
    if local_gpus():
        pytest.skip("the keys are those of a machine with no GPU")
    monkeypatch.setattr(library, "build", lambda: "a build")
    monkeypatch.setattr(setup, "usable_cores", lambda: 6)
    monkeypatch.setattr(setup, "local_devices", lambda: [Device("CPU", "a CPU", False, 0)])
    model = RELEASE / "model.bin"
    return lambda **more: models.settle(
        Config(model=model, model_draft=model, kernels="stock", state_dir=tmp_path, **more)
    )


@pytest.mark.parametrize("case", stored("keys.json")["state"], ids=lambda case: case["key"])
def test_state_is_looked_for_under_the_key_that_the_release_saved_it_under(settle, case):
    assert settle(**case["settings"]).key() == case["key"]


def test_a_calibration_is_found_under_its_name_and_used(settle, tmp_path):
    uncalibrated, key = settle().target.kernels.model_dump(), stored("keys.json")["calibration"]
    shutil.copy(RELEASE / "calibration.json", tmp_path / f"calibration-{key}.json")
    assert settle().target.kernels.model_dump() == stored("calibration.json")["kernels"]
    assert uncalibrated != stored("calibration.json")["kernels"]
