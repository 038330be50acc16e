"""What a client asks for, whichever API it came through."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Sampling:
    """The defaults are llama-server's."""

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repeat_last_n: int = 64
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None

    @property
    def is_greedy(self) -> bool:
        return self.temperature <= 0 or self.top_k == 1


GREEDY = Sampling(temperature=0.0)


@dataclass(frozen=True, slots=True, eq=False)
class Request:
    prompt: tuple[int, ...] = field(repr=False)
    max_tokens: int | None = None
    sampling: Sampling = Sampling()
    stops: tuple[str, ...] = field(default=(), repr=False)
    owner: str = ""
    """Whose memory of earlier outputs this request may draft from and add to."""
    cancelled: threading.Event = field(default_factory=threading.Event, repr=False)
