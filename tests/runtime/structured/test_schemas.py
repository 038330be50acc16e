"""Schemas as generators write them: taken, enforced where that can be, and never tightened."""

import datetime
import json
import random
import re
import sys
from decimal import Decimal
from itertools import permutations
from typing import Annotated, Any, Literal

import jsonschema
import pytest
from fuzz import grammars as fuzz
from pydantic import BaseModel, Field
from structlog.testing import capture_logs

from spectune.runtime.backends.llama.model.weights import Weights
from spectune.runtime.errors import RequestError
from spectune.runtime.structured.grammar import compiler as compiling
from spectune.runtime.structured.grammar.compiler import Compiler
from spectune.runtime.structured.grammar.gbnf import from_gbnf
from spectune.runtime.structured.grammar.schema.patterns import UnenforceableError, whole_match
from spectune.runtime.structured.grammar.source import Schema
from support.grammars import END, matches, walk

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


@pytest.fixture(scope="module")
def weights(tiny_model):
    weights = Weights(tiny_model)
    yield weights
    weights.close()


@pytest.fixture(scope="module")
def vocabulary(weights):
    return weights.vocabulary


@pytest.fixture(scope="module")
def compiler(weights):
    return Compiler(weights)


def taken(compiler, schema, values):
    texts = [json.dumps(each, ensure_ascii=False) for each in values]
    return [json.loads(text) for text in texts if matches(compiler, Schema(schema), text)]


def loosened(compiler, schema):
    with capture_logs() as events:
        compiler.compile(Schema(schema))
    return [keyword for event in events for keyword in event["keywords"]]


def text(pattern, **more):
    return STRING | {"pattern": pattern} | more


def record(required="", optional="", **more):
    properties = dict.fromkeys([*required, *optional], INTEGER)
    return {"type": "object", "properties": properties, "required": [*required]} | more


def ones(*spellings):
    return [dict.fromkeys(each, 1) for each in spellings]


