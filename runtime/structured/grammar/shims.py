"""The shims in native/common/chat*.cpp. They may abort or never end, so the daemon calls none."""

import ctypes
import struct
from array import array
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_int, c_int32, c_size_t, c_void_p
from enum import Enum, auto
from typing import Any

from spectune.runtime.errors import RequestError
from spectune.runtime.sandbox.channel import ModelSource
from spectune.runtime.structured.grammar.source import Triggers

_SIGNATURES: dict[str, list[Any]] = {
    "last_error": [c_char_p],
    "chat_model": [c_void_p, c_char_p, c_size_t, c_char_p],
    "chat_templates": [c_void_p, c_void_p, c_char_p],
    "chat_describe": [c_char_p, c_void_p],
    "chat_can_think": [c_int, c_void_p],
    "chat_session": [c_void_p, c_void_p, c_char_p],
    "chat_session_free": [None, c_void_p],
    "chat_session_describe": [c_char_p, c_void_p],
    "chat_parser_describe": [c_char_p, c_void_p],
    "chat_parse": [c_char_p, c_void_p, c_char_p, c_char_p, c_size_t, c_bool],
    "grammar": [c_void_p, c_void_p, c_char_p, c_void_p, c_size_t, c_char_p, c_size_t],
    "grammar_free": [None, c_void_p],
    "grammar_after": [c_void_p, c_void_p, c_char_p, c_size_t],
    "grammar_filter": [c_bool, c_void_p, c_char_p, c_size_t, c_bool, c_void_p],
    "grammar_tokenize": [c_int32, c_void_p, c_char_p, c_int32, c_void_p, c_int32],
    "grammar_pieces": [c_void_p, c_void_p, c_void_p],
}
"""Each shim's result type, and then the types of its arguments."""
_MAX_FAULT_CHARACTERS = 1000
_PIECE_HEADER = struct.Struct("<BH")

functions: dict[str, Any] = {}
"""The shims by name. It is filled once the process has its `Model`."""


class Kind(Enum):
    """The kinds of token, in the order of the shim's numbers."""

    TEXT = auto()
    USER_DEFINED = auto()
    """Special to a format, but with its text in an answer."""
    CONTROL = auto()
    END = auto()


class LlamaError(RequestError):
    """llama.cpp threw an exception."""


def call(name: str, *arguments: object) -> Any:
    result = functions[name](*arguments)
    if not result:
        raise _failure()
    return result


def _failure() -> Exception:
    reason = functions["last_error"]().decode(errors="replace").strip()
    if "bad_alloc" in reason:
        return MemoryError()
    # A template's own message comes last, after a trace that quotes its source.
    return LlamaError(reason.rpartition("\nError: ")[2][:_MAX_FAULT_CHARACTERS])


def _packed(tokens: Sequence[int]) -> bytes:
    return array("i", tokens).tobytes()


class Model:
    """A model's vocabulary and metadata. A process has one."""

    def __init__(self, source: ModelSource) -> None:
        libraries = [ctypes.CDLL(path, ctypes.RTLD_GLOBAL) for path in source.libraries]
        shims = libraries[-1]
        for name, types in _SIGNATURES.items():
            prototype = ctypes.CFUNCTYPE(*types)
            functions[name] = prototype((f"spectune_{name}", shims))
        self._source = source  # llama.cpp keeps the address of the overrides.
        self.handle = call("chat_model", source.metadata, len(source.metadata), source.kv_overrides)

    def tokenize(self, text: bytes) -> list[int]:
        tokens = (c_int32 * (len(text) + 8))()
        count = functions["grammar_tokenize"](self.handle, text, len(text), tokens, len(tokens))
        return list(tokens[: max(0, count)])

    def pieces(self) -> tuple[list[bytes], list[Kind]]:
        """Returns each token's bytes, as a prompt spells it, and each token's kind."""
        size = c_size_t()
        address = call("grammar_pieces", self.handle, ctypes.byref(size))
        table = ctypes.string_at(address, size.value)
        all_kinds = list(Kind)
        pieces = []
        kinds = []
        end = 0
        while end < len(table):
            kind, length = _PIECE_HEADER.unpack_from(table, end)
            start = end + _PIECE_HEADER.size
            end = start + length
            kinds.append(all_kinds[kind])
            pieces.append(table[start:end])
        return pieces, kinds

    def grammar(self, text: str, triggers: Triggers | None) -> "Place":
        triggers = triggers or Triggers()
        patterns = (c_char_p * len(triggers.patterns))(*map(str.encode, triggers.patterns))
        tokens = _packed(triggers.tokens)
        gbnf = text.encode(errors="replace")
        handle = call(
            "grammar", self.handle, gbnf, patterns, len(patterns), tokens, len(triggers.tokens)
        )
        return Place(handle)


class Place:
    """One place in a grammar. It is immutable."""

    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __del__(self) -> None:
        functions["grammar_free"](self._handle)

    def after(self, tokens: Sequence[int]) -> "Place | None":
        """Returns the place after `tokens`, if they are allowed. They must hold no end token."""
        handle = functions["grammar_after"](self._handle, _packed(tokens), len(tokens))
        return Place(handle) if handle else None

    def allowed(self, tokens: Sequence[int]) -> list[int]:
        bits = int.from_bytes(self._filter(tokens, len(tokens), by_id=False), "little")
        if not bits:
            return []
        return [token for index, token in enumerate(tokens) if bits >> index & 1]

    def mask(self, tokens: Sequence[int], size: int) -> bytes:
        """Returns a bit for each token of the vocabulary. Only `tokens` are tried."""
        return self._filter(tokens, size, by_id=True)

    def _filter(self, tokens: Sequence[int], size: int, by_id: bool) -> bytes:
        bits = ctypes.create_string_buffer(size // 8 + 1)
        call("grammar_filter", self._handle, _packed(tokens), len(tokens), by_id, bits)
        return bits.raw
