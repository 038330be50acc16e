"""llama.cpp's chat templates and sessions. They may abort or spin, so only helpers call them."""

import json
from dataclasses import fields
from typing import Any

from spectune.runtime.structured.chat.values import Chat
from spectune.runtime.structured.grammar.shims import Model, call, functions


class Templates:
    def __init__(self, model: Model, source: str) -> None:
        self.handle = call("chat_templates", model.handle, source.encode(errors="replace"))

    def describe(self) -> Any:
        return json.loads(call("chat_describe", self.handle))

    def can_think(self) -> bool:
        return bool(functions["chat_can_think"](self.handle) == 1)


class Session:
    """Holds one conversation, as `common_chat_session` takes it."""

    _handle = None

    def __init__(self, templates: Templates, chat: Chat) -> None:
        inputs = {field.name: getattr(chat, field.name) for field in fields(chat)}
        text = json.dumps(inputs, ensure_ascii=False).encode(errors="replace")
        self._handle = call("chat_session", templates.handle, text)
        self.facts = json.loads(call("chat_session_describe", self._handle))

    def __del__(self) -> None:
        functions["chat_session_free"](self._handle)

    def parser(self) -> str:
        return str(json.loads(call("chat_parser_describe", self._handle)))

    def parse(self, text: bytes, tokens: bytes | None = None, is_partial: bool = False) -> Any:
        """`tokens` holds an int32 for each byte: the token that starts there, or -1."""
        return json.loads(call("chat_parse", self._handle, text, tokens, len(text), is_partial))
