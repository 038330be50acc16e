"""A model's tokenizer."""

import ctypes
import re
import sys
from functools import cached_property, partial
from itertools import pairwise

import llama_cpp

from spectune.runtime.backends.llama.model.chunks import chunks
from spectune.runtime.errors import RequestError
from spectune.runtime.sandbox.cancellation import checked

# llama.cpp's own limits for a pair of models: padding may differ, and so may the first few ids.
_MAX_SIZE_DIFFERENCE = 128
_FIRST_COMPARED_TOKEN = 5

_MOST_CHARACTERS_A_TOKEN = 16
"""Prose has about four. A text that would need more to fit is judged by how it begins."""
_MAX_RUN_CHARACTERS = 4096
"""Some vocabularies split words with std::regex, whose stack overflows on a far longer one."""
_KINDS = (r"A-Za-z\x80-\U0010ffff", r"\d", r"\s", r"!-/:-@\[-`{-~\x00-\x1f\x7f-\U0010ffff")
_RUNS = [re.compile(f"[{kind}]*") for kind in _KINDS]
_LONG_RUNS = [re.compile(f"(?<![{kind}])[{kind}]{{{_MAX_RUN_CHARACTERS + 1},}}") for kind in _KINDS]


class TooManyTokensError(RequestError):
    def __init__(self, estimate: int, limit: int) -> None:
        super().__init__(f"The text has about {estimate} tokens, over the limit of {limit}.")
        self.estimate = estimate


