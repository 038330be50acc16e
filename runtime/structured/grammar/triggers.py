"""Keeps an answer from a lazy grammar until a trigger appears.

llama.cpp would wait by itself, but it searches the whole answer again at each token. Here only the
end is searched, and no other process is asked. From the trigger on, llama.cpp decides.
"""

import re
from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

from spectune.runtime.backends.llama.model.vocabulary import LlamaVocabulary
from spectune.runtime.structured.grammar.source import Triggers

_WINDOW_TOKENS = 128
"""The longest trigger holds a tool's name."""


class _Watch(NamedTuple):
    patterns: list[re.Pattern[bytes]]
    tokens: tuple[int, ...]
    piece: Callable[[int], bytes]


class Waiting(NamedTuple):
    watch: _Watch
    window: tuple[int, ...] = ()
    text: bytes = b""
    """The window's bytes. One more byte leads them once the window has left the answer's start."""
    binds: bool = False
    forced: None = None

    @staticmethod
    def at_start(triggers: Triggers, vocabulary: LlamaVocabulary) -> "Waiting":
        patterns = [re.compile(pattern.encode()) for pattern in triggers.patterns]
        return Waiting(_Watch(patterns, triggers.tokens, vocabulary.special_piece))

    def after(self, token: int) -> tuple["Waiting", tuple[int, ...]]:
        watch = self.watch
        if self.binds or token in watch.tokens:
            return Waiting(watch, binds=True), (token,)
        if not watch.patterns:
            return self, ()
        window = (*self.window, token)
        text = self.text + watch.piece(token)
        match_starts = []
        for pattern in watch.patterns:
            if found := pattern.search(text):
                match_starts.append(found.start())
        if match_starts:
            sizes = [len(watch.piece(recent)) for recent in window]
            window_start = len(text) - sum(sizes)
            token_ends = list(accumulate(sizes, initial=window_start))[1:]
            first_shown = bisect_right(token_ends, min(match_starts))
            return Waiting(watch, binds=True), window[first_shown:]
        if len(window) == 2 * _WINDOW_TOKENS:
            window = window[_WINDOW_TOKENS:]
            text = b"\0" + b"".join(map(watch.piece, window))
        return Waiting(watch, window, text), ()
