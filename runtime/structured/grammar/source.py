"""What an answer must obey, before it is compiled."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from spectune.runtime.errors import RequestError

SUBJECT = "The grammar or schema"
ANY_TEXT = r"/(?s:.*)/"
_QUOTED = re.compile(r'"(?:\\.|[^"\\])*+"?|\[(?:\\.|[^]\\])*+]?|#.*')
"""GBNF's strings, classes and comments."""


@dataclass(frozen=True, slots=True)
class Schema:
    document: Mapping[str, Any]
    is_strict: bool = False
    """Whether a finished answer is checked against all of it. A grammar enforces only most."""


@dataclass(frozen=True, slots=True)
class Gbnf:
    text: str

    @property
    def names_tokens(self) -> bool:
        return "<" in _QUOTED.sub("", self.text)


@dataclass(frozen=True, slots=True)
class Rules:
    """Lark rules that begin at `start`. They refer to each of `parts` as `@name`."""

    lark: str
    parts: Mapping[str, "TextGrammar"] = field(default_factory=dict)


TextGrammar = Schema | Gbnf | Rules
"""llguidance enforces these."""


@dataclass(frozen=True, slots=True)
class TextJob:
    grammar: TextGrammar
    begun: bytes
    """The start of the text, if the prompt holds it."""
    is_plain: bool
    """Whether schemas keep only their structure, which costs less to compile."""


@dataclass(frozen=True, slots=True)
class Triggers:
    patterns: tuple[str, ...] = ()
    tokens: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Hole:
    """A place in a template's grammar for one JSON value, which llguidance enforces."""

    schema: Mapping[str, Any]
    kind: Literal["answer", "arguments", "parameter", "bare string"]
    """The last two are one of the arguments. A bare string is written without its quotes."""
    parameter: str = ""

    def loosest(self) -> "Hole":
        """Returns the same hole, for any value that the format can have there."""
        if self.kind in ("answer", "arguments"):
            return replace(self, schema={})
        is_bare = self.kind == "bare string"
        value = {"type": "string", "pattern": "^[^<\\n]*$"} if is_bare else {}
        return replace(self, schema={"properties": {self.parameter: value}})


def hole_rule(number: int, marker: int) -> str:
    """Returns the GBNF that stands for a hole: a control character, and then the hole's number."""
    return f'"\\x{marker:02x}{number};"'


@dataclass(frozen=True, slots=True)
class TokenGrammar:
    """GBNF that llama.cpp enforces, because it may name tokens or wait for a trigger."""

    text: str
    triggers: Triggers | None = None
    read: tuple[int, ...] = ()
    """The end of the prompt, which the grammar describes too."""
    markers: tuple[int, ...] | None = None
    """In a template's grammar, the special tokens of its format. It names no ordinary token."""
    calls: Literal["any", "at most one", "one", "at least one"] = "any"
    """Some formats' grammars allow no call, or several, whatever the request says."""
    holes: tuple[Hole, ...] = ()


@dataclass(frozen=True, slots=True)
class Either:
    first: "Grammar"
    second: "Grammar"


@dataclass(frozen=True, slots=True)
class Thoughts:
    """Where a thought begins and ends, in tokens, and how long it may be."""

    opening: tuple[int, ...]
    closings: tuple[tuple[int, ...], ...]
    read: tuple[int, ...]
    """The end of the prompt, which may have opened a thought."""
    budget: int | None
    ending: tuple[int, ...]
    """What is forced once the budget is spent."""
    grammar: "Grammar | None"
    """If it waits for a trigger, it does not see the thoughts."""


Grammar = TextGrammar | TokenGrammar | Either | Thoughts


@dataclass(frozen=True, slots=True)
class Validation:
    """Asks whether a JSON text obeys a schema. With no text, whether the schemas are valid."""

    schemas: Mapping[str, Mapping[str, Any]]
    """Each schema, under the name that an error gives it."""
    text: str | None = None


def literal(text: str) -> str:
    """Returns `text` as a Lark string."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def named_parts(grammar: TextGrammar, name: str = "whole") -> Iterator[tuple[str, TextGrammar]]:
    """Yields the grammar, and then every grammar inside it, each with its name."""
    yield name, grammar
    if isinstance(grammar, Rules):
        for part_name, part in grammar.parts.items():
            yield from named_parts(part, part_name)


def check_limit(subject: str, amount: int, limit: int) -> None:
    if amount > limit:
        raise RequestError(f"{subject} is {amount}, over the limit of {limit}. Simplify it.")


def unusable(cause: str) -> RequestError:
    return RequestError(f"{SUBJECT} cannot be used: {cause}")
