"""A tool's parameters one by one, for the formats that write each between tags of its own."""

import re
from dataclasses import dataclass

from spectune.runtime.structured.grammar.schema.objects import Keys
from spectune.runtime.structured.grammar.schema.parts import OBJECT, TYPES, Choice, Document
from spectune.runtime.structured.grammar.schema.patterns import UnenforceableError, whole_match
from spectune.runtime.structured.grammar.schema.scalars import has_text

_UNSAFE = r'[<"\\\x00-\x1f]'
"""Characters that can begin a closing tag, or that JSON would escape."""
_SAFE_FORMATS = {"date", "date-time", "duration", "hostname", "ipv4", "ipv6", "time", "uuid"}


@dataclass(frozen=True, slots=True)
class Parameter:
    choices: list[Choice]
    """Its value must obey one of them."""
    types: list[str]
    is_required: bool


def parameters_of(document: Document) -> dict[str, Parameter]:
    """Returns the parameters that any branch lists. A required one is required by every branch."""
    objects = document.choices([OBJECT, document.root])
    branches = [Keys(document, choice) for choice in objects if document.types(choice)]
    choices: dict[str, list[Choice]] = {}
    for keys in branches:
        for name in keys.listed | keys.required:
            choices.setdefault(name, []).extend(document.choices(keys.value_of(name)))
    parameters = {}
    for name, options in choices.items():
        types = {kind for choice in options for kind in document.types(choice)}
        is_required = all(name in keys.required for keys in branches)
        if types:
            ordered_types = [kind for kind in TYPES if kind in types]
            parameters[name] = Parameter(options, ordered_types, is_required)
    return parameters


def is_safe_bare(document: Document, parameter: Parameter) -> bool:
    """Says whether it is a string parameter that, unquoted, cannot be taken for the next tag."""
    is_string = parameter.types == ["string"]
    return is_string and all(_is_safe_bare(document, choice) for choice in parameter.choices)


def _is_safe_bare(document: Document, choice: Choice) -> bool:
    values = document.values(choice)
    if values is not None:
        return not any(re.search(_UNSAFE, str(value)) for value in values.values())
    for part in choice:
        pattern = document.get(part, "pattern", str)
        if pattern is not None:
            if _matches_only_safe_text(pattern):
                return True
        elif document.get(part, "format", str) in _SAFE_FORMATS:
            return True
    return False


def _matches_only_safe_text(pattern: str) -> bool:
    try:
        return not has_text(f"/{whole_match(pattern)}/ & /(?s:.*){_UNSAFE}(?s:.*)/")
    except UnenforceableError:
        return False
