"""The fields that say how a request's tokens are drawn."""
# ruff: noqa: RUF012  (pydantic copies defaults)

from dataclasses import replace

from spectune.runtime.checkpoints import checked
from spectune.runtime.llama.vocabulary import LlamaVocabulary
from spectune.runtime.request import Sampling
from spectune.tuner.chat.composer import Composer
from spectune.tuner.config.fields import Share
from spectune.tuner.config.sampling import Limit, Penalty, RepeatPenalty, Temperature
from spectune.tuner.server.api.shapes import BANNED, Biases, Shape

_SAMPLING_FIELDS = set(Sampling.__dataclass_fields__) - {"logit_bias", "seed"}


class SamplingFields(Shape):
    ignore_eos: bool = False
    seed: int | None = None
    temperature: Temperature | None = None
    top_k: int | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    repeat_penalty: RepeatPenalty | None = None
    repeat_last_n: Limit | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    logit_bias: Biases = {}

    def sampling(self, composer: Composer) -> Sampling:
        vocabulary = composer.vocabulary
        bias = {
            token: value
            for key, value in checked(self.logit_bias.items())
            for token in _biased_tokens(key, vocabulary)
        }
        if self.ignore_eos:
            bias |= dict.fromkeys(vocabulary.end_tokens, BANNED)
        chosen = self.model_dump(include=_SAMPLING_FIELDS, exclude_none=True)
        if self.seed is not None:
            chosen["seed"] = None if self.seed == -1 else self.seed
        return replace(composer.sampling, logit_bias=bias, **chosen)


def _biased_tokens(key: str, vocabulary: LlamaVocabulary) -> list[int]:
    """A key is a token's id, or else text, all of whose tokens are meant."""
    try:
        token = int(key)
    except ValueError:
        return vocabulary.tokenize(key, add_special=False, limit=vocabulary.size)
    return [vocabulary.check(token)]
