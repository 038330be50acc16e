"""Compiles grammars against one vocabulary."""

import threading
from collections.abc import Mapping

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from spectune.runtime.errors import RequestError
from spectune.runtime.grammar.constraint import GrammarConstraint, fault_of
from spectune.runtime.grammar.source import Grammar, serialize
from spectune.runtime.llama.vocabulary import LlamaVocabulary

# Above the defaults, for wide objects and for GBNF parsed a character at a time. The second is also
# what ends a grammar that forces text for ever, in well under a second.
_LIMITS = LLParserLimits(max_items_in_row=10_000, step_max_items=150_000, verbose_errors=False)
_SPECIAL = b"\xff"
"""llguidance's prefix for a token that no text matches."""
_ANCHOR = b"\n"


class Compiler:
    """Any thread may use it. `shown` are control tokens that grammars see as their text."""

    def __init__(self, vocabulary: LlamaVocabulary, shown: Mapping[int, bytes]) -> None:
        self._vocabulary = vocabulary
        self._shown = shown
        self._lock = threading.Lock()
        self._tokenizer: LLTokenizer | None = None

    def compile(self, grammar: Grammar, begun: str = "") -> GrammarConstraint:
        """`begun` is the start of the text, if the prompt holds it."""
        source, tokenizer = serialize(grammar), self._indexed()
        matcher = LLMatcher(tokenizer, source, log_level=0, limits=_LIMITS)
        if matcher.is_error():
            raise RequestError(f"The grammar or schema cannot be used: {fault_of(matcher)}")
        if begun and not matcher.consume_tokens(tokenizer.tokenize_str(begun)):
            raise RequestError("The last assistant message does not fit the grammar or schema.")
        constraint = GrammarConstraint(matcher, self._vocabulary.end_tokens)
        constraint.mask()  # A grammar that no text can match fails here, and not in the loop.
        return constraint

    def _indexed(self) -> LLTokenizer:
        """Indexing a large vocabulary takes a second, which only a user of grammars should pay."""
        with self._lock:
            if self._tokenizer is None:
                if not (ends := sorted(self._vocabulary.end_tokens)):
                    raise RequestError("This model has no end token, so it cannot obey a grammar.")
                wrapper = TokenizerWrapper(_Tokenizer(self._vocabulary, self._shown))
                self._tokenizer = LLTokenizer(wrapper, eos_token=ends)
            return self._tokenizer


class _Tokenizer:
    """What llguidance asks for: each token's bytes, and the usual tokens of a stretch of text."""

    def __init__(self, vocabulary: LlamaVocabulary, shown: Mapping[int, bytes]) -> None:
        self._vocabulary = vocabulary
        pieces = [
            b"" if vocabulary.is_end(token) else shown.get(token) or vocabulary.piece(token)
            for token in range(vocabulary.size)
        ]
        self.tokens = [piece or _SPECIAL + b"<[%d]>" % at for at, piece in enumerate(pieces)]
        self.eos_token_id = min(vocabulary.end_tokens)
        self.bos_token_id = None
        self._bytes = {piece[0]: token for token, piece in enumerate(pieces) if len(piece) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """Tokens that spell exactly `text`, though tokenizers add a space or normalise."""
        for anchor in b"", _ANCHOR:
            spelled = (anchor + text).decode(errors="replace")
            tokens = self._vocabulary.tokenize(spelled, add_special=False)
            for start in range(3):
                if b"".join(self.tokens[each] for each in tokens[start:]) == text:
                    return tokens[start:]
        return [self._bytes[byte] for byte in text if byte in self._bytes]
