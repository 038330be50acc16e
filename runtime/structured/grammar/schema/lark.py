"""A JSON schema as Lark rules. A keyword that they cannot enforce is left out, and named.

llguidance's own converter fixes the order of keys, so a model that writes one early loses those
before it. Even in its lenient mode, it refuses much that generators write. It is left the strings
and the numbers.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import combinations, product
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
    """Returns the Lark rules for a schema, and the keywords that they leave out."""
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
        """Returns the rules, without those for punctuation."""
        root = self._rule_for(root_choices)
        while self._waiting:
            name, choices = self._waiting.pop()
            self._shapes[name] = [shape for choice in choices for shape in self._shapes_of(choice)]
        if not all(map(self._are_disjoint, list(self._document.unions))):
            self._document.loosened.add("oneOf")
        satisfiable = self._satisfiable_rules()
        if root not in satisfiable:
            raise unusable("Unsatisfiable schema: no text matches it.")
        return "\n".join([f"start: {root}", *self._lines(satisfiable)])

    def _lines(self, satisfiable: set[str]) -> list[str]:
        """Writes out the satisfiable rules, and then the lexemes that they use."""
        lines = []
        lexeme_names: dict[str, str] = {}
        for name, shapes in self._shapes.items():
            if name not in satisfiable:
                continue
            options = []
            for index, shape in enumerate(shapes):
                if isinstance(shape, str):
                    prefix = "scalar" if shape.startswith("%") else "LEXEME"
                    lexeme_names.setdefault(shape, f"{prefix}_{len(lexeme_names)}")
                    options.append(lexeme_names[shape])
                elif shape.is_possible(satisfiable):
                    option = f"{name}_{index}"
                    options.append(option)
                    lines += shape.rules(option, satisfiable, self._document.loosened)
            lines.append(f"{name}: {' | '.join(dict.fromkeys(options))}")
        return lines + [f"{name}: {text}" for text, name in lexeme_names.items()]

    def _rule(self, parts: Iterable[Part]) -> str:
        return self._rule_for(self._document.choices(parts))

    def _rule_for(self, choices: list[Choice]) -> str:
        key = tuple(choices)
        if key not in self._names:
            self._names[key] = f"value_{len(self._names)}"
            self._waiting.append((self._names[key], choices))
        return self._names[key]

    def _lexeme(self, expression: str) -> str:
        name = self._names.setdefault(expression, f"key_{len(self._names)}")
        self._shapes[name] = [expression]
        return name

    def _shapes_of(self, choice: Choice) -> list[_Shape]:
        document = self._document
        types = document.types(choice)
        listed = document.values(choice)
        shapes: list[_Shape] = []
        for kind in types:
            values = _allowed_values(kind, listed)
            if kind in ("array", "object"):
                shape_of = self._array if kind == "array" else self._object
                if values is None:
                    shapes.append(shape_of(choice))
                else:
                    shapes += [shape_of((_exactly(value), *choice)) for value in values]
                continue
            if values == []:
                continue
            if values is None and kind == "integer" and "number" in types:
                continue  # The lexeme for numbers matches integers too.
            if values is None and kind == "number" and "integer" not in types:
                document.loosened.add("not")
            if expression := scalar(document, choice, kind, values):
                shapes.append(expression)
        return shapes

    def _object(self, choice: Choice) -> Object:
        return Keys(self._document, choice).shape(self._rule, self._lexeme)

    def _array(self, choice: Choice) -> Array:
        item_lists = [self._item_parts(part) for part in choice]
        rules = []
        for index in range(max(map(len, item_lists), default=1)):
            parts = [items[min(index, len(items) - 1)] for items in item_lists]
            rules.append(self._rule(parts))
        return Array(
            prefix=rules[:-1],
            item=rules[-1],
            least=count(self._document, choice, "minItems") or 0,
            most=count(self._document, choice, "maxItems"),
        )

    def _item_parts(self, part: Part) -> list[Part]:
        """Returns a part for each item of an array's prefix, and then one for all other items."""
        document = self._document
        prefix = document.get(part, "prefixItems", list) or []
        rest = part.keywords.get("items")
        if isinstance(rest, list):  # A tuple, as drafts before 2020 write it.
            prefix = rest
            rest = part.keywords.get("additionalItems")
        items = [document.part(schema, part, "items") for schema in [*prefix, rest]]
        document.loosened.update(part.keywords.keys() & {"contains", "unevaluatedItems"})
        if part.keywords.get("uniqueItems"):
            document.loosened.add("uniqueItems")
        return items

    def _satisfiable_rules(self) -> set[str]:
        """Returns the rules that some text matches. A model that entered another could not end."""
        users: defaultdict[str, set[str]] = defaultdict(set)
        for name, shapes in self._shapes.items():
            for shape in shapes:
                if not isinstance(shape, str):
                    for used in shape.uses():
                        users[used].add(name)

        satisfiable: set[str] = set()

        def is_satisfiable(name: str) -> bool:
            shapes = self._shapes[name]
            return any(isinstance(shape, str) or shape.is_possible(satisfiable) for shape in shapes)

        candidates = set(self._shapes)
        while candidates:
            found = [name for name in candidates - satisfiable if is_satisfiable(name)]
            satisfiable.update(found)
            candidates = {user for name in found for user in users[name]}
        return satisfiable

    def _are_disjoint(self, branches: list[Part]) -> bool:
        """Says whether no value can obey two branches, so that `oneOf` is the same as `anyOf`."""
        groups = [self._document.choices([branch]) for branch in branches]
        if sum(map(len, groups)) > _MAX_COMPARED_CHOICES:
            return False
        return all(self._differ(one, other) for one, other in combinations(groups, 2))

    def _differ(self, ones: list[Choice], others: list[Choice], is_top: bool = True) -> bool:
        """Says whether every pair differs in its types, its values or a required key's values."""
        document = self._document
        for one, other in product(ones, others):
            types = document.types(one + other)
            if not types or document.values(one + other) == {}:
                continue
            if not is_top or types != ["object"]:
                return False
            if not self._differ_in_a_key(one, other):
                return False
        return True

    def _differ_in_a_key(self, one: Choice, other: Choice) -> bool:
        """Says whether two objects differ in the values of a key that either requires."""
        document = self._document
        first = Keys(document, one)
        second = Keys(document, other)
        for key in first.required | second.required:
            first_choices = document.choices(first.value_of(key))
            second_choices = document.choices(second.value_of(key))
            if self._differ(first_choices, second_choices, is_top=False):
                return True
        return False


def _allowed_values(kind: str, listed: dict[str, Any] | None) -> list[Any] | None:
    """Returns the only values of one type that are allowed, or None if there is no such list."""
    if listed is None:
        return _FIXED.get(kind)
    values = [value for value in listed.values() if type_of(value) == kind]
    if kind == "number":
        return [value for value in values if math.isfinite(value)]
    return values


def _exactly(value: list[Any] | dict[str, Any]) -> Part:
    """Describes a constant array or object in keywords that can be merged with those beside it."""
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return Part({"prefixItems": items, "items": False, "minItems": len(value)}, None)
    properties = {key: {"const": member} for key, member in value.items()}
    return Part({"properties": properties, "required": [*value], "maxProperties": len(value)}, None)
