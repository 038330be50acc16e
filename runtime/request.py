"""What a client asks for, whichever API it came through."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from spectune.runtime.images import Tile
from spectune.runtime.sampling_params import Sampling

FinishReason = Literal["stop", "length"]


class Constraint(Protocol):
    """A grammar, followed along one answer. Only true tokens move it, so it never rolls back.

    A `RequestError` from any method fails that request alone.
    """

    def allows(self, tokens: list[int]) -> bool:
        """Says whether the answer may go on with these tokens."""

    def forced(self, after: list[int]) -> int | None:
        """Returns the token that must follow the answer and then `after`, if only one may."""

    def mask(self) -> NDArray[np.bool_]:
        """Returns a mask of the tokens that may come next."""

    def accept(self, token: int) -> None: ...


@dataclass(frozen=True, slots=True)
class Pinned:
    """A request's own draft length and threshold, in place of the tuner's. 0 is no draft."""

    n_max: int
    p_min: float = 0.0


@dataclass(frozen=True, slots=True, eq=False)
class Request:
    prompt: tuple[int, ...] = field(repr=False)
    max_tokens: int | None = None
    sampling: Sampling = field(default_factory=Sampling)
    stops: tuple[str, ...] = field(default=(), repr=False)
    tiles: tuple[Tile, ...] = field(default=(), repr=False)
    """The parts of the prompt's images, in order."""
    owner: str = ""
    """Requests share cached prefixes and drafters' memories only if they have the same owner."""
    client: str = ""
    """Clients take turns at the slots, the cells and the prefill."""
    priority: int = 0
    """Among one client's requests, the lowest goes first."""
    uses_memory: bool = True
    """Whether it may draft from its owner's earlier answers, and add to them."""
    reuses_cache: bool = True
    """Whether its prompt may start from what is cached."""
    slot: int | None = None
    """The slot that it runs in, if that is free when its turn comes."""
    constraint: Constraint | None = field(default=None, repr=False)
    logprobs: int | None = None
    """How many alternatives to report beside each token's own log probability."""
    scores_prompt: bool = False
    """Whether the prompt's own tokens get log probabilities too."""
    min_indent: int = 0
    """The answer ends at the first new line that is indented less."""
    line_seconds: float | None = None
    """After generating for so long, the answer ends with its line."""
    pinned: Pinned | None = None
    shown_tokens: Mapping[int, bytes] = field(default_factory=dict, repr=False)
    """Control tokens to spell out in the text, such as those that frame a tool call."""
    stop_tokens: Mapping[int, str] = field(default_factory=dict, repr=False)
    """Other control tokens that stop strings spell out. Only those strings see their text."""
    cancelled: threading.Event = field(default_factory=threading.Event, repr=False)
