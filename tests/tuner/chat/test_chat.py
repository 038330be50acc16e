"""Prompts, grammars, budgets and parsing, on a model that recites a chosen answer."""

import asyncio
import json
import random
from contextlib import ExitStack
from itertools import pairwise

import psutil
import pytest

from spectune.runtime.backends.llama.model.weights import Weights
from spectune.runtime.errors import ConfigError, RequestError
from spectune.runtime.sandbox.cancellation import checking
from spectune.runtime.structured.chat import template as templates
from spectune.runtime.structured.chat.template import Reader
from spectune.tuner.chat.composer import Composer
from spectune.tuner.chat.conversation import Conversation, Tool
from spectune.tuner.chat.parts import Arguments, Call, Content, Thought
from spectune.tuner.config import Config
from spectune.tuner.loading.hub.template import with_past_calls
from spectune.tuner.server.api.protocols.anthropic import MessagesBody
from support import chat, engines, recitals, reciter

USER = {"role": "user", "content": "Hi"}
ASKED = {"messages": [USER]}
TOOLS = ASKED | {"tools": [chat.tool("weather", chat.WEATHER), chat.tool("clock", {})]}
ARGUMENTS = r'{"city": "}\"é\\", "days": 2}'
CALL = f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>'
CALLED = ["weather", ARGUMENTS]
NUMBER = {"json_schema": {"properties": {"n": {"const": 1}}, "required": ["n"], "type": "object"}}
NAMED = {"tool_choice": {"type": "function", "function": {"name": "weather"}}}
EAGER = {"chat_template_kwargs": {"eager": True}}
CLOSED = {"reasoning_effort": "none"}


def message(content="", thought="", calls=()):
    return {"thought": thought, "content": content, "calls": [*calls]}


ANSWERS = {
    "text": (TOOLS, "a < b <tool é", message("a < b <tool é")),
    "two calls": (TOOLS, f"Well.{CALL}\n{CALL}", message("Well.", calls=[CALLED] * 2)),
    "one at most": (TOOLS | {"parallel_tool_calls": False}, CALL * 2, message(calls=[CALLED])),
    "named": (TOOLS | NAMED | CLOSED, CALL * 2, message(calls=[CALLED])),
    "none": (TOOLS | {"tool_choice": "none"}, CALL, message(CALL)),
    "a trigger in a thought": (
        TOOLS,
        f"<think>A <tool_call>?</think>{CALL}",
        message(thought="A <tool_call>?", calls=[CALLED]),
    ),
    "a call beside a schema": (TOOLS | NUMBER, CALL, message(calls=[CALLED])),
    "a thought and a call beside a schema": (
        TOOLS | NUMBER,
        f"<think>Hm.</think>{CALL}",
        message(thought="Hm.", calls=[CALLED]),
    ),
    "named after a thought": (
        TOOLS | NAMED,
        f"<think>Hm.</think>{CALL * 2}",
        message(thought="Hm.", calls=[CALLED]),
    ),
    "a schema beside tools": (TOOLS | NUMBER, '{"n": 2}', message('{"n": 1}')),
    "a schema after a thought": (
        ASKED | NUMBER,
        '<think>Hm {.</think>{"n": 2}',
        message('{"n": 1}', "Hm {."),
    ),
    "an open thought": (ASKED | NUMBER | EAGER, 'Hm.</think>{"n": 1}', message('{"n": 1}', "Hm.")),
    "GBNF after a thought": (
        ASKED | {"grammar": 'root ::= "yes"'},
        "<think>Hm.</think>no",
        message("yes", "Hm."),
    ),
    "GBNF that names tokens": (
        ASKED | {"grammar": 'root ::= <think> !</think>{2} </think> "y"'},
        "<think>abcd",
        message("y", "ab"),
    ),
    "thinking as content": (
        ASKED | {"reasoning_format": "none"},
        "<think>a</think>b",
        message("<think>a</think>b"),
    ),
    "a stop string": (
        ASKED | {"stop": ["ld", "lo!"]},
        "<think>lo</think>world",
        message("wor", "lo"),
    ),
    "a budget": (
        ASKED | {"thinking_budget_tokens": 3, "reasoning_budget_message": "!"},
        "<think>123456</think>",
        message("6</think>", "123!"),
    ),
    "a budget within a character": (
        ASKED | {"reasoning_budget_tokens": 2},
        "<think>1日45x",
        message("x", "1日4"),
    ),
    "no budget": (ASKED | EAGER | {"reasoning_budget_tokens": 0}, "1x", message("x")),
    "a budget and a schema": (
        ASKED | NUMBER | {"reasoning_budget_tokens": 1},
        '<think>12{"n": 1}',
        message('{"n": 1}', "1"),
    ),
}
"""A request, what the model wants to write, and the message that comes of it."""


