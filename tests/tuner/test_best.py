import json
import shlex
from pathlib import Path

import pytest

from spectune.tuner.bench.contender import Contender, running
from spectune.tuner.config import TunerConfig
from spectune.tuner.replay import Replay
from spectune.tuner.report import make_report
from spectune.tuner.snapshot import snapshot
from spectune.tuner.state import StateFile
from support.daemon import free_port, spectune
from support.traces import CHEAP_WIDTH, DEAR_WIDTH, edits, prose

AWKWARD_PATH = Path("/models/it's [bold]$(a draft);.gguf")


def learn(folder, costs, traces, draft=AWKWARD_PATH):
    replay = Replay(costs, TunerConfig())
    replay.run(traces)
    report = make_report(replay.tuner, Path("/models/[red]target.gguf"), draft)
    StateFile(folder, "key").save(snapshot(replay.tuner, report))
    return lambda *flags: spectune("best", "--state-dir", folder, *flags)


def test_each_format_exports_the_same_winner(tmp_path):
    best = learn(tmp_path, CHEAP_WIDTH, prose(8, acceptance=0.75))
    exported, flags, table = best("--format", "json"), best("--format", "flags"), best()
    winner = json.loads(exported.stdout)
    assert (winner["draft"], exported.stderr, flags.stderr) == ("model", "", "")
    assert winner["tuned_speedup"] > 1.3 < winner["speedup"]
    assert winner["tokens_per_second"] == pytest.approx(50 * winner["speedup"], rel=0.1)
    assert winner["steps"] >= 200
    assert shlex.split(flags.stdout) == [
        *("--spec-type", "draft-simple", "-md", str(AWKWARD_PATH)),
        *("--spec-draft-n-max", str(winner["n_max"]), "--spec-draft-n-min", "0"),
        *("--spec-draft-p-min", f"{winner['p_min']:g}"),
    ]
    assert f"length {winner['n_max']}, threshold {winner['p_min']:g}" in table.stdout
    assert "[red]target.gguf" in table.stdout


def test_off_is_exported_as_no_speculation(tmp_path):
    best = learn(tmp_path, DEAR_WIDTH, prose(4, acceptance=0.3))
    assert best("--format", "flags").stdout == "--spec-type none\n"


def test_thin_evidence_is_a_warning_on_stderr(tmp_path):
    ended = learn(tmp_path, CHEAP_WIDTH, prose(1, answer=40))("--format", "flags")
    assert (ended.returncode, ended.stdout[:11]) == (0, "--spec-type")
    assert "thin evidence" in ended.stderr


def test_with_no_evidence_it_exits_1(tmp_path, serve, tiny_model):
    daemon = serve("-m", tiny_model)
    for source in (
        ("--state-dir", tmp_path),
        ("--url", daemon.url),
        ("--url", f"127.0.0.1:{free_port()}"),
    ):
        ended = spectune("best", *source)
        assert (ended.returncode, ended.stdout, ended.stderr[:6]) == (1, "", "Error:")


def test_a_daemon_is_read_by_url_and_when_its_state_is_out_of_sight(tmp_path, serve, tiny_model):
    daemon = serve("-m", tiny_model)
    daemon.complete("a", max_tokens=30, ignore_eos=True)
    (tmp_path / "config.toml").write_text(f"port = {daemon.http.base_url.port}")
    for source in ("--url", f"{daemon.url}/v1"), ("--config", tmp_path / "config.toml"):
        ended = spectune("best", *source, "--format", "json", env={"STATE_DIRECTORY": tmp_path})
        assert json.loads(ended.stdout)["target_model"] == str(tiny_model)


@pytest.mark.parametrize("kind", ["draft-simple", "ngram-simple"])
def test_a_real_llama_server_drafts_with_the_exported_flags(
    tmp_path, llama_server, medium_model, small_model, kind
):
    if kind == "draft-simple":
        best = learn(tmp_path, CHEAP_WIDTH, prose(3, acceptance=0.8), small_model)
    else:
        best = learn(tmp_path, DEAR_WIDTH.model_copy(update={"draft_ms": None}), edits(3), None)
    flags = shlex.split(best("--format", "flags").stdout)
    assert kind in flags
    command = [llama_server, "-m", str(medium_model), "-c", "1024", *flags]
    prompt = "Repeat this: " + "The quick brown fox jumps over the lazy dog by the river. " * 4
    request = {
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": 40,
        "temperature": 0,
    }
    with running(
        Contender(name=kind, command=command, has_draft_model=True), tmp_path / "log"
    ) as peer:
        assert peer.answer(0, "repeat", request).accepted_tokens > 0
