"""llguidance itself, which may abort or run for ever. Only a grammar's own process calls it."""

import copy
import json
import re
from collections.abc import Mapping
from typing import Self

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from spectune.runtime.errors import RequestError
from spectune.runtime.sandbox.channel import TooCostlyError
from spectune.runtime.structured.grammar.alphabet import Alphabet
from spectune.runtime.structured.grammar.source import unusable

# Above the defaults, for wide objects and for GBNF parsed a character at a time. Only a mask fills
# the lexer's fuel up, and a long answer may need none, so the process's clock stands in for that.
_LIMITS = LLParserLimits(
    max_items_in_row=10_000,
    step_max_items=150_000,
    initial_lexer_fuel=5_000_000,
    step_lexer_fuel=2**60,
    verbose_errors=False,
)
_SPECIAL = b"\xff"
"""llguidance's prefix for a token that no text matches."""
_TOKENIZED_BYTES = 512
"""Of a forced text, only the first token is used, so the rest need not be tokenized."""
_MAX_FAULT_CHARACTERS = 300
_NUMBER_BYTES = 32
"""A JSON number ends here if it can, or a model could write digits for ever. A double takes 24."""
_LONG_NUMBER = re.compile(rb"(?:^|[\s\[:,])[-+.eE0-9]{%d,}\Z" % _NUMBER_BYTES)
_TAIL_TOKENS = 2 * _NUMBER_BYTES


class Tokenizer:
    """Gives llguidance what it asks for: each token's bytes, and the usual tokens of a text."""

    def __init__(self, alphabet: Alphabet) -> None:
        self.alphabet = alphabet
        self.tokens = [
            piece if alphabet.has_text(token) else _SPECIAL + b"<[%d]>" % token
            for token, piece in enumerate(alphabet.pieces)
        ]
        self.eos_token_id = min(alphabet.end_tokens)
        self.bos_token_id = None
        self.digit_bits = alphabet.bits_where(lambda piece: piece[:1].isdigit())
        self.quoting_bits = alphabet.bits_where(lambda piece: b'"' in piece or b"\\" in piece)
        self.index = LLTokenizer(TokenizerWrapper(self), eos_token=sorted(alphabet.end_tokens))

    def __call__(self, text: bytes) -> list[int]:
        start = text[:_TOKENIZED_BYTES].decode(errors="ignore").encode()
        tokens = self.alphabet.usual_tokens(start) if text.startswith(start) else None
        if tokens is None:
            return self.spelled_out(text)
        return tokens + self.spelled_out(text[len(start) :])

    def spelled_out(self, text: bytes) -> list[int]:
        """Returns a token for each byte that has one."""
        byte_tokens = self.alphabet.byte_tokens
        return [byte_tokens[byte] for byte in text if byte in byte_tokens]


