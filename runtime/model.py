"""What the engine needs from a model. llama.cpp and recorded traces both stand behind this."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from spectune.runtime.cells import Cells
from spectune.runtime.draft import DraftToken, Work
from spectune.runtime.images import Tile
from spectune.runtime.retention import Checkpoint, Retention
from spectune.runtime.sampling_params import Sampling

Floats = NDArray[np.float64]
Tokens = NDArray[np.signedinteger[Any]]

State = NDArray[np.float32]
"""A model's hidden state at one token."""

_SCANNED_TOKENS = 32


class Logprob(NamedTuple):
    """The target's own log probability, before any bias, penalty, grammar or temperature."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]


class Feed(NamedTuple):
    """Tokens to append to one slot, with a row of logits for each of the last `rows`."""

    slot: int
    tokens: list[int]
    rows: int
    parents: tuple[int, ...] = ()
    """For a tree, the index of each token's parent, which comes before it; the root's is -1."""
    tile: Tile | None = None
    """The tile whose next cells the tokens are. Such a feed has no rows."""


def shape_of(feeds: list[Feed]) -> tuple[object, ...]:
    """With samplers on the device, llama.cpp reuses a graph only if each row keeps its sequence."""
    return tuple([(feed.slot, len(feed.tokens), feed.rows, feed.parents) for feed in feeds])


class TokenSampler(Protocol):
    """What a row of logits needs of a request's sampler."""

    @property
    def sampling(self) -> Sampling: ...

    @property
    def bans(self) -> list[int]:
        """The tokens that the request's bias rules out."""

    def sample(self, logits: NDArray[np.float32], history: list[int]) -> int:
        """Draws the token that follows `history`, from the whole vocabulary's logits."""

    def draw(self, tokens: Tokens, logits: Floats, position: int) -> int:
        """Draws one of the top-k tokens, which come best first."""

    def scores(self, tokens: Tokens, logits: Floats, position: int) -> Floats:
        """Returns a drafter's logits for those tokens, moved by the noise of the target's draw."""


class Row(Protocol):
    """A model's logits at one position."""

    @property
    def is_lasting(self) -> bool:
        """Whether the row stays valid after its model's next launch."""

    def sample(self, sampler: TokenSampler, history: list[int]) -> int:
        """Returns the token that follows `history`."""

    def proposal(self, drafter: str, sampler: TokenSampler, position: int) -> DraftToken:
        """Returns what a drafter whose model gave this row proposes."""

    def likeliest(self, count: int) -> list[tuple[int, float]]:
        """Returns the likeliest tokens, best first, each with its share of their probability."""

    def logprob(self, token: int, alternatives: int) -> Logprob:
        """Returns a token's log probability. The slot must have asked for whole rows."""


class HeadFeed(NamedTuple):
    """Tokens for a head, each beside the hidden state of the position before."""

    slot: int
    position: int
    tokens: list[int]
    states: list[State]
    rows: int
    depth: int = 0
    """With 0 the tokens are true and the states are the target's. Otherwise there is one token, so
    far into a draft, and the state is the head's own."""


class HeadOutput(NamedTuple):
    rows: list[Row]
    last_state: list[State]
    """The head's hidden state after the last token. It is empty if there were no rows."""


class Anchor(NamedTuple):
    """The last true token, from which a block starts."""

    slot: int
    position: int
    token: int


class Place(NamedTuple):
    """One position of a block."""

    row_after: Callable[[int], Row | None]
    """Returns the row that follows a draft token. A lattice has a row for only a few tokens."""
    confidence: float | None = None
    """DSpark's own estimate that its favourite is accepted."""


class Vocabulary(Protocol):
    def piece(self, token: int) -> bytes: ...

    def is_end(self, token: int) -> bool: ...


