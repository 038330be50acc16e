"""A success never breaks a strict schema. On a real daemon."""

import json

import pytest

from support import chat, recitals, tiny
from support.daemon import Daemon

CHAT = "/v1/chat/completions"
USER = [{"role": "user", "content": "w1"}]


def pair_of(*values):
    """The grammar allows any two of the values. Only the check knows that they must differ."""
    items = {"type": "array", "items": {"enum": [*values]}, "minItems": 2, "maxItems": 2}
    pair = items | {"uniqueItems": True}
    return {"type": "object", "properties": {"pair": pair}, "required": ["pair"]}


POSSIBLE, IMPOSSIBLE = pair_of(1, 2), pair_of(1)


def as_format(schema, **more):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema, **more}}}


def as_tool(schema, **more):
    tool = {"type": "function", "function": {"name": "pick", "parameters": schema, **more}}
    return {"tools": [tool], "tool_choice": tool}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("strict")
    model = chat.write_model(folder / "model.gguf", chat.HERMES, tiny.FIM)
    daemon = Daemon(folder, "-m", model, "-t", 1, "-c", 2048, "-n", 400)
    yield daemon
    daemon.kill()


def requests_for(schema):
    anthropic_tool = {"name": "pick", "input_schema": schema, "strict": True}
    responses_tool = {"type": "function", "name": "pick", "parameters": schema, "strict": True}
    return [
        (CHAT, {"messages": USER, **as_format(schema)}),
        (CHAT, {"messages": USER, **as_tool(schema, strict=True)}),
        (CHAT, {"messages": USER, "guided_json": json.dumps(schema)}),
        (CHAT, {"messages": USER, "response_format": {"schema": schema}}),
        ("/v1/completions", {"prompt": "w1", "echo": True, "json_schema": schema}),
        ("/completion", {"prompt": "w1", **as_format(schema)}),
        ("/infill", {"input_prefix": "w1", "input_suffix": "w2", "json_schema": schema}),
        ("/v1/messages", {"messages": USER, **as_format(schema)}),
        (
            "/v1/messages",
            {"messages": USER, "tools": [anthropic_tool], "tool_choice": {"type": "any"}},
        ),
        ("/v1/responses", {"input": "w1", "text": {"format": {"schema": schema}}}),
        ("/v1/responses", {"input": "w1", "tools": [responses_tool], "tool_choice": "required"}),
    ]


@pytest.mark.parametrize(("route", "body"), requests_for(IMPOSSIBLE))
def test_an_answer_that_breaks_its_schema_is_an_error_that_names_the_keyword(daemon, route, body):
    whole = daemon.http.post(route, json=body | {"temperature": 0})
    assert whole.status_code == 422
    assert "the keyword uniqueItems at /pair" in whole.json()["error"]["message"]

    events = daemon.http.post(route, json=body | {"temperature": 0, "stream": True}).text
    assert "the keyword uniqueItems" in events
    endings = ['"finish_reason":"', '"stop":true', "content_block_stop", "output_item.done"]
    assert [each for each in endings if each in events] == []


def value_in(answer):
    message = answer["choices"][0]["message"]
    calls = message.get("tool_calls")
    return json.loads(calls[0]["function"]["arguments"] if calls else message["content"])


@pytest.mark.parametrize("asked", [as_format(POSSIBLE), as_tool(POSSIBLE, strict=True)])
def test_a_sampled_answer_that_breaks_it_is_drawn_again(daemon, asked):
    redrawn = 0
    for seed in range(12):
        body = {"messages": USER, "temperature": 100, "top_k": 0, "seed": seed, **asked}
        first_fails = "uniqueItems" in daemon.http.post(CHAT, json=body | {"stream": True}).text
        whole = daemon.http.post(CHAT, json=body)
        assert whole.status_code in (200, 422)
        if whole.is_success:
            assert sorted(value_in(whole.json())["pair"]) == [1, 2]
            redrawn += first_fails
    assert redrawn >= 2


@pytest.mark.parametrize("asked", [as_format(IMPOSSIBLE, strict=False), as_tool(IMPOSSIBLE)])
def test_what_is_not_strict_gets_all_that_a_grammar_can_give(daemon, asked):
    assert value_in(daemon.chat(USER, **asked)) == {"pair": [1, 1]}


def test_a_strict_schema_that_is_malformed_is_refused_before_any_work(daemon):
    schema = {"type": "object", "properties": {"n": {"maximum": "5"}}}
    refused = daemon.http.post(CHAT, json={"messages": USER, **as_tool(schema, strict=True)})
    assert refused.status_code == 400
    assert "'pick' is not valid: at /properties/n/maximum" in refused.json()["error"]["message"]


def test_an_answer_that_runs_out_of_tokens_says_so(daemon):
    answer = daemon.chat(USER, max_tokens=3, **as_format(IMPOSSIBLE))
    assert answer["choices"][0]["finish_reason"] == "length"


def test_a_stop_string_leaves_json_whole_and_says_that_it_cut_a_call(daemon):
    schema = {"const": {"a": [1, 2]}}
    answer = daemon.chat(USER, stop=[",", "}"], **as_format(schema))
    assert (value_in(answer), answer["choices"][0]["finish_reason"]) == (schema["const"], "stop")
    cut = daemon.chat(USER, stop=["2"], **as_tool(schema, strict=True))
    assert cut["choices"][0]["finish_reason"] == "length"


def test_json_that_the_prompt_has_begun_is_checked_whole(daemon):
    def status(begun):
        messages = [*USER, {"role": "assistant", "content": begun}]
        body = {"messages": messages, "temperature": 0, **as_format(POSSIBLE)}
        return daemon.http.post(CHAT, json=body).status_code

    assert [status('{"pair": [1, 2'), status('{"pair": [2, 2')] == [200, 422]


@pytest.mark.parametrize("reasoning_format", ["deepseek", "none"])
def test_a_thought_is_no_part_of_what_is_checked(serve, tmp_path, reasoning_format):
    request = {"messages": USER, "chat_template_kwargs": {"eager": True}, **as_format(POSSIBLE)}
    request["reasoning_format"] = reasoning_format
    scenes = {"only": (request, 'Hm.</think>{"pair": [2, 1]}')}
    (request,) = recitals.write_recital(tmp_path / "model.gguf", chat.THINKING, scenes).values()
    answer = serve("-m", tmp_path / "model.gguf", "-t", 1).post(CHAT, **request)
    assert answer["choices"][0]["message"]["content"].endswith('{"pair": [2, 1]}')
