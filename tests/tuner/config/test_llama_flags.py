"""A llama-server command line, with one word changed."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import click
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spectune.runtime.backends.llama.devices.device import local_gpus
from spectune.runtime.errors import ConfigError
from spectune.tuner.cli.commands.serve import serve as serve_command
from spectune.tuner.cli.entry import cli
from spectune.tuner.cli.llama_args import normalize_args, unused_flags
from spectune.tuner.config import Config
from spectune.tuner.config.llama_flags import PREFIX, SHARED, SYNONYMS, VARIABLES
from spectune.tuner.config.llama_rules import RULES
from spectune.tuner.config.spellings import flag
from spectune.tuner.loading.models import NO_GPU, settle
from support.commands import invoke, served_config
from support.daemon import SPECTUNE, eventually, spectune

OPTIONS = {
    name: each for each in serve_command.params for name in (*each.opts, *each.secondary_opts)
}
TABLES = {name: each for each in (*RULES, *SYNONYMS) for name in each.spellings}
HELP = {"-h", "--help", "--usage"}

GUIDES = {
    "-m q.gguf -c 32768 -ngl 99 -fa --no-mmap --mlock --host 0.0.0.0 --port 8080 -t 8 -tb 16": {
        "flash_attn": "on",
        "reading_mode": "mlock",
        "threads_batch": 16,
    },
    "-hf ggml-org/gpt-oss-20b-GGUF --ctx-size 0 --jinja -ub 2048 -b 2048 --n-cpu-moe 16": {
        "n_cpu_moe": 16,
        "pass_tokens": 2048,
    },
    "-m big.gguf -md small.gguf -ngl 99 -ngld 99 --draft-max 16 --draft-min 4 --draft-p-min 0.4 "
    "-ctkd q8_0 -ctvd q8_0 -fa --metrics": {"spec_draft_n_max": 16, "cache_type_v_draft": "q8_0"},
    "--model r1.gguf --cache-type-k q4_0 --threads -1 --n-gpu-layers 99 --prio 3 --temp 0.6 "
    "--min_p 0.01 --seed 3407 -ot '.ffn_.*_exps.=CPU'": {
        "override_tensor": (".ffn_.*_exps.=CPU",),
        "min_p": 0.01,
    },
    "-hf Qwen/Qwen3-8B-GGUF:Q8_0 --jinja --reasoning-format deepseek -ngl 99 -fa -sm row "
    "--top-k 20 -c 131072 -n 32768 --no-context-shift --rope-scaling yarn --rope-scale 4 "
    "--yarn-orig-ctx 32768": {"split_mode": "row", "rope_freq_scale": 0.25},
    "--hf-repo a/b --hf-file b-q8_0.gguf --port 8012 -ngl 99 -fa -ub 1024 -b 1024 -dt 0.1 "
    "--ctx-size 0 --cache-reuse 256": {"hf_file": "b-q8_0.gguf", "ctx_size": 0},
    "--fim-qwen-7b-spec --port 9000": {"port": 9000, "pass_tokens": 1024},
    "-m m.gguf -ngl -1 -ts 24,12 -mg 0 -sm layer -np 4 -cb --timeout 600 --threads-http 8 "
    "--no-webui --log-disable --no-warmup": {"idle_seconds": 600, "log_level": "error"},
    "-m m.gguf --fit on --fit-target 512 --fit-ctx 16384 --no-mmproj --kv-unified -cram -1 "
    "--chat-template-kwargs '{\"enable_thinking\": false}' --reasoning-budget 0": {
        "fit_target": (512,),
        "fit_ctx": 16384,
    },
    "-m m.gguf --spec-type ngram-mod --spec-ngram-size-n 24 --draft-min 48 --draft-max 64": {
        "spec_draft_n_max": 63
    },
    "-m m.gguf --numa distribute -t 64 --cpu-range 0-63 --cpu-strict 1 --poll 0 -nkvo --no-mmap "
    "--override-kv qwen3moe.expert_used_count=int:6 -lv 4 --log-colors --log-timestamps": {
        "kv_offload": False,
        "reading_mode": "none",
        "log_level": "debug",
    },
    "-m m.gguf -ot 'blk\\.[0-9]\\.ffn.*=CUDA0' -ot exps=CPU -a m --keep -1 --mirostat 0 "
    "--repeat-penalty 1.05 --offline -sps 0.5 --props --flash-attn": {
        "override_tensor": (r"blk\.[0-9]\.ffn.*=CUDA0", "exps=CPU"),
        "flash_attn": "on",
    },
}


@pytest.mark.parametrize(("line", "expected"), GUIDES.items(), ids=range(len(GUIDES)))
def test_command_lines_of_the_kind_that_guides_show_are_taken(line, expected):
    config = served_config(*shlex.split(line))
    assert {name: getattr(config, name) for name in expected} == expected


def test_a_llama_server_command_line_serves(serve, tiny_model, tmp_path):
    without_serve = ["sh", "-c", 'shift; exec "$0" -m spectune.tuner "$@"', SPECTUNE[0]]
    daemon = serve(
        *("-m", tiny_model, "--jinja", "--metrics", "-cb", "-np", -1, "--ctx_size", 256),
        *("--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", 3, "--draft-min", 2),
        *("-ngl", 99, "-ts", "1,1", "-fa", "--no-mmap", "-ncmoe", 9, "--log-file", "copy.log"),
        command=without_serve,
        env={"LLAMA_ARG_THREADS": 1, "LLAMA_ARG_CACHE_REUSE": 5, "LLAMA_ARG_TYPO": 1},
    )
    assert daemon.complete("a", max_tokens=3, ignore_eos=True)["usage"]["completion_tokens"] == 3
    assert daemon.stop() == 0
    lines = list(map(json.loads, daemon.log.splitlines()))
    events = {each["event"]: each for each in lines}
    assert {"context": 256, "threads": 1}.items() <= events["target loaded"].items()
    assert (NO_GPU in events) == (not local_gpus())
    reasons = {name: each["reason"] for each in lines for name in each.get("flags", ())}
    assert reasons.keys() == {
        *("--metrics", "-cb", "--draft-min"),
        *("LLAMA_ARG_CACHE_REUSE", "LLAMA_ARG_TYPO"),
    }
    assert "the tuner chooses" in reasons["--draft-min"]
    assert (tmp_path / "copy.log").read_text() == daemon.log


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
        ("-b 32", {"pass_tokens": 64}),
        ("-b 200000 -ub 100000", {"pass_tokens": 65536}),
        ("--mirostat 2 --no-slots -ctxcp 3", {"mirostat": 2, "slots": False, "ctx_checkpoints": 3}),
        ("--mlock", {"reading_mode": "mmap+mlock"}),
        ("--no-mmap -lm dio", {"reading_mode": "dio"}),
        (
            "-fa -1 --sleep-idle-seconds -1 --timeout 0",
            {"flash_attn": "auto", "idle_seconds": 86400},
        ),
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
        LLAMA_ARG_EMBEDDINGS="0",
        LLAMA_ARG_CONTEXT_SHIFT="false",
        LLAMA_ARG_NO_MMAP="1",
        LLAMA_ARG_NO_HOST="1",
        LLAMA_ARG_DRAFT_MAX="9",
        LLAMA_ARG_LOG_JSONL="0",
    )
    assert (config.reading_mode, config.host_buffers) == ("none", False)
    assert (config.spec_draft_n_max, config.log_format) == (9, "console")
    assert (config.model, config.api_keys()) == (Path("/a.gguf"), ["one", "two"])
    assert (config.parallel, config.repack, config.cpu_moe) == (4, False, True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--lora x.gguf", "--lora is not supported"),
        ("--context-shift", "--context-shift is not supported: an answer"),
        ("--sleep-idle-seconds 60", "--sleep-idle-seconds is not supported"),
        ("--ctx-sise 8", "Did you mean --ctx-size?"),
        ("--keep", "--keep takes a value"),
        ("--log-disable=no", "--log-disable takes no value"),
        ("bench --keep 1", "--keep is not supported"),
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
        ("serve", {"LLAMA_ARG_EMBEDDINGS": "1"}, "LLAMA_ARG_EMBEDDINGS is not supported"),
        ("serve", {"LLAMA_ARG_CONTEXT_SHIFT": "1"}, "LLAMA_ARG_CONTEXT_SHIFT is not supported"),
        ("serve", {"LLAMA_ARG_ROPE_SCALE": "x"}, "from LLAMA_ARG_ROPE_SCALE"),
        ("-ot exps", {}, "PATTERN=DEVICE"),
        ("-ot (=CPU", {}, "not a regular expression"),
        ("--override-kv a=int:x", {}, "KEY=TYPE:VALUE"),
        ("-hff a.gguf", {}, "needs its repository"),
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


def test_everything_in_the_way_is_in_one_message():
    words = "--lora a --fmoe 1 -c many --control-vector-scaled b:1 -ctk q9 --embeddings --keep 1"
    ended = invoke(*words.split(), LLAMA_ARG_RERANKING="1", LLAMA_ARG_PORT="high")
    heading, *lines = ended.stderr.partition("Error: ")[2].splitlines()
    assert (ended.exit_code, heading) == (2, "8 things stand in the way:")
    assert {re.search(r"--[\w-]+|LLAMA\w+", line)[0] for line in lines} == {
        *("--lora", "--fmoe", "--control-vector-scaled", "--embeddings", "LLAMA_ARG_RERANKING"),
        *("--ctx-size", "--cache-type-k", "LLAMA_ARG_PORT"),
    }


@pytest.mark.parametrize(
    ("flag", "text"),
    [("--usage", "--fit-ctx"), ("--version", "version"), ("--list-devices", "\n")],
)
def test_a_flag_that_only_prints_starts_nothing(flag, text):
    ended = invoke("-m", "a.gguf", flag)
    assert (ended.exit_code, ended.config, text in ended.output) == (0, None, True)


def test_draft_mtp_needs_a_head(tiny_model):
    with pytest.raises(ConfigError, match="has no MTP head"):
        settle(served_config("-m", tiny_model, "--spec-type", "draft-mtp"))


def test_other_commands_leave_a_llama_servers_variables_alone(tmp_path):
    variables = {"LLAMA_ARG_MMPROJ": "x", "LLAMA_ARG_THREADS": "many"}
    assert "No evidence" in spectune("best", "--state-dir", tmp_path, env=variables).stderr


@given(st.from_regex(r"-[a-zA-Z]{2,5}", fullmatch=True))
def test_no_flag_is_taken_for_a_bundle_of_short_ones(word):
    if word not in OPTIONS and word not in TABLES:
        assert f"{word} is not supported" in invoke(word, "1").stderr


@pytest.mark.parametrize(
    ("words", "variables", "text"),
    [
        (["--api-key", "hunter2é"], {}, ""),
        (["--api-keys=hunter2"], {}, ""),
        (["--api-key hunter2"], {}, ""),
        (["--api-key", "a", "hunter2"], {}, ""),
        (["--hf-token", "hunter2", "--lora", "hunter2", "--tokens", "hunter2"], {}, ""),
        (["--alias", "--api-key", "hunter2"], {}, ""),
        ([], {"LLAMA_API_KEY": "hunter2é"}, ""),
        ([], {"LLAMA_ARG_MCP_SERVERS_JSON": "hunter2"}, ""),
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


def test_the_tables_name_real_settings_and_no_flag_twice():
    assert Config.model_fields.keys() >= {*SHARED, *(n for each in SYNONYMS for n in each.settings)}
    assert not TABLES.keys() & OPTIONS.keys()
    assert len(TABLES) == sum(len(each.spellings) for each in (*RULES, *SYNONYMS))


@pytest.fixture(scope="module")
def listed(llama_server):
    """Each entry of `llama-server --help`: its flags, how many values they take, its variable."""
    text = subprocess.run([llama_server, "--help"], capture_output=True, text=True).stdout
    entries = []
    for entry in re.split(r"\n(?=--?[a-zA-Z])", text)[1:]:
        head = re.match(r"(?:-[\w.-]+, +)*-[\w.-]+", entry)[0]
        # Two spaces, or the end of the line, part the values from the description.
        values = re.match(r"( \S+)*", entry[len(head) :])[0]
        arity = len(re.sub(r"<.*?>", "X", values).split())
        variable = re.search(r"\(env: (LLAMA_\w+)\)", entry)
        entries.append((head.replace(",", " ").split(), arity, variable and variable[1]))
    assert len(entries) > 200
    return entries


def test_each_flag_of_a_real_llama_server_is_honoured_explained_or_refused(listed):
    arities = {name: each.arity for name, each in TABLES.items()} | dict.fromkeys(HELP, 0)
    arities |= {name: int(not each.is_flag) for name, each in OPTIONS.items()}
    theirs = {name: arity for flags, arity, _ in listed for name in flags}
    assert {name: arities.get(name) for name in theirs} == theirs


def test_each_of_its_variables_means_what_its_flag_does(listed):
    for flags, _, variable in listed:
        meanings = [
            [VARIABLES.get(OPTIONS[name].name)] if name in OPTIONS else TABLES[name].variables
            for name in set(flags) - HELP
        ]
        assert not variable or any(variable in each for each in meanings), flags


def test_spellings_of_one_of_its_flags_set_one_setting(listed):
    for flags, _, _ in listed:
        settings = {OPTIONS[name].name for name in flags if name in OPTIONS}
        settings |= {each for name in flags for each in getattr(TABLES.get(name), "settings", ())}
        assert len(settings) <= 1 or len(flags) == 1, flags
    theirs = {name for flags, _, _ in listed for name in flags}
    assert set(map(flag, SHARED)) - theirs == {"--mlock", "--mmap"}


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.spellings[0])
def test_a_rule_takes_its_values_and_gives_its_verdict(rule):
    words = [rule.spellings[-1], *["7"] * rule.arity, "--top-k", "3"]
    with click.Context(cli) as context:
        if rule.is_refused:
            with pytest.raises(click.UsageError) as refusal:
                normalize_args(serve_command, words, context)
            assert refusal.value.message == f"{words[0]} is not supported: {rule.reason}."
        else:
            assert normalize_args(serve_command, words, context) == words[-2:]
            assert unused_flags(context) == {rule.reason: words[:1]}
