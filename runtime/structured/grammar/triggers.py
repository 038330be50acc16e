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
    """The window's, after one more byte once that has left the answer's start."""
    binds: bool = False
    forced: None = None

    @staticmethod
    def at_start(triggers: Triggers, vocabulary: LlamaVocabulary) -> "Waiting":
        patterns = [re.compile(each.encode()) for each in triggers.patterns]
        return Waiting(_Watch(patterns, triggers.tokens, vocabulary.special_piece))

    def after(self, token: int) -> tuple["Waiting", tuple[int, ...]]:
        watch = self.watch
        if self.binds or token in watch.tokens:
            return Waiting(watch, binds=True), (token,)
        if not watch.patterns:
            return self, ()
        window, text = (*self.window, token), self.text + watch.piece(token)
        if starts := [found.start() for each in watch.patterns if (found := each.search(text))]:
            sizes = [len(watch.piece(each)) for each in window]
            ends = list(accumulate(sizes, initial=len(text) - sum(sizes)))[1:]
            return Waiting(watch, binds=True), window[bisect_right(ends, min(starts)) :]
        if len(window) == 2 * _WINDOW_TOKENS:
            window = window[_WINDOW_TOKENS:]
            text = b"\0" + b"".join(map(watch.piece, window))
        return Waiting(watch, window, text), ()
