"""llguidance itself, which may abort or run for ever. Only a grammar's own process calls it."""

import json
from collections.abc import Callable
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from spectune.runtime.errors import RequestError
from spectune.runtime.grammar import gbnf, schema
from spectune.runtime.grammar.pieces import Pieces
from spectune.runtime.grammar.source import Gbnf, Schema, TextGrammar, named_parts, unusable
from spectune.runtime.processes.channel import TooCostlyError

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
"""Of a forced text, only the first token is used, and the daemon must not tokenize all the rest."""
_MAX_FAULT_CHARACTERS = 300


class Tokenizer:
    """What llguidance asks for: each token's bytes, and the usual tokens of a stretch of text."""

    def __init__(self, pieces: Pieces) -> None:
        self.tokens = [each or _SPECIAL + b"<[%d]>" % at for at, each in enumerate(pieces.tokens)]
        self.end_tokens = pieces.end_tokens
        self.eos_token_id = min(pieces.end_tokens)
        self.bos_token_id = None
        self._bytes = {each[0]: token for token, each in enumerate(pieces.tokens) if len(each) == 1}
        self._usual: Callable[[bytes], list[int] | None] = lambda text: None
        self.index = LLTokenizer(TokenizerWrapper(self), eos_token=sorted(pieces.end_tokens))

    def consult(self, usual: Callable[[bytes], list[int] | None]) -> None:
        self._usual = lru_cache(1024)(usual)

    def __call__(self, text: bytes) -> list[int]:
        start = text[:_TOKENIZED_BYTES].decode(errors="ignore").encode()
        if not text.startswith(start) or (tokens := self._usual(start)) is None:
            start, tokens = b"", []
        return tokens + [self._bytes[byte] for byte in text[len(start) :] if byte in self._bytes]


class Matcher:
    """Where the grammar leaves one way to go on, only the usual tokens for that text are allowed.

    Other tokenizations would be strange to the model, and a forced token would not be certain.
    """

    def __init__(self, tokenizer: Tokenizer, grammar: TextGrammar, is_plain: bool) -> None:
        self.loosened: dict[str, list[str]] = {}
        """The keywords that each schema lost, by its name in the grammar."""
        entries = []
        for name, part in named_parts(grammar):
            if isinstance(part, Schema):
                lark, self.loosened[name] = schema.to_lark(part.document, is_plain)
            else:
                lark = gbnf.to_lark(part.text) if isinstance(part, Gbnf) else part.lark
            entries.append({"name": name, "lark_grammar": lark})
        self._tokenizer = tokenizer
        source = json.dumps({"grammars": entries})
        self._matcher = LLMatcher(tokenizer.index, source, log_level=0, limits=_LIMITS)
        self._check()
        # Draft tokens that the matcher has consumed past the text. Drafting and then verifying walk
        # the same tokens, so they stay until a question is about others.
        self._ahead: list[int] = []
        self._forced: dict[tuple[int, ...], int | None] = {}

    def begin(self, text: bytes) -> bool:
        return self._matcher.consume_tokens(self._tokenizer(text)) if text else True

    def accept(self, tokens: list[int]) -> None:
        """`walk` has allowed these."""
        if self._ahead[: len(tokens)] != tokens:
            self._seek(tokens)
        del self._ahead[: len(tokens)]
        self._forced.clear()

    def walk(self, path: list[int]) -> tuple[bool, int | None]:
        """Whether the text may go on with `path`, and the token that must then follow."""
        if path and path[-1] in self._tokenizer.end_tokens:
            return self._seek(path[:-1]) and self._matcher.is_accepting(), None
        return (True, self._next_forced()) if self._seek(path) else (False, None)

    def mask(self) -> tuple[bytes, bool]:
        """A bit for each token, and whether the text may end."""
        self._seek([])
        bits = self._matcher.compute_bitmask()
        self._check()
        return bits, self._matcher.is_accepting()

    def _seek(self, path: list[int]) -> bool:
        """Moves the matcher to the end of `path`, or as far as the grammar allows."""
        shared = 0
        while shared < min(len(path), len(self._ahead)) and path[shared] == self._ahead[shared]:
            shared += 1
        if surplus := len(self._ahead) - shared:
            self._matcher.rollback(surplus)
            del self._ahead[shared:]
        for token in path[shared:]:
            if token in self._tokenizer.end_tokens or not self._admits(token):
                return False
            self._matcher.consume_token(token)
            self._ahead.append(token)
        self._check()
        return True

    def _admits(self, token: int) -> bool:
        if (forced := self._next_forced()) is not None:
            return token == forced
        is_valid = not self._matcher.is_stopped() and self._matcher.validate_tokens([token]) == 1
        self._check()
        return is_valid

    def _next_forced(self) -> int | None:
        place = tuple(self._ahead)
        if place not in self._forced:
            self._forced[place] = next(iter(self._matcher.compute_ff_tokens()), None)
        return self._forced[place]

    def _check(self) -> None:
        if self._matcher.is_error():
            raise self._fault()

    def _fault(self) -> RequestError:
        """The first line: the others quote rules that the user did not write."""
        whole = self._matcher.get_error()
        fault = whole.partition("\n")[0]
        if fault.endswith("regex parse error:"):
            cause = whole.rpartition("error: ")[2].partition("\n")[0]
            return unusable(f"a pattern is not valid: {cause[:100]}")
        if fault == "NoExtensionBias":
            return unusable("no text matches it.")
        return TooCostlyError(*unusable(fault[:_MAX_FAULT_CHARACTERS]).args)
