"""A JSON schema as Lark rules. A keyword that they cannot enforce is left out, and named.

llguidance's own converter fixes the order of keys, so a model that writes one early loses those
before it. Even in its lenient mode, it refuses much that generators write. It is left the strings
and the numbers.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import combinations
from typing import Any

from spectune.runtime.structured.grammar.schema.objects import Keys
from spectune.runtime.structured.grammar.schema.parameters import parameters_of
from spectune.runtime.structured.grammar.schema.parts import OBJECT, Choice, Document, Part, type_of
from spectune.runtime.structured.grammar.schema.scalars import count, scalar
from spectune.runtime.structured.grammar.schema.shapes import (
    FIXED_PUNCTUATION,
    FREE_PUNCTUATION,
    Array,
    Object,
)
from spectune.runtime.structured.grammar.source import Hole, unusable

_MAX_COMPARED_CHOICES = 100
_FIXED: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}

_Shape = Array | Object | str
"""A string is an expression for a single lexeme."""


def to_lark(schema: Any, is_plain: bool) -> tuple[str, list[str]]:
    """Also gives the keywords left out."""
    with _shallow_references():
        document = Document(schema, is_plain)
        lark = _Builder(document).lark(document.choices([document.root]))
    return lark + FIXED_PUNCTUATION, sorted(document.loosened)


def hole_to_lark(hole: Hole, is_plain: bool) -> str:
    with _shallow_references():
        document = Document(hole.schema, is_plain)
        if hole.kind == "answer":
            return _Builder(document).lark(document.choices([document.root])) + FIXED_PUNCTUATION
        if hole.kind == "arguments":
            choices = document.choices([OBJECT, document.root])
        else:
            choices = parameters_of(document)[hole.parameter].choices
        return _Builder(document).lark(choices) + FREE_PUNCTUATION


@contextmanager
def _shallow_references() -> Iterator[None]:
    try:
        yield
    except RecursionError as error:
        raise unusable("its references are nested too deeply.") from error


class _Builder:
    """Makes one rule for each set of parts that some value must obey."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._names: dict[tuple[Choice, ...] | str, str] = {}
        self._shapes: dict[str, list[_Shape]] = {}
        self._waiting: list[tuple[str, list[Choice]]] = []

    def lark(self, root_choices: list[Choice]) -> str:
        """Rules without their punctuation."""
        root = self._rule_for(root_choices)
        while self._waiting:
            name, choices = self._waiting.pop()
            self._shapes[name] = [shape for each in choices for shape in self._shapes_of(each)]
        if not all(map(self._are_apart, list(self._document.unions))):
            self._document.loosened.add("oneOf")
        if root not in (alive := self._alive()):
            raise unusable("Unsatisfiable schema: no text matches it.")
        lines, lexemes = [f"start: {root}"], dict[str, str]()
        for name in filter(alive.__contains__, self._shapes):
            options = []
            for at, shape in enumerate(self._shapes[name]):
                if isinstance(shape, str):
                    prefix = "scalar" if shape.startswith("%") else "LEXEME"
                    options.append(lexemes.setdefault(shape, f"{prefix}_{len(lexemes)}"))
                elif shape.is_possible(alive):
                    options.append(f"{name}_{at}")
                    lines += shape.rules(options[-1], alive, self._document.loosened)
            lines.append(f"{name}: {' | '.join(dict.fromkeys(options))}")
        return "\n".join(lines + [f"{name}: {text}" for text, name in lexemes.items()])

    def _rule(self, parts: Iterable[Part]) -> str:
        return self._rule_for(self._document.choices(parts))

    def _rule_for(self, choices: list[Choice]) -> str:
        if (key := tuple(choices)) not in self._names:
            self._names[key] = f"value_{len(self._names)}"
            self._waiting.append((self._names[key], choices))
        return self._names[key]

    def _lexeme(self, expression: str) -> str:
        name = self._names.setdefault(expression, f"key_{len(self._names)}")
        self._shapes[name] = [expression]
        return name

    def _shapes_of(self, choice: Choice) -> list[_Shape]:
        document, shapes = self._document, list[_Shape | None]()
        types, listed = document.types(choice), document.values(choice)
        for kind in types:
            values = _FIXED.get(kind)
            if listed is not None:
                values = [each for each in listed.values() if type_of(each) == kind]
                values = [each for each in values if kind != "number" or math.isfinite(each)]
            if kind in ("array", "object"):
                whole = [choice] if values is None else [(_exactly(v), *choice) for v in values]
                shapes += map(self._array if kind == "array" else self._object, whole)
            elif values or (values is None and not (kind == "integer" and "number" in types)):
                if kind == "number" and values is None and "integer" not in types:
                    document.loosened.add("not")
                shapes.append(scalar(document, choice, kind, values))
        return [each for each in shapes if each]

    def _object(self, choice: Choice) -> Object:
        return Keys(self._document, choice).shape(self._rule, self._lexeme)

    def _array(self, choice: Choice) -> Array:
        document, lists = self._document, []
        for part in choice:
            prefix, rest = document.get(part, "prefixItems", list) or [], part.keywords.get("items")
            if isinstance(rest, list):  # A tuple, as drafts before 2020 write it.
                prefix, rest = rest, part.keywords.get("additionalItems")
            lists.append([document.part(each, part, "items") for each in [*prefix, rest]])
            document.loosened.update(part.keywords.keys() & {"contains", "unevaluatedItems"})
            document.loosened.update(["uniqueItems"] * bool(part.keywords.get("uniqueItems")))
        *prefix, item = (
            self._rule(each[min(at, len(each) - 1)] for each in lists)
            for at in range(max(map(len, lists), default=1))
        )
        least, most = count(document, choice, "minItems"), count(document, choice, "maxItems")
        return Array(prefix, item, least or 0, most)

    def _alive(self) -> set[str]:
        """The rules that some text matches. A model that entered another could never end."""
        users = defaultdict[str, dict[str, None]](dict)
        for name, shapes in self._shapes.items():
            for used in (u for each in shapes if not isinstance(each, str) for u in each.uses()):
                users[used][name] = None
        alive, unsure = set[str](), set(self._shapes)
        while found := [
            name
            for name in unsure - alive
            if any(isinstance(each, str) or each.is_possible(alive) for each in self._shapes[name])
        ]:
            alive.update(found)
            unsure = {user for name in found for user in users[name]}
        return alive

    def _are_apart(self, branches: list[Part]) -> bool:
        """Whether no value can obey two of them, so that `oneOf` is the same as `anyOf`."""
        groups = [self._document.choices([each]) for each in branches]
        return sum(map(len, groups)) <= _MAX_COMPARED_CHOICES and all(
            self._differ(one, other) for one, other in combinations(groups, 2)
        )

    def _differ(self, ones: list[Choice], others: list[Choice], is_top: bool = True) -> bool:
        """By their types, their values, or the values of a key that one of them requires."""
        document = self._document
        for one, other in ((one, other) for one in ones for other in others):
            types = document.types(one + other)
            if not types or document.values(one + other) == {}:
                continue
            if not is_top or types != ["object"]:
                return False
            first, second = (Keys(document, c) for c in (one, other))
            values = (
                (document.choices(first.value_of(key)), document.choices(second.value_of(key)))
                for key in first.required | second.required
            )
            if not any(self._differ(mine, yours, is_top=False) for mine, yours in values):
                return False
        return True


def _exactly(value: list[Any] | dict[str, Any]) -> Part:
    """A constant array or object, in keywords that can be merged with those beside it."""
    if isinstance(value, list):
        items = [{"const": each} for each in value]
        return Part({"prefixItems": items, "items": False, "minItems": len(value)}, None)
    properties = {key: {"const": each} for key, each in value.items()}
    return Part({"properties": properties, "required": [*value], "maxProperties": len(value)}, None)
