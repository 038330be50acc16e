"""Prompts, grammars and parsers for chat, on a tiny model whose markers are control tokens."""

import json
import random
from dataclasses import replace
from itertools import groupby, pairwise

import jsonschema
import pytest

from spectune.runtime.errors import ConfigError, RequestError
from spectune.runtime.grammar.source import Schema
from spectune.runtime.llama.weights import Weights
from spectune.tuner.chat.composer import Composer
from spectune.tuner.chat.conversation import Conversation, Tool
from spectune.tuner.chat.parts import Arguments, Call, Content, Thought
from spectune.tuner.config import Config
from support import chat

USER = {"role": "user", "content": "Hi"}
TOOLS = [Tool("weather", "", chat.WEATHER), Tool('we"ather é', "", {})]
CHAT = Conversation([USER], TOOLS)
ARGUMENTS = r'{"city": "}\"{\\", "days": 2}'
HERMES_CALL = f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>'
LLAMA_CALL = f'{{"name": "weather", "parameters": {ARGUMENTS}}}'
CALL = [Call("weather"), Arguments(ARGUMENTS)]
NUMBER = Schema({"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]})


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    weights = Weights(chat.write_model(tmp_path_factory.mktemp("chat") / "chat.gguf", None))
    yield weights
    weights.close()


@pytest.fixture
def composer(weights, tmp_path):
    def make(template, **settings):
        (tmp_path / "template").write_text(template)
        return Composer(Config(chat_template_file=tmp_path / "template", **settings), weights)

    return make


def read(parser, pieces):
    parts = [part for piece in pieces for part in parser.feed(piece, is_last=False)]
    joined = []
    for kind, run in groupby(parts + parser.feed("", is_last=True), type):
        same = list(run)
        joined += same if kind is Call else [kind("".join(part.text for part in same))]
    return joined


def is_allowed(composer, conversation, text):
    try:
        constraint = composer.compiler.compile(composer.compose(conversation).grammar, text)
    except RequestError as error:
        if "does not fit" not in str(error):
            raise
        return False
    return constraint.allows([chat.END])


ANSWERS = [
    (chat.HERMES, CHAT, "a < b <tool \n", [Content("a < b <tool \n")]),
    (chat.HERMES, CHAT, "", []),
    (chat.HERMES, CHAT, f"Well.\n{HERMES_CALL}\n{HERMES_CALL}", [Content("Well."), *CALL, *CALL]),
    (chat.HERMES, replace(CHAT, grammar=NUMBER), HERMES_CALL, CALL),
    (chat.HERMES, replace(CHAT, grammar=NUMBER), '{"n": 1}', [Content('{"n": 1}')]),
    (chat.LLAMA_3, CHAT, LLAMA_CALL, CALL),
    (chat.LLAMA_3, CHAT, f"\n<|python_tag|>{LLAMA_CALL}", CALL),
    (chat.LLAMA_3, CHAT, '{"type": "function", ' + LLAMA_CALL[1:], CALL),
    (chat.LLAMA_3, CHAT, f"Like {LLAMA_CALL}", [Content(f"Like {LLAMA_CALL}")]),
    (chat.LLAMA_3, CHAT, '{"na', [Content('{"na')]),
    (chat.LLAMA_3, replace(CHAT, grammar=NUMBER), '{"n": 1}', [Content('{"n": 1}')]),
    (chat.THINKING, CHAT, "<think>\na\n\nb\n</think>\n\nc", [Thought("a\n\nb"), Content("c")]),
    (chat.THINKING, CHAT, "<thin air </think>", [Content("<thin air </think>")]),
    (
        chat.THINKING,
        CHAT,
        f"<think>A <tool_call>?</think>\n\n{HERMES_CALL}",
        [Thought("A <tool_call>?"), *CALL],
    ),
    (
        chat.THINKING,
        Conversation([USER], grammar=NUMBER, variables={"eager": True}),
        'Hm {.\n</think>\n\n{"n": 2}',
        [Thought("Hm {."), Content('{"n": 2}')],
    ),
    (
        chat.THINKING,
        replace(CHAT, splits_thinking=False),
        f"<think>\na\n</think>\n\n{HERMES_CALL}",
        [Content("<think>\na\n</think>"), *CALL],
    ),
]


@pytest.mark.parametrize(("template", "conversation", "text", "parts"), ANSWERS, ids=lambda _: "")
def test_an_answer_is_allowed_and_reads_the_same_however_it_is_cut(
    composer, template, conversation, text, parts
):
    composer, rng = composer(template), random.Random(0)
    assert is_allowed(composer, conversation, text)
    for share in 0, 0.1, 0.1, 0.3, 0.3, 1:
        cuts = [0, *(at for at in range(len(text)) if rng.random() < share), len(text)]
        pieces = [text[start:end] for start, end in pairwise(cuts)]
        assert read(composer.compose(conversation).parser, pieces) == parts


@pytest.mark.parametrize(
    ("template", "conversation", "text"),
    [
        (chat.HERMES, CHAT, "So <tool_call> is a tag."),
        (chat.HERMES, CHAT, HERMES_CALL.replace("weather", "other")),
        (chat.HERMES, CHAT, HERMES_CALL.replace("2", "8")),
        (chat.HERMES, replace(CHAT, tool_choice="required"), "No."),
        (chat.HERMES, replace(CHAT, parallel_calls=False), f"{HERMES_CALL}\n{HERMES_CALL}"),
        (chat.HERMES, replace(CHAT, named_tool=TOOLS[1].name), HERMES_CALL),
        (chat.HERMES, replace(CHAT, grammar=NUMBER), "No."),
        (chat.LLAMA_3, CHAT, LLAMA_CALL + LLAMA_CALL),
        (chat.THINKING, Conversation([USER], grammar=NUMBER), "<think>a</think>No."),
        (
            chat.THINKING,
            Conversation([USER], grammar=NUMBER, variables={"enable_thinking": False}),
            '<think>a</think>{"n": 1}',
        ),
    ],
    ids=lambda _: "",
)
def test_an_answer_that_breaks_the_request_is_not_allowed(composer, template, conversation, text):
    assert not is_allowed(composer(template), conversation, text)


@pytest.mark.parametrize("template", [chat.HERMES, chat.LLAMA_3, chat.THINKING], ids=lambda _: "")
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_any_walk_through_the_grammar_reads_as_valid_calls(composer, template, choice):
    composer, schemas, calls = composer(template), CHAT.callable(), 0
    opening = composer.vocabulary.tokenize('<|python_tag|>{"name": "', add_special=False)
    favourites = [*chat.MARKER_IDS.values(), chat.END, *opening]
    for seed in range(25):
        rng, composed = random.Random(seed), composer.compose(replace(CHAT, tool_choice=choice))
        begun = '{"name": "' if template is chat.LLAMA_3 and choice == "auto" else ""
        constraint, text = composer.compiler.compile(composed.grammar, begun), begun.encode()
        while True:
            mask = constraint.mask()
            assert all(constraint.allows([token]) == mask[token] for token in favourites)
            liked = [token for token in favourites if mask[token] and rng.random() < 0.2]
            if (token := rng.choice(liked or mask.nonzero()[0].tolist())) == chat.END:
                break
            constraint.accept(token)
            text += composer.vocabulary.special_piece(token)
        parts = read(composed.parser, list(text.decode()))
        for call, arguments in pairwise(parts):
            if isinstance(call, Call):
                jsonschema.validate(json.loads(arguments.text), schemas[call.name].document)
                calls += 1
    assert calls >= (25 if choice == "required" else 5)


@pytest.mark.parametrize(
    ("last", "variables", "ending", "parts"),
    [
        ({"content": "The"}, {}, "assistant\nThe", [Content("a</think>b")]),
        (
            {"content": "The"},
            {"eager": True},
            "<think>\n\n</think>\n\nThe",
            [Content("a</think>b")],
        ),
        ({"reasoning_content": "So"}, {}, "\n<think>\nSo", [Thought("a"), Content("b")]),
        ({"content": "<think>So"}, {"eager": True}, "t\n<think>\nSo", [Thought("a"), Content("b")]),
        (
            {"reasoning_content": "So", "content": "The"},
            {},
            "<think>\nSo\n</think>\n\nThe",
            [Content("a</think>b")],
        ),
    ],
)
def test_a_last_assistant_message_is_continued_inside_or_after_its_thought(
    composer, last, variables, ending, parts
):
    composer = composer(chat.THINKING)
    messages = [USER, {"role": "assistant", "content": ""} | last]
    conversation = Conversation(messages, variables=variables)
    assert composer.text(conversation).endswith(ending)
    assert read(composer.compose(conversation).parser, ["a</think>b"]) == parts


def test_a_requests_template_variables_override_the_daemons_but_not_the_messages(composer):
    composer = composer(
        "{{ a }}{{ b }}{{ messages[-1].content }}", chat_template_kwargs='{"a": 1, "b": 2}'
    )
    assert composer.text(Conversation([USER], variables={"b": 3, "messages": []})) == "13Hi"


def test_a_template_without_a_system_role_gets_it_in_the_first_user_message(composer):
    template = """{% for m in messages %}{% generation %}[{{ m.content }}]{% endgeneration %}
        {{- raise_exception('No system role') if m.role == 'system' }}{% endfor %}"""
    messages = [{"role": "system", "content": "Be brief."}, USER]
    assert composer(template).text(Conversation(messages)) == "[Be brief.\n\nHi]"


@pytest.mark.parametrize(
    "template",
    ["{{ messages.__class__.__mro__ }}", "{{ range(10**9) }}", "{% include 'template' %}"],
)
def test_a_template_cannot_leave_its_sandbox(composer, template):
    with pytest.raises(RequestError, match="refused"):
        composer(template).prompt([USER])


@pytest.mark.parametrize(("template", "words"), [("a\n{% if %}", "line 2"), (" \n", "empty")])
def test_a_bad_template_file_stops_the_start(composer, template, words):
    with pytest.raises(ConfigError, match=f"template is not a Jinja chat template: .*{words}"):
        composer(template)


def test_tools_with_a_template_of_no_known_format_are_refused_unless_none_may_be_called(composer):
    composer = composer("{{ tools }}{{ messages }}")
    with pytest.raises(RequestError, match="Hermes or Llama 3 format"):
        composer.compose(CHAT)
    assert composer.compose(replace(CHAT, tool_choice="none")).grammar is None


@pytest.mark.parametrize(
    ("last", "splits", "parts"),
    [
        ({"reasoning_content": "So"}, True, [Thought("So a"), Content("b")]),
        ({"content": "<think>So"}, False, [Content("<think>\nSo a</think>b")]),
        (
            {"reasoning_content": "So", "content": "The"},
            True,
            [Thought("So"), Content("The a</think>b")],
        ),
    ],
)
def test_what_was_said_of_an_answer_joins_what_follows(composer, last, splits, parts):
    messages = [USER, {"role": "assistant", "content": ""} | last]
    composed = composer(chat.THINKING).compose(Conversation(messages, splits_thinking=splits))
    composed.parser.begin_with(composed.said)
    assert read(composed.parser, [" a</think>b"]) == parts


@pytest.mark.parametrize(
    "template",
    [
        "{{ 'a' * 10**12 }}",
        "{{ 9 ** (9**9) }}",
        "{% for _ in range(99999) %}{{ 'a' * 99999 }}{% endfor %}",
    ],
)
def test_a_template_cannot_fill_the_memory(composer, template):
    with pytest.raises(RequestError, match=r"chat template (writes more|makes a number)"):
        composer(template).prompt([USER])