class LlamaVocabulary:
    """A vocabulary is read-only, so any thread may use it."""

    def __init__(self, handle: llama_cpp.llama_vocab_p) -> None:
        self.handle = handle
        self.size: int = llama_cpp.llama_vocab_n_tokens(handle)
        self.bos: int = llama_cpp.llama_vocab_bos(handle)
        self.eos: int = llama_cpp.llama_vocab_eos(handle)
        self.mask: int = llama_cpp.llama_vocab_mask(handle)
        self.fim: dict[str, int] = {
            name: getattr(llama_cpp, f"llama_vocab_fim_{name}")(handle)
            for name in ("pre", "suf", "mid", "rep", "sep")
        }
        """The tokens for filling in the middle; -1 for one that the model lacks."""
        self.can_infill = min(self.fim["pre"], self.fim["suf"], self.fim["mid"]) >= 0
        self.adds_bos: bool = llama_cpp.llama_vocab_get_add_bos(handle)
        self.adds_eos: bool = llama_cpp.llama_vocab_get_add_eos(handle)
        self._pieces: dict[int, bytes] = {}
        self._special_pieces: dict[int, bytes] = {}

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        is_end = llama_cpp.llama_vocab_is_eog
        return frozenset(token for token in range(self.size) if is_end(self.handle, token))

    @cached_property
    def suppressed_tokens(self) -> list[int]:
        """The tokens that the GGUF says are never to be generated."""
        count = ctypes.c_int32()
        tokens = llama_cpp.llama_vocab_get_suppress_tokens(self.handle, ctypes.pointer(count))
        return [tokens[index] for index in range(count.value)]

    def is_end(self, token: int) -> bool:
        return token in self.end_tokens

    def check(self, token: int) -> int:
        """llama.cpp aborts the process on an id outside the vocabulary."""
        if not 0 <= token < self.size:
            raise RequestError(f"Token {token} is outside the vocabulary of {self.size} tokens.")
        return token

    def piece(self, token: int) -> bytes:
        """Returns the token's bytes in an answer, where control tokens are empty."""
        if token not in self._pieces:
            self._pieces[token] = self._to_piece(token, special=False)
        return self._pieces[token]

    def special_piece(self, token: int) -> bytes:
        """Returns the token's bytes in a prompt, where control tokens are written."""
        if piece := self.piece(token):
            return piece
        if token not in self._special_pieces:
            self._special_pieces[token] = self._to_piece(token, special=True)
        return self._special_pieces[token]

    def token_text(self, token: int) -> str:
        """Returns the token's entry in the GGUF, or "" for a special token that the model lacks."""
        if not 0 <= token < self.size:
            return ""
        text: bytes = llama_cpp.llama_vocab_get_text(self.handle, token)
        return text.decode(errors="replace")

    def tokenize(
        self, text: str, *, add_special: bool, parse_special: bool = True, limit: int = sys.maxsize
    ) -> list[int]:
        """Once it has more than `limit` tokens, it leaves the rest of the text unread."""
        if len(text) <= _MAX_RUN_CHARACTERS:
            return self._tokenize(text, add_special, parse_special)
        tokens = [self.bos] if add_special and self.adds_bos else []
        is_hopeless = len(text) > _MOST_CHARACTERS_A_TOKEN * limit
        for chunk_tokens, end in checked(chunks(text, partial(self._chunk, parse_special))):
            tokens += chunk_tokens
            estimate = len(tokens) * len(text) // end
            count = estimate if is_hopeless else len(tokens)
            if count > limit and end < len(text):
                raise TooManyTokensError(estimate, limit)
        if add_special and self.adds_eos:
            tokens.append(self.eos)
        return tokens

    def _chunk(self, parse_special: bool, text: str) -> list[int]:
        is_bpe = llama_cpp.llama_vocab_type(self.handle) == llama_cpp.LLAMA_VOCAB_TYPE_BPE
        cuts = _cuts(text) if is_bpe and len(text) > _MAX_RUN_CHARACTERS else []
        tokens = []
        for start, end in pairwise([0, *cuts, len(text)]):
            tokens += self._tokenize(text[start:end], False, parse_special)
        return tokens

    def _tokenize(self, text: str, add_special: bool, parse_special: bool) -> list[int]:
        data = text.encode(errors="replace")
        buffer = (llama_cpp.llama_token * (len(data) + 8))()
        count = llama_cpp.llama_tokenize(
            self.handle, data, len(data), buffer, len(buffer), add_special, parse_special
        )
        if count < 0:  # It says how much room it needs.
            buffer = (llama_cpp.llama_token * -count)()
            count = llama_cpp.llama_tokenize(
                self.handle, data, len(data), buffer, len(buffer), add_special, parse_special
            )
        return list(buffer[:count])

    def first_difference(self, other: "LlamaVocabulary") -> str | None:
        """Returns why `other` cannot draft for this vocabulary, or None if it can."""
        ours = self._traits()
        theirs = other._traits()
        for trait, value in ours.items():
            if value != theirs[trait]:
                return f"the {trait} is {value} in the target and {theirs[trait]} in the draft"
        return self.first_other_token(other)

    def first_other_token(self, other: "LlamaVocabulary") -> str | None:
        for token in range(_FIRST_COMPARED_TOKEN, min(self.size, other.size)):
            ours = self.token_text(token)
            theirs = other.token_text(token)
            if ours != theirs:
                return f"token {token} is {ours!r} in the target and {theirs!r} in the draft"
        if abs(self.size - other.size) > _MAX_SIZE_DIFFERENCE:
            return f"the target has {self.size} tokens and the draft has {other.size}"
        return None

    def _to_piece(self, token: int, special: bool) -> bytes:
        size = -llama_cpp.llama_token_to_piece(self.handle, self.check(token), b"", 0, 0, special)
        buffer = ctypes.create_string_buffer(size)
        llama_cpp.llama_token_to_piece(self.handle, token, buffer, size, 0, special)
        return buffer.raw

    def _traits(self) -> dict[str, int | None]:
        return {
            "tokenizer type": llama_cpp.llama_vocab_type(self.handle),
            "BOS token added": self.bos if self.adds_bos else None,
            "EOS token added": self.eos if self.adds_eos else None,
        }


def _cuts(text: str) -> list[int]:
    """Returns cuts in long runs of one kind of character, clear of any special token after them."""
    # Such a run would fill one of these blocks, and the search for it holds Python's lock.
    half = _MAX_RUN_CHARACTERS // 2
    starts = range(0, len(text) - half + 1, half)
    if not any(run.fullmatch(text, start, start + half) for start in starts for run in _RUNS):
        return []
    cuts: set[int] = set()
    for pattern in _LONG_RUNS:
        for match in pattern.finditer(text):
            first_cut = match.start() + _MAX_RUN_CHARACTERS
            cuts.update(range(first_cut, match.end() - 8, _MAX_RUN_CHARACTERS))
    return sorted(cuts)
