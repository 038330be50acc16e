"""A daemon on a tiny model that thinks and calls tools at random, under unkind clients."""

import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import anthropic
import jsonschema
import psutil
import pytest

from support import chat
from support.daemon import Daemon, eventually

CHAT, MESSAGES = "/v1/chat/completions", "/v1/messages"
HELLO = [{"role": "user", "content": "Hello"}]
SLOTS, QUEUE = 2, 3


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guards")
    model = chat.write_model(folder / "chat.gguf", chat.THINKING)
    flags = ["-np", SLOTS, "--max-queue", QUEUE, "-t", 1, "-c", 2**16]
    daemon = Daemon(folder, "-m", model, "-md", model, *flags)
    yield daemon
    daemon.kill()


@contextmanager
def unread(daemon, route, body, share=1.0):
    """Sends a request, or a share of one, and reads nothing."""
    data = json.dumps(body).encode()
    head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
        connection.connect(("127.0.0.1", daemon.http.base_url.port))
        connection.sendall(head.encode() + data[: int(len(data) * share)])
        yield connection


def wait_until_idle(daemon):
    eventually(lambda: daemon.metric("requests_running") + daemon.metric("requests_waiting") == 0)


def favouring(*markers):
    bias = {chat.MARKER_IDS[each]: 10 for each in markers}
    return {"temperature": 5, "top_k": 0, "top_p": 1, "min_p": 0, "logit_bias": bias}


def test_thinking_is_split_off_and_the_schema_binds_only_the_answer(daemon):
    request = favouring("</think>") | {"messages": HELLO, "json_schema": chat.WEATHER, "seed": 1}
    request["chat_template_kwargs"] = {"eager": True}
    message = daemon.post(CHAT, **request)["choices"][0]["message"]
    deltas = [each["choices"][0]["delta"] for each in daemon.stream(CHAT, **request)]
    verbatim = daemon.post(CHAT, **request, reasoning_format="none")["choices"][0]["message"]
    jsonschema.validate(json.loads(message["content"]), chat.WEATHER)
    for key in "reasoning_content", "content":
        assert "".join(each.get(key, "") for each in deltas) == message[key] != ""
    assert "reasoning_content" not in verbatim
    assert "</think>" in verbatim["content"]


def test_parallel_calls_stream_with_a_stable_index_and_an_id_each(daemon):
    request = favouring() | {"messages": HELLO, "tools": [chat.tool("w", chat.WEATHER)]}
    request["logit_bias"] = {chat.MARKER_IDS["<tool_call>"]: 40, 3 + ord("\n"): 30}  # The trigger.
    request |= {"reasoning_effort": "none", "ignore_eos": True, "max_tokens": 250, "seed": 1}
    choices = [each["choices"][0] for each in daemon.stream(CHAT, **request)]
    deltas = [call for each in choices for call in each["delta"].get("tool_calls", [])]
    heads = [each for each in deltas if "id" in each]
    assert [each["index"] for each in heads] == list(range(len({each["id"] for each in heads})))
    assert len(heads) > 1
    assert choices[-1]["finish_reason"] == "length"
    for head in heads[:-1]:
        pieces = [
            each["function"]["arguments"] for each in deltas if each["index"] == head["index"]
        ]
        jsonschema.validate(json.loads("".join(pieces)), chat.WEATHER)


def test_no_process_outlives_its_request(daemon):
    request = {"messages": HELLO, "tools": [chat.tool("w", chat.WEATHER)], "max_tokens": 50, "n": 3}
    daemon.post(CHAT, **request, json_schema=chat.WEATHER)
    daemon.stream(CHAT, **request)
    daemon.complete("a", max_tokens=1)
    hosts = psutil.Process(daemon.process.pid).children()
    eventually(lambda: not any(each.children() for each in hosts))


