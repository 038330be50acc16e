"""A model's chat template, which llama.cpp runs in other processes."""

import ctypes
import pickle
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import cast

import llama_cpp

from spectune.runtime.backends.llama.model.weights import Weights
from spectune.runtime.errors import RequestError
from spectune.runtime.sandbox.channel import MEMORY_BYTES, HelperError, Limits
from spectune.runtime.sandbox.parent import ForkServer, Process
from spectune.runtime.structured.chat.values import Chat, Description, Json, Rendering, Setup

RENDER_SECONDS, RENDER_SECONDS_PER_MIB, MAX_RENDER_SECONDS = 2.0, 8.0, 10.0
"""CPU time."""
_PARSE_PACE = 2.0, 0.05
"""Seconds at once, and for each token."""
_COPIES = 64
"""Rendering holds the conversation many times over."""


class ChatTemplate:
    """Any thread may use it. One that does not compile leaves plain completions usable."""

    def __init__(self, weights: Weights, source: str = "", is_jinja: bool = True) -> None:
        """`source` may also name one of llama.cpp's built-in templates, which are not Jinja."""
        self.is_jinja = is_jinja and (source == "chatml" or source not in _built_in())
        self._vocabulary = weights.vocabulary
        setup = Setup(weights.source_for_helpers, source, self.is_jinja)
        self.fork_server = ForkServer(f"{__package__}.fork_server", "The chat template", setup)
        threading.Thread(target=self._warm_up, name="template", daemon=True).start()

    def describe(self) -> Description:
        """At first it waits for the template's analysis."""
        try:
            description: Description = self.fork_server.prepared()
        except RequestError as error:
            return Description(fault=str(error))
        return description

    def render(self, chat: Chat) -> tuple[Rendering, "Reader | None"]:
        """Without a reader, an answer is all content."""
        if fault := self.describe().fault:
            raise RequestError(f"This model's chat template does not compile: {fault}")
        try:
            job = pickle.dumps(chat)
        except RecursionError as error:
            raise RequestError("The request is nested too deeply.") from error
        seconds = RENDER_SECONDS + RENDER_SECONDS_PER_MIB * len(job) / 2**20
        memory_bytes = MEMORY_BYTES + _COPIES * len(job)
        limits = Limits(min(seconds, MAX_RENDER_SECONDS), *_PARSE_PACE, memory_bytes)
        start = partial(
            self.fork_server.start, job, limits, "The chat template, with these messages,"
        )
        rendering, process = start()
        return rendering, Reader(process, start) if rendering.needs_parser else None

    def tokenize(self, text: str, limit: int = sys.maxsize) -> list[int]:
        """llama.cpp takes a template's own BOS token out, if the tokenizer adds one."""
        return self._vocabulary.tokenize(text, add_special=True, limit=limit)

    def _warm_up(self) -> None:
        with suppress(HelperError):  # The first request tries again, and is told.
            self.describe()


class Reader:
    """Parses the answers to one prompt, from any thread. Its process ends when it is dropped."""

    def __init__(self, process: Process, restart: Callable[[], tuple[object, Process]]) -> None:
        self._process: Process | None = process
        self._restart = restart
        self._lock = threading.Lock()

    def release(self) -> None:
        """Ends its process while the request waits. The next parse starts another."""
        self._process = None

    def parse(self, text: bytes, tokens: bytes, new_tokens: int, is_partial: bool) -> Json | str:
        """The whole message so far, in OpenAI's shape, or else why the text is not one."""
        question = text, tokens, is_partial
        with self._lock:
            if process := self._process:
                with suppress(RequestError):  # It may have been killed, so another gets a try.
                    return cast(Json | str, process.step(question, new_tokens))
            self._process = process = self._restart()[1]
            return cast(Json | str, process.step(question, new_tokens))


def _built_in() -> list[str]:
    names = (ctypes.c_char_p * llama_cpp.llama_chat_builtin_templates(None, 0))()
    llama_cpp.llama_chat_builtin_templates(names, len(names))
    return [each.decode() for each in names]
