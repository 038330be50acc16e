"""Prompts that come as text or tokens, and go through no template."""

from collections.abc import Iterator

from spectune.runtime.backends.llama.model.vocabulary import LlamaVocabulary
from spectune.runtime.errors import RequestError
from spectune.runtime.sandbox.cancellation import checked
from spectune.tuner.chat.composer import Composer, Composition
from spectune.tuner.chat.parts import Content
from spectune.tuner.config import Config
from spectune.tuner.server.api.http.parsing import MAX_VALUES
from spectune.tuner.server.api.protocols.common.bodies import Body, tokens_of
from spectune.tuner.server.api.protocols.common.shapes import Prompts

_MAX_PROMPT_LOGPROBS = 500_000


class Prompted(Body):
    prompt: Prompts

    def compositions(self, composer: Composer, config: Config, limit: int) -> Iterator[Composition]:
        vocabulary, grammar, total = composer.vocabulary, self.answer_grammar(), 0
        for pieces in self.prompt:
            tokens = tokens_of(pieces, vocabulary, limit, add_special=True)
            # An empty prompt is the start of a text, if the model has a token for that.
            tokens = tokens or [vocabulary.bos] * (vocabulary.bos >= 0)
            total += len(tokens)
            self._check_total(total, MAX_VALUES + limit // 2)
            said = [Content(_text_of(pieces, vocabulary))] if self.repeats_start() else []
            yield Composition.without_template(tokens, grammar, said)

    def _check_total(self, tokens: int, limit: int) -> None:
        if tokens > limit:
            raise RequestError(f"The prompts have over {limit} tokens together. Send fewer.")
        scores = tokens * self.n * (1 + (self.alternatives() or 0))
        if self.scores_prompt() and scores > _MAX_PROMPT_LOGPROBS:
            raise RequestError(
                f"echo would give over {_MAX_PROMPT_LOGPROBS} log probabilities. "
                "Send fewer prompts, or ask for fewer logprobs."
            )


def _text_of(pieces: list[str | int], vocabulary: LlamaVocabulary) -> str:
    spelled = (
        each.encode() if isinstance(each, str) else vocabulary.special_piece(each)
        for each in checked(pieces)
    )
    return b"".join(spelled).decode(errors="replace")
