"""The JSON values inside a tool call, or inside a format's markers.

llama.cpp's grammar for a format has a hole where each value goes. With `^` for a control character,
the grammar for Hermes's format and one tool spells:

    <tool_call>{"name": "weather", "arguments": ^0;}</tool_call>

The model never writes that control character. Where the grammar asks for it, the follower reads the
hole's number, and leaves the tokens to llguidance until the value is whole.
"""

from contextlib import suppress
from typing import NamedTuple

from spectune.runtime.errors import RequestError
from spectune.runtime.structured.grammar.matcher import Matcher, Tokenizer
from spectune.runtime.structured.grammar.schema.lark import hole_to_lark
from spectune.runtime.structured.grammar.shims import Place
from spectune.runtime.structured.grammar.source import Hole

_QUOTE = b'"'


class HoleIndex:
    """Holds what holes need to know of a vocabulary. It is made once, for all grammars."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        alphabet = tokenizer.alphabet
        self.tokenizer = tokenizer
        self.marker = bytes(alphabet.control_bytes[:1])
        """The character that begins a hole."""
        self.marker_bits = alphabet.bits_where(lambda piece: self.marker in piece)
        self.control_tokens = tokenizer.spelled_out(bytes(alphabet.control_bytes[:2]))


class Value(NamedTuple):
    """One place in a hole's value. A bare string is matched as if it had its quotes."""

    tokenizer: Tokenizer
    matcher: Matcher
    is_bare: bool
    path: tuple[int, ...] = ()
    """The tokens that the matcher has not been told to accept."""

    def after(self, token: int) -> "Value | None":
        if self.is_bare and self.tokenizer.quoting_bits >> token & 1:
            return None
        path = (*self.path, token)
        return self._replace(path=path) if self.matcher.allows(list(path)) else None

    def accepted(self) -> "Value":
        """Accepts the path and returns the same place, from which the text will not go back."""
        self.matcher.accept(list(self.path))
        return self._replace(path=())

    @property
    def may_end(self) -> bool:
        closing = self.tokenizer.spelled_out(_QUOTE) if self.is_bare else []
        return self.matcher.may_end([*self.path, *closing])

    @property
    def must_end(self) -> bool:
        return self.matcher.must_end(list(self.path))

    def forced(self) -> int | None:
        _, token = self.matcher.walk(list(self.path))
        if token is None:
            return None
        value = self.after(token)
        if not value:
            return None
        # The last token may be part of a longer one, with the text after the hole.
        return None if value.must_end else token

    def mask(self) -> int:
        """Returns a bit for each token that may come next. The path must have been accepted."""
        bits, _ = self.matcher.mask()
        if not self.is_bare:
            return bits
        # Where llguidance forces text, its one token may run into the closing quote.
        letters = self.tokenizer.alphabet.letters.values()
        bits &= ~self.tokenizer.quoting_bits
        return bits or sum(1 << token for token in letters if self.after(token))


class Holes:
    """A tool's schema is compiled when the model first calls that tool."""

    def __init__(self, index: HoleIndex, holes: tuple[Hole, ...]) -> None:
        self._index = index
        self._holes = holes
        self._matchers: dict[int, Matcher] = {}
        for number, hole in enumerate(holes):
            if hole.kind == "answer":  # A fault in an answer's schema is the request's.
                self._matchers[number] = self._compile(hole, is_plain=False)

    def __bool__(self) -> bool:
        return bool(self._holes)

    def is_at(self, place: Place) -> bool:
        """Says whether a hole begins at `place`.

        Free text would allow the marker too, but also the next control character.
        """
        probes = self._index.control_tokens
        return bool(self._holes) and place.allowed(probes) == probes[:1]

    def enter(self, place: Place) -> tuple[Place, Value]:
        """Returns the place after the hole that is at `place`, and the start of its value."""
        tokenizer = self._index.tokenizer
        symbols = tokenizer.spelled_out(self._index.marker + b"0123456789;")
        spelled = b""
        while not spelled.endswith(b";"):
            token = place.allowed(symbols)[0]
            spelled += tokenizer.tokens[token]
            following = place.after([token])
            assert following
            place = following
        number = int(spelled[1:-1])
        hole = self._holes[number]
        if number not in self._matchers:
            self._matchers[number] = self._strongest(hole)
        matcher = self._matchers[number].copy()
        return place, Value(tokenizer, matcher, is_bare=hole.kind == "bare string")

    def _strongest(self, hole: Hole) -> Matcher:
        """Compiles as much of a tool's schema as can be used.

        One that cannot be used fails no request. A strict one is checked later.
        """
        with suppress(RequestError):
            return self._compile(hole, is_plain=False)
        if hole.kind != "bare string":
            with suppress(RequestError):
                return self._compile(hole, is_plain=True)
        return self._compile(hole.loosest(), is_plain=False)

    def _compile(self, hole: Hole, is_plain: bool) -> Matcher:
        larks = {"value": hole_to_lark(hole, is_plain)}
        matcher = Matcher(self._index.tokenizer, larks, is_json=True, is_canonical=False)
        if hole.kind == "bare string":
            matcher.begin(_QUOTE)
        matcher.mask()  # A schema that no text matches fails here.
        return matcher
