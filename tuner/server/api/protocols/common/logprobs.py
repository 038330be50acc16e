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
        """Each waits with the characters that its token completes."""
        self._unmatched_characters = 0
        """So many characters of the released text belong to a token that still waits."""
        self._cut: tuple[Logprob, str] | None = None

    def released(self, round_: Round) -> list[Logprob]:
        """Returns the log probabilities of the tokens whose text this round has released."""
        if not self._has_stops or round_.request.logprobs is None:
            return list(round_.logprobs)
        for logprob in round_.logprobs:
            text = self._decoder.decode(self._piece(logprob.token))
            self._waiting.append((logprob, text))
        if round_.finish_reason and round_.stop_string is None:
            return [logprob for logprob, _ in self._waiting]

        self._unmatched_characters += len(round_.text)
        released = []
        while self._waiting:
            logprob, text = self._waiting[0]
            if self._unmatched_characters < max(1, len(text)):
                break
            self._waiting.popleft()
            self._unmatched_characters -= len(text)
            released.append(logprob)
        if round_.finish_reason and self._waiting and self._unmatched_characters:
            # The stop string begins inside this token.
            logprob, text = self._waiting[0]
            self._cut = (logprob, text[: self._unmatched_characters])
            released.append(logprob)
        return released

    def text_of(self, logprob: Logprob) -> bytes:
        """Returns the token's bytes, up to the stop string if that begins inside the token."""
        if self._cut:
            cut_logprob, kept_text = self._cut
            if cut_logprob is logprob:
                return kept_text.encode()
        return self._piece(logprob.token)
