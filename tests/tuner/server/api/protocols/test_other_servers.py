"""What clients send because another server takes it. On a real daemon."""

import base64
import codecs
import json
import random
import socket
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import pytest

from spectune.tuner.chat.images import PLACEHOLDER
from support import chat
from support.daemon import Daemon, eventually, free_port, spectune
from support.faults import FAULTY

CHAT = "/v1/chat/completions"
USER = {"role": "user", "content": "w1"}
ASSISTANT = {"role": "assistant", "content": "w2"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return chat.write_model(tmp_path_factory.mktemp("others") / "model.gguf", chat.THINKING)


@pytest.fixture(scope="module")
def daemon(model):
    daemon = Daemon(model.parent, "-m", model, "-t", 1, "-n", 16)
    yield daemon
    daemon.kill()


def text_of(daemon, **body):
    return daemon.complete("w1 w2", **{"ignore_eos": True} | body)["choices"][0]["text"]


def prompt_of(daemon, messages, **body):
    return daemon.post("/apply-template", messages=messages, **body)["prompt"]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"repetition_penalty": 0.2}, {"repeat_penalty": 0.2, "repeat_last_n": -1}),
        ({"max_new_tokens": 3}, {"max_tokens": 3}),
        ({"max_new_tokens": 3, "n_predict": 5}, {"max_tokens": 5}),
        ({"guided_grammar": 'root ::= "yes"'}, {"grammar": 'root ::= "yes"'}),
        ({"guided_json": {"const": 7}}, {"json_schema": {"const": 7}}),
        ({"stop_sequences": ["w"]}, {"stop": ["w"]}),
    ],
)
def test_another_servers_field_does_what_ours_does(daemon, theirs, ours):
    assert text_of(daemon, **theirs) == text_of(daemon, **ours) != text_of(daemon)


@pytest.mark.parametrize(
    ("field", "value", "ours"),
    [
        ("stop_token_ids", [5], "stop"),
        ("grammar_lazy", True, "tools"),
        ("guided_choice", ["a"], "grammar"),
        ("min_tokens", 5, "ignore_eos"),
        ("format", "json", "response_format"),
    ],
)
def test_one_that_has_no_twin_is_refused_with_the_name_of_ours(daemon, field, value, ours):
    refused = daemon.http.post(CHAT, json={"messages": [USER], field: value})
    assert refused.status_code == 400
    assert f"{field} is not supported: use {ours}" in refused.json()["error"]["message"]


def test_those_that_ask_for_nothing_and_unknown_ones_change_nothing(daemon):
    neutral = {"stop_token_ids": [], "grammar_lazy": False, "tfs_z": 1, "top_a": 0, "ours": 1}
    assert text_of(daemon, **neutral, response_format={}) == text_of(daemon)


@pytest.mark.parametrize(
    "switch",
    [
        {"think": False},
        {"enable_thinking": False},
        {"thinking": {"type": "disabled"}},
        {"reasoning": {"effort": "none"}},
    ],
)
def test_another_apis_switch_turns_thinking_off(daemon, switch):
    assert prompt_of(daemon, [USER], **switch).endswith("<think></think>")


def test_the_largest_seed_is_a_random_one(daemon):
    drawn = {text_of(daemon, temperature=100, top_k=0, seed=2**32 - 1) for _ in range(3)}
    assert len(drawn) == 3


def test_a_bias_for_an_id_outside_the_vocabulary_is_skipped(daemon):
    bias = {"300": 100}
    assert text_of(daemon, logit_bias=bias | {"50256": 5, "-1": 5}) == text_of(
        daemon, logit_bias=bias
    )


def test_half_of_a_character_becomes_a_replacement_character(daemon):
    chance, halves = random.Random(0), ["\ud83d", "\ude00", "\\", "\\ud83d", "a", '"']
    for _ in range(40):
        text = "".join(chance.choices(halves, k=6))
        body = json.dumps({"messages": [{"role": "tool", "content": text}]}).encode()
        answer = daemon.http.post("/apply-template", content=codecs.BOM_UTF8 + body)
        mended = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        assert mended in answer.json()["prompt"]


def test_so_may_a_past_calls_arguments_hold_one(daemon):
    function = {"name": "say", "arguments": json.dumps({"text": "cut \ud83d"})}
    calling = {"role": "assistant", "tool_calls": [{"id": "a", "function": function}]}
    assert "cut " in prompt_of(daemon, [USER, calling, {"role": "tool", "content": "w3"}])


def test_two_messages_from_the_assistant_at_the_end_are_continued_as_one(daemon):
    messages = [USER, ASSISTANT, ASSISTANT | {"content": "w3"}]
    assert prompt_of(daemon, messages).endswith("w2\n\nw3")
    assert daemon.chat(messages)["choices"][0]["message"]["content"].startswith("w2\n\nw3")


COUNTERS = {
    "chat": ("/v1/chat/completions/input_tokens", "messages"),
    "anthropic": ("/v1/messages/count_tokens", "messages"),
    "responses": ("/v1/responses/input_tokens", "input"),
}


def counted(daemon, api, messages):
    """The length of the prompt, or the status if there is none."""
    route, key = COUNTERS[api]
    answer = daemon.http.post(route, json={key: messages})
    return answer.json().get("input_tokens", answer.status_code)


def saying(*parts):
    return {"role": "user", "content": list(parts)}


def text_part(text):
    return {"type": "text", "text": text}


