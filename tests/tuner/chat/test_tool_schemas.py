"""No schema that a generator writes is refused as a tool's, whatever the format."""

import json
import re
from datetime import date
from decimal import Decimal
from typing import Annotated, Any, Literal

import pytest
from pydantic import BaseModel, Field
from structlog.testing import capture_logs

from spectune.runtime.llama.weights import Weights
from spectune.tuner.chat.composer import Composer
from spectune.tuner.chat.conversation import Conversation, Tool
from spectune.tuner.config import Config
from support import chat, reciter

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
    loaded[0].close()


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


def test_what_is_left_of_a_loosened_schema_binds_and_the_model_is_shown_all_of_it(composer):
    composer = composer(chat.HERMES)
    for name in ODD:
        tools = [Tool("odd", "", SCHEMAS[name]), Tool("weather", "", chat.WEATHER)]
        conversation = Conversation(USER, tools)
        assert (
            json.dumps(SCHEMAS[name]["properties"]["x"]) in composer.text(conversation)
            or name == "huge"
        )
        assert allows(composer, conversation, call("odd", {"n": 1})), name
        assert not allows(composer, conversation, call("odd", {"n": "1"})), name
    assert not allows(composer, conversation, call("weather", {"city": "Oslo", "days": 8}))


def test_the_log_names_what_a_strict_tool_lost_once(composer):
    composer, tool = composer(chat.HERMES), Tool("odd", "", SCHEMAS["empty enum"], is_strict=True)
    with capture_logs() as events:
        for _ in range(2):
            composer.compose(Conversation(USER, [tool]))
    assert [(each["log_level"], each["keywords"]) for each in events] == [("warning", ["enum"])]
