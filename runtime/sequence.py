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
        self._end = context_size
        if request.max_tokens is not None:
            self._end = min(context_size, len(request.prompt) + request.max_tokens)

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def tokens_left(self) -> int:
        return self._end - len(self.tokens)

    def append(self, token: int) -> str:
        """Adds one of the target's tokens, and returns the text that it releases."""
        self.tokens.append(token)
        if self.vocabulary.is_end(token):
            return self.finish("stop")
        if self.request.constraint:
            self.request.constraint.accept(token)
        piece = self.request.shown_tokens.get(token) or self.vocabulary.piece(token)
        text = self.transcript.add(piece)
        if self.transcript.stop:
            return text + self.finish("stop")
        if not self.tokens_left:
            return text + self.finish("length")
        return text

    def finish(self, reason: FinishReason) -> str:
        self.finish_reason = reason
        return self.transcript.flush()
