import json
import shlex
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spectune.tuner.config import TunerConfig
from spectune.tuner.policy.export.report import Entry, Ngram, Report, make_report
from spectune.tuner.state.file import StateFile
from spectune.tuner.state.snapshot import snapshot
from spectune.tuner.tools import export
from spectune.tuner.tools.bench.contender import Contender, running
from spectune.tuner.tools.replay import Replay
from support.commands import served_config
from support.daemon import free_port, spectune
from support.families import write_qwen
from support.traces import CHEAP_WIDTH, COSTLY_WIDTH, edits, prose

AWKWARD_PATH = Path("/models/it's [bold]$(a draft);.gguf")


def learn(folder, costs, traces, draft=AWKWARD_PATH):
    replay = Replay(costs, TunerConfig())
    replay.run(traces)
    report = make_report(replay.tuner, Path("/models/[red]target.gguf"), draft)
    StateFile(folder, "key").save(snapshot(replay.tuner, report))
    return lambda *flags: spectune("best", "--state-dir", folder, *flags)


def report_of(n_max=4, ngram=None, draft=str(AWKWARD_PATH), kind="model"):
    speeds = dict.fromkeys(["tokens_per_second", "speedup", "speedup_low", "speedup_high"], 2)
    setting = {"n_max": n_max, "p_min": 0.5 * bool(n_max), "ngram": ngram}
    winner = Entry(name="a", draft="model" if n_max else "off", steps=300, **setting, **speeds)
    models = {"target_model": "/models/a.gguf", "draft_model": draft, "draft_kind": kind}
    rest = {"regime": "greedy", "served_steps": 300, "tuned_speedup": 2, "others": []}
    return Report(winner=winner, **models, **rest), winner


def variables_in(text):
    """As a shell reads them."""
    command = ["sh", "-ac", f"{text}\nenv -0"]
    pairs = subprocess.run(command, capture_output=True, env={}, check=True).stdout.decode()
    found = dict(pair.split("=", 1) for pair in pairs.split("\0") if pair)
    return {name: value for name, value in found.items() if name.startswith(("LLAMA", "NGRAM"))}


NGRAM = Ngram(size_n=3, size_m=7)
WINNERS = {
    "off": report_of(0),
    "model": report_of(),
    "mtp": report_of(draft=None, kind="mtp"),
    "ngram": report_of(0, NGRAM),
    "both": report_of(ngram=NGRAM),
}


def test_each_format_exports_the_same_winner(tmp_path):
    best = learn(tmp_path, CHEAP_WIDTH, prose(8, acceptance=0.75))
    exported, flags, table = best("--format", "json"), best("--format", "flags"), best()
    winner = json.loads(exported.stdout)
    assert winner["draft"] == "model"
    assert exported.stderr == flags.stderr == "For /models/[red]target.gguf, greedy requests.\n"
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


@pytest.mark.parametrize(
    ("winner", "types", "ik_stages"),
    [
        ("off", "none", ["none"]),
        ("model", "draft-simple", ["draft:n_max=4,p_min=0.50,n_min=0"]),
        ("mtp", "draft-mtp", ["mtp:n_max=4,p_min=0.50,n_min=0"]),
        (
            "both",
            "ngram-simple,draft-simple",
            [
                "ngram-simple:n_max=7,ngram_size_n=3,ngram_size_m=7",
                "draft:n_max=4,p_min=0.50,n_min=0",
            ],
        ),
    ],
)
def test_each_program_is_told_in_its_own_words(winner, types, ik_stages):
    flags = shlex.split(export.as_flags(*WINNERS[winner]))
    draft = ["-md", str(AWKWARD_PATH)] if "draft-simple" in types else []
    assert (flags[:2], "-md" in flags) == (["--spec-type", types], bool(draft))
    assert variables_in(export.as_environment(*WINNERS[winner]))["LLAMA_ARG_SPEC_TYPE"] == types
    stages = [word for stage in ik_stages for word in ("--spec-type", stage)]
    assert shlex.split(export.as_ik_flags(*WINNERS[winner])) == stages + draft


@pytest.mark.parametrize("winner", WINNERS)
def test_spectune_takes_back_what_it_exports(tmp_path, winner):
    report, entry = WINNERS[winner]
    with_head = write_qwen(tmp_path / "target.gguf", head=True)
    report = report.model_copy(update={"target_model": str(with_head)})
    target = "-m", report.target_model
    by_flags = served_config(*target, *shlex.split(export.as_flags(report, entry)))
    variables = variables_in(export.as_environment(report, entry))
    assert by_flags == served_config(
        *target, *variables.get("NGRAM_FLAGS", "").split(), **variables
    )
    assert by_flags.model_draft == (AWKWARD_PATH if winner in ("model", "both") else None)
    assert (by_flags.spec_draft_n_max or 0) == entry.n_max
    assert (by_flags.spec_draft_p_min or 0) == entry.p_min
    assert by_flags.tune == (winner != "off")


