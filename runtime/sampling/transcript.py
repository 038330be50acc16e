"""Turns token pieces into text that is safe to send."""

import codecs
from itertools import zip_longest


class Transcript:
    """Holds back the bytes of an unfinished character, and text that may become a stop string."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self._hidden: list[bool] = []
        """Whether each held character is hidden. The list ends at the last one that is."""
        self.stop: str | None = None
        """The stop string that ended the text."""

    def add(self, piece: bytes) -> str:
        """Returns the text that this piece releases."""
        text = self._held + self._decoder.decode(piece)
        if not self._stops:
            return text
        return self._release(text)

    def add_hidden(self, spelling: str) -> str:
        """Adds a control token, which can be part of a stop string but never of the text."""
        self._hidden += [False] * (len(self._held) - len(self._hidden))
        self._hidden += [True] * len(spelling)
        return self._release(self._held + spelling)

    def flush(self) -> str:
        """Returns what was held for a stop string that never came. Half a character is dropped."""
        held = self._held
        self._held = ""
        return self._shown(held)

    def _release(self, text: str) -> str:
        matches = []
        for stop in self._stops:
            start = text.find(stop)
            if start >= 0:
                matches.append((start, stop))
        if matches:
            end, self.stop = min(matches)
            self._held = ""
        else:
            end = self._unambiguous(text)
            self._held = text[end:]
        return self._shown(text[:end]) if self._hidden else text[:end]

    def _shown(self, text: str) -> str:
        hidden = self._hidden[: len(text)]
        self._hidden = self._hidden[len(text) :]
        return "".join(
            character for character, is_hidden in zip_longest(text, hidden) if not is_hidden
        )

    def _unambiguous(self, text: str) -> int:
        """Returns the length of the text before any ending that may become a stop string."""
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)
