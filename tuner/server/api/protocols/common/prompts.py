"""Prompts that come as text or tokens, and go through no template."""

from collections.abc import Iterator
from dataclasses import replace

from spectune.runtime.backends.llama.model.vocabulary import LlamaVocabulary
from spectune.runtime.errors import RequestError
from spectune.runtime.images import Tile
from spectune.runtime.sandbox.cancellation import checked
from spectune.tuner.chat.composer import Composer, Composition
from spectune.tuner.chat.images import has_image, split_at_images, with_markers
from spectune.tuner.chat.parts import Content
from spectune.tuner.config import Config
from spectune.tuner.server.api.http.parsing import MAX_VALUES
from spectune.tuner.server.api.protocols.common.bodies import Body, tokens_of
from spectune.tuner.server.api.protocols.common.shapes import Prompts

_MAX_PROMPT_LOGPROBS = 500_000


class Prompted(Body):
    prompt: Prompts

    def compositions(self, composer: Composer, config: Config, limit: int) -> Iterator[Composition]:
        vocabulary = composer.vocabulary
        grammar = self.answer_grammar()
        total_tokens = 0
        for pieces in self.prompt:
            tokens, tiles = self.tokenize(pieces, composer, limit)
            # An empty prompt is the start of a text, if the model has a token for that.
            if not tokens and vocabulary.bos >= 0:
                tokens = [vocabulary.bos]
            total_tokens += len(tokens)
            self._check_total(total_tokens, MAX_VALUES + limit // 2)
            echoed = [Content(_text_of(pieces, vocabulary))] if self.repeats_start() else []
            yield replace(Composition.without_template(tokens, grammar, echoed), tiles=tiles)

    def tokenize(
        self, pieces: list[str | int], composer: Composer, limit: int
    ) -> tuple[list[int], list[Tile]]:
        match pieces:
            case [str(text)] if has_image(text):
                if self.scores_prompt():
                    raise RequestError("A prompt with an image has no log probabilities.")
                return composer.tokenize(*split_at_images(text), limit)
        return tokens_of(pieces, composer.vocabulary, limit, add_special=True), []

    def _check_total(self, tokens: int, limit: int) -> None:
        if tokens > limit:
            raise RequestError(f"The prompts have over {limit} tokens together. Send fewer.")
        logprob_count = tokens * self.n * (1 + (self.alternatives() or 0))
        if self.scores_prompt() and logprob_count > _MAX_PROMPT_LOGPROBS:
            raise RequestError(
                f"echo would give over {_MAX_PROMPT_LOGPROBS} log probabilities. "
                "Send fewer prompts, or ask for fewer logprobs."
            )


def _text_of(pieces: list[str | int], vocabulary: LlamaVocabulary) -> str:
    encoded = (
        piece.encode() if isinstance(piece, str) else vocabulary.special_piece(piece)
        for piece in checked(pieces)
    )
    return with_markers(b"".join(encoded).decode(errors="replace"))
