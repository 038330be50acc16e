"""Strings and numbers. llguidance matches them, with as many of their keywords as it can take."""

import json
import math
from functools import cache
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from spectune.runtime.structured.grammar.schema.parts import Choice, Document
from spectune.runtime.structured.grammar.schema.patterns import UnenforceableError, whole_match
from spectune.runtime.structured.grammar.source import literal

MAX_BOUND = 2**53
"""llguidance holds a bound as a double, which is exact up to here."""
MAX_COUNT = 2**20
"""Of characters, items or keys."""

_Term = tuple[str, Any]
_BYTES = LLTokenizer("byte", slices=[])
_OPTIONS = {"whitespace_flexible": False, "json_allow_general_unicode_escapes": True}

_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_REAL_DAY = f"^({_LEAP_YEAR}-02-29|[0-9]{{4}}-(0[13-9]|1[0-2]|02-([01][0-9]|2[0-8]))).*$"
_FEW_DIGITS = "^([0-9]{0,9}[^0-9])*[0-9]{0,9}$"
_FORMAT_PATTERNS = {
    "date": [_REAL_DAY],
    "date-time": [_REAL_DAY, _FEW_DIGITS],
    "time": [_FEW_DIGITS],
    "duration": [_FEW_DIGITS],
}
"""llguidance's formats have a 29 February in every year, and let a model write zeros for ever."""


def count(document: Document, choice: Choice, keyword: str) -> int | None:
    """The tightest of the parts' `minItems`, `maxLength` or the like."""
    counts = []
    for part in choice:
        value = document.get(part, keyword, int | float)
        if value is not None and 0 <= value <= MAX_COUNT:
            counts.append(int(value))
        elif value is not None:
            document.loosened.add(keyword)
    return (min if keyword.startswith("max") else max)(counts, default=None)


def spelled(value: Any) -> str:
    """A constant, as a Lark string."""
    text = json.dumps(value, ensure_ascii=False)
    return literal(text.encode(errors="backslashreplace").decode())  # Half a surrogate pair.


def scalar(document: Document, choice: Choice, kind: str, values: list[Any] | None) -> str | None:
    """A Lark expression for the values of one type, or None if there are none."""
    terms = _string_terms(document, choice) if kind == "string" else []
    terms += _number_terms(document, choice) if kind in ("number", "integer") else []
    if values is not None:
        values = [each for each in values if all(_obeys(document, each, *term) for term in terms)]
        return f"({' | '.join(map(spelled, values))})" if values else None
    if document.is_plain:
        document.loosened.update(keyword for keyword, _ in terms)
        terms = []
    while fault := _fault(text := _text(kind, terms)):
        if "Unsatisfiable" in fault and all(keyword != "format" for keyword, _ in terms):
            return None
        # The one that fails alone, or else the most intricate.
        worst = next((each for each in terms if _fault(_text(kind, [each]))), terms[-1])
        terms.remove(worst)
        document.loosened.add(worst[0])
    return f"%json {text}"


@cache
def has_text(lexeme: str) -> bool:
    """Whether some text matches it. One that is too costly to tell fails later, with the rest."""
    matcher = LLMatcher(_BYTES, f"start: WHOLE\nWHOLE: {lexeme}", log_level=0)
    matcher.compute_bitmask()
    return not matcher.get_error().startswith("NoExtension")


def _text(kind: str, terms: list[_Term]) -> str:
    formats = [value for keyword, value in terms if keyword == "format"]
    terms = terms + [
        ("pattern", each) for name in formats for each in _FORMAT_PATTERNS.get(name, ())
    ]
    parts = [{"type": kind, keyword: value} for keyword, value in terms]
    whole = {"allOf": parts} if len(dict(terms)) < len(terms) else dict(terms)
    return json.dumps({"type": kind, **whole, "x-guidance": _OPTIONS})


@cache
def _fault(schema: str) -> str:
    return LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema))


def _string_terms(document: Document, choice: Choice) -> list[_Term]:
    lengths = [(each, count(document, choice, each)) for each in ("minLength", "maxLength")]
    terms: list[_Term] = [each for each in lengths if each[1] is not None]
    for part in choice:
        pattern = document.get(part, "pattern", str)
        if pattern is not None and document.is_plain:
            document.loosened.add("pattern")
        elif pattern is not None:
            try:
                terms.append(("pattern", f"^{whole_match(pattern)}$"))
                continue  # zod's pattern is the truth, and its "time" is not the standard's.
            except UnenforceableError:
                document.loosened.add("pattern")
        if name := document.get(part, "format", str):
            terms.append(("format", name))
    return terms


def _number_terms(document: Document, choice: Choice) -> list[_Term]:
    terms: list[_Term] = []
    for part in choice:
        for bound, exclusive in ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"):
            flag = document.get(part, exclusive, int | float)
            terms.append(
                (exclusive if flag is True else bound, document.get(part, bound, int | float))
            )
            terms.append((exclusive, None if isinstance(flag, bool) else flag))
    terms += [("multipleOf", document.get(part, "multipleOf", int | float)) for part in choice]
    kept = []
    for keyword, value in terms:
        if value is not None and abs(value) < MAX_BOUND and (value > 0 or keyword != "multipleOf"):
            kept.append((keyword, value))
        elif value is not None:
            document.loosened.add(keyword)
    return kept


def _obeys(document: Document, value: Any, keyword: str, limit: Any) -> bool:
    match keyword:
        case "minLength" | "maxLength":
            return bool(len(value) >= limit if keyword == "minLength" else len(value) <= limit)
        case "minimum" | "maximum":
            return bool(value >= limit if keyword == "minimum" else value <= limit)
        case "exclusiveMinimum" | "exclusiveMaximum":
            return bool(value > limit if keyword == "exclusiveMinimum" else value < limit)
        case "multipleOf" if abs(value) < MAX_BOUND:
            return bool(abs(math.remainder(value, limit)) <= limit * 1e-6)
    document.loosened.update({keyword} - {"format"})
    return True
