"""The daemon's life, from a bad start to a clean stop."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from spectune.runtime.backends.llama.devices.device import local_gpus
from support import tiny
from support.daemon import eventually, spectune, spectune_after
from support.families import write_qwen

ENDLESS = {"prompt": "a", "ignore_eos": True}


def leader_of(daemon):
    leaders = r'spectune_arm_leader{arm="(.*)",regime="greedy"} 1.0'
    (arm,) = re.findall(leaders, daemon.http.get("/metrics").text)
    return arm


def refusal(tmp_path, *flags, **options):
    """The exit code and the one line that a failed start leaves, beside its log."""
    ended = spectune("serve", "--port", 0, "--state-dir", tmp_path, *flags, **options)
    (message,) = [line for line in ended.stderr.splitlines() if not line.startswith("{")]
    assert "Traceback" not in ended.stderr
    return ended.returncode, message


@pytest.mark.parametrize("flag", ["-m", "-md"])
@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "No such file"),
        (lambda real: b"<html>", "not a GGUF file"),
        (lambda real: real[:60], "Could not load"),
        (lambda real: real[:-5000], "incomplete"),
    ],
    ids=["missing", "not GGUF", "cut in the header", "cut in the weights"],
)
def test_a_bad_model_file_is_named(tmp_path, tiny_model, flag, content, words):
    bad = tmp_path / "bad.gguf"
    if content:
        bad.write_bytes(content(tiny_model.read_bytes()))
    code, message = refusal(tmp_path, "-m", tiny_model, flag, bad)
    assert (code, str(bad) in message, words in message) == (78, True, True)


def test_a_mismatched_pair_is_refused_with_the_first_difference(tmp_path, tiny_model):
    words = [*tiny.WORDS[:10], "▁other", *tiny.WORDS[11:]]
    draft = tiny.write_llama(tmp_path / "draft.gguf", words=words)
    code, message = refusal(tmp_path, "-m", tiny_model, "-md", draft)
    assert code == 78
    assert "token 269 is '▁w10' in the target and '▁other' in the draft" in message


def test_a_draft_that_cannot_be_allocated_ends_the_start(tmp_path, small_model):
    limited = spectune_after("resource.setrlimit(resource.RLIMIT_AS, (2**33, 2**33))")
    flags = ["-m", small_model, "-md", small_model, "-c", 256, "-cd", 2_000_000]
    code, message = refusal(tmp_path, *flags, command=limited)
    assert code == 1
    assert "Could not make a context of 2000000 tokens" in message


def test_a_busy_port_is_named(tmp_path, tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        code, message = refusal(tmp_path, "-m", tiny_model, "--port", port)
    assert code == 1
    assert f"127.0.0.1:{port}: Address already in use" in message


def test_asking_for_a_gpu_that_is_not_there_is_an_error(tmp_path, tiny_model):
    if local_gpus():
        pytest.skip("this machine has a GPU")
    code, message = refusal(tmp_path, "-m", tiny_model, "-ngl", "all")
    assert (code, "sees no GPU" in message) == (78, True)


def test_a_target_alone_is_served_with_its_trained_context(serve, tiny_model):
    daemon = serve("-m", tiny_model)
    assert daemon.http.get("/health").json()["draft_model"] is None
    assert daemon.http.get("/v1/models").json()["data"][0]["meta"]["n_ctx"] == 4096
    assert daemon.chat("hello", max_tokens=50, ignore_eos=True)["usage"]["completion_tokens"] == 50


def test_the_report_says_when_an_mtp_head_drafts(serve, tmp_path):
    report = serve("-m", write_qwen(tmp_path / "head.gguf", head=True)).http.get("/best").json()
    assert (report["draft_kind"], report["draft_model"]) == ("mtp", None)


def test_after_a_restart_the_tuner_goes_on_from_what_it_had_learned(serve, tiny_model):
    flags = ["-m", tiny_model, "-md", tiny_model, "--arms", "fixed"]
    daemon = serve(*flags)
    daemon.complete(**ENDLESS, max_tokens=150)
    learned = daemon.http.get("/best").json()
    leader = leader_of(daemon)
    assert daemon.stop() == 0
    exported = spectune("best", "--state-dir", daemon.state_dir, "--format", "json")
    assert json.loads(exported.stdout)["n_max"] == learned["winner"]["n_max"]
    restarted = serve(*flags)
    assert leader_of(restarted) == leader
    assert restarted.http.get("/best").json()["winner"]["name"] == learned["winner"]["name"]


def test_each_set_up_keeps_a_state_of_its_own(serve, tiny_model):
    for flags in [], ["--epsilon", 0.3], ["-fa", "off"], ["--kernels", "stock"], ["-t", 2]:
        daemon = serve("-m", tiny_model, "-t", 1, *flags)
        daemon.complete(**ENDLESS, max_tokens=5)
        daemon.stop()
    assert len(list(daemon.state_dir.glob("tuner-*.json"))) == 4


def test_serving_goes_on_when_the_state_cannot_be_saved(serve, tiny_model, tmp_path):
    (tmp_path / "state").write_text("a file where the folder should be")
    daemon = serve("-m", tiny_model, "--save-seconds", 0.05)
    daemon.complete(**ENDLESS, max_tokens=5)
    eventually(lambda: daemon.metric("state_save_failures_total"))
    assert daemon.complete(**ENDLESS, max_tokens=5)["usage"]["completion_tokens"] == 5
    assert daemon.stop() == 0


@pytest.mark.parametrize(("drain", "tokens", "status"), [(100, 100, 200), (0, 8000, 503)])
def test_sigterm_lets_a_request_finish_up_to_the_deadline(
    serve, small_model, drain, tokens, status
):
    daemon = serve("-m", small_model, "--drain-seconds", drain, "--no-tune")
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(
            daemon.http.post, "/v1/completions", json=ENDLESS | {"max_tokens": tokens}
        )
        eventually(lambda: daemon.metric("generation_tokens_total"))
        assert (daemon.stop(), answer.result().status_code) == (0, status)


def test_a_full_queue_answers_429(serve, small_model):
    daemon = serve("-m", small_model, "-np", 1, "--max-queue", 1, "--no-tune")
    request = {"method": "POST", "url": "/v1/completions", "json": ENDLESS | {"stream": True}}
    with daemon.http.stream(**request), daemon.http.stream(**request):
        assert daemon.http.request(**request).status_code == 429
