"""A learned head beside its target, multiplying on ggml in the target's own threads."""

import numpy as np
from numpy.typing import NDArray

from spectune.runtime.backends.llama.context import LlamaContext
from spectune.runtime.backends.llama.ggml.graph import Graph
from spectune.runtime.backends.llama.ggml.matrix import TokenRows, product
from spectune.runtime.drafters.learned.file import HeadFile
from spectune.runtime.drafters.learned.mentions import mentions
from spectune.runtime.drafters.learned.network import (
    MATRICES,
    Answer,
    Floats,
    Question,
    forward,
    unit_taps,
)
from spectune.runtime.sampling.logits import CONFIDENCE_TOKENS, TopRow
from spectune.runtime.sampling.sampler import top_tokens


class LearnedHead:
    def __init__(self, target: LlamaContext, file: HeadFile, kept_tokens: int) -> None:
        network = file.network
        self.target = target
        self._taps = len(file.header.taps)
        self.file = file
        self.rows = TokenRows.of(target.weights)
        self.states = target.tap(file.header.taps, kept_tokens).slots
        self._logit_indices = np.full(target.weights.vocabulary.size, -1)
        """Each token's index in the head's vocabulary, or -1 if that lacks it."""
        self._logit_indices[network.vocabulary] = np.arange(len(network.vocabulary))
        self._graph = Graph(target.weights.instructions, target.params.n_threads)
        self._output = product(self._graph, *self.rows.outputs.roughly(network.vocabulary))
        """Its logits only pick the tokens whose exact ones are worth reading."""
        self._products = {name: product(self._graph, network.parameters[name]) for name in MATRICES}

    def answer(self, questions: list[Question]) -> list[Answer]:
        network = self.file.network
        mentioned = [mentions(question.text) for question in questions]
        states = np.stack([question.state for question in questions])
        states = network.standardised(unit_taps(states, self._taps))
        result = forward(
            network,
            self._multiply,
            inputs=self._inputs(questions, states),
            final=states[:, -network.width :],
            best_kinds=np.array([found.best_kind for found in mentioned]),
        )
        answers = [Answer(None, last) for last in result.last]
        wanted = [index for index, question in enumerate(questions) if question.wants_row]
        if not wanted:
            return answers

        final_states = network.final_state(result.forecast[wanted])
        all_logits = self._output(final_states)
        for index, final_state, logits in zip(wanted, final_states, all_logits, strict=True):
            found = mentioned[index]
            bonuses = result.bonuses[index][found.kinds]
            row = self._row(logits, final_state, mentioned=found.tokens, bonuses=bonuses)
            answers[index] = Answer(row, result.last[index])
        return answers

    def close(self) -> None:
        self._graph.close()

    def _inputs(self, questions: list[Question], states: Floats) -> Floats:
        network = self.file.network
        last_tokens = np.array([question.text[-1] for question in questions])
        zeros = np.zeros(network.inner, np.float32)
        previous = [
            zeros if question.previous is None else question.previous for question in questions
        ]
        return network.inputs(states, self.rows.embeddings[last_tokens], np.stack(previous))

    def _row(
        self, logits: Floats, final_state: Floats, *, mentioned: NDArray[np.int32], bonuses: Floats
    ) -> TopRow:
        """Returns the likeliest tokens, once each mentioned token has had its bonus.

        A mentioned token that the head's vocabulary lacks is always among them.
        """
        indices = self._logit_indices[mentioned]
        is_rare = indices < 0
        common_bonuses = np.zeros_like(logits)
        common_bonuses[indices[~is_rare]] = bonuses[~is_rare]
        best_indices, _ = top_tokens(logits + common_bonuses, CONFIDENCE_TOKENS)
        tokens = np.concatenate([self.file.network.vocabulary[best_indices], mentioned[is_rare]])
        token_bonuses = np.concatenate([common_bonuses[best_indices], bonuses[is_rare]])
        return TopRow(tokens, self.rows.outputs[tokens] @ final_state + token_bonuses)

    def _multiply(self, name: str, inputs: Floats) -> Floats:
        return self._products[name](inputs)
