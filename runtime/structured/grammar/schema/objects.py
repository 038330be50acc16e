"""Which keys an object may have, and what the value of each must obey."""

import re
from collections.abc import Callable, Iterable
from itertools import product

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
        self._patterns = self._readable({key for each in self._patterned.values() for key in each})
        self.required = dict.fromkeys(
            key
            for part in choice
            for key in document.get(part, "required", list) or ()
            if isinstance(key, str)
        )

    @property
    def listed(self) -> dict[str, None]:
        """The keys under `properties`, in their order."""
        return dict.fromkeys(key for each in self._listed.values() for key in each)

    def shape(self, rule: _Rule, lexeme: Callable[[str], str]) -> Object:
        """`rule` names the rule for a value that obeys some parts, and `lexeme` that for a key."""
        document, choice = self._document, self._choice
        for part in choice:
            document.loosened.update(
                k for k in _UNENFORCED if part.keywords.get(k) not in (None, True)
            )
        listed = self.listed
        check_limit("The number of an object's keys", len(listed | self.required), MAX_KEYS)
        values = {key: rule(self.value_of(key)) for key in listed | self.required}
        is_closed = self._is_closed(listed.keys() >= self.required.keys())
        return Object(
            {key: name for key, name in values.items() if key in self.required},
            {key: name for key, name in values.items() if key not in self.required},
            self._others(list(values), is_closed, rule, lexeme),
            count(document, choice, "minProperties") or 0,
            count(document, choice, "maxProperties"),
        )

    def value_of(self, key: str) -> list[Part]:
        matched = [each for each, whole in self._patterns.items() if re.fullmatch(whole, key)]
        is_listed = any(key in each for each in self._listed.values())
        return self._value(key, matched, is_owed=is_listed and key in self.required)

    def _value(self, key: str | None, matched: list[str], is_owed: bool = False) -> list[Part]:
        parts = []
        for part in self._choice:
            listed, patterned = self._listed[part], self._patterned[part]
            schemas = [listed[key]] if key in listed else []
            schemas += [patterned[each] for each in matched if each in patterned]
            if not schemas and patterned.keys() <= self._patterns.keys():
                other = part.keywords.get("additionalProperties")
                if other is False and is_owed:
                    # zod writes an intersection as two objects that forbid each other's keys.
                    self._document.loosened.add("additionalProperties")
                else:
                    schemas = [other]
            parts += [self._document.part(each, part, "properties") for each in schemas]
        return parts

    def _is_closed(self, lists_required: bool) -> bool:
        """As in llama-server, an object that lists its keys gets no others unless it says so."""
        opening = {"additionalProperties", "minProperties", "if", "$dynamicRef", *_UNENFORCED}
        return (
            lists_required
            and sum("properties" in part.keywords for part in self._choice) == 1
            and all(each.keys() <= self._patterns.keys() for each in self._patterned.values())
            and not any(part.keywords.get(key) for part in self._choice for key in opening)
            and not any("additionalProperties" in part.keywords for part in self._choice)
        )

    def _others(
        self, listed: list[str], is_closed: bool, rule: _Rule, lexeme: Callable[[str], str]
    ) -> list[tuple[str, str]]:
        document = self._document
        names = [
            document.part(part.keywords["propertyNames"], part, "propertyNames")
            for part in self._choice
            if part.keywords.get("propertyNames") not in (None, True, {}, _STRING.keywords)
        ]
        if not listed and not self._patterns:
            key = rule([_STRING, *names])
            return [] if is_closed else [(key, rule(self._value(None, [])))]
        document.loosened.update(["propertyNames"] * bool(names))
        others = []
        for subset in product((False, True), repeat=len(self._patterns)):
            matched = [each for each, is_in in zip(self._patterns, subset, strict=True) if is_in]
            if matched or not is_closed:
                terms = [_KEY_WITHOUT_ESCAPES if matched else _KEY]
                terms += [
                    f'{"" if each in matched else "~"}/"{whole}"/'
                    for each, whole in self._patterns.items()
                ]
                terms += [f"~({' | '.join(map(spelled, listed))})"] * bool(listed)
                if not self._patterns or has_text(" & ".join(terms)):
                    value = rule(self._value(None, matched))
                    others.append((lexeme(" & ".join(terms)), value))
        return others

    def _readable(self, patterns: set[str]) -> dict[str, str]:
        wholes = {}
        for pattern in sorted(patterns)[: 0 if self._document.is_plain else MAX_KEY_PATTERNS]:
            try:
                wholes[pattern] = re.compile(whole_match(pattern)).pattern
            except (UnenforceableError, re.error, OverflowError):
                continue
        self._document.loosened.update(["patternProperties"] * (len(wholes) < len(patterns)))
        return wholes
