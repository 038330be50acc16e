"""Splits an answer into reasoning, content and tool calls as it arrives."""

import asyncio
import codecs
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from spectune.runtime.errors import RequestError, SpectuneError
from spectune.runtime.structured.chat.template import Reader
from spectune.runtime.structured.chat.values import Json
from spectune.tuner.chat.parts import Arguments, Call, Content, Part, Thought

_GROWTH = 512
"""llama.cpp parses from the start each time. A stream waits until its text has grown by one part in
this many, which keeps the whole work linear."""


class UnreadableError(SpectuneError):
    """The model's answer is not in its own format."""


@dataclass(frozen=True, slots=True)
class Reading:
    """How the answers to one prompt are parsed."""

    reader: Reader
    piece: Callable[[int], bytes]
    """A token's bytes in the text."""
    last_pieces: Mapping[int, bytes]
    """The end tokens that the format spells out, and the text does not."""
    said: Json
    """What the prompt holds of the message."""


class OutputParser:
    """However the answer is cut into pieces, the parts join to the same message.

    Without a `Reading`, it is all content.
    """

    def __init__(self, reading: Reading | None = None) -> None:
        self.is_streamed = True
        """If not, the answer is parsed once, at its end."""
        self._reading = reading
        self._opening: list[Part] = []
        self._sent: Json = reading.said if reading else {}
        self._input = _Input()
        self._parsed_bytes = self._new_tokens = 0
        self._texts: list[str] = []

    @property
    def message(self) -> Json:
        """All that has been parsed, in OpenAI's shape."""
        return self._sent if self._reading else {"content": "".join(self._texts)}

    def release(self) -> None:
        """Lets go of its process until there is an answer to parse."""
        if self._reading:
            self._reading.reader.release()

    def begin_with(self, parts: Sequence[Part]) -> None:
        """Puts what the prompt holds of the answer ahead of what is generated."""
        self._opening, self._sent = [] if self._reading else list(parts), {}

    def another(self) -> "OutputParser":
        """For one answer to the same prompt. This one must not have been fed."""
        other = OutputParser(self._reading)
        other.is_streamed, other._opening, other._sent = self.is_streamed, self._opening, self._sent
        return other

    async def feed(self, text: str, tokens: Sequence[int], *, is_last: bool) -> list[Part]:
        """The text may lag behind the tokens, while it could be the start of a stop string."""
        if not (reading := self._reading):
            self._texts.append(text)
            parts, self._opening = self._opening, []
            return [*parts, Content(text)] if text else parts
        given = self._input
        given.add(text, [(each, reading.piece(each)) for each in tokens], is_last)
        if is_last and tokens and (piece := reading.last_pieces.get(tokens[-1])):
            given.append(tokens[-1], piece)
        self._new_tokens += len(tokens)
        has_grown = (len(given.text) - self._parsed_bytes) * _GROWTH > self._parsed_bytes
        if not is_last and not (self.is_streamed and has_grown):
            return []
        question = bytes(given.text), given.tokens.tobytes(), self._new_tokens, not is_last
        self._parsed_bytes, self._new_tokens = len(given.text), 0
        try:
            message = await asyncio.to_thread(reading.reader.parse, *question)
        except RequestError as error:
            raise UnreadableError(f"The answer could not be parsed. {error}") from error
        if isinstance(message, str):
            if is_last:
                raise UnreadableError(f"{message}. --skip-chat-parsing passes it on as it is.")
            return []
        return self._advance(message, is_last)

    def _advance(self, message: Json, is_last: bool) -> list[Part]:
        calls = [each for each in message.get("tool_calls", []) if each["function"]["name"]]
        if calls and not is_last and not calls[-1]["function"]["arguments"]:
            calls.pop()  # Its name may still grow.
        message = {**message, "tool_calls": calls}
        if not _extends(message, self._sent):
            if is_last and not _extends(self._sent, message):
                raise UnreadableError("The end of the answer changed how its start is parsed.")
            return []
        sent, self._sent = self._sent, message
        return list(parts_of(message, sent))


class _Input:
    """The text, and for each of its bytes the token that starts there. Formats tell a special token
    from the same letters."""

    def __init__(self) -> None:
        self.text = bytearray()
        self.tokens = array("i")
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._waiting: deque[tuple[int, str]] = deque()
        self._released = ""

    def add(self, text: str, pieces: list[tuple[int, bytes]], is_last: bool) -> None:
        self._waiting += ((token, self._decoder.decode(piece)) for token, piece in pieces)
        text, at = self._released + text, 0
        while self._waiting and text.startswith(self._waiting[0][1], at):
            token, piece = self._waiting.popleft()
            self.append(token, piece.encode())
            at += len(piece)
        self._released = "" if is_last else text[at:]
        if is_last:
            self.append(-1, text[at:].encode())

    def append(self, token: int, piece: bytes) -> None:
        if piece:
            self.text += piece
            self.tokens.extend([token] + [-1] * (len(piece) - 1))


def parts_of(message: Json, after: Json) -> Iterator[Part]:
    """What a message holds beyond an earlier state of itself."""
    if thought := message.get("reasoning_content", "")[len(after.get("reasoning_content", "")) :]:
        yield Thought(thought)
    if content := message.get("content", "")[len(after.get("content", "")) :]:
        yield Content(content)
    earlier = after.get("tool_calls", [])
    for at, call in enumerate(message.get("tool_calls", [])):
        arguments = call["function"]["arguments"]
        if at < len(earlier):
            arguments = arguments[len(earlier[at]["function"]["arguments"]) :]
        else:
            yield Call(call["function"]["name"], call.get("id", ""))
        if arguments:
            yield Arguments(arguments)


def _extends(message: Json, start: Json) -> bool:
    """Whether it only adds to the texts and to the last call, or adds calls."""
    calls, earlier = ([e["function"] for e in m.get("tool_calls", [])] for m in (message, start))
    texts = [(message.get(key, ""), start.get(key, "")) for key in ("reasoning_content", "content")]
    if earlier:
        last = len(earlier) - 1
        if len(calls) <= last or calls[:last] != earlier[:last]:
            return False
        texts += [(calls[last][key], earlier[last][key]) for key in ("name", "arguments")]
    return all(text.startswith(before) for text, before in texts)
