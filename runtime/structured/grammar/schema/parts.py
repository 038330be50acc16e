"""Resolves a schema's references and combinations into choices, each a list of plain parts."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from referencing import Registry, Resource, jsonschema
from referencing.exceptions import Unresolvable

from spectune.runtime.structured.grammar.source import unusable

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
"""Here "number" is one with a fraction, so that no value has two types."""
MAX_CHOICES = 256
"""The most choices from unions that are multiplied out. A single union may have any number."""
MAX_PARTS = 64
"""The most parts of one choice."""

_NUMERIC = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_KEYWORDS = {
    "object": {
        *("properties", "required", "patternProperties", "additionalProperties", "propertyNames"),
        *("minProperties", "maxProperties", "unevaluatedProperties"),
        *("dependencies", "dependentRequired", "dependentSchemas"),
    },
    "array": {
        *("items", "prefixItems", "minItems", "maxItems"),
        *("uniqueItems", "contains", "unevaluatedItems"),
    },
    "string": {"pattern", "format", "minLength", "maxLength"},
    "number": _NUMERIC,
    "integer": _NUMERIC,
}
_GENERAL = {"enum", "const", "not", "if"}
_BINDING = _GENERAL.union({"type"}, *_KEYWORDS.values())
_COMBINING = {"$ref", "$dynamicRef", "$recursiveRef", "allOf", "anyOf", "oneOf"}
_OLD_DRAFTS = (jsonschema.DRAFT3, jsonschema.DRAFT4, jsonschema.DRAFT6, jsonschema.DRAFT7)


@dataclass(frozen=True, slots=True, eq=False)
class Part:
    """A schema, and the resolver of the references where it stands."""

    keywords: Mapping[str, Any]
    resolver: Any


Choice = tuple[Part, ...]
"""A value obeys a choice if it obeys all of its parts."""

OBJECT = Part({"type": "object"}, None)
_LEFT_OUT = Part({"additionalProperties": True}, None)
"""Stands for a part that is too much, and that may have listed keys."""
_NULL = Part({"type": "null"}, None)


class Document:
    def __init__(self, root: Any, is_plain: bool) -> None:
        self.is_plain = is_plain
        """Whether to leave out all patterns, and the bounds of strings and numbers."""
        self.loosened: set[str] = set()
        self.unions: list[list[Part]] = []
        """Each `oneOf` that was read as `anyOf`."""
        dialect = root.get("$schema") if isinstance(root, dict) else None
        self._draft = jsonschema.specification_with(str(dialect), jsonschema.DRAFT202012)
        self._parts: dict[int, tuple[Any, Part]] = {}
        self._choices: dict[Part, list[Choice]] = {}
        # A registry without a way to retrieve fetches nothing.
        registry = Registry[Any]()
        resource = self._draft.create_resource(root)
        try:
            resolver = registry.resolver_with_root(resource)
        except (AttributeError, TypeError):  # Its id is no address.
            resolver = registry.with_resource("", resource).resolver()
        self.root = self.part(root, Part({}, resolver), "$schema", is_placed=True)

    def part(self, schema: Any, outer: Part, keyword: str, is_placed: bool = False) -> Part:
        """Returns the same object for the same place, so that recursion comes to an end."""
        if id(schema) not in self._parts:
            keywords = _keywords_of(schema)
            resolver = outer.resolver if is_placed else self._scope(keywords, outer.resolver)
            # Generators write null for a keyword that is not set.
            keywords = {
                name: value
                for name, value in keywords.items()
                if value is not None or name == "const"
            }
            self._parts[id(schema)] = schema, Part(keywords, resolver)
        if not isinstance(schema, dict | bool | None):
            self.loosened.add(keyword)
        _, part = self._parts[id(schema)]
        return part

    def get(self, part: Part, keyword: str, kind: Any) -> Any:
        """Returns a keyword's value, or None if it is absent or makes no sense."""
        value = part.keywords.get(keyword)
        if value is None or isinstance(value, kind):
            return value
        self.loosened.add(keyword)
        return None

    def choices(self, parts: Iterable[Part]) -> list[Choice]:
        product: list[Choice] = [()]
        for part in parts:
            if part not in self._choices:
                self._choices[part] = []  # A reference straight back to it adds no value.
                self._choices[part] = self._expanded(part)
            product = self._multiplied(product, self._choices[part])
        return product

    def types(self, choice: Choice) -> list[str]:
        types = set(TYPES)
        for part in choice:
            if names := self.get(part, "type", str | list):
                named = _types_named(names)
                if part.keywords.get("nullable"):
                    named.add("null")
                types &= named
            negated = self.get(part, "not", dict | bool)
            if negated is not None:
                types -= self._banned(self.part(negated, part, "not"))
        return [kind for kind in TYPES if kind in types]

    def values(self, choice: Choice) -> dict[str, Any] | None:
        """Returns the only values allowed, or None if there is no list of them.

        Each is keyed by a text that equal values share.
        """
        lists = [[part.keywords["const"]] for part in choice if "const" in part.keywords]
        for part in choice:
            listed = self.get(part, "enum", list)
            if listed is not None:
                lists.append([*listed, None] if part.keywords.get("nullable") else listed)
        if not lists:
            return None
        shared = _by_text(lists[0])
        for listed in lists[1:]:
            others = _by_text(listed)
            shared = {text: value for text, value in shared.items() if text in others}
        return shared

    def _banned(self, part: Part) -> set[str]:
        """Returns the types of which `part` takes every value. Any more would ban too much."""
        if part.keywords.keys() == {"$ref"}:
            reference = self.get(part, "$ref", str)
            if reference:
                part = self._target(reference, part)
        keywords = part.keywords.keys()
        if part.keywords.get("not") in ({}, True):
            return set()
        named = _types_named(part.keywords.get("type") or "any")
        types = set()
        if not keywords & (_GENERAL | _COMBINING):
            types = {kind for kind in named if keywords.isdisjoint(_KEYWORDS.get(kind, ()))}
        if types != named:
            self.loosened.add("not")
        return types

    def _expanded(self, part: Part) -> list[Choice]:
        keywords = part.keywords.keys()
        product: list[Choice] = [(part,)] if keywords & _BINDING else [()]
        if reference := self.get(part, "$ref", str):
            target = self.choices([self._target(reference, part)])
            ignores_siblings = any(self._draft is draft for draft in _OLD_DRAFTS)
            product = target if ignores_siblings else self._multiplied(target, product)
        for schema in self.get(part, "allOf", list) or ():
            member = self.part(schema, part, "allOf")
            product = self._multiplied(product, self.choices([member]))
        for keyword in "anyOf", "oneOf":
            schemas = self.get(part, keyword, list)
            if not schemas:
                continue
            branches = [self.part(schema, part, keyword) for schema in schemas]
            union = [choice for branch in branches for choice in self.choices([branch])]
            product = self._multiplied(product, list(dict.fromkeys(union)))
            if keyword == "oneOf":
                self.unions.append(branches)
        self.loosened |= keywords & {"$dynamicRef", "$recursiveRef"}
        if "if" in keywords and keywords & {"then", "else"}:
            self.loosened.add("if")
        if part.keywords.get("nullable") is True and keywords & {"allOf", "anyOf", "$ref"}:
            product = [*product, (_NULL,)]
        return product

    def _multiplied(self, left: list[Choice], right: list[Choice]) -> list[Choice]:
        is_wide = min(len(left), len(right)) > 1 and len(left) * len(right) > MAX_CHOICES
        is_long = bool(left and right) and len(left[0]) + len(right[0]) > MAX_PARTS and left != [()]
        if is_wide or is_long:
            self.loosened.add("anyOf" if is_wide else "allOf")
            return [choice if _LEFT_OUT in choice else (*choice, _LEFT_OUT) for choice in left]
        return [tuple(dict.fromkeys(one + other)) for one in left for other in right]

    def _scope(self, keywords: Mapping[str, Any], resolver: Any) -> Any:
        if resolver is None or not isinstance(keywords.get("$id", keywords.get("id")), str):
            return resolver
        resource: Resource[Any] = self._draft.create_resource(dict(keywords))
        try:
            return resolver.in_subresource(resource)
        except (AttributeError, ValueError):  # It is no address.
            return resolver

    def _target(self, reference: str, part: Part) -> Part:
        try:
            found = part.resolver.lookup(reference)
        except (Unresolvable, AttributeError, LookupError, TypeError, ValueError) as error:
            cause = f"$ref {reference[:100]!r} points to nothing in it, and nothing is fetched."
            raise unusable(cause) from error
        return self.part(found.contents, Part({}, found.resolver), "$ref", is_placed=True)


def type_of(value: Any) -> str:
    if value is None:
        return "null"
    kinds = {dict: "object", list: "array", str: "string", float: "number", int: "integer"}
    return kinds.get(type(value), "boolean")


def _keywords_of(schema: Any) -> dict[str, Any]:
    if isinstance(schema, dict):
        return schema
    if schema is False:
        return {"not": {}}
    return {}


def _types_named(names: Any) -> set[str]:
    types: set[str] = set()
    for written in names if isinstance(names, list) else [names]:
        name = "null" if written is None else str(written).lower()
        if name != "any" and name not in TYPES:
            raise unusable(f"{str(written)[:100]!r} is not a type. Use one of {', '.join(TYPES)}.")
        if name == "any":
            types.update(TYPES)
        elif name == "number":
            types.update(("number", "integer"))
        else:
            types.add(name)
    return types


def _by_text(values: list[Any]) -> dict[str, Any]:
    return {json.dumps(value, sort_keys=True): value for value in map(_normal, values)}


def _normal(value: Any) -> Any:
    """Turns each whole float into an integer, since JSON Schema takes 1.0 to be 1."""
    if isinstance(value, dict):
        return {key: _normal(member) for key, member in value.items()}
    if isinstance(value, list):
        return [_normal(item) for item in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value
