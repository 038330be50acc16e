"""Who races, with which flags, and what is recorded of their servers."""

import json
import os
import sys
from unittest.mock import patch

import pytest

from spectune.runtime.errors import SpectuneError
from support.commands import invoke
from support.daemon import spectune

FAKE_SERVER = """
import json, sys
from http.server import BaseHTTPRequestHandler, HTTPServer
import psutil

flags = dict(zip(sys.argv, sys.argv[1:]))

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.do_GET()
        own = psutil.Process()
        others = [each.status() for each in own.parent().children() if each != own]
        chunk = {
            "choices": [{"delta": {"content": " ".join(others)}}],
            "timings": {"predicted_n": 1},
            "usage": {"prompt_tokens": int(flags.get("--reads", 30))},
        }
        if "--fails" in flags:
            chunk = {"error": {"message": flags["--fails"]}}
        self.wfile.write(f"data: {json.dumps(chunk)}\\n\\n".encode())

HTTPServer(("127.0.0.1", int(flags["--port"])), Handler).serve_forever()
"""


@pytest.fixture
def fake_server(tmp_path):
    """Answers with the states of the race's other processes."""
    path = tmp_path / "server"
    path.write_text(f"#!{sys.executable}{FAKE_SERVER}")
    path.chmod(0o755)
    return path


@pytest.fixture
def ik_llama_server():
    return os.environ.get("IK_LLAMA_SERVER") or pytest.skip("IK_LLAMA_SERVER is not set")


@pytest.fixture
def short_race(tmp_path):
    (tmp_path / "prompts").write_text("Count to twenty.\nName three rivers.\n")
    return ["bench", "--prompts", tmp_path / "prompts", "--max-tokens", 8, "-t", 1, "-o", tmp_path]


@pytest.fixture
def fake_race(short_race, tiny_model, fake_server):
    return [*short_race, "-m", tiny_model, "--ik-llama-server", fake_server, "--only", "ik*"]


@pytest.fixture
def commands_of(short_race, tiny_model):
    """Each contender's command line, from a race that is never run."""

    def plan(*flags):
        with patch("spectune.tuner.tools.bench.runner.run") as run:
            ended = invoke(*short_race, "-m", tiny_model, "-md", tiny_model, "--json", *flags)
        if ended.exception:
            raise ended.exception
        return {each.name: " ".join(each.command) for each in run.call_args.args[0].contenders}

    return plan


def test_stock_contenders_get_the_settings_that_suit_stock_kernels(short_race, small_model):
    raced = spectune(*short_race, "-m", small_model, "-c", 512, "-ngl", 0, "--stock", "--json")
    contenders = json.loads(raced.stdout)["contenders"]
    assert list(contenders) == ["target-only", "tuned", "target-only-stock", "tuned-stock"]
    for name in "target-only-stock", "tuned-stock":
        assert contenders[name]["kernels"]["name"] == "stock"
        assert "-fa off" in " ".join(contenders[name]["command"])
    is_own = contenders["tuned"]["kernels"]["name"] == "own"
    assert contenders["tuned-stock"]["reference"] == "target-only" + "-stock" * is_own


def test_ik_gets_the_same_sizes_and_one_slot_when_it_drafts(commands_of, fake_server):
    flags = ["--clients", 2, "-c", 512, "-ngl", 0, "--fixed", "5,0.25", "--only", "ik*"]
    commands = commands_of("--ik-llama-server", fake_server, *flags)
    assert list(commands) == ["ik", "ik-suffix", "ik-suffix-tuned", "ik-draft", "ik-draft-tuned"]
    for name, command in commands.items():
        assert "-c 512 -t 1" in command
        assert {"--jinja", "-rtr"} <= set(command.split())
        assert ("-np 2" if name == "ik" else "-np 1") in command
        assert ("--spec-autotune" in command) == name.endswith("tuned")
    assert "--spec-type draft:n_max=5,p_min=0.25" in commands["ik-draft"]


def test_contenders_are_picked_and_given_flags_by_name(commands_of, fake_server):
    flags = ["--only", "peer,tuned", "--only", "n3*", "--extra-flags", "pe*=-fa on --a=b"]
    commands = commands_of("--peer", fake_server, *flags)
    assert list(commands) == ["n3-p0", "n3-p0+ngram3x7", "tuned", "peer"]
    assert [name for name in commands if commands[name].endswith("-fa on --a=b")] == ["peer"]