ENFORCED = [
    (text(r"^[a-z[\]]+$"), ["a[]"], ["A", ""]),
    (text("^{[a-z]+}$"), ["{ab}"], ["ab", "{}"]),
    (text(r"^[\w-.]+\/[^]$"), ["a-./\n"], ["é/a"]),
    (text(r"^[a&&b~~]\ud83e\udd8a\cJ$"), ["&🦊\n"], ["c🦊\n"]),
    (text("^a|(b$|^c$)"), ["ax", "xb", "c"], ["xa", "bx", "cc"]),
    (text(r"(?i)\A\p{L}b\z"), ["éB"], ["1b"]),
    (text(r"^\d\d:\d\d$", format="time"), ["12:30"], ["12:30:00Z"]),
    (record("", "a") | {"required": None, "maxProperties": None}, ones("", "a"), [{"a": ""}]),
    ({"anyOf": [{"not": {}}, INTEGER]}, [3], ["a", 1.5, None, {}]),
    ({"type": ["string", "null"], "not": {"type": "null"}}, ["a"], [None]),
    ({"properties": {"a": {"not": {}}, "b": True}}, ones("", "b"), ones("a")),
    (INTEGER | {"minimum": 1 - 2**53, "maximum": 2**53 - 1}, [2**53 - 1], [2**53 + 2]),
    ({"type": "NUMBER", "minimum": 0, "exclusiveMinimum": True}, [0.5], [0]),
    (STRING | {"enum": ["a", 1, "abc"], "maxLength": 2, "nullable": True}, ["a", None], [1, "abc"]),
    ({"enum": [{"a": [1]}, [], 2.0]}, [{"a": [1]}, [], 2], [{"a": []}, [1], {}]),
    ({"items": [STRING], "additionalItems": INTEGER, "minItems": 2}, [["a", 1]], [["a"], [1, 1]]),
    ({"prefixItems": [INTEGER, False]}, [[], [1]], [[1, 1]]),
    (
        record("a", "bc", minProperties=2, maxProperties=2, additionalProperties=False),
        ones("ab", "ca"),
        ones("a", "bc", "abc"),
    ),
    (record("a", additionalProperties=STRING), [{"z": "", "a": 1}], [{"a": ""}, {"a": 1, "z": 1}]),
    ({"propertyNames": {"enum": ["a", "b"]}, "maxProperties": 1}, ones("", "b"), ones("c", "ab")),
    ({"patternProperties": {"^a": STRING}}, [{"ab": "", "b": 1}], [{"ab": 1}]),
    ({"patternProperties": {"": INTEGER}}, ones("", "xy"), [{"x": ""}]),
    ({"oneOf": [record("a") | {"properties": {"a": {"const": n}}} for n in (1, 2)]}, ones("a"), []),
    ({"$id": "T", "type": "array", "items": {"$ref": "T"}}, [[[], [[]]]], [[1]]),
    ({"properties": {"a": {"$ref": "#", "required": ["a"]}}, "type": "object"}, [{}], [{"a": {}}]),
    (DRAFT_7 | {"$ref": "#/definitions/a", "maximum": 0, "definitions": {"a": INTEGER}}, [1], [""]),
]
LOOSENED = [
    (text(r"^(?!\.)[a-z.]+$"), ["pattern"], [".A"], [1]),
    (text(r"\bid\b", maxLength=2), ["pattern"], ["x"], ["xyz"]),
    (text(r"^(a)\1$"), ["pattern"], ["b"], [None]),
    (text(r"^\p{Nothing}$"), ["pattern"], ["b"], [None]),
    (text("a?" * 40_000), ["pattern"], ["b"], [1]),
    (STRING | {"format": "binary", "maxLength": 2**63}, ["format", "maxLength"], ["a"], [1]),
    (INTEGER | {"minimum": -(2**63), "maximum": 2**63}, ["maximum", "minimum"], [2**63], [0.5]),
    ({"type": "number", "minimum": 0, "maximum": 1.797e308}, ["maximum"], [0.5], [-1]),
    (
        {"type": "array", "uniqueItems": True, "maxItems": 2**32},
        ["maxItems", "uniqueItems"],
        [[1, 1]],
        [1],
    ),
    ({"oneOf": [INTEGER, {"type": "number"}]}, ["oneOf"], [1, 0.5], ["a"]),
    (INTEGER | {"not": {"minimum": 3}}, ["not"], [1, 4], ["a"]),
    (record("", "a") | {"required": True}, ["required"], ones("a"), [{"a": ""}]),
    (record("a", dependentRequired={"a": ["b"]}), ["dependentRequired"], ones("ab"), ones("b")),
    (
        {"allOf": [record(each, additionalProperties=False) for each in "ab"]},
        ["additionalProperties"],
        ones("ab"),
        ones("a", "abc"),
    ),
    (
        {
            "anyOf": [{"not": {"$ref": "#/$defs/any"}}, INTEGER],
            "$defs": {"any": {"type": ["string", "number", "null", "array"], "items": {}}},
        },
        ["not"],
        [1, {}],
        ["a", None, 0.5],
    ),
]


@pytest.mark.parametrize(("schema", "good", "bad"), ENFORCED)
def test_a_schema_is_enforced(compiler, schema, good, bad):
    assert loosened(compiler, schema) == []
    assert taken(compiler, schema, good + bad) == good


@pytest.mark.parametrize(("schema", "keywords", "good", "bad"), LOOSENED)
def test_only_what_cannot_be_enforced_is_loosened_and_the_log_says_so_once(
    compiler, schema, keywords, good, bad
):
    assert loosened(compiler, schema) == keywords
    assert loosened(compiler, schema) == []
    assert taken(compiler, schema, good + bad) == good


def violation(compiler, schema, value):
    return compiler.violation("It", Schema(schema), json.dumps(value))


@pytest.mark.parametrize(("schema", "good", "bad"), ENFORCED)
def test_the_check_of_a_finished_answer_reads_a_schema_as_the_grammar_does(
    compiler, schema, good, bad
):
    assert [each for each in good + bad if not violation(compiler, schema, each)] == good