@pytest.mark.parametrize(
    ("api", "part"),
    [
        ("chat", {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}),
        ("anthropic", {"type": "image", "source": {"type": "base64", "data": "AA=="}}),
        ("anthropic", {"type": "document", "source": {"type": "url", "url": "a.pdf"}}),
        ("responses", {"type": "input_image", "image_url": "data:image/png;base64,AA=="}),
    ],
)
def test_only_the_newest_message_is_refused_for_an_image(daemon, api, part):
    assert counted(daemon, api, [USER, ASSISTANT, saying(part)]) == 400
    for later in [ASSISTANT, USER], [USER]:
        with_note = counted(daemon, api, [saying(text_part(PLACEHOLDER)), *later])
        assert counted(daemon, api, [saying(part), *later]) == with_note < 400


ENCODED = base64.b64encode(b"w7 w8").decode()
TEXT_IN_OTHER_SHAPES = [
    {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "w7 w8"}},
    {"type": "document", "source": {"type": "content", "content": [text_part("w7 w8")]}},
    {"type": "document", "source": {"type": "base64", "media_type": "text/plain", "data": ENCODED}},
    {"type": "search_result", "content": [text_part("w7 w8")]},
    {"type": "file", "file": {"file_data": f"data:text/plain;base64,{ENCODED}"}},
]


def as_result(part, **more):
    return [saying({"type": "tool_result", "tool_use_id": "a", "content": [part], **more})]


@pytest.mark.parametrize("part", TEXT_IN_OTHER_SHAPES)
def test_text_reaches_the_model_in_any_shape(daemon, part):
    plain = text_part("w7 w8")
    for api in COUNTERS:
        assert counted(daemon, api, [saying(part)]) == counted(daemon, api, [saying(plain)]) < 400
    in_result = counted(daemon, "anthropic", as_result(part))
    assert in_result == counted(daemon, "anthropic", as_result(plain))


def test_a_result_that_is_an_error_says_so(daemon):
    failed = counted(daemon, "anthropic", as_result(text_part("w7"), is_error=True))
    assert failed == counted(daemon, "anthropic", as_result(text_part("Error: w7")))


@pytest.mark.parametrize("seed", range(8))
def test_log_probabilities_spell_the_text_that_a_stop_string_leaves(daemon, seed):
    words = {"logit_bias": {str(token): 100 for token in range(270, 290)}, "temperature": 100}
    asked = words | {"prompt": "w1", "seed": seed, "logprobs": 1}
    whole = daemon.post("/v1/completions", **asked)["choices"][0]["text"]
    chance = random.Random(seed)
    start = chance.randrange(4, len(whole) - 6)
    asked["stop"] = whole[start : start + chance.randint(1, 6)]
    streamed = [each["choices"][0] for each in daemon.stream("/v1/completions", **asked)]
    for choices in daemon.post("/v1/completions", **asked)["choices"], streamed:
        tokens = [token for each in choices for token in (each["logprobs"] or {}).get("tokens", [])]
        text = "".join(each["text"] for each in choices)
        assert "".join(tokens) == text == whole.partition(asked["stop"])[0]


def test_it_listens_on_a_unix_socket_also_after_a_kill(serve, model):
    with TemporaryDirectory() as folder:  # A socket's path must be short.
        path = Path(folder, "llm.sock")
        with socket.socket(socket.AF_UNIX) as abandoned:
            abandoned.bind(str(path))
        daemon = serve("-m", model, "-t", 1, "--host", f"{path},127.0.0.1")
        with httpx.Client(transport=httpx.HTTPTransport(uds=str(path))) as http:
            answer = http.post("http://localhost/completion", json={"prompt": "w1", "n_predict": 2})
        assert answer.json()["tokens_predicted"] == 2
        for place in ["--url", path], ["--url", f"unix://{path}"], ["--host", path]:
            assert json.loads(spectune("status", "--json", *place).stdout)["load"]["slots"] == 4
        taken = spectune("serve", "-m", model, "--host", path)
        assert (taken.returncode, "Address already in use" in taken.stderr) == (1, True)
        assert daemon.stop() == 0
        assert not path.exists()


def test_the_address_that_kubernetes_puts_in_our_variable_is_passed_over():
    port = free_port()
    variables = {"SPECTUNE_PORT": "tcp://10.0.0.7:9931", "LLAMA_ARG_PORT": port}
    assert f"127.0.0.1:{port}" in spectune("status", env=variables).stderr


@pytest.mark.parametrize(("flag", "field"), [(0.05, None), (-1, 0.05), (0.05, -1), (-1, None)])
def test_a_silent_stream_is_pinged_unless_that_is_turned_off(serve, model, tmp_path, flag, field):
    daemon = serve("-m", model, "-t", 1, "--sse-ping-interval", flag, command=FAULTY)
    (tmp_path / "stuck-step").touch()
    body = {"prompt": "w1", "n_predict": 2, "stream": True, "sse_ping_interval": field}
    with daemon.http.stream("POST", "/completion", json=body) as answer:
        eventually(lambda: daemon.metric("step_running_seconds") > 0.5)
        (tmp_path / "stuck-step").unlink()
        assert (b": ping" in answer.read()) == ((field or flag) > 0)


def test_the_page_can_be_turned_off(serve, model):
    daemon = serve("-m", model, "-t", 1, "--no-webui")
    assert [daemon.http.get(each).status_code for each in ("/", "/status")] == [404, 200]
