"""Examples laid end to end, so that a batch can be drawn from all of them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spectune.runtime.backends.llama.ggml.matrix import TokenRows
from spectune.runtime.drafters.learned.mentions import KINDS, MOST_MENTIONS, mentions
from spectune.runtime.drafters.learned.network import Activations, Floats, Network, forward
from spectune.tuner.training.examples import Example

Indices = NDArray[np.intp]


class Batch(NamedTuple):
    """Holds the arrays that `forward` takes."""

    inputs: Floats
    final: Floats
    best_kinds: NDArray[np.int8]


class Positions:
    """Has a row for each output of the target.

    The head learns to predict that output from the row's token and an earlier hidden state.
    """

    def __init__(self, examples: Sequence[Example], rows: TokenRows) -> None:
        self.rows = rows
        self._states = [state for example in examples for state in example.states]
        self.tokens = np.concatenate([example.tokens[example.first :] for example in examples])
        self.choices = np.concatenate([example.choices for example in examples])
        self.shares = np.concatenate([example.shares for example in examples]).astype(np.float32)
        self.earlier = np.concatenate([np.arange(len(example.states)) for example in examples])
        """How many outputs of the same example come before each."""
        self.mentioned = np.zeros((len(self), MOST_MENTIONS), np.int32)
        self.kinds = np.full((len(self), MOST_MENTIONS), KINDS, np.int8)
        """A row is padded with `KINDS`."""
        self._best_kinds = np.zeros(len(self), np.int8)
        for index, text in enumerate(_texts(examples)):
            found = mentions(text)
            count = len(found.tokens)
            self.mentioned[index, :count] = found.tokens
            self.kinds[index, :count] = found.kinds
            self._best_kinds[index] = found.best_kind

    def __len__(self) -> int:
        return len(self.tokens)

    def states(self, indices: Indices) -> NDArray[np.float16]:
        return np.stack([self._states[index] for index in indices])

    def batch(self, network: Network, indices: Indices, depths: Indices) -> Batch:
        """Returns the head's inputs for those positions, each as if it lay so deep in a draft.

        At depth 1 the state is that of the token before, as for a draft's first token.
        """
        previous = np.zeros((len(indices), network.inner), np.float32)
        is_deep = depths > 1
        if is_deep.any():
            previous_batch = self.batch(network, indices[is_deep] - 1, depths[is_deep] - 1)
            previous[is_deep] = run(network, previous_batch).last
        states = network.standardised(self.states(indices - depths))
        inputs = network.inputs(states, self.rows.embeddings[self.tokens[indices]], previous)
        return Batch(inputs, states[:, -network.width :], self._best_kinds[indices])

    def mentions_among(
        self, indices: Indices, tokens: NDArray[np.int32]
    ) -> tuple[Indices, Indices, Indices]:
        """Returns the row, the column and the kind of each mention of one of those sorted tokens.

        A row is an index into `indices`, and a column is an index into `tokens`.
        """
        column_of_token = np.full(len(self.rows.outputs.blocks), -1)
        column_of_token[tokens] = np.arange(len(tokens))
        columns = column_of_token[self.mentioned[indices]]
        kinds = self.kinds[indices]
        is_among = (columns >= 0) & (kinds < KINDS)
        rows = is_among.nonzero()[0]
        return rows, columns[is_among], kinds[is_among].astype(np.intp)


def run(network: Network, batch: Batch) -> Activations:
    def multiply(name: str, inputs: Floats) -> Floats:
        return inputs @ network.parameters[name].T

    return forward(
        network, multiply, inputs=batch.inputs, final=batch.final, best_kinds=batch.best_kinds
    )


def _texts(examples: Sequence[Example]) -> Iterator[NDArray[np.int32]]:
    """Yields, for each output, the text up to and including its token."""
    for example in examples:
        for position in range(example.first, len(example.tokens)):
            yield example.tokens[: position + 1]