UNIQUE = {"type": "array", "uniqueItems": True}
BEYOND_GRAMMARS = [
    (UNIQUE, [1, 2], [1, 1.0], "uniqueItems"),
    (text(r"^(?!\.)[a-z.]+$"), "a.", ".a", "pattern"),
    (text(r"^(a)\1$"), "aa", "ab", "pattern"),
    (text(r"^\d$"), "1", "\N{ARABIC-INDIC DIGIT ONE}", "pattern"),
    (STRING | {"format": "json-pointer"}, "/a", "a", "format"),
    (text("^2023", format="date"), "2023-02-28", "2023-02-29", "format"),
    ({"oneOf": [INTEGER, {"type": "number"}]}, 0.5, 1, "oneOf"),
    (INTEGER | {"not": {"minimum": 3}}, 2, 3, "not"),
    ({"if": INTEGER, "then": {"minimum": 1}}, 1, 0, "minimum"),
    ({"contains": STRING}, [1, ""], [1], "contains"),
    ({"dependentRequired": {"a": ["b"]}}, {"b": 1}, {"a": 1}, "required"),
    (INTEGER | {"maximum": 2**63}, 2**63, 2**63 + 1, "maximum"),
    (
        {"properties": {"default": UNIQUE | {"examples": {}}}},
        {},
        {"default": [1, 1]},
        "uniqueItems",
    ),
]


@pytest.mark.parametrize(("schema", "good", "bad", "keyword"), BEYOND_GRAMMARS)
def test_the_check_names_a_keyword_that_no_grammar_enforces(compiler, schema, good, bad, keyword):
    assert not violation(compiler, schema, good)
    assert keyword in violation(compiler, schema, bad)


def test_a_check_that_would_never_end_is_stopped(compiler, monkeypatch):
    monkeypatch.setattr(compiling, "COMPILE_SECONDS", 0.2)
    monkeypatch.setattr(compiling, "COMPILE_SECONDS_PER_MIB", 0)
    with pytest.raises(RequestError, match="too costly"):
        violation(compiler, {"items": text(r"^(?=(a|aa)+\1b|)")}, ["a" * 24] * 3000)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [({"maximum": "5"}, "/maximum"), ({"$ref": "https://example.com/a"}, "example.com")],
)
def test_a_strict_schema_that_nothing_could_be_checked_against_is_refused(compiler, schema, cause):
    with pytest.raises(RequestError, match=f"It is not valid.*{cause}"):
        compiler.check_schemas({"It": Schema(schema)})


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date", ["2024-02-29", "2000-02-29", "2023-12-31"], ["2023-02-29", "1900-02-29"]),
        ("time", ["12:00:00.123456Z"], [f"12:00:00.{'0' * 10}Z"]),
        ("date-time", ["2024-02-29T12:00:00.5Z"], ["2023-02-29T12:00:00Z"]),
        ("duration", ["P3DT12H"], [f"PT1{'0' * 10}S"]),
    ],
)
def test_a_format_has_only_real_days_and_few_digits(compiler, name, good, bad):
    assert taken(compiler, STRING | {"format": name}, good + bad) == good


@pytest.mark.parametrize("bounds", [{}, {"minimum": 0, "maximum": 1}])
def test_a_number_cannot_go_on_for_ever_but_a_string_of_digits_can(compiler, bounds):
    zero, digits = 3 + ord("0"), "0." + "0" * 30
    number = compiler.compile(Schema({"items": {"type": "number"} | bounds}), f"[{digits}")
    assert not number.allows([zero])
    assert not number.mask()[zero]
    assert number.allows([3 + ord("]"), END])
    assert compiler.compile(Schema(STRING), f'"pi: {digits}').allows([zero])


def spelled(keys):
    return "{" + ", ".join(f'"{key}": 1' for key in keys) + "}"


def test_an_object_with_optional_keys_takes_any_order_and_each_key_once(compiler):
    schema = Schema(record("ab", "cd"))
    for keys in [*permutations("abc"), "dbca", "ba"]:
        assert matches(compiler, schema, spelled(keys))
    for keys in "abcc", "aba", "cda", "abe", "":
        assert not matches(compiler, schema, spelled(keys))


def test_required_keys_alone_keep_their_order(compiler):
    orders = [
        each for each in ("ab", "ba") if matches(compiler, Schema(record("ab")), spelled(each))
    ]
    assert orders == ["ab"]


