"""A learned head beside its target, multiplying on ggml in the target's own threads."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spectune.runtime.learned.file import HeadFile
from spectune.runtime.learned.mentions import WINDOW_TOKENS, mentions
from spectune.runtime.learned.network import (
    MATRICES,
    Answer,
    Floats,
    Network,
    Question,
    forward,
    unit_taps,
)
from spectune.runtime.llama.context import LlamaContext
from spectune.runtime.llama.graph import Graph
from spectune.runtime.llama.matrix import TokenRows, product
from spectune.runtime.logits import CONFIDENCE_TOKENS, TopRow
from spectune.runtime.sampler import top_tokens

_TRAIL_TOKENS = 256


class Trail(NamedTuple):
    """The end of a finished text, and the target's states at its last tokens."""

    tokens: list[int]
    states: list[Floats]


class LearnedHead:
    def __init__(self, target: LlamaContext, file: HeadFile, kept_tokens: int) -> None:
        self.target, self._taps, network = target, len(file.header.taps), file.network
        self.file = file
        """Another thread may put a better one here, with the same vocabulary."""
        self.rows = TokenRows.of(target.weights)
        self.states = target.tap(file.header.taps, kept_tokens + _TRAIL_TOKENS).slots
        self._listeners: list[Callable[[Trail], None]] = []
        self._places = np.full(target.weights.vocabulary.size, -1)
        self._places[network.vocabulary] = np.arange(len(network.vocabulary))
        self._output_graph, self._graph = self._new_graph(), self._new_graph()
        outputs = self.rows.outputs
        self._output = product(
            self._output_graph, outputs.blocks[network.vocabulary], outputs.type_name
        )
        self._products: dict[str, Callable[[Floats], Floats]] = {}
        self._load(network)

    def listen(self, listener: Callable[[Trail], None]) -> None:
        self._listeners.append(listener)

    def finish(self, slot: int, generated: int) -> None:
        """Tells the listeners of an answer that has ended."""
        count = min(generated, len(self.states[slot]), _TRAIL_TOKENS)
        for listener in self._listeners if count > 1 else ():
            tokens = self.target.cached[slot][-WINDOW_TOKENS - count :]
            listener(Trail(tokens, list(self.states[slot])[-count:]))

    def answer(self, questions: list[Question]) -> list[Answer]:
        if (network := self.file.network) is not self._loaded:
            self._load(network)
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
        self._output_graph.close()

    def _row(
        self, logits: Floats, final: Floats, mentioned: NDArray[np.int32], bonuses: Floats
    ) -> TopRow:
        """A mentioned token that its vocabulary lacks has its row read from the target's file."""
        places = self._places[mentioned]
        is_rare = places < 0
        logits[places[~is_rare]] += bonuses[~is_rare]
        best, values = top_tokens(logits, CONFIDENCE_TOKENS)
        rare = mentioned[is_rare]
        tokens = np.concatenate([self._loaded.vocabulary[best], rare])
        rare_values = self.rows.outputs[rare] @ final + bonuses[is_rare]
        return TopRow(tokens, np.concatenate([values, rare_values], dtype=np.float32))

    def _multiply(self, name: str, inputs: Floats) -> Floats:
        return self._products[name](inputs)

    def _load(self, network: Network) -> None:
        self._graph.close()
        self._graph, self._loaded = self._new_graph(), network
        self._products = {n: product(self._graph, network.parameters[n]) for n in MATRICES}

    def _new_graph(self) -> Graph:
        return Graph(self.target.weights.instructions, self.target.params.n_threads)
