"""A request while it runs."""

from spectune.runtime.model import Vocabulary
from spectune.runtime.request import FinishReason, Request
from spectune.runtime.sampler import Sampler
from spectune.runtime.text import Transcript


class Sequence:
    def __init__(
        self, request: Request, slot: int, vocabulary: Vocabulary, context_size: int
    ) -> None:
        self.request = request
        self.slot = slot
        self.vocabulary = vocabulary
        self.tokens = list(request.prompt)
        self.sampler = Sampler(request.sampling, request.constraint)
        self.finish_reason: FinishReason | None = None
        self.transcript = Transcript(request.stops)
        self._text, self._detokenized = "", len(self.tokens)
        self._end = context_size
        if request.max_tokens is not None:
            self._end = min(context_size, len(request.prompt) + request.max_tokens)

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def tokens_left(self) -> int:
        return self._end - len(self.tokens)

    @property
    def needs_whole_rows(self) -> bool:
        return self.request.logprobs is not None or self.sampler.needs_whole_rows

    def append(self, token: int) -> None:
        """Adds one of the target's tokens. Its text waits for `read`, unless it may be a stop."""
        self.tokens.append(token)
        if self.vocabulary.is_end(token):
            self.finish_reason = "stop"
            return
        if self.request.constraint:
            self.request.constraint.accept(token)
        if self.request.stops:
            self._detokenize()
        if self.transcript.stop:
            self.finish_reason = "stop"
        elif len(self.tokens) == self._end:
            self.finish_reason = "length"

    def read(self) -> str:
        """The text that has been released since the last call."""
        self._detokenize()
        text, self._text = self._text, ""
        return text + self.transcript.flush() if self.finish_reason else text

    def _detokenize(self) -> None:
        for token in self.tokens[self._detokenized :]:
            if not self.vocabulary.is_end(token):
                piece = self.request.shown_tokens.get(token) or self.vocabulary.piece(token)
                self._text += self.transcript.add(piece)
        self._detokenized = len(self.tokens)
