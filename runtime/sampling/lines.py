"""Ends an answer at a line's edge, for editors that complete code."""

import time


class Lines:
    def __init__(self, min_indent: int, seconds: float | None) -> None:
        self.is_over = False
        self._min_indent = min_indent
        self._seconds = seconds
        self._started: float | None = None
        self._indent: int | None = None
        """The current line's indentation so far, or None once the line has other text."""

    def add(self, text: str) -> str:
        """Returns as much of the text as belongs to the answer."""
        if self.is_over:
            return ""
        now = time.monotonic()
        self._started = self._started or now
        is_late = self._seconds is not None and now - self._started > self._seconds
        for index, character in enumerate(text):
            if self._indent is not None and character in " \t":
                self._indent += 1
                continue
            if self._indent is not None and self._indent < self._min_indent:
                self.is_over = True
                return text[:index]
            self._indent = 0 if character == "\n" else None
            if character == "\n" and is_late:
                self.is_over = True
                return text[: index + 1]
        return text
