"""One real daemon, with the 360M model as its target and the 135M as its draft."""

import json
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.chat import tool
from support.daemon import Daemon, eventually

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
COUNTING = "1, 2, 3, 4, 5, 6, 7, 8,"


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, medium_model, small_model):
    flags = ["-m", medium_model, "-md", small_model, "-c", 2048, "-ub", 64]
    pinned = ["--no-tune", "--spec-draft-n-max", 5, "--max-body-bytes", 2**20]
    daemon = Daemon(tmp_path_factory.mktemp("daemon"), *flags, *pinned)
    yield daemon
    daemon.kill()


@pytest.fixture(scope="module")
def client(daemon):
    return openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="unused", max_retries=0)


def test_health_names_the_device_and_both_models(daemon, medium_model, small_model):
    health = daemon.http.get("/health").json()
    assert health.pop("device")
    assert health == {
        "status": "ok",
        "target_model": medium_model.name,
        "draft_model": small_model.name,
    }


def test_the_openai_package_gets_a_sensible_answer_streamed_or_not(client, medium_model):
    (model,) = client.models.list().data
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    request = {"model": model.id, "messages": messages, "temperature": 0, "max_tokens": 40}
    whole = client.chat.completions.create(**request)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(**request, **options)
    assert model.id == whole.model == medium_model.name
    assert "Paris" in whole.choices[0].message.content
    assert (
        "".join(c.choices[0].delta.content or "" for c in chunks)
        == whole.choices[0].message.content
    )
    assert chunks[0].choices[0].delta.role == "assistant"
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason == "stop"
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_openai_package_completes_text_streamed_or_not(client):
    request = {"model": "any", "prompt": COUNTING, "temperature": 0, "max_tokens": 6}
    streamed = "".join(
        each.choices[0].text for each in client.completions.create(**request, stream=True)
    )
    assert client.completions.create(**request).choices[0].text == streamed == " 9, 10"


def test_max_tokens_inside_a_draft_is_exact_in_the_text_and_the_counts(daemon):
    answer = daemon.complete(COUNTING, max_tokens=11)
    timings = answer["timings"]
    assert answer["choices"][0]["text"] == " 9, 10, 11,"
    assert answer["usage"]["completion_tokens"] == timings["predicted_n"] == 11
    assert answer["usage"]["prompt_tokens"] == timings["prompt_n"] + timings["cache_n"]
    assert timings["draft_n"] >= timings["draft_n_accepted"] >= 7


def test_a_stop_string_inside_a_draft_ends_the_answer_there(daemon):
    answer = daemon.complete(COUNTING, max_tokens=30, stop="10")
    assert (answer["choices"][0]["text"], answer["choices"][0]["finish_reason"]) == (" 9, ", "stop")
    assert answer["usage"]["completion_tokens"] == len(" 9, 10")


def test_characters_that_span_tokens_are_whole_in_every_chunk(daemon):
    request = {"prompt": "🦊 漢字 🦊 漢字 🦊 漢字 🦊 漢字", "max_tokens": 25}
    texts = [each["choices"][0]["text"] for each in daemon.stream(COMPLETIONS, **request)]
    assert "".join(texts) == daemon.complete(**request)["choices"][0]["text"]
    assert "🦊 漢字" in "".join(texts)
    assert "\ufffd" not in "".join(texts)


def test_an_empty_prompt_begins_with_the_bos_token_that_this_model_does_not_add(daemon):
    assert daemon.complete("", max_tokens=1)["usage"]["prompt_tokens"] == 1


def test_timings_come_on_the_last_chunk_and_usage_only_when_asked(daemon):
    *chunks, last = daemon.stream(CHAT, messages=HELLO, max_tokens=3)
    assert last["timings"]["predicted_n"] == 3
    assert not any("usage" in each for each in [*chunks, last])


def test_a_seed_repeats_an_answer_and_sampling_is_on_by_default(daemon):
    def answer(seed):
        request = {"max_tokens": 8, "temperature": None, "seed": seed}
        return daemon.complete("Once upon a time", **request)["choices"][0]["text"]

    answer(1)  # Leaves the prompt in the cache, so that the two below prefill in the same batches.
    assert answer(1) == answer(1)
    assert len({answer(seed) for seed in range(2, 6)}) > 1


def test_a_follow_up_turn_reads_only_its_new_tokens(daemon):
    messages = [{"role": "user", "content": "Name one colour of the rainbow."}]
    first = daemon.chat(messages, max_tokens=30)
    messages += [first["choices"][0]["message"], {"role": "user", "content": "Another?"}]
    assert (
        daemon.chat(messages, max_tokens=1)["timings"]["cache_n"]
        == first["usage"]["total_tokens"] - 1
    )