class Matcher:
    """Tracks a text through a Lark grammar. A path is the tokens that a draft adds to the text."""

    def __init__(
        self, tokenizer: Tokenizer, larks: Mapping[str, str], *, is_json: bool, is_canonical: bool
    ) -> None:
        """The first of `larks` is the whole, and refers to the others by their names.

        Where a canonical grammar leaves one way to go on, it allows only the usual tokens for that
        text. Others would be strange to the model, and a forced token would not be certain.
        """
        entries = [{"name": name, "lark_grammar": lark} for name, lark in larks.items()]
        source = json.dumps({"grammars": entries})
        self._tokenizer = tokenizer
        self._end_tokens = tokenizer.alphabet.end_tokens
        self._is_json = is_json
        self._is_canonical = is_canonical
        self._matcher = LLMatcher(tokenizer.index, source, log_level=0, limits=_LIMITS)
        self._raise_if_failed()
        self._tail: list[int] = []
        """The text's last tokens."""
        # Draft tokens that the matcher has consumed past the text. Drafting and then verifying walk
        # the same tokens, so they stay until a question is about others.
        self._draft: list[int] = []
        self._forced: dict[tuple[int, ...], int | None] = {}

    def copy(self) -> Self:
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        other._draft = list(self._draft)
        other._forced = {}
        return other

    def begin(self, text: bytes) -> bool:
        """Consumes the start of the text, and returns whether the grammar allows it."""
        tokens = self._tokenizer(text)
        self._tail = tokens[-_TAIL_TOKENS:]
        return self._matcher.consume_tokens(tokens) if tokens else True

    def accept(self, tokens: list[int]) -> None:
        """Adds tokens to the text. `allows` must have allowed them."""
        if self._draft[: len(tokens)] != tokens:
            self.allows(tokens)
        del self._draft[: len(tokens)]
        self._tail = (self._tail + tokens)[-_TAIL_TOKENS:]
        self._forced.clear()

    def walk(self, path: list[int]) -> tuple[bool, int | None]:
        """Returns whether the text may go on with `path`, and the token that must then follow."""
        if path and path[-1] in self._end_tokens:
            return self.may_end(path[:-1]), None
        if not self.allows(path):
            return False, None
        return True, self._next_forced()

    def may_end(self, path: list[int]) -> bool:
        return self.allows(path) and self._matcher.is_accepting()

    def must_end(self, path: list[int]) -> bool:
        return self.may_end(path) and self._matcher.is_stopped()

    def mask(self) -> tuple[int, bool]:
        """Returns a bit for each token that may come next, and whether the text may end."""
        self.allows([])
        bits = int.from_bytes(self._matcher.compute_bitmask(), "little")
        self._raise_if_failed()
        if self._number_must_end():
            bits &= ~self._tokenizer.digit_bits
        return bits, self._matcher.is_accepting()

    def allows(self, path: list[int]) -> bool:
        """Moves the matcher to the end of `path`, or as far as the grammar allows."""
        shared = 0
        max_shared = min(len(path), len(self._draft))
        while shared < max_shared and path[shared] == self._draft[shared]:
            shared += 1
        surplus = len(self._draft) - shared
        if surplus:
            self._matcher.rollback(surplus)
            del self._draft[shared:]
        for token in path[shared:]:
            if token in self._end_tokens or not self._admits(token):
                return False
            self._matcher.consume_token(token)
            self._draft.append(token)
        self._raise_if_failed()
        return True

    def _admits(self, token: int) -> bool:
        if self._is_canonical:
            forced = self._next_forced()
            if forced is not None:
                return token == forced
        if self._tokenizer.tokens[token][:1].isdigit() and self._number_must_end():
            return False
        return self._is_valid_next(token)

    def _is_valid_next(self, token: int) -> bool:
        is_valid = not self._matcher.is_stopped() and self._matcher.validate_tokens([token]) == 1
        self._raise_if_failed()
        return is_valid

    def _number_must_end(self) -> bool:
        if not self._is_json:
            return False
        tokenizer = self._tokenizer
        tail = (self._tail + self._draft)[-_TAIL_TOKENS:]
        tail_text = b"".join([tokenizer.tokens[token] for token in tail])
        if not _LONG_NUMBER.search(tail_text):
            return False
        is_in_string_or_thought = any(map(self._is_valid_next, tokenizer.spelled_out(b'x"')))
        if is_in_string_or_thought:
            return False
        if self._matcher.is_accepting():
            return True
        return any(map(self._is_valid_next, tokenizer.spelled_out(b",]}")))

    def _next_forced(self) -> int | None:
        path = tuple(self._draft)
        if path not in self._forced:
            self._forced[path] = next(iter(self._matcher.compute_ff_tokens()), None)
        return self._forced[path]

    def _raise_if_failed(self) -> None:
        if self._matcher.is_error():
            raise self._fault()

    def _fault(self) -> RequestError:
        """Keeps only the error's first line: the others quote rules that the user did not write."""
        message = self._matcher.get_error()
        fault = message.partition("\n")[0]
        if fault.endswith("regex parse error:"):
            cause = message.rpartition("error: ")[2].partition("\n")[0]
            return unusable(f"a pattern is not valid: {cause[:100]}")
        if fault == "NoExtensionBias":
            return unusable("no text matches it.")
        error = unusable(fault[:_MAX_FAULT_CHARACTERS])
        return TooCostlyError(*error.args)
