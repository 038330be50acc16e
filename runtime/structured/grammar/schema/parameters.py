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
    """Those that any branch of the schema lists. A required one is required by every branch."""
    objects = document.choices([OBJECT, document.root])
    branches = [Keys(document, each) for each in objects if document.types(each)]
    choices: dict[str, list[Choice]] = {}
    for keys in branches:
        for name in keys.listed | keys.required:
            choices.setdefault(name, []).extend(document.choices(keys.value_of(name)))
    parameters = {}
    for name, options in choices.items():
        types = {kind for each in options for kind in document.types(each)}
        is_required = all(name in keys.required for keys in branches)
        if types:
            parameters[name] = Parameter(options, [t for t in TYPES if t in types], is_required)
    return parameters


def is_safe_bare(document: Document, parameter: Parameter) -> bool:
    """Whether it is a string that cannot be taken for the tag after it, when it has no quotes."""
    is_string = parameter.types == ["string"]
    return is_string and all(_is_safe_bare(document, each) for each in parameter.choices)


def _is_safe_bare(document: Document, choice: Choice) -> bool:
    if (values := document.values(choice)) is not None:
        return not any(re.search(_UNSAFE, str(each)) for each in values.values())
    for part in choice:
        if (pattern := document.get(part, "pattern", str)) is not None:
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
