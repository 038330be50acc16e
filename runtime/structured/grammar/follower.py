"""Follows one answer through one of llama.cpp's grammars, and finds the tokens that it forces."""

from itertools import compress
from typing import NamedTuple

from spectune.runtime.errors import RequestError
from spectune.runtime.structured.grammar.alphabet import UNKNOWN_BYTE
from spectune.runtime.structured.grammar.holes import HoleIndex, Holes, Value
from spectune.runtime.structured.grammar.shims import LlamaError, Place
from spectune.runtime.structured.grammar.source import TokenGrammar

_FORESEEN_BYTES = 48
"""Of a forced text, only the first token is used."""
_SAMPLE = b'ae1 "\n'
"""Where two of these are allowed, nothing is forced. That settles most places at once."""


class _Spot(NamedTuple):
    place: Place
    """Inside a hole, the place that follows it."""
    value: Value | None = None
    has_called: bool = False
    is_done: bool = False
    """Whether the only call that is allowed is complete."""


class Follower:
    """Any tokens may spell a text, as in llama-server. `walk` foresees the usual ones."""

    def __init__(self, index: HoleIndex, grammar: TokenGrammar) -> None:
        self._index = index
        self._alphabet = alphabet = index.tokenizer.alphabet
        self._pieces = alphabet.pieces
        self._ends = alphabet.end_tokens
        self._is_templates = grammar.markers is not None
        self._calls = grammar.calls
        self._end = [min(self._ends)]
        self._markers = [each for each in grammar.markers or () if each not in self._ends]
        self._letters = [*alphabet.letters.values(), *self._markers, *self._end]
        self._sample = index.tokenizer.spelled_out(_SAMPLE)
        self._holes = Holes(index, grammar.holes)
        try:
            start = alphabet.model.grammar(grammar.text, grammar.triggers)
        except LlamaError as error:
            cause = str(error).partition("\n")[0][:300]
            raise RequestError(f"The grammar is not valid GBNF: {cause}") from error
        first = self._read(start, [each for each in grammar.read if each not in self._ends])
        self._spots = {tuple[int, ...](): first}

    @property
    def fits(self) -> bool:
        return self._spots[()] is not None

    def accept(self, tokens: list[int]) -> None:
        if tuple(tokens) in self._spots:
            spot = _accepted(self._spots[tuple(tokens)])
        else:
            spot = self._spots[()]
            for token in tokens:
                spot = spot and _accepted(self._after(spot, token))
        self._spots = {(): spot}

    def walk(self, path: list[int]) -> tuple[bool, int | None]:
        """Whether the answer may go on with `path`, and the token that must then follow."""
        if path and path[-1] in self._ends:
            spot = self._spot(tuple(path[:-1]))
            return bool(spot and self._may_end(spot)), None
        if not (spot := self._spot(tuple(path))):
            return False, None
        if spot.is_done:
            return True, None
        return True, spot.value.forced() if spot.value else self._forced(spot.place)

    def mask(self) -> tuple[int, bool]:
        """A bit for each token that may come next, and whether the answer may end.

        A token that crosses the edge of a hole is left out. Shorter ones spell the same text.
        """
        if not (spot := self._spots[()]):
            raise RequestError("The answer has left its grammar.")
        if spot.is_done:
            return 0, True
        bits = 0
        place, value = spot.place, spot.value
        if not value and self._holes.is_at(place):
            bits = self._mask_of(place)
            place, value = self._holes.enter(place)
        if value:
            bits |= value.mask()
        if not value or value.may_end:
            bits |= self._mask_of(place)
        if not bits:
            raise RequestError("The grammar or schema cannot be used: no text matches it.")
        return bits, self._may_end(spot)

    def _read(self, start: Place, tokens: list[int]) -> _Spot | None:
        """The spot after the end of the prompt."""
        if not self._holes:
            place = start.after(tokens)
            return _Spot(place) if place else None
        spot: _Spot | None = _Spot(start)
        for token in tokens:
            spot = spot and _accepted(self._moved(spot, token))
        return spot

    def _spot(self, path: tuple[int, ...]) -> _Spot | None:
        known = len(path)
        while path[:known] not in self._spots:
            known -= 1
        spot = self._spots[path[:known]]
        for at, token in enumerate(path[known:], known):
            spot = self._spots[path[: at + 1]] = self._after(spot, token) if spot else None
        return spot

    def _after(self, spot: _Spot, token: int) -> _Spot | None:
        if spot.is_done or token in self._ends or not (moved := self._moved(spot, token)):
            return None
        if self._calls == "any":
            return moved
        # A grammar of calls lets the answer end anywhere but inside one.
        is_outside = self._is_complete(moved)
        is_done = spot.has_called and is_outside and self._calls != "at least one"
        return moved._replace(has_called=spot.has_called or not is_outside, is_done=is_done)

    def _moved(self, spot: _Spot, token: int) -> _Spot | None:
        """A token that crosses the edge of a hole is taken a byte at a time."""
        if moved := self._moved_whole(spot, token):
            return moved
        piece = self._pieces[token]
        if not self._holes or len(piece) < 2 or not self._alphabet.has_text(token):
            return None
        moved, meets_hole = spot, spot.value is not None
        for byte in piece:
            meets_hole = meets_hole or self._holes.is_at(moved.place)
            letter = self._alphabet.letters.get(byte)
            if letter is None or not (moved := self._moved_whole(moved, letter)):
                return None
        # Away from a hole, the grammar has refused the token by its id.
        return moved if meets_hole else None

    def _moved_whole(self, spot: _Spot, token: int) -> _Spot | None:
        if spot.value:
            if value := spot.value.after(token):
                return _Spot(spot.place, None if value.must_end else value)
            if not spot.value.may_end:
                return None
        piece = self._pieces[token]
        has_marker = self._holes and self._index.marker in piece
        could_spell_hole = has_marker and (len(piece) > 1 or self._holes.is_at(spot.place))
        is_allowed = not could_spell_hole and spot.place.allowed([token])
        if is_allowed and (place := spot.place.after([token])):
            return _Spot(place)
        if self._holes.is_at(spot.place):
            return self._moved_whole(_Spot(*self._holes.enter(spot.place)), token)
        return None

    def _is_complete(self, spot: _Spot) -> bool:
        return (not spot.value or spot.value.may_end) and bool(spot.place.allowed(self._end))

    def _may_end(self, spot: _Spot) -> bool:
        lacks_call = self._calls in ("one", "at least one") and not spot.has_called
        return not lacks_call and self._is_complete(spot)

    def _mask_of(self, place: Place) -> int:
        size = len(self._pieces)
        tokens: list[int] | range = range(size)
        if self._is_templates:  # Most tokens fail at their first byte, and need not be tried.
            may_start = bytearray(256)
            for token in place.allowed([*self._alphabet.letters.values()]):
                may_start[self._pieces[token][0]] = 1
            may_start[UNKNOWN_BYTE] = 1
            tokens = [*compress(tokens, self._alphabet.first_bytes.translate(may_start))]
        bits = int.from_bytes(place.mask(tokens, size), "little")
        return bits & ~self._index.marker_bits if self._holes else bits

    def _forced(self, start: Place) -> int | None:
        text, is_closed = b"", False
        place: Place | None = start
        while place and len(text) < _FORESEEN_BYTES and len(place.allowed(self._sample)) < 2:
            if self._holes.is_at(place):
                break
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
        tokens = self._alphabet.usual_tokens(text) if text else None
        # The last token may be part of a longer one, with what the model chooses next.
        if tokens and (is_closed or len(tokens) > 1) and start.allowed(tokens[:1]):
            return tokens[0]
        return None


def _accepted(spot: _Spot | None) -> _Spot | None:
    return spot._replace(value=spot.value.accepted()) if spot and spot.value else spot
