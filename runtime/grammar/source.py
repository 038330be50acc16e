"""A grammar before it is compiled: Lark rules, a JSON schema, or rules that refer to others."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from spectune.runtime.errors import RequestError

MAX_SCHEMA_BYTES = 2**20
"""All of a request's schemas together. A coding agent's tools take about 100 kB."""
MAX_DEPTH = 1200
"""llguidance follows references on the C stack, and 8 MB of it hold about 2,500 levels."""
MAX_WIDTH = 1000
"""Entries of any one object or list but an enum. Some cost stack too, and some quadratic time."""

ANY_TEXT = r"/(?s:.*)/"


@dataclass(frozen=True, slots=True)
class Schema:
    document: Mapping[str, Any]
    is_strict: bool = False
    """Whether a keyword that cannot be enforced is an error. Otherwise it is skipped."""


@dataclass(frozen=True, slots=True)
class Rules:
    """Lark rules that begin at `start`. They refer to each of `parts` as `@name`."""

    lark: str
    parts: Mapping[str, "Grammar"] = field(default_factory=dict)


Grammar = Schema | Rules


def literal(text: str) -> str:
    """`text` as a Lark string."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def serialize(grammar: Grammar) -> str:
    """llguidance's own form, in which the first grammar is the whole."""
    entries = _entries("whole", grammar)
    size_bytes = sum(len(json.dumps(each.get("json_schema", ""))) for each in entries)
    check_limit("The size of the schemas in bytes", size_bytes, MAX_SCHEMA_BYTES)
    return json.dumps({"grammars": entries})


def check_limit(subject: str, amount: int, limit: int) -> None:
    if amount > limit:
        raise RequestError(f"{subject} is {amount}, over the limit of {limit}. Simplify it.")


def _entries(name: str, grammar: Grammar) -> list[dict[str, Any]]:
    if isinstance(grammar, Schema):
        return [{"name": name, "json_schema": _prepared(grammar)}]
    parts = [entry for each in grammar.parts.items() for entry in _entries(*each)]
    return [{"name": name, "lark_grammar": grammar.lark}, *parts]


def _prepared(schema: Schema) -> dict[str, Any]:
    objects = list(_objects(schema.document, 1))
    _check_shape(objects)
    # With fixed separators, keys and punctuation are forced, so they are drafted for free. Nor can
    # a model pad an answer with white space for ever.
    options = {
        "whitespace_flexible": False,
        "item_separator": ", ",
        "key_separator": ": ",
        "lenient": not schema.is_strict,
        "coerce_one_of": not schema.is_strict,
    }
    is_merged = any("allOf" in each for each, _ in objects)
    return {**(schema.document if is_merged else _closed(schema.document)), "x-guidance": options}


def _objects(value: Any, depth: int) -> Iterator[tuple[Mapping[str, Any], int]]:
    if isinstance(value, Mapping):
        yield value, depth
        for inner in value.values():
            yield from _objects(inner, depth + 1)
    elif isinstance(value, list):
        for inner in value:
            yield from _objects(inner, depth)


def _check_shape(objects: list[tuple[Mapping[str, Any], int]]) -> None:
    """A chain of references meets each target once, so the deepest uses of all bound its depth."""
    # Under an inner $id, the same reference can mean another target.
    has_scopes = any(isinstance(each.get("$id", each.get("id")), str) for each, _ in objects[1:])
    deepest: dict[str | int, int] = {}
    for number, (each, depth) in enumerate(objects):
        if isinstance(reference := each.get("$ref"), str):
            target = number if has_scopes else reference
            deepest[target] = max(depth, deepest.get(target, 0))
        lists = [inner for key, inner in each.items() if isinstance(inner, list) and key != "enum"]
        check_limit("The width of a schema", max(map(len, [each, *lists])), MAX_WIDTH)
    check_limit("The depth of a schema's references", sum(deepest.values()), MAX_DEPTH)


def _closed(schema: Any) -> Any:
    """As in llama-server, an object that lists its properties gets no others unless it says so.

    An object that is only one part of a description stays open, or the parts would contradict.
    """
    if not isinstance(schema, Mapping):
        return schema
    closed, listed = dict(schema), schema.get("properties")
    if isinstance(listed, dict):
        if closed.keys() & {"anyOf", "oneOf", "$ref"}:
            return schema
        required = schema.get("required", [])
        is_whole = isinstance(required, list) and all(str(each) in listed for each in required)
        if is_whole and "minProperties" not in schema:
            closed.setdefault("additionalProperties", False)
    for key, inner in schema.items():
        if key in ("properties", "$defs", "definitions") and isinstance(inner, dict):
            closed[key] = {name: _closed(each) for name, each in inner.items()}
        elif key in ("anyOf", "oneOf", "prefixItems") and isinstance(inner, list):
            closed[key] = [_closed(each) for each in inner]
        elif key in ("items", "additionalProperties"):
            closed[key] = _closed(inner)
    return closed