@pytest.mark.parametrize(("required", "optional"), [(0, 64), (63, 1), (70, 3), (2, 200)])
def test_a_wide_objects_optional_keys_may_come_anywhere(compiler, required, optional):
    owed, free = [f"r{n}" for n in range(required)], [f"o{n}" for n in range(optional)]
    schema = Schema(record(owed, free))
    assert matches(compiler, schema, spelled([*reversed(free), *owed]))
    assert not matches(compiler, schema, spelled([*owed, "o0", "o0"]))
    assert matches(compiler, schema, spelled([*owed[1:], "o0"])) == (not owed)


def test_a_long_bounded_string_does_not_run_the_lexer_dry(compiler):
    constraint = compiler.compile(Schema(text("^[a-z]*$", maxLength=50_000)), begun='"')
    for _ in range(10_000):
        constraint.accept(3 + ord("a"))
    assert constraint.allows([3 + ord('"'), END])


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(9, ge=-(2**63), le=2**63 - 1)


class Dog(BaseModel):
    kind: Literal["dog"]
    weight: float = Field(1.5, ge=-sys.float_info.max, le=sys.float_info.max)


class Sale(BaseModel):
    price: Decimal = Field(max_digits=5, decimal_places=2)
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    day: datetime.date | None = None
    tags: set[str] = set()
    place: tuple[int, str] = (1, "a")
    notes: dict[Annotated[str, Field(pattern="^n")], Any] = {}
    earlier: list["Sale"] = []


@pytest.mark.parametrize("mode", ["validation", "serialization"])
def test_what_pydantic_writes_serves_as_an_answer(compiler, mode):
    first = Sale(price="1.25", pet=Cat(kind="cat"), day="2024-02-29", notes={"n": [None]})
    sale = Sale(price="3", pet=Dog(kind="dog"), tags={"a"}, earlier=[first])
    schema = Sale.model_json_schema(mode=mode)
    good = json.dumps(dict(reversed(sale.model_dump(mode="json").items())))
    for arguments in good, good.replace("cat", "cow"):
        assert matches(compiler, Schema(schema), arguments) == (arguments == good)


def test_a_pattern_is_found_where_python_finds_it():
    rng, compared = random.Random(0), 0
    pieces = [*"ab^$|().*+?", "[^a]", r"\d", r"[\Wb]", "{1,2}", "(?:", "(a|", "b)"]
    for _ in range(4000):
        pattern = "".join(rng.choices(pieces, k=rng.randint(1, 7)))
        try:
            theirs, ours = re.compile(pattern, re.A), re.compile(whole_match(pattern))
        except (re.error, UnenforceableError):
            continue
        compared += 1
        for sample in ("".join(rng.choices("ab1-", k=rng.randrange(5))) for _ in range(8)):
            assert bool(ours.fullmatch(sample)) == bool(theirs.search(sample)), (pattern, sample)
    assert compared > 500


def test_a_walk_through_a_random_schema_is_valid_unless_it_was_loosened(compiler, vocabulary):
    checked = 0
    for seed in range(120):
        rng = random.Random(seed)
        source = json.dumps(fuzz.schema(rng))
        # Python reads patterns in its own way, and the standard has no "nullable".
        if len(source) > 2000 or re.search(r'"(pattern|nullable|\$schema|\$id)', source):
            continue
        schema = json.loads(source)
        try:
            jsonschema.Draft202012Validator.check_schema(schema)
            with capture_logs() as events:
                constraint = compiler.compile(Schema(schema))
        except (jsonschema.SchemaError, RequestError):
            continue
        if (answer := walk(constraint, vocabulary, rng)) and not events:
            jsonschema.validate(json.loads(answer), schema)
            checked += 1
    assert checked > 10


def test_a_random_grammar_compiles_or_is_refused_in_the_users_terms(compiler):
    outcomes = []
    for seed in range(100):
        try:
            outcomes.append(
                compiler.compile(from_gbnf(fuzz.gbnf(random.Random(seed)))).mask().any()
            )
        except RequestError as error:
            assert not re.search(r"LEXEME|rule_|Expected token|spectune", str(error)), seed  # noqa: PT017
    assert len(outcomes) > 50
    assert all(outcomes)