class Context(Protocol):
    """A model with a cache that its slots share. A slot holds one sequence."""

    @property
    def size(self) -> int:
        """Tokens that fit in the cache, all slots together."""

    @property
    def batch_size(self) -> int: ...

    @property
    def branches(self) -> int:
        """How many times the trees in the next batch may fork. With 0 it takes only chains."""

    @property
    def max_rows(self) -> int:
        """The most rows of logits that one feed may ask for."""

    @property
    def is_async(self) -> bool:
        """Whether a launch returns while the device is still at work.

        Only `Pipeline` acts on this. The tuner sees `Step.idle_seconds`.
        """

    @property
    def is_recurrent(self) -> bool:
        """Whether the model has a recurrent state, in which going back may take a pass."""

    @property
    def prefers_empty_slots(self) -> bool:
        """Whether an idle conversation slows the others.

        Attention may run over its cells too, or trees may need its slot's sequence id.
        """

    @property
    def has_blocks(self) -> bool:
        """Whether it can save a range of a slot's tokens. If not, `save_rest` gives everything."""

    @property
    def repeats(self) -> int:
        """How often the last batch's shape has been repeated, as `ShapeHistory` counts it."""

    @property
    def cached(self) -> list[list[int]]:
        """The tokens in each slot."""

    @property
    def cells(self) -> Cells: ...

    @property
    def retention(self) -> Retention:
        """The limits on checkpoints. A model that needs none is allowed none."""

    @property
    def checkpoints(self) -> list[list[Checkpoint]]:
        """Each slot's checkpoints, oldest first. The caller may drop any."""

    def checkpoint(self, slot: int, is_opening: bool) -> None:
        """Adds a checkpoint for all that the slot holds."""

    def floor(self, slot: int, *, once_saved: bool = False) -> int:
        """Returns the fewest tokens that the slot can go back to without a checkpoint."""

    def keep(self, slot: int, count: int) -> None:
        """Forgets all but the first `count` tokens, and more if it cannot roll back to there."""

    def follow(self, slot: int, node: int) -> None:
        """Of the tree just decoded, leaves in the slot only the path to that token."""

    def copy(self, source: int, slot: int, count: int) -> None:
        """Gives `slot` what `keep` would leave in `source`."""

    def state_bytes(self, slot: int) -> int: ...

    def save(self, slot: int) -> bytearray: ...

    def load(
        self, slot: int, tokens: list[int], state: bytearray, checkpoints: Sequence[Checkpoint] = ()
    ) -> None:
        """Puts back what `save` gave. If that fails, the slot is left empty."""

    def save_block(self, slot: int, start: int, end: int) -> bytearray:
        """Returns those tokens' keys and values, in the layers that attend to the whole context."""

    def rest_bytes(self, slot: int) -> int: ...

    def save_rest(self, slot: int) -> bytearray:
        """Returns what no block holds: the recurrent state and the sliding window."""

    def begin_load(self, slot: int, source: int, count: int) -> None:
        """Leaves in the slot only what blocks would hold of the source's first `count` tokens.

        Until `load_rest`, the slot may only be given blocks or be emptied.
        """

    def load_block(self, slot: int, tokens: list[int], data: bytearray) -> bool:
        """Appends a block, and says whether it could."""

    def load_rest(
        self, slot: int, tokens: list[int], rest: bytearray, checkpoints: Sequence[Checkpoint]
    ) -> None:
        """Ends a load. If it fails, the slot is left empty.

        If the last blocks were left out, the slot must now be cut to before them, with `keep`.
        """

    def want_whole_rows(self, slot: int, is_whole: bool) -> None:
        """Says whether the slot's rows need every logit, or only the likeliest tokens'."""

    def launch(self, feeds: list[Feed]) -> None:
        """Starts one batch. Nothing else may touch the context until it is collected."""

    def collect(self) -> list[list[Row]]:
        """Waits for the batch, and returns each feed's rows."""

    def decode(self, feeds: list[Feed], idle_work: Work | None = None) -> list[list[Row]]:
        """Launches a batch and collects it. It calls `idle_work` only if that delays nothing."""


def shared_prefix(left: list[int], right: list[int], start: int = 0) -> int:
    """Returns the length of the common prefix, given that it is at least `start`."""
    end = min(len(left), len(right))
    if left[start:end] == right[start:end]:  # The usual case, and much the quicker test.
        return end
    while end - start > _SCANNED_TOKENS:  # Slices are compared far more quickly than items.
        middle = (start + end) // 2
        if left[start:middle] == right[start:middle]:
            start = middle
        else:
            end = middle
    return next(index for index in range(start, end) if left[index] != right[index])


def path_to(node: int, parents: tuple[int, ...]) -> list[int]:
    """Returns the nodes from the root of a tree down to `node`."""
    path = []
    while node >= 0:
        path.append(node)
        node = parents[node]
    return path[::-1]
