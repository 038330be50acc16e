"""The same requests, good and bad, to spectune and to llama-server.

Each difference in status or in the shape of the JSON must be listed here and in docs/clients.md.
"""

import json
import os
import subprocess

import httpx
import pytest

from support import chat, peer, tiny
from support.daemon import ROOT, Daemon, environment, eventually, free_port

CHAT, TEXT, NATIVE = "/v1/chat/completions", "/v1/completions", "/completion"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
USER = {"role": "user", "content": "What is the weather in Oslo?"}
BEGUN = {"role": "assistant", "content": "It is"}
FUNCTION = {"name": "weather", "arguments": '{"city": "Oslo"}'}
CALL = {"id": "1", "type": "function", "function": FUNCTION}
RESULT = {"role": "tool", "tool_call_id": "1", "content": "Sunny."}
ASK = {"messages": [USER], "max_tokens": 3, "temperature": 0}
GO_ON = {"prompt": "1, 2, 3,", "max_tokens": 4, "temperature": 0}
STREAM = {"stream": True}
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
USE = {"type": "tool_use", "id": "1", "name": "weather", "input": {"city": "Oslo"}}
# llama-server lets a model talk until it makes a required call, so this one is shown some first.
TOOLS = {
    "messages": [USER, *[{"role": "assistant", "content": "", "tool_calls": [CALL]}, USER] * 3],
    "max_tokens": 60,
    "tools": [chat.tool("weather", CITY)],
    "tool_choice": "required",
    "parallel_tool_calls": False,
}
USES = {
    "messages": [USER, *[{"role": "assistant", "content": [USE]}, USER] * 3],
    "max_tokens": 60,
    "tools": [{"name": "weather", "input_schema": CITY}],
    "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
    "extra_params": {"parallel_tool_calls": False},
}
RESPOND = {"input": "Say hello.", "max_output_tokens": 40, "temperature": 0}
CALLS = {
    "input": [USER, *[{"type": "function_call", "call_id": "1", **FUNCTION}, USER] * 3],
    "max_output_tokens": 60,
    "tools": [{"type": "function", "name": "weather", "parameters": CITY}, {"type": "web_search"}],
    "tool_choice": "required",
    "parallel_tool_calls": False,
}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}

