"""Which keys an object may have, and what the value of each must obey."""

import re
from collections.abc import Callable, Iterable
from itertools import compress, product

from spectune.runtime.structured.grammar.schema.parts import Choice, Document, Part
from spectune.runtime.structured.grammar.schema.patterns import UnenforceableError, whole_match
from spectune.runtime.structured.grammar.schema.scalars import count, has_text, spelled
from spectune.runtime.structured.grammar.schema.shapes import Object
from spectune.runtime.structured.grammar.source import check_limit

MAX_KEYS = 1000
MAX_KEY_PATTERNS = 4
"""Each subset of them is a kind of key."""

_KEY = r'/"([^"\\\x00-\x1F\x7F]|\\["\\bfnrt]|\\u00[01][0-9a-f])*"/'
_KEY_WITHOUT_ESCAPES = r'/"[^"\\\x00-\x1F]*"/'
_STRING = Part({"type": "string"}, None)
_UNENFORCED = ("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties")

_Rule = Callable[[Iterable[Part]], str]


class Keys:
    def __init__(self, document: Document, choice: Choice) -> None:
        self._document = document
        self._choice = choice
        self._listed = {part: document.get(part, "properties", dict) or {} for part in choice}
        self._patterned = {
            part: document.get(part, "patternProperties", dict) or {} for part in choice
        }
        patterns = {pattern for schemas in self._patterned.values() for pattern in schemas}
        self._patterns = self._enforceable(patterns)
        self.required: dict[str, None] = {}
        for part in choice:
            for key in document.get(part, "required", list) or ():
                if isinstance(key, str):
                    self.required[key] = None

    @property
    def listed(self) -> dict[str, None]:
        """Returns the keys under `properties`, in their order."""
        return dict.fromkeys(key for properties in self._listed.values() for key in properties)

    def shape(self, rule: _Rule, lexeme: Callable[[str], str]) -> Object:
        """`rule` names the rule for a value that obeys some parts, and `lexeme` that for a key."""
        document = self._document
        choice = self._choice
        for part in choice:
            for keyword in _UNENFORCED:
                if part.keywords.get(keyword) not in (None, True):
                    document.loosened.add(keyword)
        listed = self.listed
        keys = listed | self.required
        check_limit("The number of an object's keys", len(keys), MAX_KEYS)
        value_rules = {key: rule(self.value_of(key)) for key in keys}
        is_closed = self._is_closed(lists_required=listed.keys() >= self.required.keys())
        return Object(
            required={key: name for key, name in value_rules.items() if key in self.required},
            optional={key: name for key, name in value_rules.items() if key not in self.required},
            others=self._others(list(keys), is_closed=is_closed, rule=rule, lexeme=lexeme),
            least=count(document, choice, "minProperties") or 0,
            most=count(document, choice, "maxProperties"),
        )

    def value_of(self, key: str) -> list[Part]:
        matched = [pattern for pattern, whole in self._patterns.items() if re.fullmatch(whole, key)]
        is_listed = any(key in properties for properties in self._listed.values())
        return self._value(key, matched, is_listed_and_required=is_listed and key in self.required)

    def _value(
        self, key: str | None, matched: list[str], is_listed_and_required: bool = False
    ) -> list[Part]:
        parts = []
        for part in self._choice:
            listed = self._listed[part]
            patterned = self._patterned[part]
            schemas = [listed[key]] if key in listed else []
            schemas += [patterned[pattern] for pattern in matched if pattern in patterned]
            if not schemas and patterned.keys() <= self._patterns.keys():
                other = part.keywords.get("additionalProperties")
                if other is False and is_listed_and_required:
                    # zod writes an intersection as two objects that forbid each other's keys.
                    self._document.loosened.add("additionalProperties")
                else:
                    schemas = [other]
            parts += [self._document.part(schema, part, "properties") for schema in schemas]
        return parts

    def _is_closed(self, lists_required: bool) -> bool:
        """As in llama-server, an object that lists its keys gets no others unless it says so."""
        opening_keywords = {
            "additionalProperties",
            "minProperties",
            "if",
            "$dynamicRef",
            *_UNENFORCED,
        }
        return (
            lists_required
            and sum("properties" in part.keywords for part in self._choice) == 1
            and all(schemas.keys() <= self._patterns.keys() for schemas in self._patterned.values())
            and not any(part.keywords.get(key) for part in self._choice for key in opening_keywords)
            and not any("additionalProperties" in part.keywords for part in self._choice)
        )

    def _others(
        self, listed: list[str], is_closed: bool, rule: _Rule, lexeme: Callable[[str], str]
    ) -> list[tuple[str, str]]:
        """Returns a rule for the key and one for the value, for each kind of unlisted key."""
        document = self._document
        name_parts = [
            document.part(part.keywords["propertyNames"], part, "propertyNames")
            for part in self._choice
            if part.keywords.get("propertyNames") not in (None, True, {}, _STRING.keywords)
        ]
        if not listed and not self._patterns:
            key_rule = rule([_STRING, *name_parts])
            if is_closed:
                return []
            return [(key_rule, rule(self._value(None, [])))]
        if name_parts:
            document.loosened.add("propertyNames")
        others = []
        for subset in product((False, True), repeat=len(self._patterns)):
            matched = list(compress(self._patterns, subset))
            if is_closed and not matched:
                continue
            expression = self._key_expression(matched, listed)
            if not self._patterns or has_text(expression):
                value_rule = rule(self._value(None, matched))
                others.append((lexeme(expression), value_rule))
        return others

    def _key_expression(self, matched: list[str], listed: list[str]) -> str:
        """Returns a lexeme for the unlisted keys that match these patterns, and no others."""
        terms = [_KEY_WITHOUT_ESCAPES if matched else _KEY]
        for pattern, whole in self._patterns.items():
            negation = "" if pattern in matched else "~"
            terms.append(f'{negation}/"{whole}"/')
        if listed:
            terms.append(f"~({' | '.join(map(spelled, listed))})")
        return " & ".join(terms)

    def _enforceable(self, patterns: set[str]) -> dict[str, str]:
        """Maps each pattern that can be enforced to an expression that matches a whole key."""
        max_patterns = 0 if self._document.is_plain else MAX_KEY_PATTERNS
        wholes = {}
        for pattern in sorted(patterns)[:max_patterns]:
            try:
                wholes[pattern] = re.compile(whole_match(pattern)).pattern
            except (UnenforceableError, re.error, OverflowError):
                continue
        if len(wholes) < len(patterns):
            self._document.loosened.add("patternProperties")
        return wholes
