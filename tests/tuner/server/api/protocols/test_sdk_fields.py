"""What the official SDKs can send is taken, and what changes the answer works or is refused."""

import anthropic
import openai
import pytest

from support import chat, tiny
from support.daemon import Daemon
from support.scripted import ScriptedModel, call

SCRIPTS = {
    "text": ["Good ", "morning."],
    "custom": call("patch", '{"input": "+é\\n-b"}'),
    "weather": call("weather", '{"city": "Oslo", "days": 2}'),
}
PATCH = {"type": "custom", "custom": {"name": "patch", "format": {"type": "text"}}}
WEATHER = chat.tool("weather", chat.WEATHER)
USER = {"role": "user", "content": "w1"}
CONTEXT = 1024


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("sdk") / "model.gguf"
    return ScriptedModel(path, SCRIPTS, chat.HERMES, words=tiny.FIM)


@pytest.fixture(scope="module")
def daemon(model):
    daemon = Daemon(model.path.parent, "-m", model.path, "-t", 1, "--temp", 0, "-c", CONTEXT)
    yield daemon
    daemon.kill()


@pytest.fixture(scope="module")
def client(daemon):
    return openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="unused", max_retries=0)


def prompt_of(daemon, *messages, **fields):
    return daemon.post("/apply-template", messages=messages or [USER], **fields)["prompt"]


def input_tokens(daemon, items):
    return daemon.post("/v1/responses/input_tokens", input=items)["input_tokens"]


def test_a_custom_tool_makes_a_round_trip_in_a_chat(daemon, client, model):
    body = {"messages": [USER], "tools": [WEATHER, PATCH], "tool_choice": PATCH}
    message = (
        client.chat.completions.create(model="", **body, extra_body=model.bias("custom"))
        .choices[0]
        .message
    )
    (made,) = message.tool_calls
    assert (made.type, made.custom.name, made.custom.input) == ("custom", "patch", "+é\n-b")
    chunks = daemon.stream("/v1/chat/completions", **body, **model.bias("custom"))
    calls = [
        each for chunk in chunks for each in chunk["choices"][0]["delta"].get("tool_calls", [])
    ]
    assert [streamed["custom"] for streamed in calls] == [made.custom.model_dump()]
    result = {"role": "tool", "tool_call_id": made.id, "content": "done"}
    assert '{"input": "+é\\n-b"}' in prompt_of(daemon, USER, message.model_dump(), result)


def test_allowed_tools_leaves_the_others_out(daemon, client, model):
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "weather"}}]}
    fields = {
        "tools": [WEATHER, PATCH],
        "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed},
    }
    assert prompt_of(daemon, **fields) == prompt_of(daemon, tools=[WEATHER])
    answer = client.chat.completions.create(
        model="", messages=[USER], extra_body=model.bias("weather"), **fields
    )
    assert answer.choices[0].message.tool_calls[0].function.name == "weather"
    unbiased = client.chat.completions.create(model="", messages=[USER], max_tokens=5, **fields)
    assert "Good" not in (unbiased.choices[0].message.content or "")


@pytest.mark.parametrize(
    "refused", [{"content": [{"type": "refusal", "refusal": "No."}]}, {"refusal": "No."}]
)
def test_an_earlier_refusal_is_what_the_assistant_said(daemon, refused):
    said = prompt_of(daemon, USER, {"role": "assistant", "content": "No."}, USER)
    assert prompt_of(daemon, USER, {"role": "assistant", **refused}, USER) == said


def test_an_item_that_only_records_is_dropped_and_one_that_asks_is_refused(daemon, client):
    for kind in "mcp_approval_request", "program", "reasoning_deadline", "of_next_year":
        assert input_tokens(daemon, [{"type": kind, "output": 1}, USER]) == input_tokens(
            daemon, [USER]
        )
    assert input_tokens(daemon, [{"type": "compaction"}, USER]) > input_tokens(daemon, [USER])
    for item in {"type": "configuration_update"}, {"type": "mesage", **USER}:
        with pytest.raises(openai.BadRequestError, match="not supported"):
            client.responses.create(input=[USER, item])


def test_a_response_has_log_probabilities_whole_and_streamed(client):
    fields = {"model": "", "input": "w1", "top_logprobs": 2}
    whole = client.responses.create(**fields).output[0].content[0].logprobs
    assert [(entry.token, len(entry.top_logprobs)) for entry in whole[:2]] == [
        ("Good ", 2),
        ("morning.", 2),
    ]
    events = list(client.responses.create(**fields, stream=True))
    deltas = [event for event in events if event.type == "response.output_text.delta"]
    assert [entry.token for event in deltas for entry in event.logprobs][:2] == [
        "Good ",
        "morning.",
    ]
    assert events[-1].response.output[0].content[0].logprobs == whole


@pytest.mark.parametrize("turns", [1, 12, 300])
def test_truncation_drops_the_oldest_turns_and_keeps_the_instructions(daemon, client, turns):
    rules = {"role": "developer", "content": "w2 " * 30}
    turn = [{"role": "user", "content": "w3 " * 20}, {"role": "assistant", "content": "w4"}]
    lengths = [
        input_tokens(daemon, [rules, *turn * kept, USER]) for kept in range(min(turns, 12) + 1)
    ]
    response = client.responses.create(input=[rules, *turn * turns, USER], truncation="auto")
    assert response.usage.input_tokens == max(n for n in lengths if n <= CONTEXT * 7 / 8)


def test_a_suffix_makes_the_prompt_that_infill_does(daemon, serve, tiny_model):
    infill = daemon.post("/infill", input_prefix="w1 w2", input_suffix="w3", n_predict=1)
    usage = daemon.complete("w1 w2", suffix="w3", max_tokens=1)["usage"]
    assert usage["prompt_tokens"] == infill["tokens_evaluated"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == usage["prompt_tokens"] - 1
    refused = serve("-m", tiny_model).http.post(
        "/v1/completions", json={"prompt": "a", "suffix": "b"}
    )
    assert "no tokens for infill" in refused.json()["error"]["message"]


def test_anthropics_stop_reason_tells_a_full_context_from_a_limit(daemon):
    client = anthropic.Anthropic(base_url=daemon.url, api_key="unused")
    answers = [
        client.messages.create(
            model="", messages=[USER], max_tokens=limit, extra_body={"ignore_eos": True}
        )
        for limit in (5, 2 * CONTEXT)
    ]
    assert [answer.stop_reason for answer in answers] == [
        "max_tokens",
        "model_context_window_exceeded",
    ]


def test_an_overflow_has_the_words_that_each_client_looks_for(client):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(model="", prompt=[5] * CONTEXT)
    for words in (
        "exceeds the available context size",
        "context_length_exceeded",
        "prompt is too long",
    ):
        assert words in str(refusal.value)
