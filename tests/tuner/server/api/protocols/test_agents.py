"""What coding agents send to `/v1/responses` and `/v1/messages`, and what they read back."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from spectune.tuner.server.api.protocols.common.turns import turns
from support import chat
from support.daemon import Daemon
from support.scripted import ScriptedModel, call

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
OSLO, PATCH = '{"days": 2, "city": "Oslo"}', '{"input": "+é\\n-b"}'
SCRIPTS = {
    "text": ["Good ", "morning."],
    "thought": ["<think>", "Let me ", "look up.", "</think>", *call("weather", OSLO)],
    "custom": call("patch", PATCH),
    "namespace": call("goals__show", '{"which": "all"}'),
    "search": call("tool_search", '{"query": "goals"}'),
}
TEMPLATE = chat.THINKING.replace(
    "{{ message.content }}",
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
    "{{ message.content }}",
)


def schema(**properties):
    described = {name: {"type": kind} for name, kind in properties.items()}
    return {"type": "object", "properties": described}


FORECAST = schema(days="integer", city="string")
WEATHER = {"type": "function", "name": "weather", "parameters": FORECAST}
SHOW = {"type": "function", "name": "show", "parameters": schema(which="string")}
GOALS = {"type": "namespace", "name": "goals", "tools": [SHOW]}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": schema(query="string")}
CUSTOM = {"type": "custom", "name": "patch", "format": {"syntax": "lark", "definition": "s: /.+/"}}
TOOLS = [WEATHER, GOALS, SEARCH, CUSTOM, {"type": "web_search"}]
USER = {"role": "user", "content": "w1"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return ScriptedModel(tmp_path_factory.mktemp("agents") / "model.gguf", SCRIPTS, TEMPLATE)


@pytest.fixture(scope="module")
def daemon(model):
    daemon = Daemon(model.path.parent, "-m", model.path, "-t", 1, "--temp", 0)
    yield daemon
    daemon.kill()


@pytest.fixture(params=["whole", "streamed"])
def respond(request, daemon, model):
    client = openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="unused", max_retries=0)

    def ask(script, **fields):
        body = {"model": "any", "input": "w1", "extra_body": model.bias(script)} | fields
        if request.param == "whole":
            return client.responses.create(**body)
        with client.responses.stream(**body) as stream:
            return stream.get_final_response()

    return ask


def events(daemon, route, **body):
    lines = daemon.http.post(route, json={"stream": True, **body}).text.splitlines()
    return [json.loads(each[6:]) for each in lines if each.startswith("data: ")]


def count(daemon, route, **body):
    name = "count_tokens" if route == MESSAGES else "input_tokens"
    return daemon.post(f"{route}/{name}", **body)["input_tokens"]


def test_text_comes_as_one_message(respond):
    response = respond("text")
    assert (response.output_text, response.status) == ("Good morning.", "completed")
    assert (len(response.output), response.usage.output_tokens) == (1, 3)


def test_a_limit_leaves_a_response_incomplete(respond):
    response = respond("text", max_output_tokens=1)
    assert (response.output_text.strip(), response.output[0].status) == ("Good", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"


def test_a_thought_and_a_call_are_items_that_can_be_sent_back(respond, daemon):
    response = respond("thought", tools=TOOLS)
    thought, called = response.output
    assert thought.content[0].text == "Let me look up."
    assert (called.name, json.loads(called.arguments)) == ("weather", json.loads(OSLO))
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens
    result = {"type": "function_call_output", "call_id": called.call_id, "output": "w7"}
    said = [each.model_dump(exclude={"parsed_arguments"}) for each in response.output]
    past = {"id": called.call_id, "function": {"name": "weather", "arguments": OSLO}}
    same = [
        USER,
        {"role": "assistant", "reasoning_content": "Let me look up.", "tool_calls": [past]},
        {"role": "tool", "tool_call_id": called.call_id, "content": "w7"},
    ]
    answer = respond("text", input=[USER, *said, result])
    assert answer.usage.input_tokens == count(daemon, "/v1/chat/completions", messages=same)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("custom", {"type": "custom_tool_call", "name": "patch", "input": "+é\n-b"}),
        ("namespace", {"type": "function_call", "name": "show", "namespace": "goals"}),
        ("search", {"type": "tool_search_call", "arguments": {"query": "goals"}}),
    ],
)
def test_each_kind_of_tool_is_called_in_its_own_shape(respond, script, expected):
    (item,) = respond(script, tools=TOOLS).output
    assert item.model_dump().items() >= expected.items()
    assert respond("text", input=[USER, item.model_dump(), USER], tools=TOOLS).output_text


def streamed_text_of(item):
    match item["type"]:
        case "message" | "reasoning":
            return item["content"][0]["text"]
        case "function_call":
            return item["arguments"]
        case "custom_tool_call":
            return item["input"]
        case "tool_search_call":  # The API has no delta event for it.
            return ""


@pytest.mark.parametrize("script", SCRIPTS)
def test_events_are_valid_and_in_order_and_add_up_to_the_response(daemon, model, script):
    sent = events(daemon, RESPONSES, input="w1", tools=TOOLS, **model.bias(script))
    for each in sent:
        TypeAdapter(ResponseStreamEvent).validate_python(each)
    assert [each["sequence_number"] for each in sent] == list(range(len(sent)))
    assert (sent[0]["type"], sent[-1]["type"]) == ("response.created", "response.completed")
    done = {e["output_index"]: e["item"] for e in sent if e["type"].endswith("output_item.done")}
    assert dict(enumerate(sent[-1]["response"]["output"])) == done
    for index, item in done.items():
        deltas = [e["delta"] for e in sent if "delta" in e and e["output_index"] == index]
        assert "".join(deltas) == streamed_text_of(item)
    Response.model_validate(daemon.post(RESPONSES, input="w1", tools=TOOLS, **model.bias(script)))


def test_a_format_constrains_the_text(respond):
    wanted = {"type": "json_schema", "name": "it", "schema": {"const": {"a": 1}}}
    assert json.loads(respond("text", text={"format": wanted}).output_text) == {"a": 1}


def test_built_in_tools_and_their_calls_are_dropped(daemon):
    searched = {"type": "web_search_call", "action": {}, "output": {"a": 1}}
    with_them = count(daemon, RESPONSES, input=[searched, USER], tools=[{"type": "web_search"}])
    assert with_them == count(daemon, RESPONSES, input="w1")
    blocks = [{"type": "web_search_tool_result", "content": {}}, {"type": "text", "text": "w1"}]
    tools = [{"type": "web_search_20250305", "name": "web_search"}]
    assert count(daemon, MESSAGES, messages=[USER | {"content": blocks}], tools=tools) == with_them


def test_system_messages_become_one_and_a_later_one_is_the_users(daemon):
    developer, system = ({"role": role, "content": "w2"} for role in ("developer", "system"))
    joined = [system | {"content": "w3\n\nw2"}, USER | {"content": "w2\n\nw1"}]
    expected = count(daemon, "/v1/chat/completions", messages=joined)
    items = [developer, USER, developer]
    assert count(daemon, RESPONSES, instructions="w3", input=items) == expected
    assert count(daemon, MESSAGES, system="w3", messages=[system, USER, system]) == expected


def test_a_later_system_message_leads_its_own_turn_and_no_earlier_one():
    roles = ["system", "user", "system", "assistant", "user", "system", "assistant", "tool"]
    messages = [{"role": role, "content": str(n)} for n, role in enumerate([*roles, "system"])]
    assert [(each["role"], each["content"].split()) for each in turns(messages)] == [
        ("system", ["0"]),
        ("user", ["2", "1"]),
        ("assistant", ["3"]),
        ("user", ["5", "4"]),
        ("assistant", ["6"]),
        ("tool", ["7"]),
        ("user", ["8"]),
    ]


def test_a_deferred_tool_is_shown_once_a_search_has_found_it(daemon):
    def size(*tools, found=()):
        output = {"type": "tool_search_output", "call_id": "1", "tools": list(found)}
        return count(daemon, RESPONSES, input=[USER, output], tools=list(tools))

    deferred = WEATHER | {"defer_loading": True}
    assert size(SEARCH, deferred) == size(SEARCH) < size(SEARCH, WEATHER)
    assert size(SEARCH, deferred, found=[deferred]) == size(SEARCH, WEATHER, found=[WEATHER])
    assert size(deferred) == size(WEATHER)


def test_a_deferred_tool_is_shown_once_a_result_refers_to_it(daemon):
    def size(part, **weather):
        result = {"type": "tool_result", "tool_use_id": "1", "content": [part]}
        tools = [{"name": "a"}, {"name": "weather", "input_schema": chat.WEATHER, **weather}]
        return count(daemon, MESSAGES, messages=[USER | {"content": [result]}], tools=tools)

    reference, image = {"type": "tool_reference", "tool_name": "weather"}, {"type": "image"}
    assert size(image, defer_loading=True) < size(image)
    assert size(reference, defer_loading=True) == size(reference)


def test_a_thinking_budget_ends_a_thought(daemon, model):
    def thought(**thinking):
        body = {"messages": [USER], "max_tokens": 6, "thinking": thinking}
        return daemon.post(MESSAGES, **body, **model.bias("thought"))["content"][0]["thinking"]

    assert thought(type="adaptive") == "Let me look up."
    assert thought(type="enabled", budget_tokens=1).strip() == "Let me"


def test_adaptive_thinking_leaves_reasoning_off(model, tmp_path):
    daemon = Daemon(tmp_path, "-m", model.path, "-t", 1, "--reasoning", "off")
    try:
        adaptive, disabled, enabled = (
            count(daemon, MESSAGES, messages=[USER], thinking={"type": kind})
            for kind in ("adaptive", "disabled", "enabled")
        )
    finally:
        daemon.kill()
    assert adaptive == disabled > enabled  # The template writes an empty thought.


@pytest.mark.parametrize("join", ["", " ", "\n"])
def test_a_billing_header_is_dropped_wherever_it_ends(daemon, join):
    system = f"x-anthropic-billing-header: cc_version=2.1.a; cch=0a1b2;{join}w2; w3"
    plain = count(daemon, MESSAGES, system="w2; w3", messages=[USER])
    assert count(daemon, MESSAGES, system=system, messages=[USER]) == plain


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id is not supported"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "'1' is not known"),
        ({"input": [USER | {"content": [{"type": "input_image"}]}]}, "an image's base64"),
        ({"input": [{"role": "user"}]}, "needs a role and content"),
        ({"input": [{"type": "reasoning"}]}, "no message"),
        ({"tools": [{"type": "function"}]}, "needs a name"),
        ({"tools": [GOALS, SHOW | {"name": "goals__show"}]}, "Two tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "web_search"}}, "not in tools"),
        ({"n": 2}, "n is not supported"),
    ],
)
def test_a_bad_request_is_told_why(daemon, fields, words):
    response = daemon.http.post(RESPONSES, json={"input": "w1"} | fields)
    assert (response.status_code, words in response.text) == (400, True), response.text


@pytest.mark.parametrize("words", [2100, 40000])
def test_codex_is_told_of_an_overflow_in_a_stream_that_fails(daemon, words):
    body = {"input": "w1 w2 " * words}
    created, failed = events(daemon, "/v1/responses", **body)
    assert (created["type"], failed["type"]) == ("response.created", "response.failed")
    assert failed["response"]["error"]["code"] == "context_length_exceeded"
    whole = daemon.http.post("/v1/responses", json=body)
    assert whole.status_code == 400
    assert "exceeds the available context size" in whole.text