@pytest.fixture(scope="module")
def recital(tmp_path_factory):
    path = tmp_path_factory.mktemp("recital") / "model.gguf"
    requests = recitals.write_recital(path, chat.THINKING, {k: v[:2] for k, v in ANSWERS.items()})
    with recitals.serving(path) as server:
        yield server, requests


@pytest.fixture
def composer(tmp_path):
    with ExitStack() as loaded:

        def make(template=chat.THINKING, **settings):
            weights = Weights(reciter.write_model(tmp_path / "model.gguf", template))
            loaded.callback(weights.close)
            return Composer(Config(**settings), weights)

        yield make


def read(parser, composer, text, cuts=()):
    tokens = composer.vocabulary.tokenize(text, add_special=False)
    texts = [composer.vocabulary.special_piece(each).decode() for each in tokens]

    async def feed():
        parts = []
        for start, end in pairwise([0, *cuts, len(tokens)]):
            is_last = end == len(tokens)
            parts += await parser.feed(
                "".join(texts[start:end]), tokens[start:end], is_last=is_last
            )
        return parts

    return asyncio.run(feed())


@pytest.mark.parametrize("name", ANSWERS)
def test_an_answer_is_bound_and_parsed_the_same_streamed_and_whole(recital, name):
    server, requests = recital
    assert server.messages(requests[name]) == [ANSWERS[name][2]] * 2


@pytest.mark.parametrize("name", ["two calls", "a budget", "a call beside a schema"])
def test_forced_tokens_are_drafted_and_change_nothing(recital, name):
    server, requests = recital
    request = requests[name] | {"temperature": 12, "seed": 3, "max_tokens": 90}
    for each in request, requests[name]:
        drafted, plain = (server.rounds(each, length)[1] for length in (8, 0))
        assert engines.tokens_of(drafted) == engines.tokens_of(plain)
    accepted = sum(each.accepted for each in drafted)
    assert accepted == sum(len(each.draft.nodes) for each in drafted) >= 2


@pytest.mark.parametrize("fields", [NUMBER, NAMED, {"tool_choice": "required"}])
@pytest.mark.parametrize("text", ["", "\n", "<think>Hm.", "<think>Hm.</think>", "Well."])
def test_an_answer_that_owes_a_call_or_json_cannot_end_without(composer, fields, text):
    composer = composer()
    grammar = composer.compose(recitals.body_of(TOOLS | fields).conversation()).grammar
    tokens = composer.vocabulary.tokenize(text, add_special=False)
    constraint = composer.compiler.compile(grammar)
    assert constraint.allows(tokens) == (text != "Well.")
    assert not constraint.allows([*tokens, reciter.END])


def test_a_trigger_that_spans_tokens_binds_however_long_the_text_before_it(composer):
    composer = composer(chat.HERMES.replace("tool_call>", "call>"))
    grammar = composer.compose(Conversation([USER], [Tool("clock", "", {})])).grammar
    for lead in 0, 250, 254, 700:
        constraint = composer.compiler.compile(grammar)
        for token in composer.vocabulary.tokenize("x" * lead + "<call>\n", add_special=False):
            constraint.accept(token)
        assert [constraint.allows([3 + ord(each)]) for each in "{x"] == [True, False]


def test_a_long_stream_is_parsed_in_linear_time_and_a_whole_answer_once(composer, monkeypatch):
    composer, sizes, parse = composer(), [], Reader.parse
    monkeypatch.setattr("spectune.tuner.chat.parser._GROWTH", 16)
    monkeypatch.setattr(
        Reader, "parse", lambda *given: sizes.append(len(given[1])) or parse(*given)
    )
    text = "".join(random.Random(0).choices("xyz", k=20_000))
    streamed = composer.compose(Conversation([USER])).parser
    whole = streamed.another()
    assert (
        "".join(each.text for each in read(streamed, composer, text, range(1, len(text)))) == text
    )
    assert sum(sizes) < 20 * len(text)
    whole.is_streamed, sizes[:] = False, []
    assert read(whole, composer, text, range(1, len(text))) == [Content(text)]
    assert sizes == [len(text)]


def test_a_template_with_nothing_to_parse_keeps_no_process(composer):
    composer = composer(
        "{% for m in messages %}{{ m.content }}|{% endfor %}{{ '>' if add_generation_prompt }}"
    )
    assert composer.template.render(templates.Chat([USER]))[1] is None


