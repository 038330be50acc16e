"""Grammars against two real tokenizers: byte-pair, and one that puts a space before any text."""

import json
import random
import re
import socket

import jsonschema
import pytest

from spectune.runtime.backends.llama.model.weights import Weights
from spectune.runtime.errors import RequestError
from spectune.runtime.structured.grammar.compiler import Compiler
from spectune.runtime.structured.grammar.gbnf import from_gbnf
from spectune.runtime.structured.grammar.source import Schema
from support.chat import WEATHER
from support.grammars import matches

SUMS = 'root ::= sum\nsum ::= [0-9] | "(" sum " plus " sum ")" | [a-c] "é"'
ORDER = {
    "type": "object",
    "properties": {
        "colour": {"enum": ["red", "green", "grün", "<|im_end|>", "</s>"]},
        "sizes": {"type": "array", "items": {"$ref": "#/$defs/size"}, "maxItems": 3},
        "note": {"anyOf": [{"type": "null"}, {"type": "string", "pattern": "^[a-z\\\\]{2,4}$"}]},
    },
    "required": ["colour", "sizes"],
    "$defs": {"size": {"type": "integer", "minimum": -3, "maximum": 40}},
}


@pytest.fixture(scope="module", params=["small_model", "tiny_model"])
def weights(request):
    weights = Weights(request.getfixturevalue(request.param))
    yield weights
    weights.close()


@pytest.fixture(scope="module")
def vocabulary(weights):
    return weights.vocabulary


@pytest.fixture(scope="module")
def compiler(weights):
    return Compiler(weights)


def wander(constraint, vocabulary, rng):
    """Draws from the mask until the end, and checks that the other questions agree with it."""
    tokens = []
    while True:
        draft = []  # A draft, which is then thrown away.
        while (forced := constraint.forced(draft)) is not None:
            draft.append(forced)
            assert constraint.allows(draft)
        mask = constraint.mask()
        allowed = mask.nonzero()[0].tolist()
        others = [*rng.sample(range(vocabulary.size), 30), *vocabulary.end_tokens, *range(20)]
        for token in others + allowed[:30]:
            assert constraint.allows([token]) == mask[token]
        if draft:
            assert allowed == draft[:1]
        token = rng.choice(allowed)
        constraint.accept(token)
        if vocabulary.is_end(token):
            return b"".join(map(vocabulary.piece, tokens)).decode()
        tokens.append(token)


@pytest.mark.parametrize("schema", [WEATHER, ORDER], ids=["weather", "order"])
def test_any_walk_through_a_schema_is_valid_and_mask_allows_and_forced_agree(
    compiler, vocabulary, schema
):
    for seed in range(12):
        text = wander(compiler.compile(Schema(schema)), vocabulary, random.Random(seed))
        jsonschema.validate(json.loads(text), schema | {"additionalProperties": False})


def test_any_walk_through_a_recursive_grammar_is_in_its_language(compiler, vocabulary):
    for seed in range(12):
        text = wander(compiler.compile(from_gbnf(SUMS)), vocabulary, random.Random(seed))
        text = re.sub("[0-9]|[a-c]é", "0", text)
        while "(0 plus 0)" in text:
            text = text.replace("(0 plus 0)", "0")
        assert text == "0"


def test_a_schemas_keys_are_forced_and_an_unusual_spelling_of_them_is_not_allowed(
    compiler, vocabulary
):
    constraint, forced = compiler.compile(Schema(WEATHER)), []
    while (token := constraint.forced(forced)) is not None:
        forced.append(token)
    assert b"".join(map(vocabulary.piece, forced)).startswith(b'{"city')
    assert constraint.forced([forced[0], forced[0]]) is None
    assert not constraint.allows([*forced[:1], 2, *forced[1:]])
    assert [each for each in range(vocabulary.size) if constraint.allows([each])] == forced[:1]