@given(st.text("a é\\\"'`$#;=%\n\t", min_size=1))
def test_a_files_name_stays_text_in_the_environment_file(name):
    variables = variables_in(export.as_environment(*report_of(draft=name)))
    assert variables["LLAMA_ARG_SPEC_DRAFT_MODEL"] == name


def test_a_real_llama_server_drafts_with_the_environment_file(tmp_path, llama_server, small_model):
    (draft := tmp_path / AWKWARD_PATH.name).symlink_to(small_model)
    (tmp_path / "best.env").write_text(export.as_environment(*report_of(2, draft=str(draft))))
    command = ["sh", "-ac", '. "$0"; exec "$@"', str(tmp_path / "best.env"), llama_server]
    command += ["-m", str(small_model), "-c", "512", "-t", "1"]
    listed = subprocess.run([llama_server, "--help"], capture_output=True, text=True).stdout
    for name in variables_in((tmp_path / "best.env").read_text()):
        assert f"(env: {name})" in listed
    request = {"messages": [{"role": "user", "content": "Count to ten."}], "temperature": 0}
    contender = Contender(name="peer", command=command, has_draft_model=True)
    with running(contender, tmp_path / "log") as peer:
        assert peer.answer(0, "count", request | {"max_tokens": 20}).accepted_tokens > 0


def test_off_is_exported_as_no_speculation(tmp_path):
    best = learn(tmp_path, COSTLY_WIDTH, prose(4, acceptance=0.3))
    assert best("--format", "flags").stdout == "--spec-type none\n"


def test_the_table_prints_in_an_ascii_locale(tmp_path):
    learn(tmp_path, CHEAP_WIDTH, prose(1, answer=40))
    ended = spectune("best", "--state-dir", tmp_path, env={"PYTHONIOENCODING": "ascii"})
    assert "× target-only" in ended.stdout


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
        best = learn(tmp_path, COSTLY_WIDTH.model_copy(update={"draft_ms": None}), edits(3), None)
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


def served_briefly(serve, *flags):
    daemon = serve(*flags)
    daemon.complete("w1 w2", max_tokens=60, ignore_eos=True)
    assert daemon.stop() == 0
    return daemon


def test_a_file_for_spectune_is_the_set_up_that_ran_with_all_that_it_learned(
    serve, tiny_model, tmp_path
):
    flags = ["-m", tiny_model, "-md", tiny_model, "-t", 1, "-ctk", "f32", "--draft-lengths", "2,4"]
    first = served_briefly(serve, *flags)
    (tmp_path / "best.toml").write_text(
        spectune("best", "--state-dir", first.state_dir, "--format", "toml").stdout
    )
    config = served_config("--config", tmp_path / "best.toml")
    assert (config.is_adaptive, config.threads, config.draft_lengths) == (True, 1, (2, 4))
    assert "learning restored" in serve("--config", tmp_path / "best.toml").log


def test_it_names_its_model_and_says_how_to_choose_another(serve, tiny_model, tmp_path):
    other = write_qwen(tmp_path / "other.gguf")
    for model in tiny_model, other:
        folder = served_briefly(serve, "-m", model, "-t", 1).state_dir
    latest = spectune("best", "--state-dir", folder, "--format", "flags").stderr
    assert f"Also served: {tiny_model}. Choose one with -m.\nFor {other}," in latest
    chosen = spectune("best", "--state-dir", folder, "--format", "json", "-m", tiny_model)
    assert json.loads(chosen.stdout)["target_model"] == str(tiny_model)

    other.write_bytes(write_qwen(tmp_path / "third.gguf", head=True).read_bytes())
    (tmp_path / "config.toml").write_text(f"model = '{other}'\nstate_dir = '{folder}'")
    stale = spectune("best", "--config", tmp_path / "config.toml")
    assert (stale.returncode, "as it is now" in stale.stderr) == (1, True)
    assert tiny_model.name in spectune("best", "--state-dir", folder).stdout


def test_the_verdict_is_for_greedy_and_sampled_requests_together():
    def report_after(greedy, sampled):
        replay = Replay(CHEAP_WIDTH, TunerConfig())
        replay.run(greedy)
        if sampled:
            other = Replay(CHEAP_WIDTH, TunerConfig())
            other.run(sampled)
            replay.tuner.regimes["sampled"] = other.tuner.regimes["greedy"]
        return make_report(replay.tuner, Path("target"), Path("draft"))

    easy, hard = prose(4, acceptance=0.95), prose(8, acceptance=0.3)
    only_easy, only_hard = report_after(easy, None), report_after(hard, None)
    both = report_after(easy, hard)
    assert both.steps_by_regime.keys() == {"greedy", "sampled"}
    assert both.served_steps == only_easy.served_steps + only_hard.served_steps
    assert only_hard.winner.speedup < both.winner.speedup < 0.7 * only_easy.winner.speedup
