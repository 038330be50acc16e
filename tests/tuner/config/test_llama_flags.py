"""A llama-server command line, with one word changed."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spectune.runtime.errors import ConfigError
from spectune.tuner.cli.commands.serve import serve as serve_command
from spectune.tuner.config import Config
from spectune.tuner.config.llama_flags import (
    IMPLIED_FLAGS,
    PREFIX,
    SELF_TUNED,
    SHARED,
    SHORTHANDS,
    VARIABLES,
)
from spectune.tuner.config.settings import flag
from spectune.tuner.loading.models import settle
from support.commands import invoke, served_config
from support.daemon import SPECTUNE, eventually, spectune

OPTIONS = {
    name: each for each in serve_command.params for name in (*each.opts, *each.secondary_opts)
}


def test_a_llama_server_command_line_serves(serve, tiny_model):
    without_serve = ["sh", "-c", 'shift; exec "$0" -m spectune.tuner "$@"', SPECTUNE[0]]
    daemon = serve(
        *("-m", tiny_model, "--jinja", "--metrics", "-cb", "-np", -1, "--ctx_size", 256),
        *("--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", 3),
        command=without_serve,
        env={"LLAMA_ARG_THREADS": 1, "LLAMA_ARG_N_PREDICT": 5},
    )
    assert daemon.complete("a", max_tokens=3, ignore_eos=True)["usage"]["completion_tokens"] == 3
    events = {each["event"]: each for each in map(json.loads, daemon.log.splitlines())}
    assert {"context": 256, "threads": 1}.items() <= events["target loaded"].items()
    assert events["the tuner chooses these sizes itself"]["unused"] == [SELF_TUNED[0]]


def test_spec_type_none_drafts_nothing(serve, tiny_model):
    daemon = serve("-m", tiny_model, "-md", tiny_model, "-t", 1, "--spec-type", "none")
    daemon.complete("a b a b a b", max_tokens=40, ignore_eos=True)
    eventually(lambda: daemon.metric("generation_tokens_total") == 40)
    assert daemon.metric("spec_decode_num_draft_tokens_total") == 0


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("-np -1 -s -1 -n -1 -t -1", {"parallel": 4, "seed": -1, "n_predict": -1, "threads": None}),
        ("-c4096 -m/a.gguf -ngl=7", {"ctx_size": 4096, "model": Path("/a.gguf")}),
        ("--top_k 3 --temp=0.5 -a --odd_name", {"top_k": 3, "alias": "--odd_name"}),
        ("-hfr a/b -nr -v", {"hf_repo": "a/b", "repack": False, "log_level": "debug"}),
        ("-fa enabled --draft-p-min 0.5", {"flash_attn": "on", "spec_draft_p_min": 0.5}),
        ("-dev A -dev B,C", {"device": ("A", "B", "C")}),
        ("--spec-type none --spec-draft-n-max 8", {"tune": False, "spec_draft_n_max": 0}),
        ("--spec-type ngram-mod --spec-type draft-simple --spec-draft-n-min 0", {"tune": True}),
    ],
)
def test_its_spellings_and_values_mean_what_they_do_there(words, expected):
    config = served_config(*words.split())
    assert {name: getattr(config, name) for name in expected} == expected


def test_its_variables_rank_between_ours_and_the_file(tmp_path):
    (tmp_path / "config.toml").write_text("top_k = 1\nport = 1\nthreads = 1\nctx_size = 1")
    config = served_config(
        *("--config", tmp_path / "config.toml", "-c", 4),
        **{PREFIX + name: "2" for name in ("PORT", "THREADS", "CTX_SIZE")},
        SPECTUNE_THREADS="3",
    )
    assert (config.top_k, config.port, config.threads, config.ctx_size) == (1, 2, 3, 4)


def test_its_variables_alone_start_a_daemon():
    config = served_config(
        LLAMA_ARG_MODEL="/a.gguf",
        LLAMA_API_KEY="one,two",
        LLAMA_ARG_N_PARALLEL="-1",
        LLAMA_ARG_NO_REPACK="1",
        LLAMA_ARG_CPU_MOE="enabled",
        LLAMA_ARG_ENDPOINT_METRICS="1",
        LLAMA_ARG_NO_CONTEXT_SHIFT="1",
        LLAMA_ARG_MMPROJ="",
    )
    assert (config.model, config.api_keys()) == (Path("/a.gguf"), ["one", "two"])
    assert (config.parallel, config.repack, config.cpu_moe) == (4, False, True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-mm x.gguf", "-mm is not supported. Images"),
        ("-mg 0", "-mg is not supported."),
        ("-tb 4", "-tb is not supported. -t sets"),
        ("-nocb", "-nocb is not supported."),
        ("--no-jinja", "--no-jinja is not supported. Here chat templates are always Jinja."),
        ("--context-shift", "--context-shift is not supported. Here an answer"),
        ("--draft-max 8", "Use --spec-draft-n-max."),
        ("--ctx-sise 8", "Did you mean --ctx-size?"),
        ("--spec-draft-n-min 2", "'--spec-draft-n-min': only 0 is supported"),
        ("bench -mm x", "-mm is not supported"),
        ("datastore info -mm x", "-mm is not supported"),
    ],
)
def test_a_flag_that_we_lack_is_refused_by_name(words, message):
    ended = invoke(*words.split())
    assert (ended.exit_code, message in ended.stderr) == (2, True), ended.stderr


@pytest.mark.parametrize(
    ("words", "variables", "message"),
    [
        ("serve", {"LLAMA_ARG_MMPROJ": "x"}, "LLAMA_ARG_MMPROJ is not supported.*Images"),
        ("serve", {"LLAMA_ARG_JINJA": "0"}, "LLAMA_ARG_JINJA is not supported.*always Jinja"),
        ("serve", {"LLAMA_ARG_NO_JINJA": "1"}, "LLAMA_ARG_NO_JINJA is not supported"),
        ("serve", {"LLAMA_ARG_SPEC_DRAFT_N_MIN": "2"}, "LLAMA_ARG_SPEC_DRAFT_N_MIN"),
        ("serve", {"LLAMA_ARG_PORT": "x"}, "from LLAMA_ARG_PORT"),
        ("--spec-type draft-medusa", {}, "--spec-type.*draft-medusa"),
        ("-m a --spec-type draft-eagle3", {}, "needs a head"),
        ("-m a --spec-type draft-simple", {}, "needs a draft model"),
        ("-m a --no-mtp --spec-type draft-mtp", {}, "cannot go with --no-mtp"),
        ("--spec-type ngram-mod --no-tune", {}, "needs the tuner"),
    ],
)
def test_a_variable_or_a_type_that_would_not_take_effect_is_refused(words, variables, message):
    with pytest.raises(ConfigError, match=message):
        served_config(*words.split(), **variables)


def test_draft_mtp_needs_a_head(tiny_model):
    with pytest.raises(ConfigError, match="has no MTP head"):
        settle(served_config("-m", tiny_model, "--spec-type", "draft-mtp"))


def test_other_commands_leave_a_llama_servers_variables_alone(tmp_path):
    variables = {"LLAMA_ARG_MMPROJ": "x", "LLAMA_ARG_THREADS": "many"}
    assert "No evidence" in spectune("best", "--state-dir", tmp_path, env=variables).stderr


@given(st.from_regex(r"-[a-zA-Z]{2,5}", fullmatch=True))
def test_no_flag_is_taken_for_a_bundle_of_short_ones(word):
    if word not in OPTIONS and word not in SHORTHANDS:
        assert f"{word} is not supported" in invoke(word, "1").stderr


@pytest.mark.parametrize(
    ("words", "variables", "text"),
    [
        (["--api-key", "hunter2é"], {}, ""),
        (["--api-keys=hunter2"], {}, ""),
        (["--api-key hunter2"], {}, ""),
        (["--api-key", "a", "hunter2"], {}, ""),
        (["--hf-token", "hunter2"], {}, ""),
        (["--alias", "--api-key", "hunter2"], {}, ""),
        ([], {"LLAMA_API_KEY": "hunter2é"}, ""),
        ([], {"LLAMA_ARG_CONNECT_CODE": "hunter2"}, ""),
        ([], {}, "api_key = hunter2"),
        ([], {}, "api_keys = 'hunter2'"),
        ([], {}, "api_key = ['hunter2é']"),
    ],
)
def test_no_error_repeats_a_secret(tmp_path, words, variables, text):
    (tmp_path / "config.toml").write_text(text)
    ended = invoke("--config", tmp_path / "config.toml", *words, **variables)
    assert ended.exit_code != 0
    assert "hunter2" not in f"{ended.output} {ended.exception}"


def test_every_mapped_setting_exists():
    assert Config.model_fields.keys() >= SHARED
    assert {each.partition("=")[0] for each in SHORTHANDS.values()} <= OPTIONS.keys()


@pytest.fixture
def listed(llama_server):
    """Each entry of `llama-server --help`: its flags, and its variable."""
    text = subprocess.run([llama_server, "--help"], capture_output=True, text=True).stdout
    entries = []
    for entry in re.split(r"\n(?=--?[a-zA-Z])", text)[1:]:
        flags = re.match(r"(?:-[\w.-]+, +)*-[\w.-]+", entry)[0].replace(",", " ").split()
        variable = re.search(r"\(env: (LLAMA_\w+)\)", entry)
        entries.append((flags, variable and variable[1]))
    assert len(entries) > 200
    return entries


def test_each_of_a_real_llama_servers_flags_is_ours_or_refused_by_name(listed):
    for flags, _ in listed:
        for name in flags:
            if name not in {*OPTIONS, *SHORTHANDS, "-h", "--help"}:
                assert f"{name} is not supported" in invoke("serve", name, "1").stderr


def test_a_flag_that_we_have_brings_its_other_spellings_and_its_variable(listed):
    implied = {name: each for each in IMPLIED_FLAGS for name in each.flags.split()}
    assert {*implied, *SELF_TUNED, *map(flag, SHARED)} <= {n for flags, _ in listed for n in flags}
    for flags, variable in listed:
        options = {OPTIONS[name] for name in flags if name in OPTIONS}
        if not options:
            continue
        (option,) = options
        if each := implied.get(option.opts[0]):
            assert variable == PREFIX + each.variable
        else:
            assert flag(option.name) in flags
            assert set(flags) <= {*OPTIONS, *SHORTHANDS}
            assert variable == VARIABLES.get(option.name)
