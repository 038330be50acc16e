"""What a request gets by default, and its limits."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from spectune.tuner.config.chat import ChatConfig
from spectune.tuner.config.fields import Also, Positive, split_commas
from spectune.tuner.config.sampling import SamplingConfig

AnswerLimit = Annotated[int, Field(ge=-2)]


class RequestConfig(SamplingConfig, ChatConfig):
    alias: Annotated[Annotated[str, Field(min_length=1)] | None, Also("-a")] = None
    """The model's name in answers and in /v1/models, or several between commas. By default its
    file's name."""
    tags: Annotated[tuple[str, ...], BeforeValidator(split_commas)] = ()
    """Words that /v1/models lists beside it."""
    n_predict: Annotated[AnswerLimit, Also("-n --predict")] = -1
    """Tokens to generate for a request that sets no limit; below 0 is until the end."""
    cache_prompt: bool = True
    """Start a prompt from what is cached of its key's earlier ones, unless the request says not."""
    max_body_bytes: Positive = 16 * 2**20
    """A larger request gets 413."""
    max_queue: Positive = 256
    """With this many requests waiting behind the running ones, a client with its share gets 429."""

    @property
    def aliases(self) -> list[str]:
        """The model's names, sorted. As in llama-server, the first is the one in answers."""
        names = {name.strip() for name in (self.alias or "").split(",")}
        return sorted(names - {""})
