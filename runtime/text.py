"""Turns token pieces into text that is safe to send."""

import codecs


class Transcript:
    """Holds back the bytes of an unfinished character, and text that may become a stop string."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.stop: str | None = None
        """The stop string that ended the text."""

    def add(self, piece: bytes) -> str:
        """The text that this piece releases."""
        text = self._held + self._decoder.decode(piece)
        if found := [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            (end, self.stop), self._held = min(found), ""
            return text[:end]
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
