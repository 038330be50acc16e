"""The `openai` and `anthropic` packages against a real model, with a template that has tools."""

import json
from typing import Literal

import anthropic
import jsonschema
import openai
import pytest
from pydantic import BaseModel, Field

from support import chat
from support.daemon import Daemon

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
OSLO = [{"role": "user", "content": "What is the weather in Oslo for 2 days?"}]
# This model was not trained for tools, and left to itself it would only call again.
BEGUN = {"role": "assistant", "content": "The temperature in Oslo is"}
FORECAST = "In Oslo it is 17 degrees and sunny."


class Capital(BaseModel):
    city: str = Field(max_length=12)
    continent: Literal["Europe", "Asia"]


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, medium_model):
    folder = tmp_path_factory.mktemp("clients")
    (folder / "tools.jinja").write_text(chat.HERMES)
    flags = ["--chat-template-file", "tools.jinja", "--alias", "mine", "--temp", 0, "-n", 60]
    daemon = Daemon(folder, "-m", medium_model, "-c", 2048, "-t", 1, *flags)
    yield daemon
    daemon.kill()


@pytest.fixture(params=["whole", "streamed"])
def is_streamed(request):
    return request.param == "streamed"


@pytest.fixture
def ask_openai(daemon, is_streamed):
    client = openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="unused", max_retries=0)

    def ask(**request):
        completions = client.chat.completions
        if not is_streamed:
            call = completions.parse if "response_format" in request else completions.create
            return call(model="any", **request)
        with completions.stream(model="any", **request) as stream:
            return stream.get_final_completion()

    return ask


@pytest.fixture
def ask_anthropic(daemon, is_streamed):
    client = anthropic.Anthropic(base_url=daemon.url, api_key="unused", max_retries=0)

    def ask(**request):
        request = {"model": "any", "max_tokens": 60} | request
        if not is_streamed:
            call = client.messages.parse if "output_format" in request else client.messages.create
            return call(**request)
        with client.messages.stream(**request) as stream:
            return stream.get_final_message()

    return ask


def test_openai_chats_with_a_developer_message_and_parts(ask_openai):
    developer = {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}
    answer = ask_openai(messages=[developer, *FRANCE], logprobs=True, top_logprobs=2)
    (choice,) = answer.choices
    assert (answer.model, choice.finish_reason) == ("mine", "stop")
    assert "Paris" in choice.message.content
    assert "".join(each.token for each in choice.logprobs.content) == choice.message.content


def test_openai_calls_a_tool_and_reads_its_result(ask_openai):
    tools = [chat.tool("clock", {}), chat.tool("weather", chat.WEATHER)]
    named = {"type": "function", "function": {"name": "weather"}}
    (choice,) = ask_openai(messages=OSLO, tools=tools, tool_choice=named).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert json.loads(call.function.arguments) == {"city": "Oslo", "days": 2}
    said = {"role": "assistant", "content": None, "tool_calls": [call.model_dump()]}
    result = {"role": "tool", "tool_call_id": call.id, "content": FORECAST}
    (choice,) = ask_openai(messages=[*OSLO, said, result, BEGUN], tools=tools).choices
    assert "17" in choice.message.content


def test_openai_parses_structured_output(ask_openai):
    (choice,) = ask_openai(messages=FRANCE, response_format=Capital).choices
    assert choice.message.parsed == Capital(city="Paris", continent="Europe")


def test_anthropic_chats_and_is_told_the_stop_sequence(ask_anthropic):
    answer = ask_anthropic(system="Be brief.", messages=FRANCE)
    cut = ask_anthropic(system="Be brief.", messages=FRANCE, stop_sequences=["ris"])
    assert (answer.stop_reason, cut.stop_reason) == ("end_turn", "stop_sequence")
    assert "Paris" in answer.content[0].text
    assert answer.content[0].text.startswith(cut.content[0].text + cut.stop_sequence)
    assert cut.usage.cache_read_input_tokens > cut.usage.input_tokens > 0


def test_anthropic_calls_a_tool_and_reads_its_result(ask_anthropic):
    tools = [{"name": "weather", "input_schema": chat.WEATHER}]
    choice = {"type": "tool", "name": "weather"}
    answer = ask_anthropic(messages=OSLO, tools=tools, tool_choice=choice)
    (use,) = answer.content
    assert (answer.stop_reason, use.name) == ("tool_use", "weather")
    assert use.input == {"city": "Oslo", "days": 2}
    result = {"type": "tool_result", "tool_use_id": use.id, "content": FORECAST}
    turns = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    answer = ask_anthropic(messages=[*OSLO, *turns, BEGUN], tools=tools)
    assert "17" in answer.content[0].text


def test_anthropic_parses_structured_output(ask_anthropic):
    answer = ask_anthropic(messages=FRANCE, output_format=Capital)
    assert answer.parsed_output == Capital(city="Paris", continent="Europe")


def test_anthropic_raises_the_overflow_that_agents_look_for(ask_anthropic):
    with pytest.raises(anthropic.BadRequestError, match="exceeds the available context") as raised:
        ask_anthropic(messages=[{"role": "user", "content": "word " * 3000}])
    assert raised.value.body["type"] == "error"


def test_a_changing_billing_header_leaves_the_prompt_alone(daemon):
    def count(*system):
        blocks = [{"type": "text", "text": text} for text in system]
        return daemon.post("/v1/messages/count_tokens", system=blocks, messages=FRANCE)

    assert count("x-anthropic-billing-header: cch=1;", "Be brief.") == count("Be brief.") != count()


def test_the_tokens_that_a_schema_forces_are_drafted(daemon):
    schema = {"const": {"a long key that nobody could guess": [3, 1, 4]}}
    answer = daemon.chat(FRANCE, json_schema=schema)
    jsonschema.validate(json.loads(answer["choices"][0]["message"]["content"]), schema)
    assert answer["timings"]["draft_n_accepted"] >= answer["usage"]["completion_tokens"] / 2


def test_the_flags_are_the_defaults_that_props_reports(daemon):
    props = daemon.http.get("/props").json()
    defaults = props["default_generation_settings"]
    assert (defaults["params"]["temperature"], defaults["n_ctx"]) == (0, 2048)
    assert (props["model_alias"], props["tool_format"]) == ("mine", "Hermes")
    assert props["chat_template"] == chat.HERMES.rstrip()
    assert daemon.complete("1, 2, 3,", ignore_eos=True)["usage"]["completion_tokens"] == 60


def test_tokens_come_back_as_the_text_and_a_templates_prompt_is_what_chat_reads(daemon):
    prompt = daemon.post("/apply-template", messages=FRANCE)["prompt"] + "🦊"
    tokens = daemon.post("/tokenize", content=prompt)["tokens"]
    pieces = daemon.post("/tokenize", content="a🦊", with_pieces=True)["tokens"]
    counted = daemon.post("/v1/messages/count_tokens", messages=FRANCE)["input_tokens"]
    assert daemon.post("/detokenize", tokens=tokens)["content"] == prompt
    assert [type(each["piece"]) for each in pieces[:2]] == [str, list]
    assert daemon.chat(FRANCE, max_tokens=1)["usage"]["prompt_tokens"] == counted
    assert counted == len(tokens) - len(pieces[1:])


def test_a_last_assistant_message_is_continued(daemon):
    question = {"role": "user", "content": "What is the capital of France?"}
    begun = {"role": "assistant", "content": "The capital of France is"}
    answer = daemon.chat([question, begun], max_tokens=1)
    assert answer["choices"][0]["message"]["content"] == "The capital of France is Paris"
