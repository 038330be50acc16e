"""A request while it runs."""

from spectune.runtime.images import Tile, as_text
from spectune.runtime.model import Vocabulary
from spectune.runtime.request import FinishReason, Request
from spectune.runtime.sampling.lines import Lines
from spectune.runtime.sampling.sampler import Sampler
from spectune.runtime.sampling.transcript import Transcript


class Sequence:
    def __init__(
        self, request: Request, slot: int, vocabulary: Vocabulary, context_size: int
    ) -> None:
        self.request = request
        self.slot = slot
        self.vocabulary = vocabulary
        self.cache_tokens = list(request.prompt)
        """The text as the target caches it, with its images' cells."""
        self.tokens = as_text(request.prompt) if request.tiles else self.cache_tokens
        """The text as drafters read it."""
        self.sampler = Sampler(request.sampling, request.constraint)
        self.finish_reason: FinishReason | None = None
        self.transcript = Transcript(request.stops)
        self.scored = 0 if request.scores_prompt else len(request.prompt) - 1
        """How many of the prompt's tokens after the first need no log probability any more."""
        self._lines = None
        if request.min_indent or request.line_seconds:
            self._lines = Lines(request.min_indent, request.line_seconds)
        self._read_to = len(self.tokens)
        self._texts: list[str] = []
        """The text that each token from `_read_to` on releases, as far as that is known yet."""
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
    def is_scoring(self) -> bool:
        return self.scored < len(self.request.prompt) - 1

    @property
    def needs_whole_rows(self) -> bool:
        return self.request.logprobs is not None or self.sampler.needs_whole_rows

    @property
    def may_reuse_cache(self) -> bool:
        """A request that waited in mid-answer gets its own text back, whatever it asked for."""
        return self.request.reuses_cache or self.generated > 0

    def next_tile(self, count: int) -> Tile | None:
        """Returns the first tile that the first `count` tokens do not hold whole."""
        return next((tile for tile in self.request.tiles if tile.end > count), None)

    def append(self, token: int) -> None:
        """Adds one of the target's tokens. Its text waits for `read`, unless it may be a stop."""
        self.tokens.append(token)
        if self.request.tiles:
            self.cache_tokens.append(token)
        if self.vocabulary.is_end(token):
            self.finish_reason = "stop"
            return
        if self.request.constraint:
            self.request.constraint.accept(token)
        if self.request.stops or self._lines:
            self._detokenize(len(self.tokens))
        if self.transcript.stop:
            self.finish_reason = "stop"
        elif len(self.tokens) == self._end or (self._lines and self._lines.is_over):
            self.finish_reason = "length"

    def read(self, end: int) -> str:
        """Returns the text that the tokens before `end` release, since the last call."""
        self._detokenize(end)
        count = end - self._read_to
        self._read_to = end
        text = "".join(self._texts[:count])
        del self._texts[:count]
        if self.finish_reason and end == len(self.tokens):
            text += self._within_lines(self.transcript.flush())
        return text

    def _within_lines(self, text: str) -> str:
        return self._lines.add(text) if self._lines else text

    def _detokenize(self, end: int) -> None:
        start = self._read_to + len(self._texts)
        for token in self.tokens[start:end]:
            piece = b""
            if not self.vocabulary.is_end(token):
                piece = self.request.shown_tokens.get(token) or self.vocabulary.piece(token)
            if not piece and (spelling := self.request.stop_tokens.get(token)):
                text = self.transcript.add_hidden(spelling)
            else:
                text = self.transcript.add(piece)
            self._texts.append(self._within_lines(text))
