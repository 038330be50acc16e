"""Every request can be found, every refusal is counted, and one client cannot shut others out."""

import asyncio
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import openai
import pytest

from spectune.tuner.telemetry.metrics import Metrics
from support.daemon import SPECTUNE, eventually
from support.faults import FAULTY

ASK = {"model": "any", "max_tokens": 9, "messages": [{"role": "user", "content": "w1"}]}
ENDLESS = {"prompt": "w1", "ignore_eos": True}


@pytest.fixture
def keyed(serve, tiny_model, tmp_path):
    (tmp_path / "keys").write_text('secret-1 name=laptop\nsecret-2 name=the "batch" job')

    def start(*flags):
        return serve("-m", tiny_model, "-t", 1, "--api-key-file", "keys", *flags, command=FAULTY)

    return start


def post(daemon, key, body, route="/v1/completions"):
    return daemon.http.post(route, json=body, headers={"X-Api-Key": key})


def line_of(daemon, request_id, event="request finished"):
    (line,) = eventually(lambda: [e for e in daemon.events(event) if e["id"] == request_id])
    return line


def test_each_sdk_gets_the_id_of_its_one_line_in_the_log(keyed):
    daemon = keyed()
    endless = {"extra_body": {"ignore_eos": True}}
    openai_client = openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="secret-1")
    anthropic_client = anthropic.Anthropic(base_url=daemon.url, api_key="secret-1")
    answers = {
        "/v1/chat/completions": openai_client.chat.completions.create(**ASK, **endless, n=2),
        "/v1/messages": anthropic_client.messages.create(**ASK, **endless),
    }
    for route, answer in answers.items():
        line = line_of(daemon, answer._request_id)
        assert (line["key"], line["route"], line["status"]) == ("laptop", route, 200)
        assert 0 <= line["queue_seconds"] <= line["first_token_seconds"] <= line["seconds"]
        assert line["speedup"] == round(answer.timings["speedup"], 2)
    assert daemon.metric("key_requests_total", key="laptop") == 3
    assert daemon.metric("key_generation_tokens_total", key="laptop") == 27
    assert daemon.metric("key_requests_total", key='the "batch" job') == 0
    assert "secret" not in daemon.log + daemon.http.get("/metrics").text


def test_a_proxys_id_is_kept_and_a_clients_text_is_not_logged(serve, tiny_model):
    daemon = serve("-m", tiny_model)
    kept = daemon.http.post("/tokenize", json={}, headers={"X-Request-Id": "edge-7"})
    odd = daemon.http.post("/my-secret", headers={"X-Request-Id": "my secret"})
    assert line_of(daemon, "edge-7")["status"] == kept.status_code == 200
    assert line_of(daemon, odd.headers["x-request-id"], "request refused")["route"] == "unknown"
    assert "secret" not in daemon.log


def test_refusals_are_all_counted_and_only_a_few_are_logged(keyed):
    daemon = keyed("-c", 256)
    for _ in range(25):
        refused = post(daemon, "wrong", ASK, "/v1/messages")
    post(daemon, "secret-1", {"prompt": [5] * 300})
    post(daemon, "secret-1", {"input": "w1 " * 300, "stream": True}, "/v1/responses")
    post(daemon, "secret-1", {})
    assert (refused.json()["type"], refused.json()["error"]["type"]) == (
        "error",
        "authentication_error",
    )
    eventually(lambda: daemon.metric("refusals_total") == 28)
    assert daemon.metric("refusals_total", status="401", cause="bad_key") == 25
    assert daemon.metric("refusals_total", cause="context_overflow") == 2
    logged = Counter(line["cause"] for line in daemon.events("request refused"))
    assert logged.items() >= {"bad_key": 10, "context_overflow": 2, "bad_request": 1}.items()


def test_a_full_queue_refuses_the_batch_and_takes_another_key_at_once(keyed, tmp_path):
    daemon = keyed("-np", 2, "--max-queue", 4)
    (tmp_path / "slow-steps").touch()
    with ThreadPoolExecutor(6) as pool:
        batch = [pool.submit(post, daemon, "secret-2", ENDLESS) for _ in range(6)]
        eventually(lambda: daemon.metric("requests_waiting") == 4)
        assert post(daemon, "secret-2", ENDLESS).status_code == 429
        short = post(daemon, "secret-1", ENDLESS | {"max_tokens": 2})
        assert short.status_code == 200
        assert not any(answer.done() for answer in batch)
        (tmp_path / "slow-steps").unlink()
    waits = [answer.result().json()["timings"]["queue_ms"] for answer in batch]
    assert daemon.metric("key_queue_seconds_total", key='the "batch" job') == pytest.approx(
        sum(waits) / 1000
    )
    assert daemon.metric("refusals_total", cause="queue_full") == 1


def test_with_no_keys_addresses_take_turns(serve, tiny_model, tmp_path):
    daemon = serve("-m", tiny_model, "-t", 1, "-np", 1, command=FAULTY)
    (tmp_path / "slow-steps").touch()
    transport = httpx.HTTPTransport(local_address="127.0.0.2")
    with ThreadPoolExecutor(2) as pool, httpx.Client(transport=transport, timeout=300) as other:
        batch = [pool.submit(post, daemon, f"made up {n}", ENDLESS) for n in range(2)]
        eventually(
            lambda: daemon.metric("requests_waiting") == daemon.metric("requests_running") == 1
        )
        other.post(f"{daemon.url}/completion", json=ENDLESS | {"n_predict": 2}).raise_for_status()
        assert not any(answer.done() for answer in batch)
        (tmp_path / "slow-steps").unlink()


def test_names_past_the_limit_share_a_label():
    metrics = Metrics(0.1)
    for number in range(300):
        metrics.clients.name_keys([f"name {number}"])
    (family,) = [f for f in metrics.registry.collect() if f.name == "spectune_key_requests"]
    assert len(family.samples) == 102


def test_props_and_a_metric_name_the_file_that_was_loaded(serve, tiny_model, tmp_path):
    (link := tmp_path / "current.gguf").symlink_to(tiny_model)
    daemon = serve("-m", link)
    link.unlink()
    file = daemon.http.get("/props").json()["model_files"]["target"]
    assert (file["real_path"], file["bytes"]) == (str(tiny_model), tiny_model.stat().st_size)
    assert daemon.metric("model_file_info", file=link.name, fingerprint=file["fingerprint"]) == 1


@pytest.mark.parametrize("files", [256, 1024])
def test_a_burst_past_the_limit_on_files_waits_or_gets_429(serve, tiny_model, files):
    limited = ["sh", "-c", f'ulimit -n {files}; exec "$@"', "sh", *SPECTUNE]
    daemon = serve("-m", tiny_model, "-t", 1, command=limited)

    async def burst():
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        async with httpx.AsyncClient(limits=limits, timeout=300, trust_env=False) as http:
            body = ENDLESS | {"n_predict": 50}
            posts = [http.post(f"{daemon.url}/completion", json=body) for _ in range(320)]
            return await asyncio.gather(*posts)

    assert {answer.status_code for answer in asyncio.run(burst())} <= {200, 429}
    warnings = daemon.events("connections are at their limit, so new ones wait")
    assert len(warnings) == (files == 256)
