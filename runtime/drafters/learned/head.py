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
        self.target, self._taps, network = target, len(file.header.taps), file.network
        self.file = file
        self.rows = TokenRows.of(target.weights)
        self.states = target.tap(file.header.taps, kept_tokens).slots
        self._places = np.full(target.weights.vocabulary.size, -1)
        self._places[network.vocabulary] = np.arange(len(network.vocabulary))
        self._graph = Graph(target.weights.instructions, target.params.n_threads)
        outputs = self.rows.outputs
        self._output = product(self._graph, outputs.blocks[network.vocabulary], outputs.type_name)
        self._products = {name: product(self._graph, network.parameters[name]) for name in MATRICES}

    def answer(self, questions: list[Question]) -> list[Answer]:
        network = self.file.network
        found, nothing = [mentions(each.text) for each in questions], np.zeros(network.inner, "f4")
        states = unit_taps(np.stack([each.state for each in questions]), self._taps)
        states = network.standardised(states)
        inputs = network.inputs(
            states,
            self.rows.embeddings[np.array([each.text[-1] for each in questions])],
            np.stack([nothing if each.previous is None else each.previous for each in questions]),
        )
        kinds = np.array([each.best_kind for each in found])
        result = forward(network, self._multiply, inputs, states[:, -network.width :], kinds)
        answers = [Answer(None, each) for each in result.last]
        if wanted := [at for at, each in enumerate(questions) if each.wants_row]:
            finals = network.final_state(result.forecast[wanted])
            for at, final, logits in zip(wanted, finals, self._output(finals), strict=True):
                tokens, bonuses = found[at].tokens, result.bonuses[at][found[at].kinds]
                answers[at] = Answer(self._row(logits, final, tokens, bonuses), result.last[at])
        return answers

    def close(self) -> None:
        self._graph.close()

    def _row(
        self, logits: Floats, final: Floats, mentioned: NDArray[np.int32], bonuses: Floats
    ) -> TopRow:
        """A mentioned token that its vocabulary lacks has its row read from the target's file."""
        places = self._places[mentioned]
        is_rare = places < 0
        logits[places[~is_rare]] += bonuses[~is_rare]
        best, values = top_tokens(logits, CONFIDENCE_TOKENS)
        rare = mentioned[is_rare]
        tokens = np.concatenate([self.file.network.vocabulary[best], rare])
        rare_values = self.rows.outputs[rare] @ final + bonuses[is_rare]
        return TopRow(tokens, np.concatenate([values, rare_values], dtype=np.float32))

    def _multiply(self, name: str, inputs: Floats) -> Floats:
        return self._products[name](inputs)
