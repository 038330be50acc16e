"""Checks an answer against its strict schemas, of which a grammar enforces only the most."""

import asyncio
import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from spectune.runtime.errors import SpectuneError
from spectune.runtime.structured.chat.values import Json
from spectune.runtime.structured.grammar.compiler import Compiler
from spectune.runtime.structured.grammar.source import Schema

_ANSWER = "The answer's schema"


class SchemaViolationError(SpectuneError):
    """The model wrote JSON that breaks a strict schema."""


@dataclass(frozen=True, slots=True)
class StrictSchemas:
    answer: Schema | None = None
    tools: Mapping[str, Schema] = field(default_factory=dict)
    begun: str = ""
    """The start of the answer's JSON, if the prompt holds it and the parser does not repeat it."""
    lead_end: str = ""
    """What ends a thought or a heading, where the parser may leave those in the content."""

    def __bool__(self) -> bool:
        return bool(self.answer or self.tools)

    def by_subject(self) -> dict[str, Schema]:
        """Returns the schemas, each under the name that an error gives it."""
        schemas = {_tool_subject(name): schema for name, schema in self.tools.items()}
        if self.answer:
            schemas[_ANSWER] = self.answer
        return schemas


class SchemaCheck:
    """Follows one answer. A call is checked as soon as it is whole: a client may run it at once."""

    def __init__(self, compiler: Compiler, schemas: StrictSchemas) -> None:
        self._compiler = compiler
        self._schemas = schemas
        self._checked_calls = 0

    async def follow(self, message: Json, *, has_stopped: bool, is_cut: bool) -> None:
        """Takes the whole message so far. `is_cut` says that a stop string has stopped it."""
        calls = [call["function"] for call in message.get("tool_calls", [])]
        for number in range(self._checked_calls, len(calls)):
            call = calls[number]
            is_over = number < len(calls) - 1 or (has_stopped and not is_cut)
            if not (is_over or is_whole_object(call["arguments"])):
                return
            self._checked_calls += 1
            if schema := self._schemas.tools.get(call["name"]):
                await self._check(_tool_subject(call["name"]), schema, call["arguments"])
        if has_stopped and not calls and self._schemas.answer:
            await self._check(_ANSWER, self._schemas.answer, self._json_in(message))

    async def _check(self, subject: str, schema: Schema, text: str) -> None:
        violation = await asyncio.to_thread(self._compiler.violation, subject, schema, text)
        if violation:
            raise SchemaViolationError(violation)

    def _json_in(self, message: Json) -> str:
        content: str = self._schemas.begun + message.get("content", "")
        lead_end = self._schemas.lead_end
        if lead_end and lead_end in content and not _is_json(content):
            return content.partition(lead_end)[2]
        return content


def is_whole_object(text: str) -> bool:
    return text.rstrip().endswith("}") and _is_json(text)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _tool_subject(name: str) -> str:
    return f"The schema of the tool {name!r}"
