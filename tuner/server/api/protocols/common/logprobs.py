"""Keeps an answer's log probabilities in step with its text, which leaves a stop string out."""

import codecs
from collections import deque
from collections.abc import Callable

from spectune.runtime.model import Logprob
from spectune.runtime.step import Round


class TextLogprobs:
    """A token's log probability waits for as long as its text may yet be part of a stop string."""

    def __init__(self, piece: Callable[[int], bytes], *, has_stops: bool) -> None:
        self._piece = piece
        self._has_stops = has_stops
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._waiting: deque[tuple[Logprob, str]] = deque()
        """Each with the characters that its token completes."""
        self._unmatched_characters = 0
        """Of the text that has been released, those that belong to a waiting token."""
        self._cut: tuple[Logprob, str] | None = None

    def released(self, round_: Round) -> list[Logprob]:
        if not (self._has_stops and round_.request.logprobs is not None):
            return list(round_.logprobs)
        for each in round_.logprobs:
            self._waiting.append((each, self._decoder.decode(self._piece(each.token))))
        if round_.finish_reason and round_.stop_string is None:
            return [logprob for logprob, _ in self._waiting]
        self._unmatched_characters += len(round_.text)
        released = []
        while self._waiting and self._unmatched_characters >= max(1, len(self._waiting[0][1])):
            logprob, text = self._waiting.popleft()
            self._unmatched_characters -= len(text)
            released.append(logprob)
        if round_.finish_reason and self._waiting and self._unmatched_characters:
            logprob, text = self._waiting[0]
            self._cut = logprob, text[: self._unmatched_characters]
            released.append(logprob)
        return released

    def text_of(self, logprob: Logprob) -> bytes:
        """Its token's bytes. Where the stop string begins inside it, only those before."""
        if self._cut and self._cut[0] is logprob:
            return self._cut[1].encode()
        return self._piece(logprob.token)
