"""Simpler schemas, for one that llama.cpp refuses. Each allows at least what the last did."""

from collections.abc import Iterator, Mapping
from typing import Any

from spectune.runtime.chat.values import Json

_TYPES = {"array", "boolean", "integer", "null", "number", "object", "string"}
_NOTES = {"$comment", "$schema", "default", "deprecated", "description", "examples", "title"}
_SCALAR = {"format", "maxItems", "maxLength", "minItems", "minLength", "pattern"}
_SCALAR |= {"exclusiveMaximum", "exclusiveMinimum", "maximum", "minimum"}
_BY_NAME = "properties", "$defs", "definitions"
_LISTS = "allOf", "anyOf", "oneOf", "prefixItems"


def simpler(schema: Json) -> Iterator[tuple[Json, list[str]]]:
    """Each comes with the keywords that it lacks."""
    for keeps_scalars in True, False:
        lost: set[str] = set()
        yield _tidied(schema, keeps_scalars, lost), sorted(lost)
    lost = set()
    outline = _tidied(schema, False, lost)
    keys = {
        name: {"type": value["type"]} if "type" in value else {}
        for name, value in outline.get("properties", {}).items()
    }
    top = {name: outline[name] for name in ("type", "required") if name in outline}
    yield top | ({"properties": keys} if keys else {}), sorted(lost | {"properties"})
    yield {"type": "object"}, sorted(schema.keys() - _NOTES - {"type"})


def with_items(schema: Any) -> Any:
    """Gives each array a schema for its items. gpt-oss's template fails on one without."""
    if isinstance(schema, list):
        return [*map(with_items, schema)]
    if not isinstance(schema, Mapping):
        return schema
    inner = {k: v if k in ("const", "enum") else with_items(v) for k, v in schema.items()}
    lacks = inner.get("type") == "array" and not isinstance(inner.get("items"), Mapping)
    return inner | {"items": {}} if lacks else inner


def _tidied(schema: Any, keeps_scalars: bool, lost: set[str]) -> dict[str, Any]:
    """Without boolean schemas, empty lists and references by anything but a pointer."""
    if not isinstance(schema, Mapping):
        lost.update(["false"] * (schema is False))
        return {}

    def inner(each: Any) -> dict[str, Any]:
        return _tidied(each, keeps_scalars, lost)

    kept: dict[str, Any] = {}
    for key, value in schema.items():
        if key in _BY_NAME and isinstance(value, Mapping):
            kept[key] = {name: inner(each) for name, each in value.items()}
        elif key in (*_LISTS, "items") and isinstance(value, list) and value:
            kept[key] = [inner(each) for each in value]
        elif key == "additionalProperties" and isinstance(value, bool):
            kept[key] = value
        elif key in ("items", "additionalProperties") and not isinstance(value, list):
            kept[key] = inner(value)
        elif _is_sound(key, value) or (key in _SCALAR and keeps_scalars and value is not None):
            kept[key] = value
        elif key not in _NOTES and value is not None:
            lost.add(key)
    return kept


def _is_sound(key: str, value: Any) -> bool:
    match key, value:
        case "type", str():
            return value in _TYPES
        case "type", [_, *_]:
            return all(isinstance(each, str) and each in _TYPES for each in value)
        case "$ref", str():
            return value.startswith("#/")
        case ("enum", [_, *_]) | ("required", [*_]) | ("const", _):
            return True
    return False
