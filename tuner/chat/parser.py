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
        self._parsed_bytes = 0
        self._new_tokens = 0
        self._texts: list[str] = []

    @property
    def message(self) -> Json:
        """Returns all that has been parsed, in OpenAI's shape."""
        return self._sent if self._reading else {"content": "".join(self._texts)}

    def release(self) -> None:
        """Lets go of the parser's process until there is an answer to parse."""
        if self._reading:
            self._reading.reader.release()

    def begin_with(self, parts: Sequence[Part]) -> None:
        """Puts what the prompt holds of the answer ahead of what is generated."""
        self._opening = [] if self._reading else list(parts)
        self._sent = {}

    def another(self) -> "OutputParser":
        """Returns a parser for one answer to the same prompt. This one must not have been fed."""
        other = OutputParser(self._reading)
        other.is_streamed = self.is_streamed
        other._opening = self._opening
        other._sent = self._sent
        return other

    async def feed(self, text: str, tokens: Sequence[int], *, is_last: bool) -> list[Part]:
        """The text may lag behind the tokens, while it could be the start of a stop string."""
        reading = self._reading
        if not reading:
            self._texts.append(text)
            parts = self._opening
            self._opening = []
            return [*parts, Content(text)] if text else parts

        answer = self._input
        answer.add(text, [(token, reading.piece(token)) for token in tokens], is_last)
        if is_last and tokens:
            last_piece = reading.last_pieces.get(tokens[-1])
            if last_piece:
                answer.append(tokens[-1], last_piece)
        self._new_tokens += len(tokens)
        has_grown = (len(answer.text) - self._parsed_bytes) * _GROWTH > self._parsed_bytes
        if not is_last and not (self.is_streamed and has_grown):
            return []

        new_tokens = self._new_tokens
        self._new_tokens = 0
        self._parsed_bytes = len(answer.text)
        is_partial = not is_last
        try:
            message = await asyncio.to_thread(
                reading.reader.parse,
                bytes(answer.text),
                answer.tokens.tobytes(),
                new_tokens,
                is_partial,
            )
        except RequestError as error:
            raise UnreadableError(f"The answer could not be parsed. {error}") from error
        if isinstance(message, str):
            if is_last:
                raise UnreadableError(f"{message}. --skip-chat-parsing passes it on as it is.")
            return []
        return self._advance(message, is_last)

    def _advance(self, message: Json, is_last: bool) -> list[Part]:
        calls = [call for call in message.get("tool_calls", []) if call["function"]["name"]]
        if calls and not is_last and not calls[-1]["function"]["arguments"]:
            calls.pop()  # Its name may still grow.
        message = {**message, "tool_calls": calls}
        if not _extends(message, self._sent):
            if is_last and not _extends(self._sent, message):
                raise UnreadableError("The end of the answer changed how its start is parsed.")
            return []
        sent = self._sent
        self._sent = message
        return list(parts_of(message, sent))


class _Input:
    """Holds the text, and for each of its bytes the token that starts there.

    Formats tell a special token from the same letters.
    """

    def __init__(self) -> None:
        self.text = bytearray()
        self.tokens = array("i")
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._waiting: deque[tuple[int, str]] = deque()
        self._released = ""

    def add(self, text: str, pieces: list[tuple[int, bytes]], is_last: bool) -> None:
        self._waiting += ((token, self._decoder.decode(piece)) for token, piece in pieces)
        text = self._released + text
        offset = 0
        while self._waiting and text.startswith(self._waiting[0][1], offset):
            token, piece = self._waiting.popleft()
            self.append(token, piece.encode())
            offset += len(piece)
        self._released = "" if is_last else text[offset:]
        if is_last:
            self.append(-1, text[offset:].encode())

    def append(self, token: int, piece: bytes) -> None:
        if piece:
            self.text += piece
            self.tokens.extend([token] + [-1] * (len(piece) - 1))


def parts_of(message: Json, after: Json) -> Iterator[Part]:
    """Yields what a message holds beyond `after`, which is an earlier state of it."""
    earlier_thought = after.get("reasoning_content", "")
    if thought := message.get("reasoning_content", "")[len(earlier_thought) :]:
        yield Thought(thought)
    earlier_content = after.get("content", "")
    if content := message.get("content", "")[len(earlier_content) :]:
        yield Content(content)
    earlier_calls = after.get("tool_calls", [])
    for index, call in enumerate(message.get("tool_calls", [])):
        arguments = call["function"]["arguments"]
        if index < len(earlier_calls):
            earlier_arguments = earlier_calls[index]["function"]["arguments"]
            arguments = arguments[len(earlier_arguments) :]
        else:
            yield Call(call["function"]["name"], call.get("id", ""))
        if arguments:
            yield Arguments(arguments)


def _extends(message: Json, start: Json) -> bool:
    """Says whether `message` only adds to the texts and the last call of `start`, or adds calls."""
    calls = [call["function"] for call in message.get("tool_calls", [])]
    earlier = [call["function"] for call in start.get("tool_calls", [])]
    texts = [(message.get(key, ""), start.get(key, "")) for key in ("reasoning_content", "content")]
    if earlier:
        last = len(earlier) - 1
        if len(calls) <= last or calls[:last] != earlier[:last]:
            return False
        texts += [(calls[last][key], earlier[last][key]) for key in ("name", "arguments")]
    return all(text.startswith(before) for text, before in texts)
