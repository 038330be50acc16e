"""Follows one answer through one of llama.cpp's grammars, and finds the tokens that it forces."""

from itertools import compress
from typing import NamedTuple

from spectune.runtime.chat.shims import LlamaError, Model, Place
from spectune.runtime.errors import RequestError
from spectune.runtime.grammar.pieces import Pieces
from spectune.runtime.grammar.source import TokenGrammar

_SPECIAL, _END = 1, 2
_FORESEEN_BYTES = 48
"""Of a forced text, only the first token is used."""
_SAMPLE = b'ae1 "\n'
"""Where two of these are allowed, nothing is forced. That settles most places at once."""
_UNKNOWN = 0xFF
"""As a first byte, it stands for a token that the grammar must be asked about."""


class Alphabet:
    """A vocabulary, indexed once for all grammars."""

    def __init__(self, model: Model) -> None:
        self.model = model
        tokens, kinds = model.pieces()
        ends = frozenset(token for token, kind in enumerate(kinds) if kind == _END)
        self.pieces = Pieces(tokens, ends)
        self.bytes = {
            piece[0]: token
            for token, piece in enumerate(tokens)
            if len(piece) == 1 and piece[0] and not kinds[token]
        }
        self.first_bytes = bytes(
            piece[0] if piece and not kind and piece[0] in self.bytes else _UNKNOWN
            for piece, kind in zip(tokens, kinds, strict=True)
        )

    def opening(self, text: str) -> tuple[int, ...]:
        """The tokens of the prompt's end, without the space that some tokenizers put first."""
        tokens = self.model.tokenize(text.encode())
        is_padded = tokens and self.pieces.tokens[tokens[0]][:1].isspace() and not text[0].isspace()
        return tuple(tokens[1:] if is_padded else tokens)


class _Spot(NamedTuple):
    place: Place
    has_called: bool = False
    is_done: bool = False
    """Whether the only call that is allowed is complete."""


class Follower:
    """Any tokens may spell a text, as in llama-server. `walk` foresees the usual ones."""

    def __init__(self, alphabet: Alphabet, grammar: TokenGrammar) -> None:
        self._alphabet = alphabet
        self._pieces, self._ends = alphabet.pieces.tokens, alphabet.pieces.end_tokens
        self._is_templates = grammar.markers is not None
        self._calls = grammar.calls
        self._end = [min(self._ends)] if self._ends else []
        self._markers = [each for each in grammar.markers or () if each not in self._ends]
        self._letters = [*alphabet.bytes.values(), *self._markers, *self._end]
        self._sample = [alphabet.bytes[each] for each in _SAMPLE if each in alphabet.bytes]
        try:
            start = alphabet.model.grammar(grammar.text, grammar.triggers)
        except LlamaError as error:
            cause = str(error).partition("\n")[0][:300]
            raise RequestError(f"The grammar is not valid GBNF: {cause}") from error
        read = [each for each in grammar.read if each not in self._ends]
        first = start.after(read)
        self._spots = {tuple[int, ...](): _Spot(first) if first else None}

    @property
    def fits(self) -> bool:
        return self._spots[()] is not None

    def step(self, question: tuple[list[int], list[int] | None]) -> object:
        accepted, path = question
        if accepted:
            self._spots = {(): self._spot(tuple(accepted))}
        return self._mask() if path is None else self._walk(tuple(path))

    def _walk(self, path: tuple[int, ...]) -> tuple[bool, int | None]:
        if path and path[-1] in self._ends:
            spot = self._spot(path[:-1])
            return bool(spot and self._may_end(spot)), None
        if not (spot := self._spot(path)):
            return False, None
        return True, None if spot.is_done else self._forced(spot.place)

    def _spot(self, path: tuple[int, ...]) -> _Spot | None:
        known = len(path)
        while path[:known] not in self._spots:
            known -= 1
        spot = self._spots[path[:known]]
        for at, token in enumerate(path[known:], known):
            spot = self._spots[path[: at + 1]] = self._after(spot, token) if spot else None
        return spot

    def _after(self, spot: _Spot, token: int) -> _Spot | None:
        if spot.is_done or token in self._ends or not spot.place.allowed([token]):
            return None
        if not (place := spot.place.after([token])):
            return None
        if self._calls == "any":
            return _Spot(place)
        # A grammar of calls lets the answer end anywhere but inside one.
        is_outside = bool(place.allowed(self._end))
        is_done = spot.has_called and is_outside and self._calls != "at least one"
        return _Spot(place, spot.has_called or not is_outside, is_done)

    def _may_end(self, spot: _Spot) -> bool:
        lacks_call = self._calls in ("one", "at least one") and not spot.has_called
        return not lacks_call and bool(spot.place.allowed(self._end))

    def _mask(self) -> tuple[bytes, bool]:
        alphabet, size = self._alphabet, len(self._pieces)
        if not (spot := self._spots[()]):
            raise RequestError("The answer has left its grammar.")
        if spot.is_done:
            return bytes(size // 8 + 1), True
        place = spot.place
        tokens: list[int] | range = range(size)
        if self._is_templates:  # Most tokens fail at their first byte, and need not be tried.
            may_start = bytearray(256)
            for token in place.allowed([*alphabet.bytes.values()]):
                may_start[self._pieces[token][0]] = 1
            may_start[_UNKNOWN] = 1
            tokens = [*compress(tokens, alphabet.first_bytes.translate(may_start))]
        bits = place.mask(tokens, size)
        if not any(bits):
            raise RequestError("The grammar or schema cannot be used: no text matches it.")
        return bits, self._may_end(spot)

    def _forced(self, start: Place) -> int | None:
        text, is_closed = b"", False
        place: Place | None = start
        while place and len(text) < _FORESEEN_BYTES and len(place.allowed(self._sample)) < 2:
            allowed = place.allowed(self._letters)
            markers = [each for each in allowed if each in self._markers]
            is_closed = allowed == self._end or len(allowed) == len(markers)
            if self._ends & {*allowed} or len({self._pieces[each][:1] for each in allowed}) != 1:
                break
            if markers:
                if not text:
                    return markers[0] if len(markers) == 1 else None
                is_closed = True
                break
            text, place = text + self._pieces[allowed[0]], place.after(allowed)
        text = text.decode(errors="ignore").encode()
        tokens = self._alphabet.pieces.usual(self._alphabet.model.tokenize, text) if text else None
        # The last token may be part of a longer one, with what the model chooses next.
        if tokens and (is_closed or len(tokens) > 1) and start.allowed(tokens[:1]):
            return tokens[0]
        return None