def test_anthropic_gets_a_thinking_block_and_then_a_tool_block(daemon):
    client = anthropic.Anthropic(base_url=daemon.url, api_key="unused", max_retries=0)
    request = {"model": "any", "max_tokens": 3000, "messages": HELLO}
    request["tools"] = [{"name": "w", "input_schema": chat.WEATHER}]
    request["tool_choice"] = {"type": "tool", "name": "w"}
    variables = {"chat_template_kwargs": {"eager": True}, "seed": 1}
    request["extra_body"] = {"extra_params": favouring("</think>") | variables}
    with client.messages.stream(**request) as stream:
        thought, use = stream.get_final_message().content
    whole = client.messages.create(**request).content
    assert (thought.thinking, use.input) == (whole[0].thinking, whole[1].input)
    jsonschema.validate(use.input, chat.WEATHER)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"grammar": "root ::= ("}, "not valid GBNF"),
        ({"grammar": "root ::= missing"}, "no rule named missing"),
        ({"grammar": 'root ::= "a" root'}, "Too many items"),
        ({"grammar": 'root ::= "a"', "json_schema": {}}, "cannot be used together"),
        ({"json_schema": {"type": "nonsense"}}, "nonsense"),
        ({"json_schema": {"$ref": "#/missing"}}, "missing"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
    ],
)
def test_a_bad_grammar_or_schema_is_a_400_and_the_next_request_works(daemon, fields, words):
    request = {"messages": HELLO, "max_tokens": 9, "reasoning_effort": "none", **fields}
    response = daemon.http.post(CHAT, json=request)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]
    assert daemon.complete("a", max_tokens=1)["usage"]["completion_tokens"] == 1


def test_a_grammar_that_fails_in_mid_answer_is_an_event_and_harms_no_other_request(daemon):
    request = {"prompt": "a", "grammar": 'root ::= [ab] [ab] more\nmore ::= "c" more'}
    *_, last = daemon.stream("/v1/completions", **request)
    assert (last["error"]["code"], last["error"]["type"]) == (400, "invalid_request_error")
    assert daemon.complete("a", max_tokens=2, ignore_eos=True)["usage"]["completion_tokens"] == 2


@pytest.mark.parametrize(("depth", "status"), [(150, 200), (250, 400)])
def test_json_may_nest_200_deep(daemon, depth, status):
    body = f'{{"content": "a", "unknown": {"[" * depth}{"]" * depth}}}'
    assert daemon.http.post("/tokenize", content=body).status_code == status


def test_the_queue_limit_counts_only_requests_beyond_the_running_ones(daemon):
    endless = {"prompt": "a", "n_predict": 30_000, "ignore_eos": True}
    with ExitStack() as clients:
        for _ in range(SLOTS + QUEUE):
            clients.enter_context(unread(daemon, "/completion", endless))
        eventually(lambda: daemon.metric("requests_waiting") == QUEUE)
        eventually(lambda: daemon.metric("requests_running") == SLOTS)
        refused = daemon.http.post("/completion", json=endless)
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    wait_until_idle(daemon)


def test_clients_that_stop_reading_hold_neither_a_slot_nor_a_place_in_the_queue(serve, tiny_model):
    """Every chunk has the model's name, so each answer is far more than a socket holds."""
    daemon = serve("-m", tiny_model, "-t", 1, "-np", 1, "--max-queue", 1, "-a", "a" * 100_000)
    request = {"prompt": "a", "ignore_eos": True, "max_tokens": 300, "stream": True}
    with ExitStack() as clients:
        for _ in range(2):
            clients.enter_context(
                unread(daemon, "/v1/completions", request | {"speculative.n_max": 0})
            )
        eventually(lambda: daemon.metric("requests_total", outcome="length") == 2)
        assert daemon.complete("a", max_tokens=1)["usage"]["completion_tokens"] == 1