def test_a_parser_that_dies_is_started_again(composer):
    before = set(psutil.Process().children())
    composer = composer()
    doomed = composer.compose(Conversation([USER])).parser
    (host,) = set(psutil.Process().children()) - before
    (child,) = host.children()
    other = composer.compose(Conversation([USER])).parser
    child.kill()
    assert read(doomed, composer, "x") == [Content("x")]
    assert read(other, composer, "x") == [Content("x")]


@pytest.mark.parametrize(
    ("last", "ending", "said", "parts"),
    [
        ({"reasoning_content": "So"}, "So", [Thought("So")], [Thought("x"), Content("y")]),
        (
            {"reasoning_content": "So", "content": "The"},
            "The",
            [Thought("So"), Content("The")],
            [Content("x</think>y")],
        ),
    ],
)
def test_a_last_assistant_message_is_continued(composer, last, ending, said, parts):
    composer = composer()
    conversation = Conversation([USER, {"role": "assistant", "content": ""} | last])
    assert composer.text(conversation).endswith(ending)
    composed = composer.compose(conversation)
    echoing = composed.parser.another()
    echoing.begin_with(composed.said)
    assert (composed.said, read(composed.parser, composer, "x</think>y")) == (said, parts)
    joined = "".join(each.text for each in read(echoing, composer, "x</think>y"))
    assert joined == "".join(each.text for each in said + parts)


SHOWING = "{{ enable_thinking }} {{ reasoning_effort }} {{ preserve_reasoning }} {{ a }}."


@pytest.mark.parametrize(
    ("settings", "variables", "start"),
    [
        ({}, {}, "True  True ."),
        ({"reasoning": "off", "reasoning_preserve": False}, {}, "False  False ."),
        ({"reasoning": "off"}, {"enable_thinking": True}, "True  True ."),
        ({"reasoning_effort": "low"}, {}, "True low True ."),
        ({"reasoning_effort": "low"}, {"reasoning_effort": "none"}, "False none True ."),
        ({"chat_template_kwargs": '{"a": 1}'}, {"messages": []}, "True  True 1."),
        ({"chat_template_kwargs": '{"a": 1}'}, {"a": 2}, "True  True 2."),
    ],
)
def test_a_requests_variables_override_the_flags(composer, settings, variables, start):
    composer = composer(SHOWING + chat.THINKING, **settings)
    text = composer.text(Conversation([USER], variables=variables))
    assert text.startswith(start)
    assert "Hi" in text


def test_the_flags_turn_parsing_and_continuing_off(composer):
    composer = composer(skip_chat_parsing=True, prefill_assistant=False)
    conversation = Conversation([USER, {"role": "assistant", "content": "The"}])
    assert composer.text(conversation).endswith("assistant\n")
    parser = composer.compose(conversation).parser
    assert read(parser, composer, "<think>x</think>") == [Content("<think>x</think>")]


def test_the_flags_budget_holds_unless_the_request_has_its_own(composer):
    composer = composer(reasoning_budget=0, reasoning_budget_message="!")
    opening = composer.vocabulary.tokenize("<think>", add_special=False)
    constraint = composer.compiler.compile(composer.compose(Conversation([USER])).grammar)
    assert constraint.forced(opening) == 3 + ord("!")
    assert composer.compose(Conversation([USER], thinking_budget=-1)).grammar is None


@pytest.mark.parametrize("settings", [{}, {"jinja": False}])
def test_a_built_in_template_is_named_and_has_no_tools(composer, settings):
    composer = composer(chat_template="llama3", **settings)
    assert "<|start_header_id|>user<|end_header_id|>\n\nHi" in composer.text(Conversation([USER]))
    with pytest.raises(RequestError, match="tools needs a Jinja"):
        composer.compose(Conversation([USER], [Tool("clock", "", {})]))


@pytest.mark.parametrize("source", ["{{ bos_token }}{{ messages[0].content }}", "x", "chatml"])
def test_a_prompt_starts_with_exactly_one_bos_token(composer, source):
    composer = composer(source)
    tokens, bos = composer.prompt([USER]), composer.vocabulary.bos
    assert (tokens[0], tokens.count(bos)) == (bos, 1)


