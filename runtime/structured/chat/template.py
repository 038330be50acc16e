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

# These limits are in CPU time.
RENDER_SECONDS = 2.0
RENDER_SECONDS_PER_MIB = 8.0
MAX_RENDER_SECONDS = 10.0
_PARSE_STEP_SECONDS = 2.0
_PARSE_SECONDS_PER_TOKEN = 0.05
_COPIES = 64
"""Rendering holds the conversation many times over."""


class ChatTemplate:
    """Any thread may use a template. One that does not compile leaves plain completions usable."""

    def __init__(self, weights: Weights, source: str = "", is_jinja: bool = True) -> None:
        """`source` may also name one of llama.cpp's built-in templates, which are not Jinja."""
        self.is_jinja = is_jinja and (source == "chatml" or source not in _built_in())
        self._vocabulary = weights.vocabulary
        setup = Setup(weights.source_for_helpers, source, self.is_jinja)
        self.fork_server = ForkServer(f"{__package__}.fork_server", "The chat template", setup)
        threading.Thread(target=self._warm_up, name="template", daemon=True).start()

    def describe(self) -> Description:
        """Returns what the template can do. The first call waits for the template's analysis."""
        try:
            description: Description = self.fork_server.prepared()
        except RequestError as error:
            return Description(fault=str(error))
        return description

    def render(self, chat: Chat) -> tuple[Rendering, "Reader | None"]:
        """Returns the prompt and a reader of its answers. Without one, an answer is all content."""
        if fault := self.describe().fault:
            raise RequestError(f"This model's chat template does not compile: {fault}")
        try:
            job = pickle.dumps(chat)
        except RecursionError as error:
            raise RequestError("The request is nested too deeply.") from error
        seconds = RENDER_SECONDS + RENDER_SECONDS_PER_MIB * len(job) / 2**20
        limits = Limits(
            start_seconds=min(seconds, MAX_RENDER_SECONDS),
            step_seconds=_PARSE_STEP_SECONDS,
            token_seconds=_PARSE_SECONDS_PER_TOKEN,
            memory_bytes=MEMORY_BYTES + _COPIES * len(job),
        )
        start = partial(
            self.fork_server.start, job, limits, "The chat template, with these messages,"
        )
        rendering, process = start()
        reader = Reader(process, start) if rendering.needs_parser else None
        return rendering, reader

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
        """Returns the whole message so far, in OpenAI's shape, or else why the text is not one."""
        question = text, tokens, is_partial
        with self._lock:
            if process := self._process:
                with suppress(RequestError):  # It may have been killed, so another gets a try.
                    return cast(Json | str, process.step(question, new_tokens))
            _, process = self._restart()
            self._process = process
            return cast(Json | str, process.step(question, new_tokens))


def _built_in() -> list[str]:
    count = llama_cpp.llama_chat_builtin_templates(None, 0)
    names = (ctypes.c_char_p * count)()
    llama_cpp.llama_chat_builtin_templates(names, len(names))
    return [name.decode() for name in names]
