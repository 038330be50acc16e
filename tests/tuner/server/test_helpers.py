"""The daemon's helper processes: killed, short of memory, or many. On a real daemon."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from support import chat, families, tiny
from support.daemon import SPECTUNE, eventually
from support.faults import FAULTY

CHAT = "/v1/chat/completions"
USER = [{"role": "user", "content": "w1"}]
WEATHER = chat.tool("weather", chat.WEATHER)
CALLING = {"messages": USER, "tools": [WEATHER], "tool_choice": WEATHER, "temperature": 0}


@pytest.fixture
def model(tmp_path):
    return chat.write_model(tmp_path / "model.gguf", chat.HERMES)


def helpers_of(daemon):
    return psutil.Process(daemon.process.pid).children(recursive=True)


def kill(processes):
    for each in processes:
        with suppress(psutil.NoSuchProcess):
            each.kill()


def called(daemon):
    answer = daemon.post(CHAT, **CALLING)
    return answer["choices"][0]["message"]["tool_calls"][0]["function"]


def test_a_helper_that_is_killed_as_it_starts_is_started_again(serve, model):
    daemon = serve("-m", model, "-t", 1)
    expected = called(daemon)
    for _ in range(3):
        before = helpers_of(daemon)
        kill(before)
        with ThreadPoolExecutor(1) as pool:
            answer = pool.submit(called, daemon)
            kill(eventually(lambda before=before: set(helpers_of(daemon)) - set(before)))
            assert answer.result() == expected


@pytest.mark.parametrize("fate", ["replaced", "written over", "removed"])
def test_a_new_helper_has_the_model_that_was_loaded(serve, model, tmp_path, fate):
    daemon = serve("-m", model, "-t", 1, "--load-mode", "none")
    prompt, call = daemon.post("/apply-template", **CALLING), called(daemon)
    other = tiny.write_llama(tmp_path / "other.gguf", template="{{ messages[0].content }}")
    if fate == "replaced":
        other.replace(model)
    elif fate == "written over":
        model.write_bytes(other.read_bytes())
    else:
        model.unlink()
    kill(helpers_of(daemon))
    assert (daemon.post("/apply-template", **CALLING), called(daemon)) == (prompt, call)


def test_a_waiting_request_holds_no_process(serve, model, tmp_path):
    daemon = serve("-m", model, "-t", 1, "-np", 1, command=FAULTY)
    asked = CALLING | {"tool_choice": "auto", "json_schema": {"const": 7}, "max_tokens": 8}
    expected = daemon.post(CHAT, **asked)
    (tmp_path / "stuck-step").touch()
    with ThreadPoolExecutor(40) as pool:
        answers = [pool.submit(daemon.post, CHAT, **asked) for _ in range(40)]
        eventually(lambda: daemon.metric("requests_waiting") == 39)
        # Two fork servers, and three for the request that runs and for the next in line.
        eventually(lambda: len(helpers_of(daemon)) <= 8)
        (tmp_path / "stuck-step").unlink()
        lengths = [each.result()["usage"]["completion_tokens"] for each in answers]
    assert lengths == [expected["usage"]["completion_tokens"]] * 40
    eventually(lambda: len(helpers_of(daemon)) == 2)


def test_health_says_why_nothing_is_served_and_mends_with_no_request(serve, model, tmp_path):
    daemon = serve("-m", model, "-t", 1, command=FAULTY)
    (tmp_path / "no-memory").touch()
    assert daemon.http.post("/completion", json={"prompt": "w1"}).status_code == 500
    health = daemon.http.get("/health")
    assert (health.status_code, health.json()["status"]) == (503, "error")
    assert "MemoryError" in health.json()["reason"]
    (tmp_path / "no-memory").unlink()
    eventually(lambda: daemon.status() == 200)


def test_health_says_when_a_helper_cannot_start_and_mends_with_no_request(serve, model, tmp_path):
    daemon = serve("-m", model, "-t", 1, command=FAULTY)
    called(daemon)
    (tmp_path / "no-processes").touch()
    kill(helpers_of(daemon))
    assert daemon.http.post(CHAT, json=CALLING).status_code == 503
    assert "does not start" in daemon.http.get("/health").json()["reason"]
    (tmp_path / "no-processes").unlink()
    eventually(lambda: daemon.status() == 200)
    assert called(daemon)["name"] == "weather"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_under_a_cap_with_helpers_killed_at_random_it_keeps_answering(serve, tmp_path):
    """Each conversation takes 64 MiB, so the default --cache-ram would outgrow the cap."""
    model = families.write_deep(tmp_path / "wide.gguf", head=8192)
    template = tmp_path / "template.jinja"
    template.write_text(chat.HERMES)
    capped = ["sh", "-c", f'ulimit -v {1536 * 1024} && exec "$@"', "sh", *SPECTUNE]
    flags = ["-m", model, "-t", 1, "-c", 1536, "--chat-template-file", template]
    daemon = serve(*flags, command=capped)
    chance = random.Random(0)

    def status_of(number):
        system = {"role": "system", "content": f"{number} " + "a" * 450}
        asked = {"messages": [system, *USER], "json_schema": {"const": 7}}
        return daemon.http.post(CHAT, json=asked).status_code

    def ask_and_at_times_kill(number):
        """Kills follow the requests and not the clock, so a slow machine suffers no more."""
        status = status_of(number)
        if number % 6 == 5:
            helpers = helpers_of(daemon)
            kill(chance.sample(helpers, (len(helpers) + 1) // 2))
        return status

    with ThreadPoolExecutor(3) as pool:
        statuses = list(pool.map(ask_and_at_times_kill, range(32)))
    # Each of the five kills can cost only the three requests that are in flight.
    assert statuses.count(200) >= 16, daemon.log[-3000:]
    assert [status_of(number) for number in range(32, 36)] == [200] * 4
    assert daemon.status() == 200


def test_a_helper_sees_the_metadata_that_was_overridden(serve, model):
    """llama.cpp's template adds the BOS token's text only where the tokenizer does not."""
    template = "--chat-template", "{{ bos_token }}{{ messages[0].content }}"
    message = {"messages": [{"role": "user", "content": "a"}]}
    override = "tokenizer.ggml.add_bos_token=bool:false,tokenizer.ggml.bos_token_id=int:2"
    daemon = serve("-m", model, *template, "--override-kv", override)
    assert daemon.post("/apply-template", **message)["prompt"] == "</s>a"