REQUESTS = {
    "health": ("/health", None),
    "v1 health": ("/v1/health", None),
    "models": ("/v1/models", None),
    "models alias": ("/models", None),
    "props": ("/props", None),
    "chat": (CHAT, ASK),
    "chat alias": ("/chat/completions", ASK | {"model": "other", "unknown": 1, "stop": None}),
    "chat stream": (CHAT, ASK | STREAM),
    "chat usage": (CHAT, ASK | STREAM | {"stream_options": {"include_usage": True}}),
    "chat timed": (CHAT, ASK | STREAM | {"timings_per_token": True}),
    "chat logprobs": (CHAT, ASK | {"logprobs": True, "top_logprobs": 2}),
    "chat stream logprobs": (CHAT, ASK | STREAM | {"logprobs": True}),
    "chat continued": (CHAT, ASK | {"messages": [USER, BEGUN]}),
    "chat schema": (CHAT, ASK | {"response_format": {"type": "json_object", "schema": CITY}}),
    "chat grammar": (CHAT, ASK | {"grammar": 'root ::= "yes"', "max_tokens": 9}),
    "chat call": (CHAT, ASK | TOOLS),
    "chat stream call": (CHAT, ASK | TOOLS | STREAM),
    "chat result": (
        CHAT,
        ASK | {"messages": [USER, BEGUN | {"content": None, "tool_calls": [CALL]}, RESULT]},
    ),
    "chat count": (f"{CHAT}/input_tokens", ASK),
    "text": (TEXT, GO_ON),
    "text stream": (TEXT, GO_ON | STREAM),
    "text tokens": (TEXT, GO_ON | {"prompt": [30, "a", 31]}),
    "text logprobs": (TEXT, GO_ON | {"logprobs": 2}),
    "native": (NATIVE, GO_ON | {"return_tokens": True, "n_probs": 2}),
    "native alias": ("/completions", GO_ON | {"stop": ["4"]}),
    "native stream": (NATIVE, GO_ON | STREAM),
    "messages": (MESSAGES, ASK | {"system": "Be brief."}),
    "messages stream": (MESSAGES, ASK | STREAM),
    "messages call": (MESSAGES, ASK | USES),
    "messages stream call": (MESSAGES, ASK | USES | STREAM),
    "messages count": (f"{MESSAGES}/count_tokens", ASK),
    "tokenize": ("/tokenize", {"content": "a 🦊<|im_end|>"}),
    "tokenize pieces": ("/tokenize", {"content": "a 🦊", "with_pieces": True}),
    "tokenize plainly": ("/tokenize", {"content": "<|im_end|>", "parse_special": False}),
    "tokenize nothing": ("/tokenize", {}),
    "detokenize": ("/detokenize", {"tokens": [1, 300, 2]}),
    "template": ("/apply-template", {"messages": [USER | {"role": "developer"}, USER]}),
    "template continued": ("/apply-template", {"messages": [USER, BEGUN]}),
    "template parts": (
        "/apply-template",
        {"messages": [USER | {"content": [{"type": "text", "text": each} for each in "ab"]}]},
    ),
    "not JSON": (CHAT, "{"),
    "no messages": (CHAT, {}),
    "no content": (CHAT, {"messages": [{"role": "user"}]}),
    "number as content": (CHAT, {"messages": [USER | {"content": 1}]}),
    "two assistants": (CHAT, ASK | {"messages": [USER, BEGUN, BEGUN]}),
    "image": (CHAT, ASK | {"messages": [USER | {"content": [IMAGE]}]}),
    "bad grammar": (CHAT, ASK | {"grammar": "root ::= ("}),
    "bad schema": (CHAT, ASK | {"json_schema": {"type": "nonsense"}}),
    "bad format": (CHAT, ASK | {"response_format": {"type": "yaml"}}),
    "bad tool choice": (CHAT, ASK | TOOLS | {"tool_choice": "some"}),
    "grammar and tools": (CHAT, ASK | TOOLS | {"grammar": 'root ::= "a"'}),
    "top_logprobs alone": (CHAT, ASK | {"top_logprobs": 2}),
    "bad temperature": (CHAT, ASK | {"temperature": "hot"}),
    "top_p out of range": (CHAT, ASK | {"top_p": 7}),
    "overflow": (CHAT, ASK | {"messages": [USER | {"content": "a b " * 600}]}),
    "overflow stream": (TEXT, GO_ON | STREAM | {"prompt": "a b " * 600}),
    "empty prompt": (NATIVE, GO_ON | {"prompt": ""}),
    "n_predict of -2": (NATIVE, {"prompt": "1, 2, 3,", "n_predict": -2, "stop": [" ", ","]}),
    "no prompt": (NATIVE, {}),
    "bad token": (NATIVE, GO_ON | {"prompt": [10**6]}),
    "two prompts": (TEXT, GO_ON | {"prompt": ["a", "b"]}),
    "two choices": (CHAT, ASK | {"n": 2}),
    "missing messages": (MESSAGES, {"max_tokens": 1}),
    "embeddings": ("/v1/embeddings", {"input": "a"}),
    "infill": ("/infill", {"input_prefix": "a", "input_suffix": "b"}),
    "two native prompts": (NATIVE, GO_ON | {"prompt": ["a", [30, 31]]}),
    "two streamed choices": (CHAT, ASK | STREAM | {"n": 2}),
    "some fields": (NATIVE, GO_ON | {"response_fields": ["content", "timings/prompt_n"]}),
    "progress": (CHAT, ASK | STREAM | {"return_progress": True}),
    "responses": (RESPONSES, RESPOND),
    "responses stream": (RESPONSES, RESPOND | STREAM),
    "responses call": (RESPONSES, RESPOND | CALLS),
    "responses stream call": (RESPONSES, RESPOND | CALLS | STREAM),
    "responses count": (f"{RESPONSES}/input_tokens", RESPOND | {"instructions": "Be brief."}),
    "responses call count": (f"{RESPONSES}/input_tokens", RESPOND | CALLS),
    "stored response": (RESPONSES, RESPOND | {"previous_response_id": "resp_1"}),
    "no input": (RESPONSES, {}),
    "no such route": ("/v1/nothing", {}),
}

OTHER_STATUS = {
    "image": (500, 400),
    "missing messages": (500, 400),
    "top_p out of range": (200, 400),
    "n_predict of -2": (400, 200),
    "two assistants": (400, 200),
}
"""llama-server's status, and ours."""
NOT_SENT = {"cors_proxy_enabled", "model_ftype", "ui", "ui_settings"}
"""Fields of llama-server's that we leave out."""
PARTLY_SENT = {"generation_settings", "params", "meta", "models"}
"""Objects that hold only the fields which mean something here."""


