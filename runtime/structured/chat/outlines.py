"""What llama.cpp is told of a tool's schema, for its grammar and its parser.

Its own converter enforces few keywords and refuses many schemas. So wherever a format has JSON, it
is given a constant instead, and that constant becomes a hole in the grammar for llguidance to fill.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from spectune.runtime.errors import RequestError
from spectune.runtime.structured.chat.values import Json
from spectune.runtime.structured.grammar.schema.parameters import (
    Parameter,
    is_safe_bare,
    parameters_of,
)
from spectune.runtime.structured.grammar.schema.parts import TYPES, Document
from spectune.runtime.structured.grammar.source import Hole, hole_rule

NO_PARAMETERS: Json = {"type": "object", "properties": {}}

_CONSTANT = re.compile(r'"\[\\"hole\\",(\d+)\]"')
"""How a hole's constant is spelled in GBNF."""
_UNBOUND_CALL = re.compile(
    r'''(?<="\\"name\\"" space ":" space )"\\"" \(.*\)\* "\\""'''
    r"""(?P<between> space "," space "\\"args\\"" space ":" space )json-value"""
)
"""In Inkling's format, llama.cpp allows any name with any JSON."""


class CallStyle(Enum):
    """How a template writes the arguments of a call."""

    JSON = auto()
    TAGS = auto()
    """Each in tags of its own: a string bare, and any other value as JSON."""
    NESTED_TAGS = auto()
    """The same, but an object or an array is tags again."""
    OTHER = auto()
    """No hole can be made, and llama.cpp binds them as far as it can."""


@dataclass(slots=True)
class Outliner:
    """Makes one request's outlines, and keeps their holes."""

    style: CallStyle
    holes: list[Hole] = field(default_factory=list)

    def constant_for(self, hole: Hole) -> dict[str, Any]:
        """A schema that only the hole's constant obeys. Some templates must find a type in it."""
        self.holes.append(hole)
        return {"type": "object", "properties": {}, "const": ["hole", len(self.holes) - 1]}

    def outlines(self, schema: Json) -> tuple[Json, Json]:
        """One for the parser, and one for the grammar. They differ in strings that are bound."""
        schema = schema or NO_PARAMETERS
        if self.style is CallStyle.JSON:
            whole = self.constant_for(Hole(schema, "arguments"))
            return whole, whole
        document, parameters = _parameters(schema)
        parsed, bound = {}, {}
        for name, parameter in parameters.items():
            parsed[name] = bound[name] = _typed(parameter)
            is_nested = not {"object", "array"}.isdisjoint(parameter.types)
            if "string" in parameter.types:
                if document and is_safe_bare(document, parameter):
                    bound[name] = self.constant_for(Hole(schema, "bare string", name))
            elif is_nested and self.style is CallStyle.NESTED_TAGS:
                parsed[name] = bound[name] = _listed(schema).get(name, parsed[name])
            else:
                parsed[name] = bound[name] = self.constant_for(Hole(schema, "parameter", name))
        required = [name for name, each in parameters.items() if each.is_required]
        shared: dict[str, Any] = {"type": "object", "required": required}
        if self.style is CallStyle.NESTED_TAGS:
            shared |= {name: schema[name] for name in ("$defs", "definitions") if name in schema}
        return shared | {"properties": parsed}, shared | {"properties": bound}

    def with_holes(self, gbnf: str, marker: int, tools: list[Json]) -> str:
        """Puts a hole in place of each constant. `tools` have their outlines."""
        gbnf = _UNBOUND_CALL.sub(lambda found: _named_calls(tools, found["between"]), gbnf)
        for rule, number in re.findall(rf"^(\S+) ::= {_CONSTANT.pattern}$", gbnf, re.MULTILINE):
            if self.holes[int(number)].kind == "bare string":
                # DeepSeek's format says in the tag whether a value is a string.
                opening = rf'string=\\"false\\">"\) {re.escape(rule)} '
                gbnf = re.sub(opening, lambda found: found[0].replace("false", "true", 1), gbnf)
        return _CONSTANT.sub(lambda found: hole_rule(int(found[1]), marker), gbnf)


def has_hole(gbnf: str) -> bool:
    """Whether a grammar that was made from outlines has a place for any of their holes."""
    return bool(_CONSTANT.search(gbnf) or _UNBOUND_CALL.search(gbnf))


def types_only(schema: Json) -> Json:
    """For a template or a format that fails on the schema itself."""
    parameters = _parameters(schema)[1]
    properties = {}
    for name, parameter in parameters.items():
        listed = _listed(schema).get(name)
        about = listed.get("description") if isinstance(listed, Mapping) else None
        properties[name] = _typed(parameter) | {"description": about or ""}
    required = [name for name, each in parameters.items() if each.is_required]
    return {"type": "object", "properties": with_items(properties), "required": required}


def with_items(schema: Any) -> Any:
    """Gives each array a schema for its items. gpt-oss's template fails on one without."""
    if isinstance(schema, list):
        return [*map(with_items, schema)]
    if not isinstance(schema, Mapping):
        return schema
    inner = {k: v if k in ("const", "enum") else with_items(v) for k, v in schema.items()}
    lacks = inner.get("type") == "array" and not isinstance(inner.get("items"), Mapping)
    return inner | {"items": {}} if lacks else inner


def _parameters(schema: Json) -> tuple[Document | None, dict[str, Parameter]]:
    """If the schema cannot be read, each parameter that it lists may have any value."""
    try:
        document = Document(schema, is_plain=False)
        return document, parameters_of(document)
    except (RequestError, RecursionError):
        return None, {name: Parameter([], list(TYPES), False) for name in _listed(schema)}


def _listed(schema: Json) -> Json:
    properties = schema.get("properties")
    return properties if isinstance(properties, Mapping) else {}


def _typed(parameter: Parameter) -> dict[str, Any]:
    types = parameter.types
    if "number" in types:
        types = [each for each in types if each != "integer"]
    return {"type": types[0] if len(types) == 1 else types}


def _named_calls(tools: list[Json], between: str) -> str:
    """GBNF for each tool's name, then `between`, and then the constant of its outline."""
    calls = []
    for function in (each["function"] for each in tools):
        name = json.dumps(function["name"], ensure_ascii=False)
        constant = json.dumps(function["parameters"]["const"], separators=(",", ":"))
        calls.append(json.dumps(name, ensure_ascii=False) + between + json.dumps(constant))
    return f"({' | '.join(calls)})"
