"""A grammar before it is compiled: GBNF, a JSON schema, or Lark rules that refer to others."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from spectune.runtime.errors import RequestError

ANY_TEXT = r"/(?s:.*)/"


class TooCostlyError(RequestError):
    """A grammar ran out of time, of memory, or of llguidance's own fuel."""


@dataclass(frozen=True, slots=True)
class Schema:
    document: Mapping[str, Any]
    is_strict: bool = False
    """Whether the client counts on every keyword, so that loosening one is worth a warning."""


@dataclass(frozen=True, slots=True)
class Gbnf:
    text: str


@dataclass(frozen=True, slots=True)
class Rules:
    """Lark rules that begin at `start`. They refer to each of `parts` as `@name`."""

    lark: str
    parts: Mapping[str, "Grammar"] = field(default_factory=dict)


Grammar = Schema | Gbnf | Rules


def literal(text: str) -> str:
    """`text` as a Lark string."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def named_parts(grammar: Grammar, name: str = "whole") -> Iterator[tuple[str, Grammar]]:
    """The whole comes first."""
    yield name, grammar
    if isinstance(grammar, Rules):
        for inner, part in grammar.parts.items():
            yield from named_parts(part, inner)


def check_limit(subject: str, amount: int, limit: int) -> None:
    if amount > limit:
        raise RequestError(f"{subject} is {amount}, over the limit of {limit}. Simplify it.")


def unusable(cause: str) -> RequestError:
    return RequestError(f"The grammar or schema cannot be used: {cause}")
