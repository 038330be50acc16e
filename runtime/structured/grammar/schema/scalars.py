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
"""The largest bound on a number of characters, items or keys."""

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
    """Returns the tightest of the parts' `minItems`, `maxLength` or the like."""
    counts = []
    for part in choice:
        value = document.get(part, keyword, int | float)
        if value is None:
            continue
        if 0 <= value <= MAX_COUNT:
            counts.append(int(value))
        else:
            document.loosened.add(keyword)
    if keyword.startswith("max"):
        return min(counts, default=None)
    return max(counts, default=None)


def spelled(value: Any) -> str:
    """Returns a constant as a Lark string."""
    text = json.dumps(value, ensure_ascii=False)
    return literal(text.encode(errors="backslashreplace").decode())  # Half a surrogate pair.


def scalar(document: Document, choice: Choice, kind: str, values: list[Any] | None) -> str | None:
    """Returns a Lark expression for the values of one type, or None if there are none."""
    terms = []
    if kind == "string":
        terms = _string_terms(document, choice)
    elif kind in ("number", "integer"):
        terms = _number_terms(document, choice)
    if values is not None:
        return _constants(document, values, terms)
    if document.is_plain:
        document.loosened.update(keyword for keyword, _ in terms)
        terms = []
    while True:
        text = _schema_text(kind, terms)
        fault = _fault(text)
        if not fault:
            return f"%json {text}"
        if "Unsatisfiable" in fault and all(keyword != "format" for keyword, _ in terms):
            return None
        # Drop the term that fails alone, or else the most intricate.
        failing_alone = (term for term in terms if _fault(_schema_text(kind, [term])))
        keyword, value = next(failing_alone, terms[-1])
        terms.remove((keyword, value))
        document.loosened.add(keyword)


@cache
def has_text(lexeme: str) -> bool:
    """Says whether some text matches a lexeme.

    One that is too costly to tell fails later, with the rest.
    """
    matcher = LLMatcher(_BYTES, f"start: WHOLE\nWHOLE: {lexeme}", log_level=0)
    matcher.compute_bitmask()
    return not matcher.get_error().startswith("NoExtension")


def _constants(document: Document, values: list[Any], terms: list[_Term]) -> str | None:
    """Returns a Lark expression for the values that obey every term, or None if none does."""
    kept = []
    for value in values:
        if all(_obeys(document, value, keyword, limit) for keyword, limit in terms):
            kept.append(value)
    if not kept:
        return None
    return f"({' | '.join(map(spelled, kept))})"


def _schema_text(kind: str, terms: list[_Term]) -> str:
    formats = [value for keyword, value in terms if keyword == "format"]
    terms = list(terms)
    for name in formats:
        terms += [("pattern", pattern) for pattern in _FORMAT_PATTERNS.get(name, ())]
    keywords = dict(terms)
    if len(keywords) < len(terms):  # A keyword is repeated.
        keywords = {"allOf": [{"type": kind, keyword: value} for keyword, value in terms]}
    return json.dumps({"type": kind, **keywords, "x-guidance": _OPTIONS})


@cache
def _fault(schema: str) -> str:
    return LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema))


def _string_terms(document: Document, choice: Choice) -> list[_Term]:
    terms: list[_Term] = []
    for keyword in "minLength", "maxLength":
        length = count(document, choice, keyword)
        if length is not None:
            terms.append((keyword, length))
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
            # In draft 4, the exclusive keyword is a flag on the bound, and not a number.
            exclusive_value = document.get(part, exclusive, int | float)
            keyword = exclusive if exclusive_value is True else bound
            terms.append((keyword, document.get(part, bound, int | float)))
            if not isinstance(exclusive_value, bool):
                terms.append((exclusive, exclusive_value))
    terms += [("multipleOf", document.get(part, "multipleOf", int | float)) for part in choice]
    kept = []
    for keyword, value in terms:
        if value is None:
            continue
        if abs(value) < MAX_BOUND and (value > 0 or keyword != "multipleOf"):
            kept.append((keyword, value))
        else:
            document.loosened.add(keyword)
    return kept


def _obeys(document: Document, value: Any, keyword: str, limit: Any) -> bool:
    match keyword:
        case "minLength":
            return bool(len(value) >= limit)
        case "maxLength":
            return bool(len(value) <= limit)
        case "minimum":
            return bool(value >= limit)
        case "maximum":
            return bool(value <= limit)
        case "exclusiveMinimum":
            return bool(value > limit)
        case "exclusiveMaximum":
            return bool(value < limit)
        case "multipleOf" if abs(value) < MAX_BOUND:
            return bool(abs(math.remainder(value, limit)) <= limit * 1e-6)
    if keyword != "format":
        document.loosened.add(keyword)
    return True