CALLED = {"function": {"name": "w", "arguments": '{"city": '}}
USED = {"type": "tool_use", "id": "1", "name": "w", "input": {"days": 1}}
SHARED = {
    "max_tokens": [0, 1, 5],
    "seed": [-1, 7, 2**70],
    "temperature": [0, 1e-30, 1000],
    "top_k": [-1, 1, 10**9],
    "top_p": [0, 1],
    "repeat_penalty": [0.001, 1000],
    "ignore_eos": [True],
    "stop": ["w", ["", "e"]],
    "stop_sequences": [['"']],
    "logit_bias": [{"2": 1e9}, [["w1", False]], {"": 1}],
    "n_probs": [1, 100],
    "timings_per_token": [True],
    "speculative": [{"n_max": 63}, {"p_min": 1}, {"n_max": 0}],
    "grammar": ['root ::= ""', "root ::= . root?", "root ::= ["],
    "json_schema": [{}, chat.WEATHER, {"type": "number"}],
    "chat_template_kwargs": [{"eager": True}, {"enable_thinking": False}, {"tools": 1}],
}
PROMPTS = {"prompt": [[1, "a", 5], ["a"], "🦊" * 200], "logprobs": [0, 3], "return_tokens": [True]}
CHATS = {
    "tools": [[chat.tool("w", chat.WEATHER), chat.tool("any", {"type": "object"})]],
    "tool_choice": ["required", "none", chat.tool("w", {})],
    "logprobs": [True],
    "stream_options": [{"include_usage": True}],
    "reasoning_format": ["none"],
    "response_format": [{"type": "json_object"}, {"type": "json_schema", "json_schema": {}}],
    "messages": [
        [{"role": "assistant", "content": "<think>"}],
        [*HELLO, {"role": "assistant", "tool_calls": [CALLED]}, {"role": "tool", "content": []}],
    ],
}
ANTHROPIC = {
    "tools": [[{"name": "w", "input_schema": chat.WEATHER}]],
    "tool_choice": [{"type": "any"}, {"type": "tool", "name": "w"}],
    "system": ["a", [{"type": "text", "text": "a"}]],
    "thinking": [{"type": "enabled"}],
    "output_config": [{"format": {"type": "json_schema", "schema": {}}}],
    "messages": [[*HELLO, {"role": "assistant", "content": [USED]}, *HELLO]],
}
ROUTES = {
    CHAT: CHATS,
    MESSAGES: ANTHROPIC,
    "/v1/completions": PROMPTS,
    "/completion": PROMPTS,
    "/apply-template": CHATS,
    "/v1/messages/count_tokens": ANTHROPIC,
}
JUNK = [None, True, -1, 2**64, 0.5, float("inf"), "", "\0", [], [[]], [None], {}, {"type": {}}]


def spoiled(value, rng):
    """`value` with junk in one place, at any depth."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.15:
        return rng.choice(JUNK)
    copy = value.copy()
    key = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    copy[key] = spoiled(copy[key], rng)
    return copy


def generated(rng):
    route = rng.choices(list(ROUTES), [4, 4, 2, 2, 1, 1])[0]
    body = {"prompt": "Hi", "messages": HELLO, "max_tokens": 20, "n_predict": 20}
    body["stream"] = rng.random() < 0.3
    for fields, share in (SHARED, 0.12), (ROUTES[route], 0.45):
        body |= {k: rng.choice(values) for k, values in fields.items() if rng.random() < share}
    if rng.random() < 0.4:
        body = spoiled(body, rng)
    if isinstance(body, dict) and body.get("max_tokens") == 2**64:
        body["max_completion_tokens"] = 40
    return route, body


def test_generated_requests_cancels_and_disconnects_leave_no_server_error_and_no_slot(daemon):
    def act(seed):
        rng = random.Random(seed)
        route, body = generated(rng)
        if rng.random() < 0.25:
            if isinstance(body, dict):
                body |= {"max_tokens": 5000, "ignore_eos": True}
            with unread(daemon, route, body, share := rng.choice([0.5, 1, 1, 1])) as connection:
                if share == 1 and isinstance(body, dict) and body.get("stream") is True:
                    connection.recv(rng.choice([1, 2000]))
            return None
        response = daemon.http.post(route, content=json.dumps(body))
        assert response.status_code in (200, 400, 429), (route, body, response.text)
        assert "server_error" not in response.text, (route, body)
        return response.status_code

    with ThreadPoolExecutor(SLOTS + 1) as pool:
        statuses = list(pool.map(act, range(400)))
    wait_until_idle(daemon)
    assert min(statuses.count(200), 2 * statuses.count(400)) > 90
    assert daemon.metric("requests_total", outcome="cancelled") > 20
    assert "Traceback" not in daemon.log
    assert daemon.complete("a", max_tokens=1)["usage"]["completion_tokens"] == 1
