"""No schema that a generator writes is refused as a tool's, whatever the format."""

import json
import os
import random
import re
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal

import pytest
from pydantic import BaseModel, Field

from spectune.runtime.backends.llama.model.weights import Weights
from spectune.runtime.structured.grammar.source import Schema
from spectune.tuner.chat.composer import Composer
from spectune.tuner.chat.conversation import Conversation, Tool
from spectune.tuner.config import Config
from support import chat, recitals, reciter
from support.grammars import walk

USER = [{"role": "user", "content": "Hi"}]
STRING = {"type": "string"}


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


class Sale(BaseModel):
    price: Decimal
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    day: date | None = None
    code: Annotated[str, Field(pattern=r"(?i)^\p{L}+\b", min_length=3000)] = ""
    pair: tuple[int, str] = (1, "")
    nothing: tuple[()] = ()
    notes: dict[str, Any] = {}
    earlier: list["Sale"] = []


ODD = {
    "never": {"not": {}},
    "anything": True,
    "forbidden": False,
    "list": {"type": "array", "items": True},
    "tuple": {"type": "array", "prefixItems": [STRING], "items": False},
    "old tuple": {"type": "array", "items": [STRING, STRING], "additionalItems": False},
    "empty tuple": {"type": "array", "prefixItems": [], "maxItems": 0},
    "empty enum": {"type": "string", "enum": []},
    "empty union": {"anyOf": []},
    "types": {"type": ["string", "null"]},
    "old bound": {"type": "integer", "minimum": 0, "exclusiveMinimum": True},
    "safe integer": {"type": "integer", "minimum": -(2**53) + 1, "maximum": 2**53 - 1},
    "huge": {"type": "integer", "maximum": 10**30},
    "long": {"type": "string", "minLength": 5000, "maxLength": 10**6},
    "many": {"type": "array", "items": {"type": "string", "maxLength": 1999}, "maxItems": 1999},
    "email": STRING | {"pattern": r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@[a-z]+$"},
    "class": STRING | {"pattern": r"^[^]+[\w-.\/]{1,3000}$"},
    "itself": {"$ref": "#"},
    "anchor": {"$ref": "#node"},
    "sibling": {"$ref": "#/properties/n"},
    "record": {"type": "object", "propertyNames": STRING, "additionalProperties": {}},
    "null keyword": {"type": "string", "format": None, "description": None},
    "both": {"allOf": [{"type": "integer", "minimum": 5}, {"maximum": 1}]},
}
"""As zod 3 and 4, the MCP SDKs and OpenAPI converters write them."""
SCHEMAS = {mode: Sale.model_json_schema(mode=mode) for mode in ("validation", "serialization")}
SCHEMAS |= {"none": {}, "bare": {"type": "object"}}
SCHEMAS |= {
    name: {"type": "object", "properties": {"n": {"type": "integer"}, "x": each}, "required": ["n"]}
    for name, each in ODD.items()
}
REAL = ["Qwen3.5-4B", "openai-gpt-oss-120b", "google-gemma-4-31B-it", "GLM-4.7-Flash"]
REAL += ["deepseek-ai-DeepSeek-V3.2", "mistralai-Ministral-3-14B-Reasoning-2512"]


@pytest.fixture
def composer(tmp_path):
    loaded = []

    def make(template):
        loaded.append(Weights(reciter.write_model(tmp_path / "model.gguf", template)))
        return Composer(Config(), loaded[0])

    yield make
    for each in loaded:
        each.close()


def allows(composer, conversation, text):
    constraint = composer.compiler.compile(composer.compose(conversation).grammar)
    return constraint.allows([*composer.vocabulary.tokenize(text, add_special=False), reciter.END])


def call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.mark.parametrize("name", REAL)
def test_a_real_template_takes_every_schema(composer, llama_source, name):
    composer = composer((llama_source / f"models/templates/{name}.jinja").read_text())
    tools = [Tool(re.sub(r"\W", "_", key), "One.", each) for key, each in SCHEMAS.items()]
    conversation = Conversation(USER, tools, "required")
    prompt = composer.text(conversation)
    assert all(each.name in prompt for each in tools)
    constraint = composer.compiler.compile(composer.compose(conversation).grammar)
    assert not constraint.allows([reciter.END])


@pytest.mark.parametrize("mode", ["validation", "serialization"])
def test_what_pydantic_writes_binds_a_call(composer, mode):
    composer, conversation = (
        composer(chat.HERMES),
        Conversation(USER, [Tool("s", "", SCHEMAS[mode])]),
    )
    good = {"price": "1.25", "pet": {"kind": "cat"}, "day": "2024-02-29"}
    assert allows(composer, conversation, call("s", good))
    assert not allows(composer, conversation, call("s", good | {"pet": {"kind": "cow"}}))


def test_what_is_left_of_an_odd_schema_binds_and_the_model_is_shown_all_of_it(composer):
    composer = composer(chat.HERMES)
    for name in ODD:
        tools = [Tool("odd", "", SCHEMAS[name]), Tool("weather", "", chat.WEATHER)]
        conversation = Conversation(USER, tools)
        assert (
            json.dumps(SCHEMAS[name]["properties"]["x"]) in composer.text(conversation)
            or name == "huge"
        )
        assert allows(composer, conversation, call("odd", {"n": 1})), name
        # A reference to nowhere leaves any object.
        assert allows(composer, conversation, call("odd", {"n": "1"})) == (name == "anchor"), name
    assert not allows(composer, conversation, call("weather", {"city": "Oslo", "days": 8}))


def test_every_schema_that_generators_write_can_be_strict(composer):
    schemas = {name: Schema(each) for name, each in SCHEMAS.items() if name != "anchor"}
    compiler = composer(chat.HERMES).compiler
    compiler.check_schemas(schemas)
    assert not compiler.violation("It", schemas["old tuple"], '{"n": 1, "x": ["a", "b"]}')
    assert compiler.violation("It", schemas["old tuple"], '{"n": 1, "x": ["a", "b", "c"]}')


UNUSABLE = [
    {"type": "array"},
    {"type": "object", "properties": {"n": {"type": "whole number"}}},
    {"properties": {"n": {"pattern": "("}}},
    {"properties": {"n": False}, "required": ["n"]},
    {"properties": {"n": {"$ref": "https://example.com/n.json"}}},
    {"properties": {f"k{n}": STRING | {"pattern": f"^{n}{'a?b?' * 900}$"} for n in range(200)}},
]


@pytest.mark.parametrize("schema", UNUSABLE, ids=range(len(UNUSABLE)))
def test_a_tool_that_is_not_strict_never_fails_a_request(composer, schema):
    conversation = Conversation(USER, [Tool("odd", "", schema)])
    assert allows(composer(chat.HERMES), conversation, call("odd", {}))


@pytest.mark.parametrize("options", [{}, {"separators": (",", ":")}, {"indent": 2}])
def test_a_call_is_spaced_and_escaped_as_the_model_likes(composer, options):
    arguments = json.dumps(
        {"city": "Troms\N{LATIN SMALL LETTER O WITH STROKE}", "days": 2}, **options
    )
    text = f'<tool_call>\n{{"name": "weather", "arguments": {arguments}}}\n</tool_call>'
    conversation = Conversation(USER, [Tool("weather", "", chat.WEATHER)])
    assert allows(composer(chat.HERMES), conversation, text)


def test_tokens_may_cross_the_edges_of_the_arguments(small_model):
    weights = Weights(small_model)
    composer = Composer(Config(chat_template=chat.HERMES), weights)
    schema = {"properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
    conversation = Conversation(USER, [Tool("weather", "", schema)], "required")
    text = call("weather", {"city": "Oslo"})
    tokens = weights.vocabulary.tokenize(text, add_special=False)
    pieces = list(map(weights.vocabulary.piece, tokens))
    assert b' {"' in pieces
    assert any(each.endswith(b"}}") for each in pieces)
    assert allows(composer, conversation, text)
    assert not allows(composer, conversation, text.replace("Oslo", "Os"))
    for seed in range(5):
        constraint = composer.compiler.compile(composer.compose(conversation).grammar)
        written = walk(constraint, weights.vocabulary, random.Random(seed), tokens=2000)
        first, _ = json.JSONDecoder().raw_decode(written[written.index("{") :])
        assert first == {"name": "weather", "arguments": {"city": "Oslo"}}
    weights.close()


ORDER = {
    "type": "object",
    "properties": {
        "share": {"type": "number", "maximum": 1},
        "count": {"type": "integer", "multipleOf": 5},
        "sku": {"type": "string", "pattern": r"^SKU-\d{4}$"},
        "size": {"type": "string", "enum": ["small", "large"]},
        "day": {"type": "string", "format": "date"},
        "parts": {"type": "array", "items": {"type": "integer", "maximum": 777}},
    },
}
GOOD = {"share": 0.5, "count": 15, "sku": "SKU-0042", "size": "large", "day": "2024-02-29"}
BAD = {"share": 87.5, "count": 12, "sku": "blue mug", "size": "larger", "day": "2023-02-29"}
GOOD["parts"], BAD["parts"] = [777], [778]
TEMPLATES = Path(os.environ.get("LLAMA_SOURCE", ""), "models/templates")
UNBOUND = {
    "no place for a schema": [
        *("google-gemma-4-31B-it", "Kimi-K3"),
        *("LFM2-8B-A1B", "LFM2.5-8B-A1B", "LFM2.5-Instruct", "LFM2.5-VL"),
    ],
    "another call id than the template's": [
        *("Mistral-Small-3.2-24B-Instruct-2506", "upstage-Solar-Open-100B")
    ],
    "a trigger that is in the prompt": ["meetkai-functionary-medium-v3.2"],
    "a trigger that the reciter cannot spell": ["deepseek-ai-DeepSeek-R1-Distill-Qwen-32B"],
}
"""What llama.cpp's grammar has, for each template whose own calls cannot be tried against it."""


@pytest.mark.parametrize("name", sorted(each.stem for each in TEMPLATES.glob("*.jinja")))
def test_a_call_in_any_templates_own_format_obeys_its_schema(composer, name):
    for reason, names in UNBOUND.items():
        if name in names:
            pytest.skip(f"its grammar has {reason}")
    if name.endswith("-tts"):
        pytest.skip("it is a speech model's")
    composer = composer((TEMPLATES / f"{name}.jinja").read_text())
    request = {"messages": recitals.ASKED, "tools": [chat.tool("order", ORDER)]}
    if not (grammar := composer.compose(recitals.body_of(request).conversation()).grammar):
        pytest.skip("it writes no calls")

    def is_allowed(key, value):
        """Up to the character after the value. Some templates end a past turn in another way."""
        reply = recitals.reply_of(composer, request, recitals.calling("order", {key: value}))
        written = value[0] if isinstance(value, list) else value
        end = reply.rindex(str(written)) + len(str(written)) + 1
        tokens = composer.vocabulary.tokenize(reply[:end], add_special=False)
        return composer.compiler.compile(grammar).allows(tokens)

    keys = [key for key in GOOD if (key, name) != ("parts", "openbmb-MiniCPM5-1B")]  # No brackets.
    assert [key for key in keys if is_allowed(key, GOOD[key])] == keys
    assert [key for key in keys if is_allowed(key, BAD[key])] == []
