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
    """Each argument has its own tags. A string is bare, and any other value is JSON."""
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
        """Returns a schema that only the hole's constant obeys.

        Some templates must find a type in it.
        """
        self.holes.append(hole)
        return {"type": "object", "properties": {}, "const": ["hole", len(self.holes) - 1]}

    def outlines(self, schema: Json) -> tuple[Json, Json]:
        """Returns an outline for the parser, and one for the grammar.

        They differ in the strings that the grammar binds.
        """
        schema = schema or NO_PARAMETERS
        if self.style is CallStyle.JSON:
            whole = self.constant_for(Hole(schema, "arguments"))
            return whole, whole
        document, parameters = _parameters(schema)
        for_parser = {}
        for_grammar = {}
        for name, parameter in parameters.items():
            outline = self._parameter_outline(schema, name, parameter)
            for_parser[name] = outline
            if "string" in parameter.types and document and is_safe_bare(document, parameter):
                outline = self.constant_for(Hole(schema, "bare string", name))
            for_grammar[name] = outline
        required = [name for name, parameter in parameters.items() if parameter.is_required]
        shared: dict[str, Any] = {"type": "object", "required": required}
        if self.style is CallStyle.NESTED_TAGS:
            shared |= {name: schema[name] for name in ("$defs", "definitions") if name in schema}
        return shared | {"properties": for_parser}, shared | {"properties": for_grammar}

    def _parameter_outline(self, schema: Json, name: str, parameter: Parameter) -> Any:
        """Returns what the parser is told of one parameter, in a format that writes tags."""
        if "string" in parameter.types:
            return _typed(parameter)
        is_nested = "object" in parameter.types or "array" in parameter.types
        if is_nested and self.style is CallStyle.NESTED_TAGS:
            return _listed(schema).get(name, _typed(parameter))
        return self.constant_for(Hole(schema, "parameter", name))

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
    """Says whether a grammar that was made from outlines has a place for any of their holes."""
    return bool(_CONSTANT.search(gbnf) or _UNBOUND_CALL.search(gbnf))


def types_only(schema: Json) -> Json:
    """Cuts a schema down to its parameters' types, for a template or format that fails on it."""
    _, parameters = _parameters(schema)
    properties = {}
    for name, parameter in parameters.items():
        listed = _listed(schema).get(name)
        description = listed.get("description") if isinstance(listed, Mapping) else None
        properties[name] = _typed(parameter) | {"description": description or ""}
    required = [name for name, parameter in parameters.items() if parameter.is_required]
    outline: Json = with_items({"type": "object", "properties": properties, "required": required})
    return outline


def with_items(schema: Any) -> Any:
    """Gives each array a schema for its items. gpt-oss's template fails on one without.

    >>> with_items({"properties": {"enum": {"type": "array"}}})
    {'properties': {'enum': {'type': 'array', 'items': {}}}}
    """
    if isinstance(schema, list):
        return [*map(with_items, schema)]
    if not isinstance(schema, Mapping):
        return schema
    keywords = {}
    for name, value in schema.items():
        if name in ("const", "enum"):
            keywords[name] = value
        elif name in ("properties", "$defs", "definitions") and isinstance(value, Mapping):
            keywords[name] = {key: with_items(part) for key, part in value.items()}
        else:
            keywords[name] = with_items(value)
    if keywords.get("type") == "array" and not isinstance(keywords.get("items"), Mapping):
        keywords["items"] = {}
    return keywords


def _parameters(schema: Json) -> tuple[Document | None, dict[str, Parameter]]:
    """If the schema cannot be read, each parameter that it lists may have any value."""
    try:
        document = Document(schema, is_plain=False)
        return document, parameters_of(document)
    except (RequestError, RecursionError):
        unbound = {name: Parameter([], list(TYPES), is_required=False) for name in _listed(schema)}
        return None, unbound


def _listed(schema: Json) -> Json:
    properties = schema.get("properties")
    return properties if isinstance(properties, Mapping) else {}


def _typed(parameter: Parameter) -> dict[str, Any]:
    types = parameter.types
    if "number" in types:
        types = [kind for kind in types if kind != "integer"]
    return {"type": types[0] if len(types) == 1 else types}


def _named_calls(tools: list[Json], between: str) -> str:
    """Returns GBNF for each tool's name, then `between`, and then the constant of its outline."""
    calls = []
    for tool in tools:
        function = tool["function"]
        name = json.dumps(function["name"], ensure_ascii=False)
        constant = json.dumps(function["parameters"]["const"], separators=(",", ":"))
        calls.append(json.dumps(name, ensure_ascii=False) + between + json.dumps(constant))
    return f"({' | '.join(calls)})"
