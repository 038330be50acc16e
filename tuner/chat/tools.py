"""Tool calls: the grammar that makes each one valid, and the parser that takes them apart."""

from collections.abc import Mapping
from dataclasses import dataclass

from spectune.runtime.grammar.source import ANY_TEXT, Grammar, Rules, Schema, literal
from spectune.tuner.chat.formats import ToolFormat
from spectune.tuner.chat.parts import Arguments, Call, Content, Part, unambiguous


@dataclass(frozen=True, slots=True)
class Calling:
    """What one answer may call."""

    format: ToolFormat
    tools: Mapping[str, Schema]
    is_required: bool
    is_parallel: bool
    otherwise: Grammar | None = None
    """What an answer without a call must be. By default, any text."""

    @property
    def openings(self) -> tuple[str, ...]:
        openings = self.format.openings
        if self.is_required:
            return openings[:1]
        # Beside a JSON answer, a call must differ from it at the first character.
        return tuple(each for each in openings if not (self.otherwise and each.startswith("{")))

    @property
    def follows_text(self) -> bool:
        return self.format.follows_text and not self.is_required and not self.otherwise

    def grammar(self) -> Rules:
        form = self.format
        parts: dict[str, Grammar] = {
            f"arguments_{number}": schema for number, schema in enumerate(self.tools.values())
        }
        heads = [literal(form.head_of(name)) for name in self.tools]
        calls = " | ".join(f"{head} @{part}" for head, part in zip(heads, parts, strict=True))
        start = "opening call"
        if self.is_parallel and form.separator is not None:
            start += f" ({literal(form.separator + form.openings[0])} call)*"
        lead = ANY_TEXT if self.follows_text else ""
        if self.otherwise and not self.is_required:
            start += " | @otherwise"
            parts["otherwise"] = self.otherwise
        elif not self.is_required:
            start += f" | {ANY_TEXT}"
            lead = lead or r"/\s*/"
        rules = [
            f"start: {start}",
            f"opening[lazy]: {lead} ({' | '.join(map(literal, self.openings))})",
            f"call: ({calls}) {literal(form.tail)}",
        ]
        return Rules("\n".join(rules), parts)


class ToolCallParser:
    """Parses text that obeys `Calling.grammar`, so it never meets a malformed call."""

    def __init__(self, calling: Calling) -> None:
        self._calling = calling
        self._heads = {calling.format.head_of(name): name for name in calling.tools}
        self._read = self._text if calling.follows_text else self._start
        self._held = ""
        self._object = _ObjectScanner()

    def feed(self, text: str) -> list[Part]:
        held, self._held = self._held, ""
        return [part for part in self._read(held + text) if isinstance(part, Call) or part.text]

    def flush(self) -> list[Part]:
        """What was held for an opening that never came. A call cut off before its name is lost."""
        held, self._held = self._held, ""
        is_text = self._read in (self._start, self._text) and not self._calling.is_required
        return [Content(held)] if held and is_text else []

    def _start(self, text: str) -> list[Part]:
        start = text.lstrip()
        for opening in self._calling.openings:
            if start.startswith(opening):
                return self._head(start.removeprefix(opening))
        if any(opening.startswith(start) for opening in self._calling.openings):
            self._held = text
            return []
        self._read = self._plain
        return self._plain(text)

    def _plain(self, text: str) -> list[Part]:
        return [Content(text)]

    def _text(self, text: str) -> list[Part]:
        openings = self._calling.openings
        if found := [(at, each) for each in openings if (at := text.find(each)) >= 0]:
            at, opening = min(found)
            return [Content(text[:at].rstrip()), *self._head(text[at + len(opening) :])]
        safe = unambiguous(text, openings)
        self._held = text[safe:]
        return [Content(text[:safe])]

    def _head(self, text: str) -> list[Part]:
        for head, name in self._heads.items():
            if text.startswith(head):
                return [Call(name), *self._arguments(text.removeprefix(head))]
        self._read, self._held = self._head, text
        return []

    def _arguments(self, text: str) -> list[Part]:
        self._read = self._arguments
        if (end := self._object.end(text)) is None:
            return [Arguments(text)]
        return [Arguments(text[:end]), *self._between(text[end:])]

    def _between(self, text: str) -> list[Part]:
        _, opening, rest = text.partition(self._calling.format.openings[0])
        if opening:
            return self._head(rest)
        self._read, self._held = self._between, text
        return []


class _ObjectScanner:
    """Finds where a JSON object that arrives in pieces ends."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False
        self._is_escaped = False

    def end(self, text: str) -> int | None:
        for at, character in enumerate(text):
            if self._is_escaped:
                self._is_escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._is_escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    return at + 1
        return None