def test_a_fixed_setting_may_have_a_lookup_or_be_only_that(commands_of):
    commands = commands_of("--fixed", "4,0.5,2x9", "--fixed", "0,0,3X7", "--only", "n*")
    assert list(commands) == ["n4-p0.5+ngram2x9", "ngram3x7"]
    sizes = "ngram-simple --spec-ngram-simple-size-n 2 --spec-ngram-simple-size-m 9"
    assert sizes in commands["n4-p0.5+ngram2x9"]
    assert [" -md " in command for command in commands.values()] == [True, False]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--only", "ik"], "--only 'ik' names no contender. This race has target-only, n3-p0"),
        (["--only", "tuned", "--baseline", "target-only"], "--baseline 'target-only' names no"),
        (["--extra-flags", "peer=-fa on"], "--extra-flags 'peer' names no contender"),
        (["--extra-flags", "tuned"], "takes NAME=FLAGS"),
        (["--extra-flags", "tuned='"], "Cannot split --extra-flags"),
    ],
)
def test_a_bad_set_of_contenders_is_refused_with_its_cause(commands_of, flags, message):
    with pytest.raises(SpectuneError, match=message):
        commands_of(*flags)


def test_idle_contenders_are_suspended_and_each_server_is_recorded(tmp_path, fake_race):
    raced = spectune(*fake_race, "--json")
    saved = json.loads((tmp_path / "race.json").read_text())
    assert {each["text"] for each in saved["results"]} == {"stopped stopped"}
    assert saved["standings"] == json.loads(raced.stdout)
    for each in saved["standings"]["contenders"].values():
        assert (each["kernels"]["name"], each["reference"]) == ("ik", "ik")
        assert min(each["load_seconds"], each["resident_memory_bytes"]) > 0


def test_a_contender_that_reads_other_tokens_is_named(fake_race):
    raced = spectune(*fake_race, "--extra-flags", "ik-suffix=--reads 31")
    assert "Prompt 1 has 31 tokens for ik-suffix, and 30 for ik" in raced.stderr
    assert "ik-suffix tokenized 2 of 2 prompts to another length" in raced.stdout


def test_an_error_in_a_stream_is_quoted(fake_race):
    assert "too-long" in spectune(*fake_race, "--extra-flags", "ik=--fails too-long").stderr


def test_a_race_does_not_resume_on_other_kernels(tmp_path, fake_race):
    spectune(*fake_race)
    saved = json.loads((tmp_path / "race.json").read_text())
    saved["results"].pop()
    saved["processes"]["ik-suffix"]["kernels"]["name"] = "own"
    (tmp_path / "race.json").write_text(json.dumps(saved))
    assert "ik-suffix began this race on own kernels" in spectune(*fake_race).stderr


def test_a_race_saved_without_its_servers_opens_whole_and_resumes_on_stock_kernels(
    tmp_path, short_race, small_model
):
    flags = [*short_race, "-m", small_model, "-c", 512]
    spectune(*flags, "--kernels", "stock")
    saved = json.loads((tmp_path / "race.json").read_text())
    del saved["processes"], saved["standings"], saved["results"][2:], saved["heats"][2:]
    for contender, result in zip(saved["contenders"], saved["results"], strict=True):
        del contender["is_ik"], result["prompt_tokens"]
        contender["command"] = [w for w in contender["command"] if w not in ("--kernels", "stock")]
    (tmp_path / "race.json").write_text(json.dumps(saved))
    resumed = json.loads(spectune(*flags, "--json").stdout)["contenders"]
    assert [each["kernels"]["name"] for each in resumed.values()] == ["stock", "stock"]
    now = json.loads((tmp_path / "race.json").read_text())
    assert now["results"][:2] == [each | {"prompt_tokens": None} for each in saved["results"]]
    assert (now["heats"][:2], len(now["results"])) == (saved["heats"], 4)


@pytest.mark.parametrize("clients", [1, 2])
def test_a_real_ik_server_reads_the_same_prompts_and_drafts(
    tmp_path, ik_llama_server, short_race, small_model, clients
):
    flags = ["-m", small_model, "-md", small_model, "-c", 1024, "--clients", clients, "--json"]
    flags += ["--ik-llama-server", ik_llama_server, "--only", "target-only,ik*"]
    raced = spectune(*short_race, *flags)
    assert raced.returncode == 0, raced.stderr
    results = json.loads((tmp_path / "race.json").read_text())["results"]
    assert len({(each["prompt"], each["prompt_tokens"]) for each in results}) == 2
    contenders = json.loads(raced.stdout)["contenders"]
    assert contenders["ik"]["drafted_tokens"] == 0
    assert contenders["ik-draft"]["accepted_tokens"] > 0
