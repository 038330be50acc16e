"""The shims in native/common/chat*.cpp. They may abort or never end, so the daemon calls none."""

import ctypes
import json
from array import array
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_int, c_int32, c_size_t, c_void_p
from typing import Any

from spectune.runtime.chat.values import Json, Setup
from spectune.runtime.errors import RequestError
from spectune.runtime.grammar.source import Triggers

_SIGNATURES: dict[str, list[Any]] = {
    "last_error": [c_char_p],
    "chat_model": [c_void_p, c_char_p],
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
"""The result comes first."""
_MAX_FAULT_CHARACTERS = 1000
_shims: dict[str, Any] = {}


class LlamaError(RequestError):
    """What llama.cpp threw."""


def _call(name: str, *arguments: object) -> Any:
    if not (result := _shims[name](*arguments)):
        raise _failure()
    return result


def _failure() -> Exception:
    reason = _shims["last_error"]().decode(errors="replace").strip()
    if "bad_alloc" in reason:
        return MemoryError()
    # A template's own message comes last, after a trace that quotes its source.
    return LlamaError(reason.rpartition("\nError: ")[2][:_MAX_FAULT_CHARACTERS])


def _packed(tokens: Sequence[int]) -> bytes:
    return array("i", tokens).tobytes()


class Model:
    """A model's vocabulary and metadata. A process has one."""

    def __init__(self, setup: Setup) -> None:
        *_, shims = (ctypes.CDLL(each, ctypes.RTLD_GLOBAL) for each in setup.libraries)
        for name, types in _SIGNATURES.items():
            _shims[name] = ctypes.CFUNCTYPE(*types)((f"spectune_{name}", shims))
        self.handle = _call("chat_model", setup.model)

    def tokenize(self, text: bytes) -> list[int]:
        tokens = (c_int32 * (len(text) + 8))()
        count = _shims["grammar_tokenize"](self.handle, text, len(text), tokens, len(tokens))
        return list(tokens[: max(0, count)])

    def pieces(self) -> tuple[list[bytes], bytes]:
        """Each token's bytes, and its kind: 0 for text, 1 if it is special and 2 if it ends."""
        size = c_size_t()
        address = _call("grammar_pieces", self.handle, ctypes.byref(size))
        table, pieces, kinds, at = ctypes.string_at(address, size.value), [], bytearray(), 0
        while at < len(table):
            kinds.append(table[at])
            pieces.append(table[at + 2 : (at := at + 2 + table[at + 1])])
        return pieces, bytes(kinds)

    def grammar(self, text: str, triggers: Triggers | None) -> "Place":
        triggers = triggers or Triggers()
        patterns = (c_char_p * len(triggers.patterns))(*map(str.encode, triggers.patterns))
        lazy = patterns, len(patterns), _packed(triggers.tokens), len(triggers.tokens)
        return Place(_call("grammar", self.handle, text.encode(errors="replace"), *lazy))


class Templates:
    def __init__(self, model: Model, source: str) -> None:
        self.handle = _call("chat_templates", model.handle, source.encode(errors="replace"))

    def describe(self) -> Any:
        return json.loads(_call("chat_describe", self.handle))

    def can_think(self) -> bool:
        return bool(_shims["chat_can_think"](self.handle) == 1)


class Session:
    """One conversation, as `common_chat_session` takes it."""

    _handle = None

    def __init__(self, templates: Templates, inputs: Json) -> None:
        text = json.dumps(inputs, ensure_ascii=False).encode(errors="replace")
        self._handle = _call("chat_session", templates.handle, text)
        self.facts = json.loads(_call("chat_session_describe", self._handle))

    def __del__(self) -> None:
        _shims["chat_session_free"](self._handle)

    def parser(self) -> str:
        return str(json.loads(_call("chat_parser_describe", self._handle)))

    def parse(self, text: bytes, tokens: bytes | None = None, is_partial: bool = False) -> Any:
        """`tokens` holds an int32 for each byte: the token that starts there, or -1."""
        return json.loads(_call("chat_parse", self._handle, text, tokens, len(text), is_partial))


class Place:
    """One place in a grammar. It never moves."""

    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __del__(self) -> None:
        _shims["grammar_free"](self._handle)

    def after(self, tokens: Sequence[int]) -> "Place | None":
        """None of them may be an end token."""
        handle = _shims["grammar_after"](self._handle, _packed(tokens), len(tokens))
        return Place(handle) if handle else None

    def allowed(self, tokens: Sequence[int]) -> list[int]:
        bits = int.from_bytes(self._filter(tokens, len(tokens), by_id=False), "little")
        return [each for at, each in enumerate(tokens) if bits >> at & 1] if bits else []

    def mask(self, tokens: Sequence[int], size: int) -> bytes:
        """A bit for each token of the vocabulary. Only `tokens` are tried."""
        return self._filter(tokens, size, by_id=True)

    def _filter(self, tokens: Sequence[int], size: int, by_id: bool) -> bytes:
        bits = ctypes.create_string_buffer(size // 8 + 1)
        _call("grammar_filter", self._handle, _packed(tokens), len(tokens), by_id, bits)
        return bits.raw
