"""Examples laid end to end, so that a batch can be drawn from all of them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spectune.runtime.backends.llama.ggml.matrix import TokenRows
from spectune.runtime.drafters.learned.mentions import KINDS, MOST_MENTIONS, mentions
from spectune.runtime.drafters.learned.network import Activations, Floats, Network, forward
from spectune.tuner.training.examples import Example

Indices = NDArray[np.intp]


class Batch(NamedTuple):
    """What `forward` takes."""

    inputs: Floats
    final: Floats
    best_kinds: NDArray[np.int8]


class Positions:
    """One for each output: given its token and an earlier state, foretell the output."""

    def __init__(self, examples: Sequence[Example], rows: TokenRows) -> None:
        self.rows = rows
        self._states = [row for each in examples for row in each.states]
        self.tokens = np.concatenate([each.tokens[each.first :] for each in examples])
        self.choices = np.concatenate([each.choices for each in examples])
        self.shares = np.concatenate([each.shares for each in examples]).astype(np.float32)
        self.earlier = np.concatenate([np.arange(len(each.states)) for each in examples])
        """How many outputs of the same example come before each."""
        self.mentioned = np.zeros((len(self), MOST_MENTIONS), np.int32)
        self.kinds = np.full((len(self), MOST_MENTIONS), KINDS, np.int8)
        """`KINDS` fills a row out."""
        self._best_kinds = np.zeros(len(self), np.int8)
        texts = (e.tokens[: end + 1] for e in examples for end in range(e.first, len(e.tokens)))
        for at, found in enumerate(map(mentions, texts)):
            count = len(found.tokens)
            self.mentioned[at, :count], self.kinds[at, :count] = found
            self._best_kinds[at] = found.best_kind

    def __len__(self) -> int:
        return len(self.tokens)

    def states(self, at: Indices) -> NDArray[np.float16]:
        return np.stack([self._states[each] for each in at])

    def batch(self, network: Network, at: Indices, depths: Indices) -> Batch:
        """At depth 1 the state is that of the token before, as for a draft's first token."""
        previous = np.zeros((len(at), network.inner), np.float32)
        if (is_deep := depths > 1).any():
            before = self.batch(network, at[is_deep] - 1, depths[is_deep] - 1)
            previous[is_deep] = run(network, before).last
        states = network.standardised(self.states(at - depths))
        inputs = network.inputs(states, self.rows.embeddings[self.tokens[at]], previous)
        return Batch(inputs, states[:, -network.width :], self._best_kinds[at])

    def mentions_among(
        self, at: Indices, tokens: NDArray[np.int32]
    ) -> tuple[Indices, Indices, Indices]:
        """The row, the place in those sorted tokens and the kind, of each mention that is there."""
        places = np.full(len(self.rows.outputs.blocks), -1)
        places[tokens] = np.arange(len(tokens))
        found, kinds = places[self.mentioned[at]], self.kinds[at]
        is_there = (found >= 0) & (kinds < KINDS)
        return is_there.nonzero()[0], found[is_there], kinds[is_there].astype(np.intp)


def run(network: Network, batch: Batch) -> Activations:
    return forward(network, lambda name, inputs: inputs @ network.parameters[name].T, *batch)
