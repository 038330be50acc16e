"""Checks a finished answer against the whole of its schema, with jsonschema-rs.

That library takes only standard schemas, so what generators write beyond the standard is first put
into standard keywords, with the meaning that the grammar gives it.
"""

import json
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import jsonschema_rs

from spectune.runtime.errors import RequestError
from spectune.runtime.structured.grammar.schema.patterns import UnenforceableError, whole_match
from spectune.runtime.structured.grammar.source import Validation

_DRAFTS = {
    "draft-04": "http://json-schema.org/draft-04/schema#",
    "draft-06": "http://json-schema.org/draft-06/schema#",
    "draft-07": "http://json-schema.org/draft-07/schema#",
    "2019-09": "https://json-schema.org/draft/2019-09/schema",
}
"""Any other schema is read as one of 2020-12."""
_SCHEMA_MAPS = {"properties", "$defs", "definitions", "dependentSchemas", "dependencies"}
_SCHEMA_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_SCHEMAS = {
    *("items", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("not", "if", "then", "else"),
}
_ANNOTATIONS = {
    *("$comment", "$schema", "title", "description", "default", "examples"),
    *("deprecated", "readOnly", "writeOnly"),
}
_FORMATS_UNDER_PATTERNS = ("time", "date-time", "duration")
"""zod writes these beside a pattern that also allows, say, a time with no zone."""
_MAX_MESSAGE_CHARACTERS = 300


def first_violation(validation: Validation) -> str:
    """Says which keyword the text breaks, or nothing if it obeys every schema."""
    for subject, schema in validation.schemas.items():
        validator = _validator(subject, schema)
        if validation.text is None:
            continue
        try:
            validator.validate(json.loads(validation.text, parse_float=Decimal))
        except json.JSONDecodeError as error:
            return f"{subject} is broken: the text is not JSON ({error.msg})."
        except jsonschema_rs.ValidationError as error:
            place = _pointer(error.instance_path)
            cause = error.message[-_MAX_MESSAGE_CHARACTERS:]
            return f"{subject} is broken by the keyword {error.kind.name} at {place}: {cause}."
        except ValueError as error:  # Such as half a surrogate pair, or a number of 5,000 digits.
            return f"{subject} is broken: the JSON cannot be read ({error})."
    return ""


def _validator(subject: str, schema: Mapping[str, Any]) -> "jsonschema_rs.Validator":
    declared = str(schema.get("$schema"))
    draft = next((name for name in _DRAFTS if name in declared), None)
    standard = _standard(schema, draft)
    if draft:
        standard["$schema"] = _DRAFTS[draft]
    try:
        return jsonschema_rs.validator_for(standard, validate_formats=True, offline=True)
    except jsonschema_rs.ValidationError as error:
        cause = f"at {_pointer(error.instance_path)}, {error.message[-_MAX_MESSAGE_CHARACTERS:]}"
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        cause = str(error)[:_MAX_MESSAGE_CHARACTERS]
    raise RequestError(f"{subject} is not valid: {cause}. Mend it, or set strict to false.")


def _pointer(path: list[str | int]) -> str:
    return ("/" + "/".join(map(str, path)))[:_MAX_MESSAGE_CHARACTERS]


def _standard(schema: Any, draft: str | None) -> Any:
    if isinstance(schema, list):
        return [_standard(item, draft) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    keywords = {}
    for name, value in schema.items():
        if _says_nothing(name, value):
            continue
        if name in _SCHEMA_MAPS and isinstance(value, Mapping):
            value = {key: _standard_member(member, draft) for key, member in value.items()}
        elif name == "patternProperties" and isinstance(value, Mapping):
            value = {
                _pattern(key): _standard_member(member, draft) for key, member in value.items()
            }
        elif name in _SCHEMAS or name in _SCHEMA_LISTS:
            value = _standard(value, draft)
        keywords[name] = value
    _mend_strings(keywords)
    _mend_types(keywords)
    required = keywords.get("required")
    if isinstance(required, list):
        keywords["required"] = list(dict.fromkeys(map(str, required)))
    if draft != "draft-04":
        _mend_exclusive_bounds(keywords)
    if not draft and isinstance(keywords.get("items"), list):
        keywords["prefixItems"] = keywords.pop("items") or [True]
        keywords["items"] = keywords.pop("additionalItems", True)
    return keywords


def _standard_member(schema: Any, draft: str | None) -> Any:
    return {} if schema is None else _standard(schema, draft)


def _says_nothing(keyword: str, value: Any) -> bool:
    if value is None:
        return keyword != "const"
    if keyword == "required":
        return value == [] or isinstance(value, bool)
    if keyword == "$id":
        return isinstance(value, str) and value.startswith("#/")
    return keyword in _ANNOTATIONS or (value == [] and keyword in ("allOf", "prefixItems"))


def _mend_strings(keywords: dict[str, Any]) -> None:
    pattern = keywords.get("pattern")
    if isinstance(pattern, str):
        keywords["pattern"] = _pattern(pattern)
        if keywords.get("format") in _FORMATS_UNDER_PATTERNS:
            del keywords["format"]


def _pattern(pattern: str) -> str:
    """JavaScript and Python take some patterns that the standard does not."""
    try:
        jsonschema_rs.validator_for({"pattern": pattern})
    except jsonschema_rs.ValidationError:
        try:
            return f"^{whole_match(pattern)}$".replace("(?s:.)", r"[\s\S]")
        except UnenforceableError:
            return pattern
    return pattern


def _mend_types(keywords: dict[str, Any]) -> None:
    """Types come in any letter case, and OpenAPI adds null with `nullable`."""
    is_nullable = keywords.pop("nullable", False) is True
    if written := keywords.pop("type", None):
        listed = written if isinstance(written, list) else [written]
        names = {"null" if name is None else str(name).lower() for name in listed}
        if is_nullable:
            names.add("null")
        if "any" not in names:
            keywords["type"] = sorted(names)
    if keywords.get("anyOf") == [] or keywords.get("oneOf") == []:
        keywords.clear()
        keywords["not"] = {}
    if not is_nullable:
        return
    values = keywords.get("enum")
    if isinstance(values, list) and None not in values:
        keywords["enum"] = [*values, None]
    combined = {}
    for keyword in "$ref", "allOf", "anyOf":
        if keyword in keywords:
            combined[keyword] = keywords.pop(keyword)
    if combined:
        keywords["anyOf"] = [{"type": "null"}, combined]


def _mend_exclusive_bounds(keywords: dict[str, Any]) -> None:
    """Draft 4 and OpenAPI write a flag beside the bound."""
    for bound, exclusive in ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"):
        if isinstance(keywords.get(exclusive), bool):
            is_exclusive = keywords.pop(exclusive)
            if is_exclusive and bound in keywords:
                keywords[exclusive] = keywords.pop(bound)
