"""Follows one answer through one of llama.cpp's grammars, and finds the tokens that it forces."""

from itertools import compress
from typing import NamedTuple

from spectune.runtime.errors import RequestError
from spectune.runtime.structured.grammar.alphabet import UNKNOWN_BYTE
from spectune.runtime.structured.grammar.holes import HoleIndex, Holes, Value
from spectune.runtime.structured.grammar.shims import LlamaError, Place
from spectune.runtime.structured.grammar.source import TokenGrammar

_MAX_FORCED_BYTES = 48
"""Of a forced text, only the first token is used."""
_SAMPLE = b'ae1 "\n'
"""Where two of these are allowed, nothing is forced. That settles most places at once."""


class _State(NamedTuple):
    place: Place
    """The place in llama.cpp's grammar. Inside a hole, it is the place that follows the hole."""
    value: Value | None = None
    has_called: bool = False
    is_done: bool = False
    """Whether the only call that is allowed is complete."""


class Follower:
    """Any tokens may spell a text, as in llama-server. `walk` predicts the usual ones."""

    def __init__(self, index: HoleIndex, grammar: TokenGrammar) -> None:
        alphabet = index.tokenizer.alphabet
        self._index = index
        self._alphabet = alphabet
        self._pieces = alphabet.pieces
        self._end_tokens = alphabet.end_tokens
        self._is_from_template = grammar.markers is not None
        self._calls = grammar.calls
        self._one_end_token = [min(self._end_tokens)]
        self._markers = [token for token in grammar.markers or () if token not in self._end_tokens]
        self._letters = [*alphabet.letters.values(), *self._markers, *self._one_end_token]
        self._sample_tokens = index.tokenizer.spelled_out(_SAMPLE)
        self._holes = Holes(index, grammar.holes)
        try:
            start = alphabet.model.grammar(grammar.text, grammar.triggers)
        except LlamaError as error:
            cause = str(error).partition("\n")[0][:300]
            raise RequestError(f"The grammar is not valid GBNF: {cause}") from error
        prompt_end = [token for token in grammar.read if token not in self._end_tokens]
        first_state = self._after_prompt(start, prompt_end)
        self._states: dict[tuple[int, ...], _State | None] = {(): first_state}
        """The state after each draft that was tried, or None if the grammar refuses it."""

    @property
    def fits(self) -> bool:
        return self._states[()] is not None

    def accept(self, tokens: list[int]) -> None:
        if tuple(tokens) in self._states:
            state = _accepted(self._states[tuple(tokens)])
        else:
            state = self._states[()]
            for token in tokens:
                state = state and _accepted(self._after(state, token))
        self._states = {(): state}

    def walk(self, path: list[int]) -> tuple[bool, int | None]:
        """Returns whether the answer may go on with `path`, and the token that must follow."""
        if path and path[-1] in self._end_tokens:
            state = self._state_after(tuple(path[:-1]))
            return bool(state and self._may_end(state)), None
        state = self._state_after(tuple(path))
        if not state:
            return False, None
        if state.is_done:
            return True, None
        if state.value:
            return True, state.value.forced()
        return True, self._forced(state.place)

    def mask(self) -> tuple[int, bool]:
        """Returns a bit for each token that may come next, and whether the answer may end.

        A token that crosses the edge of a hole is left out. Shorter ones spell the same text.
        """
        state = self._states[()]
        if not state:
            raise RequestError("The answer has left its grammar.")
        if state.is_done:
            return 0, True
        bits = 0
        place = state.place
        value = state.value
        if not value and self._holes.is_at(place):
            bits = self._mask_of(place)
            place, value = self._holes.enter(place)
        if value:
            bits |= value.mask()
        if not value or value.may_end:
            bits |= self._mask_of(place)
        if not bits:
            raise RequestError("The grammar or schema cannot be used: no text matches it.")
        return bits, self._may_end(state)

    def _after_prompt(self, start: Place, tokens: list[int]) -> _State | None:
        """Returns the state after `tokens`, which are the end of the prompt."""
        if not self._holes:
            place = start.after(tokens)
            return _State(place) if place else None
        state: _State | None = _State(start)
        for token in tokens:
            state = state and _accepted(self._advance(state, token))
        return state

    def _state_after(self, path: tuple[int, ...]) -> _State | None:
        cached_length = len(path)
        while path[:cached_length] not in self._states:
            cached_length -= 1
        state = self._states[path[:cached_length]]
        for index, token in enumerate(path[cached_length:], cached_length):
            if state:
                state = self._after(state, token)
            self._states[path[: index + 1]] = state
        return state

    def _after(self, state: _State, token: int) -> _State | None:
        """Advances by one token, and keeps track of the tool calls that are made."""
        if state.is_done or token in self._end_tokens:
            return None
        advanced = self._advance(state, token)
        if not advanced or self._calls == "any":
            return advanced
        # A grammar of calls lets the answer end anywhere but inside one.
        is_outside_call = self._is_complete(advanced)
        has_called = state.has_called or not is_outside_call
        is_done = state.has_called and is_outside_call and self._calls != "at least one"
        return advanced._replace(has_called=has_called, is_done=is_done)

    def _advance(self, state: _State, token: int) -> _State | None:
        """A token that crosses the edge of a hole is taken a byte at a time."""
        if advanced := self._advance_whole(state, token):
            return advanced
        piece = self._pieces[token]
        if not self._holes or len(piece) < 2 or not self._alphabet.has_text(token):
            return None
        advanced = state
        meets_hole = state.value is not None
        for byte in piece:
            meets_hole = meets_hole or self._holes.is_at(advanced.place)
            letter = self._alphabet.letters.get(byte)
            if letter is None:
                return None
            advanced = self._advance_whole(advanced, letter)
            if not advanced:
                return None
        # Away from a hole, the grammar has refused the token by its id.
        return advanced if meets_hole else None

    def _advance_whole(self, state: _State, token: int) -> _State | None:
        if state.value:
            if value := state.value.after(token):
                return _State(state.place, None if value.must_end else value)
            if not state.value.may_end:
                return None
        piece = self._pieces[token]
        has_marker = self._holes and self._index.marker in piece
        could_spell_hole = has_marker and (len(piece) > 1 or self._holes.is_at(state.place))
        is_allowed = not could_spell_hole and state.place.allowed([token])
        if is_allowed:
            place = state.place.after([token])
            if place:
                return _State(place)
        if self._holes.is_at(state.place):
            after_hole, value = self._holes.enter(state.place)
            return self._advance_whole(_State(after_hole, value), token)
        return None

    def _is_complete(self, state: _State) -> bool:
        if state.value and not state.value.may_end:
            return False
        return bool(state.place.allowed(self._one_end_token))

    def _may_end(self, state: _State) -> bool:
        lacks_call = self._calls in ("one", "at least one") and not state.has_called
        return not lacks_call and self._is_complete(state)

    def _mask_of(self, place: Place) -> int:
        size = len(self._pieces)
        tokens: list[int] | range = range(size)
        if self._is_from_template:  # Most tokens fail at their first byte, and need not be tried.
            may_start = bytearray(256)
            for token in place.allowed([*self._alphabet.letters.values()]):
                may_start[self._pieces[token][0]] = 1
            may_start[UNKNOWN_BYTE] = 1
            tokens = [*compress(tokens, self._alphabet.first_bytes.translate(may_start))]
        bits = int.from_bytes(place.mask(tokens, size), "little")
        return bits & ~self._index.marker_bits if self._holes else bits

    def _forced(self, start: Place) -> int | None:
        """Follows the grammar while it allows one byte only. Returns that text's first token."""
        text = b""
        is_closed = False  # Whether only a marker or the end can follow the text.
        place: Place | None = start
        while place and len(text) < _MAX_FORCED_BYTES:
            if len(place.allowed(self._sample_tokens)) >= 2 or self._holes.is_at(place):
                break
            allowed = place.allowed(self._letters)
            markers = [token for token in allowed if token in self._markers]
            is_closed = allowed == self._one_end_token or len(allowed) == len(markers)
            if self._end_tokens & {*allowed}:
                break
            first_bytes = {self._pieces[token][:1] for token in allowed}
            if len(first_bytes) != 1:
                break
            if markers:
                if not text:
                    return markers[0] if len(markers) == 1 else None
                is_closed = True
                break
            text += self._pieces[allowed[0]]
            place = place.after(allowed)
        text = text.decode(errors="ignore").encode()
        tokens = self._alphabet.usual_tokens(text) if text else None
        # The last token may be part of a longer one, with what the model chooses next.
        if tokens and (is_closed or len(tokens) > 1) and start.allowed(tokens[:1]):
            return tokens[0]
        return None


def _accepted(state: _State | None) -> _State | None:
    if state and state.value:
        return state._replace(value=state.value.accepted())
    return state