@pytest.fixture(scope="module")
def servers(tmp_path_factory, small_model):
    program = os.environ.get("LLAMA_SERVER") or pytest.skip("LLAMA_SERVER is not set")
    folder, port = tmp_path_factory.mktemp("parity"), free_port()
    (folder / "tools.jinja").write_text(chat.HERMES)
    flags = ["-m", small_model, "-c", 1024, "-np", 2, "--kv-unified", "--metrics", "-t", 1]
    flags += ["--chat-template-file", folder / "tools.jinja"]
    command = [program, *map(str, flags), "--port", str(port)]
    with (
        (folder / "peer.log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=environment()) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as theirs,
    ):

        def is_ready():
            assert process.poll() is None, (folder / "peer.log").read_text()
            try:
                return theirs.get("/health").is_success
            except httpx.TransportError:
                return False

        try:
            eventually(is_ready)
            daemon = Daemon(folder, *flags)
            yield theirs, daemon.http
            daemon.kill()
        finally:
            process.kill()


def send(http, route, body):
    if body is None:
        return http.get(route)
    content = body if isinstance(body, str) else json.dumps(body)
    return http.post(route, content=content, headers={"Content-Type": "application/json"})


def documents(response):
    if not response.headers["content-type"].startswith("text/event-stream"):
        return [response.json()]
    lines = [line.partition(": ") for line in response.text.split("\n")]
    return [
        json.loads(value) if value.startswith("{") else {f"{field} {value}": True}
        for field, _, value in lines
        if field
    ]


def shape(value, path=()):
    """Each field's path and type. For a field that names a kind of thing, its value too."""
    if isinstance(value, list):
        return set().union(*(shape(each, path) for each in value))
    if isinstance(value, dict):
        return set().union(*(shape(each, (*path, key)) for key, each in value.items()))
    if path[-1] in ("object", "type", "role", "finish_reason", "stop_reason", "stop_type"):
        return {(path, value)} if value else set()
    return set() if value is None else {(path, type(value).__name__.replace("int", "float"))}


@pytest.mark.parametrize("name", REQUESTS)
def test_an_answer_has_llama_servers_status_and_its_fields(servers, name):
    route, body = REQUESTS[name]
    theirs, ours = (send(http, route, body) for http in servers)
    statuses = (theirs.status_code, ours.status_code)
    assert statuses == OTHER_STATUS.get(name, (theirs.status_code,) * 2), theirs.text + ours.text
    if name in OTHER_STATUS or name == "empty prompt":  # Only we generate from that.
        return
    if route in ("/tokenize", "/detokenize", "/apply-template") or name.endswith("count"):
        assert ours.json().items() >= theirs.json().items()
    missing = {
        (path, kind)
        for path, kind in shape(documents(theirs)) - shape(documents(ours))
        if not NOT_SENT.intersection(path) and not PARTLY_SENT.intersection(path[:-1])
    }
    assert not missing, sorted(missing)


@pytest.mark.parametrize("fields", [{}, STREAM, STREAM | {"echo": True}])
def test_a_continued_message_is_in_an_answer_when_it_is_in_llama_servers(servers, fields):
    theirs, ours = (send(http, CHAT, REQUESTS["chat continued"][1] | fields) for http in servers)
    assert (BEGUN["content"] in ours.text) == (BEGUN["content"] in theirs.text)


def test_a_busy_slot_has_llama_servers_fields(servers):
    def busy_slot(http):
        body = GO_ON | STREAM | {"max_tokens": 500, "ignore_eos": True}
        with http.stream("POST", NATIVE, json=body) as response:
            lines = response.iter_lines()
            next(lines)
            return next(each for each in http.get("/slots").json() if each["is_processing"])

    theirs, ours = (shape(busy_slot(http)) for http in servers)
    assert {path[-1] for path, _ in theirs - ours if path[0] != "params"} == {"has_new_line"}


def test_every_series_of_llama_servers_is_there_with_its_type(servers):
    theirs, ours = (http.get("/metrics").text.splitlines() for http in servers)
    types = {line for line in theirs if line.startswith("# TYPE llamacpp:")}
    assert types
    assert types <= set(ours)


@pytest.mark.parametrize("more", [[], ["<|repo_name|>", "<|file_sep|>"]])
def test_an_infill_prompt_is_llama_servers(llama_server, serve, tmp_path, more):
    words = [*tiny.WORDS, *tiny.FIM, *more]
    model = tiny.write_llama(tmp_path / "coder.gguf", words=words)
    flags = ["-m", model, "-c", 1024, "-b", 64, "-np", 1, "-t", 1]
    extra = [{"filename": "a.py", "text": "import b"}, {"text": "</s>"}]
    bodies = [
        {"input_prefix": "def f(", "input_suffix": ")"},
        {"input_prefix": "abc " * 99, "input_suffix": "de " * 99, "prompt": "x"},
        {"input_prefix": [270, "a"], "input_suffix": "", "input_extra": extra},
    ]
    daemon = serve(*flags)
    with peer.running(llama_server, tmp_path / "peer.log", *flags) as http:
        for body in (each | {"n_predict": 0} for each in bodies):
            theirs, ours = http.post("/infill", json=body).json(), daemon.post("/infill", **body)
            for field in "prompt", "tokens_evaluated":
                assert ours[field] == theirs[field]


def test_the_manual_gives_every_difference():
    manual = (ROOT / "docs/clients.md").read_text().partition("## Differences from llama-server")[2]
    assert [each for each in NOT_SENT | PARTLY_SENT if f"`{each}`" not in manual] == []
    assert [each for each in OTHER_STATUS if each.lower() not in manual.lower()] == []
