"""Turns token pieces into text that is safe to send."""

import codecs


class Transcript:
    """Holds back the bytes of an unfinished character, and text that may become a stop string."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.stopped = False

    def add(self, piece: bytes) -> str:
        """The text that this piece releases."""
        text = self._held + self._decoder.decode(piece)
        if starts := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(starts)]
        safe = self._unambiguous(text) if self._stops else len(text)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """What was held for a stop string that never came. Half a character is dropped."""
        held, self._held = self._held, ""
        return held

    def _unambiguous(self, text: str) -> int:
        for at in range(len(text)):
            if any(stop.startswith(text[at:]) for stop in self._stops):
                return at
        return len(text)