def test_concurrent_requests_queue_and_each_gets_its_own_answer(daemon):
    def count_on(start):
        return daemon.complete(f"{start}, {start + 1}, {start + 2},", max_tokens=3)

    with ThreadPoolExecutor(4) as pool:
        answers = [each["choices"][0]["text"] for each in pool.map(count_on, [10, 20, 30, 40])]
    assert answers == [" 13", " 23", " 33", " 43"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("prompt", "counter", "limit"),
    [("word " * 1900, "prompt_tokens_total", 1000), (COUNTING, "generation_tokens_total", 200)],
    ids=["prefill", "generation"],
)
def test_generation_ends_when_the_client_goes_away(daemon, prompt, counter, limit, stream):
    cancelled, before = daemon.metric("requests_total", outcome="cancelled"), daemon.metric(counter)
    body = json.dumps({"prompt": f"{stream} {prompt}", "stream": stream, "ignore_eos": True})
    with socket.create_connection(("127.0.0.1", daemon.http.base_url.port)) as connection:
        head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        eventually(lambda: daemon.metric(counter) > before)
    eventually(lambda: daemon.metric("requests_total", outcome="cancelled") == cancelled + 1)
    assert daemon.metric(counter) - before < limit
    assert daemon.metric("requests_running") == 0


@pytest.mark.parametrize(
    ("route", "body", "status", "words"),
    [
        (CHAT, b"{", 400, "Invalid JSON"),
        (CHAT, b"\xff\xfe", 400, "Invalid JSON"),
        (CHAT, b"[]", 400, "object"),
        (CHAT, b"[" * 100_000, 400, "Invalid JSON"),
        (COMPLETIONS, b'{"prompt": "\\ud800"', 400, "Invalid JSON"),
        (COMPLETIONS, b'{"prompt": "a", "temperature": NaN}', 400, "temperature"),
        (CHAT, {}, 400, "messages"),
        (CHAT, {"messages": []}, 400, "messages"),
        (CHAT, {"messages": [{"role": "user"}]}, 400, "needs content"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            400,
            "not supp",
        ),
        (CHAT, {"messages": HELLO, "max_tokens": -5}, 400, "max_tokens"),
        (CHAT, {"messages": HELLO, "top_p": 7}, 400, "top_p"),
        (CHAT, {"messages": HELLO, "best_of": 2}, 400, "best_of is not supported"),
        (
            CHAT,
            {"messages": HELLO, "tools": [tool("a", {})], "tool_choice": "required"},
            400,
            "none can be made",
        ),
        (COMPLETIONS, {"prompt": [-1]}, 400, "outside the vocabulary"),
        (COMPLETIONS, {"prompt": [2**40]}, 400, "outside the vocabulary"),
        (COMPLETIONS, {"prompt": "a" * 500_000}, 400, "exceeds the available context size"),
        (COMPLETIONS, {"prompt": " " * 500_000}, 400, "exceeds the available context size"),
        (COMPLETIONS, {"prompt": "a" * 2**20}, 413, "over the limit"),
        ("/v1/embeddings", {"input": "a"}, 501, "not supported"),
        ("/v1/responses/resp_1", {}, 501, "not supported"),
        ("/slots/0", {}, 501, "--slot-save-path"),
        ("/v1/nothing", {}, 404, "Not Found"),
        ("/health", {}, 405, "Method Not Allowed"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_gets_an_error_in_openais_shape(daemon, route, body, status, words):
    response = daemon.http.post(
        route, content=body if isinstance(body, bytes) else json.dumps(body)
    )
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (status, status)
    assert words in error["message"]
    assert error["type"].endswith("_error")


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("01t", max_size=2), inner),
    max_leaves=3,
)
FIELDS = """prompt messages stream stream_options stop seed temperature top_k top_p min_p logit_bias
    repeat_penalty repeat_last_n frequency_penalty presence_penalty ignore_eos n response_format"""


@settings(max_examples=200)
@given(
    st.sampled_from([CHAT, COMPLETIONS]),
    st.dictionaries(st.sampled_from(FIELDS.split()), values, min_size=1, max_size=2),
)
def test_no_generated_request_is_a_server_error(daemon, route, fields):
    body = {"prompt": "Hi", "messages": HELLO, "max_tokens": 2, **fields}
    response = daemon.http.post(route, content=json.dumps(body))
    assert response.status_code in (200, 400)
    assert "Generation failed" not in response.text


def test_promtool_passes_the_metrics(daemon, program):
    daemon.complete(COUNTING, max_tokens=8)
    command = [program("promtool"), "check", "metrics"]
    checked = subprocess.run(
        command, input=daemon.http.get("/metrics").text, capture_output=True, text=True
    )
    # llama-server's names are not ours to choose.
    assert [each for each in checked.stderr.splitlines() if not each.startswith("llamacpp:")] == []


def test_the_metrics_add_up_to_what_the_client_was_told(daemon):
    names = {
        "generation_tokens_total": "predicted_n",
        "prompt_tokens_total": "prompt_n",
        "spec_decode_num_draft_tokens_total": "draft_n",
        "spec_decode_num_accepted_tokens_total": "draft_n_accepted",
        "spec_decode_num_accepted_tokens_per_pos_total": "draft_n_accepted",
    }
    before = {name: daemon.metric(name) for name in names}
    timings = daemon.complete("a, b, c, d,", max_tokens=12)["timings"]
    for name, timing in names.items():
        assert daemon.metric(name) - before[name] == timings[timing] > 0, name


def test_the_log_is_json_and_holds_no_text(daemon):
    daemon.complete("Zanzibar Zanzibar Zanzibar", max_tokens=6)
    daemon.http.post(CHAT, json={"messages": "Zanzibar"})
    assert all(json.loads(line)["event"] for line in daemon.log.splitlines())
    assert "request finished" in daemon.log
    assert "Zanzibar" not in daemon.log + daemon.http.get("/metrics").text


def test_the_native_route_says_why_it_stopped_streamed_or_not(daemon):
    request = {"prompt": COUNTING, "stop": ["11"], "temperature": 0, "return_tokens": True}
    whole = daemon.post("/completion", **request)
    lines = daemon.http.post("/completion", json=request | {"stream": True}).text.split("\n\n")
    *chunks, last = [json.loads(each[6:]) for each in lines if each.startswith("data: ")]
    assert whole["content"] == "".join(each["content"] for each in chunks) == " 9, 10, "
    assert whole["tokens"] == [token for each in chunks for token in each["tokens"]]
    for each in whole, last:
        assert (each["stop"], each["stop_type"], each["stopping_word"]) == (True, "word", "11")
    assert daemon.post("/completion", prompt=COUNTING, n_predict=2)["stop_type"] == "limit"


@pytest.mark.parametrize(
    ("fields", "drafted"),
    [
        ({"speculative.n_max": 0}, 0),
        ({"speculative": {"n_max": 0}}, 0),
        ({"speculative.n_max": 1}, 3),
        ({"speculative": {"n_max": 2, "p_min": 0}}, 4),
    ],
)
def test_a_request_pins_its_own_draft(daemon, fields, drafted):
    answer = daemon.complete(COUNTING + " 9, 10, 11,", max_tokens=7, **fields)
    assert answer["choices"][0]["text"] == " 12, 13"
    assert answer["timings"]["draft_n"] == drafted


def test_accepted_draft_tokens_report_the_targets_own_logprobs(daemon):
    request = {"prompt": "1, 2, 3,", "max_tokens": 9, "logprobs": 2}
    drafted, alone = (
        daemon.complete(**request),
        daemon.complete(**request, speculative={"n_max": 0}),
    )
    ours, its = (each["choices"][0]["logprobs"] for each in (drafted, alone))
    chunks = [each["choices"][0]["logprobs"] for each in daemon.stream(COMPLETIONS, **request)]
    assert drafted["timings"]["draft_n_accepted"] >= 5
    assert ours["tokens"] == its["tokens"] == [t for each in chunks if each for t in each["tokens"]]
    assert ours["token_logprobs"] == pytest.approx(its["token_logprobs"], rel=0.3)
    assert all(each < 0 for each in ours["token_logprobs"])
    assert ours["token_logprobs"] == [max(each.values()) for each in ours["top_logprobs"]]
    assert ours["text_offset"] == list(range(9))


@pytest.mark.parametrize("temperature", [0, 1.5])
def test_a_drafted_token_cannot_skip_the_grammar(daemon, temperature):
    """Both models would count on, and the grammar forbids every 1."""
    grammar = 'root ::= (" " [02-9]{1,2} ","){5}'
    answer = daemon.complete(COUNTING, grammar=grammar, temperature=temperature, seed=3)
    assert re.fullmatch("( [02-9]{1,2},){5}", answer["choices"][0]["text"])
    assert answer["choices"][0]["finish_reason"] == "stop"
    assert answer["timings"]["draft_n_accepted"] > 0