@pytest.mark.parametrize("recursion", ["", '\nunused ::= "x" unused?'], ids=["regular", "nested"])
@pytest.mark.parametrize(
    ("gbnf", "good", "bad"),
    [
        ('root ::= word "s"\nword ::= [a-z]+', ["cats", "ss"], ["cat", "s"]),
        ('root ::= ("a" | "ab") "bc"', ["abc", "abbc"], ["ab"]),
        (r'root ::= "\u00e9\x41\U0001F98A" [\u4e00-\u9fff]', ["éA🦊漢"], ["éA🦊a"]),
        (r'root ::= "^-]/\\\"." [^\]"/&&a-c] [+-]', ['^-]/\\".d-'], ['^-]/\\".b-', '^-]/\\"xd-']),
        (r"root ::= [a\-z^] .", ["-\n", "^x"], ["bx"]),
        ('root ::= "a"{2,3} ("b" |) "c"{0} "" # a note', ["aa", "aaab"], ["a", "aaaa", "aac"]),
        ('root ::= my-x my_x start\nmy-x ::= "1"\nmy_x ::= "2"\nstart ::= "3"', ["123"], ["113"]),
        ('root ::= "a" # a note\n\n  | "b"\n  | x\nx ::= "c"', ["a", "b", "c"], ["", "ab"]),
        ('root ::=\n  | "a"\n  | "b"', ["", "a", "b"], ["ab"]),
        ('root ::= "a"{2}? "b"{1,99999999999}', ["b", "aabb"], ["ab", "aa"]),
        (f"root ::= {'([a] | [b] ' * 40}[c]{')' * 40}", ["a", "b" * 40 + "c"], ["bc", "b" * 40]),
    ],
)
def test_gbnf_means_what_it_means_in_llama_cpp(compiler, gbnf, good, bad, recursion):
    grammar = from_gbnf(gbnf + recursion)
    assert [text for text in good + bad if matches(compiler, grammar, text)] == good


@pytest.mark.parametrize(
    ("schema", "text", "is_valid"),
    [
        ({"properties": {"a": {}}}, '{"a": 1, "b": 2}', False),
        ({"properties": {"a": {}}, "additionalProperties": True}, '{"a": 1, "b": 2}', True),
        ({"properties": {"a": {}}, "required": ["a", "b"]}, '{"a": 1, "b": 2}', True),
        ({"allOf": [{"properties": {"a": {}}}, {"required": ["b"]}]}, '{"a": 1, "b": 2}', True),
        ({"type": "object"}, '{"b": [2, {}]}', True),
    ],
)
def test_an_object_gets_only_the_properties_listed_unless_it_needs_more(
    compiler, schema, text, is_valid
):
    assert matches(compiler, Schema(schema), text) == is_valid


def test_a_remote_reference_is_refused_and_never_fetched(compiler):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"
        with pytest.raises(RequestError, match="cannot be used"):
            compiler.compile(Schema({"$ref": url}))
        with pytest.raises(BlockingIOError):
            listener.accept()


def chained_schema(links, depth):
    def nested(inner):
        for _ in range(depth):
            inner = {"type": "array", "items": inner}
        return inner

    parts = {f"d{at}": nested({"$ref": f"#/$defs/d{at + 1}"}) for at in range(links)}
    return Schema({"$ref": "#/$defs/d0", "$defs": parts | {f"d{links}": {"type": "null"}}})


def chained_gbnf(links, depth):
    rules = [f"r{at} ::= {'(r0 | [a] ' * depth}r{at + 1}{')' * depth}" for at in range(links)]
    return from_gbnf("\n".join(["root ::= r0", *rules, f'r{links} ::= "z"']))


def test_the_deepest_grammars_within_the_limits_compile(compiler):
    assert matches(compiler, chained_schema(19, 60), "[]")
    assert matches(compiler, chained_schema(399, 0), "null")
    assert not matches(compiler, chained_gbnf(57, 20), "a")


@pytest.mark.parametrize(
    ("grammar", "words"),
    [
        (lambda: chained_schema(5000, 0), "references are nested too deeply"),
        (lambda: from_gbnf("root ::= " + '"a"? ' * 13_000), "repeated items in one sequence"),
        (lambda: from_gbnf('root ::= "a"{3,2}'), "bounds are out of order"),
        (lambda: from_gbnf('root ::= "a"{2147483648}'), "least number of repetitions"),
        (lambda: from_gbnf(r'root ::= "\ud800"'), "not a character"),
        (lambda: from_gbnf("root ::= [] [a]"), "class is empty"),
        (lambda: chained_gbnf(250, 20), "depth of the grammar's rules is"),
        (
            lambda: Schema({"properties": {str(at): {} for at in range(1001)}}),
            "number of an object's keys",
        ),
        (lambda: Schema({"description": "a" * 2**20}), "size of the schemas"),
        (lambda: from_gbnf('root ::= "a" #' + "a" * 2**16), "size of the grammar"),
        (lambda: from_gbnf(f"root ::= {'(' * 5000}.{')' * 5000}"), "nested too deeply"),
        (lambda: from_gbnf('root ::= "a" root'), "Too many items"),
        (lambda: from_gbnf("root ::= root"), "no text matches"),
        (lambda: Schema({"$ref": "#"}), "no text matches"),
        (lambda: Schema({"type": "string", "pattern": "("}), "pattern is not valid: unclosed"),
    ],
)
def test_a_grammar_that_would_crash_or_hang_the_library_is_refused(compiler, grammar, words):
    def begin():
        constraint = compiler.compile(grammar())
        for _ in range(3):
            constraint.accept(int(constraint.mask().argmax()))

    with pytest.raises(RequestError, match=words):
        begin()