def test_a_tool_reference_reveals_a_deferred_tool_where_the_template_can(composer, llama_source):
    composer = composer((llama_source / "models/templates/LFM3.jinja").read_text())
    tools = [chat.tool("find", {}), chat.tool("weather", chat.WEATHER) | {"defer_loading": True}]

    def prompt(content):
        messages = [USER, {"role": "tool", "content": content}]
        return composer.text(
            recitals.body_of({"messages": messages, "tools": tools}).conversation()
        )

    assert "city" not in prompt("Nothing.")
    revealed = prompt([{"type": "tool_reference", "name": "weather"}])
    assert "city" in revealed

    reference = {"type": "tool_reference", "tool_name": "weather"}
    body = MessagesBody(
        messages=[USER, USER | {"content": [{"type": "tool_result", "content": [reference]}]}],
        tools=[
            each["function"]
            | {"input_schema": each["function"]["parameters"], "defer_loading": is_deferred}
            for each, is_deferred in zip(tools, (False, True), strict=True)
        ],
    )
    assert body.compose(composer, 10**6).tokens == composer.template.tokenize(revealed)


def test_a_past_call_that_was_cut_short_still_renders(composer):
    cut = {"id": "1", "type": "function", "function": {"name": "w", "arguments": '{"city": "Os'}}
    messages = [USER, {"role": "assistant", "content": "", "tool_calls": [cut]}, USER]
    assert json.dumps('{"city": "Os') in composer().text(Conversation(messages))


def test_a_call_cannot_be_required_of_a_template_that_writes_none(composer):
    composer, tools = composer("chatml"), [Tool("clock", "", {})]
    assert composer.compose(Conversation([USER], tools)).grammar is None
    with pytest.raises(RequestError, match="none can be made"):
        composer.compose(Conversation([USER], tools, "required"))


@pytest.mark.parametrize("gap", ["", "\n"])
def test_a_converted_template_that_asks_for_calls_is_taught_to_write_them(composer, gap):
    forgetful = (
        "{% set reasoning_mode = '/think' %}{{ tools | tojson if tools }} Use <tool_call>."
        "{% for message in messages %}{%- set content = message.content -%}"
        "<|{{ message.role }}|>{{ content }}<|end|>{% endfor %}"
        "{{ '<|assistant|>' if add_generation_prompt }}"
    )
    assert with_past_calls(chat.HERMES) == chat.HERMES
    composer, tools = composer(with_past_calls(forgetful)), [Tool("clock", "", {})]
    call = gap.join(["<tool_call>", '{"name": "clock", "arguments": {}}', "</tool_call>"])
    text = f"<think>\nHm.</think>\n{call}"
    parts = read(composer.compose(Conversation([USER], tools)).parser, composer, text)
    assert parts == [Thought("Hm."), Call("clock"), Arguments("{}")]


@pytest.mark.parametrize(("source", "words"), [("a\n{% if %}", "Unexpected"), (" \n", "empty")])
def test_a_bad_template_that_the_user_names_stops_the_start(composer, source, words):
    with pytest.raises(ConfigError, match=f"(?s)is not a Jinja chat template: .*{words}"):
        composer(chat_template=source)


def test_a_models_own_bad_template_fails_only_chat(composer):
    with pytest.raises(RequestError, match="does not compile"):
        composer("{% nonsense %}").prompt([USER])


FAULTS = {
    "{{ raise_exception('No such role') }}": "refused these messages: No such role$",
    "{% for _ in range(9999) %}{% for _ in range(9999) %}{% endfor %}{% endfor %}": "too costly",
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}": "too costly|refused",
    "{% set n = namespace(s='a') %}{% for _ in range(60) %}{% set n.s = n.s + n.s %}{% endfor %}": (
        "too costly|refused"
    ),
}


@pytest.mark.parametrize("fault", FAULTS, ids=["raises", "spins", "recurses", "grows"])
def test_a_templates_fault_is_one_requests_error(composer, monkeypatch, fault):
    monkeypatch.setattr(templates, "RENDER_SECONDS", 0.5)
    composer = composer(f"{{% if fails %}}{fault}{{% endif %}}{chat.HERMES}")
    with pytest.raises(RequestError, match=FAULTS[fault]):
        composer.compose(Conversation([USER], variables={"fails": True}))
    assert "Hi" in composer.text(Conversation([USER]))


def test_a_dropped_requests_template_is_killed(composer, monkeypatch):
    monkeypatch.setattr(templates, "RENDER_SECONDS", 10)
    before, children = set(psutil.Process().children()), []
    composer = composer(f"{{% if fails %}}{[*FAULTS][1]}{{% endif %}}{chat.HERMES}")
    composer.template.describe()
    (host,) = set(psutil.Process().children()) - before

    def drop_once_running():
        children.extend(host.children())
        if children:
            raise RequestError("dropped")

    with checking(drop_once_running), pytest.raises(RequestError, match="dropped"):
        composer.compose(Conversation([USER], variables={"fails": True}))
    assert not psutil.wait_procs(children, timeout=5)[1]
