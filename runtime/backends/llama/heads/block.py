"""DFlash and its variants, which fill in a whole block of mask tokens in one pass."""

from typing import Literal

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from spectune.runtime.backends.llama.context import LlamaContext
from spectune.runtime.backends.llama.heads.context import HeadContext, Input
from spectune.runtime.backends.llama.heads.kinds import block_size, taps_of
from spectune.runtime.backends.llama.model.tensors import tensor_bytes
from spectune.runtime.backends.llama.model.weights import Weights
from spectune.runtime.draft import MAX_DRAFT_TOKENS
from spectune.runtime.model import Anchor, Place, Row, State
from spectune.runtime.sampling.logits import CONFIDENCE_TOKENS, TopRow

_DFLASH2, _DSPARK, _LILICORR = 1, 2, 3  # llama_dflash_variant


class BlockHead:
    """The target's states go straight into its cache, so catching up needs no attention."""

    kind: Literal["dflash"] = "dflash"

    def __init__(self, target: LlamaContext, weights: Weights, threads: int | None) -> None:
        self.target, self.weights = target, weights
        self._variant: int = llama_cpp.llama_model_dflash_variant(weights.handle)
        self._choices: int = llama_cpp.llama_model_dflash_selector_top_k(weights.handle)
        if self._variant == _LILICORR:
            self._choices = int(weights.metadata("lilicorr.candidate_topk") or 0)
        self._has_lattice = self._variant in (_DFLASH2, _LILICORR)
        self._has_confidence = "conf_proj.weight" in tensor_bytes(weights.path)
        from_anchor = weights.metadata("dflash.sample_from_anchor") != "false"
        self._idle_rows = int(not (self._variant == _DSPARK and from_anchor))
        self._rows = min(MAX_DRAFT_TOKENS + 1, target.batch_size)
        self.max_depth = min(block_size(weights), self._rows) - self._idle_rows
        picks = not self._has_lattice and block_size(weights) <= target.max_rows
        self._context = HeadContext(target, weights, threads=threads, picks_on_device=picks)
        self.contexts = [self._context]
        self.cut, self.close, handle = self._context.cut, self._context.close, self._context.handle
        llama_cpp.llama_set_embeddings_nextn(handle, True, not self._has_lattice)
        llama_cpp.llama_set_causal_attn(
            handle, weights.metadata("dflash.attention.causal") == "true"
        )
        self.hidden = target.tap(taps_of(self.kind, weights, target.weights))
        self._latest: list[State | None] = [None] * len(target.cached)
        """LiliCorr's scorer also reads what the last injected state became."""

    def inject(self, runs: list[tuple[int, int, list[State]]]) -> None:
        """Each is a slot, a first position and the target's states from there."""
        inputs = [
            Input(slot, at, None, state)
            for slot, first, states in runs
            for at, state in enumerate(states, start=first)
        ]
        for start in range(0, len(inputs), self.target.batch_size):
            self._context.decode(chunk := inputs[start : start + self.target.batch_size])
            if self._variant == _LILICORR:
                for each, state in zip(chunk, self._context.states(len(chunk)), strict=True):
                    self._latest[each.slot] = state

    def blocks(self, anchors: list[Anchor], length: int) -> list[list[Place]]:
        """So many places after each anchor. They see each other, so the length changes them."""
        size = self._idle_rows + (self.max_depth if self._variant == _LILICORR else length)
        step = self._rows // size
        parts = (anchors[at : at + step] for at in range(0, len(anchors), step))
        return [block[:length] for part in parts for block in self._blocks(part, size)]

    def _blocks(self, anchors: list[Anchor], size: int) -> list[list[Place]]:
        mask, has_rows = self.weights.vocabulary.mask, not self._has_lattice
        rows = self._context.decode(
            [
                Input(slot, first + at, mask if at else token, None, self._latest[slot], has_rows)
                for slot, first, token in anchors
                for at in range(size)
            ]
        )
        places = list(map(_place, rows))
        if self._has_lattice or self._has_confidence:
            states = self._context.states(size * len(anchors))
            if self._has_lattice:
                places = [self._in_lattice(states, at, at % size == 1) for at in range(len(states))]
            else:
                places = [e._replace(confidence=states.item(at, 0)) for at, e in enumerate(places)]
        for slot, first, _ in anchors:
            self.cut(slot, first)
        return [places[at + self._idle_rows : at + size] for at in range(0, len(places), size)]

    def _in_lattice(self, lattice: NDArray[np.float32], at: int, is_first: bool) -> Place:
        """A row holds its candidates, then their scores after each candidate of the row before."""
        count = self._choices

        def row_after(token: int) -> Row | None:
            before = [token] if is_first else lattice[at - 1, :count].tolist()
            if token not in before:
                return None
            scores = lattice[at, count * (1 + before.index(token)) :][:count]
            return TopRow(lattice[at, :count].astype(np.int32), scores)

        return Place(row_after)


def _place(row: Row) -> Place:
    tokens, shares = zip(*row.likeliest(CONFIDENCE_TOKENS), strict=True)
    logits = np.log(np.array(shares, np.float32) + 1e-30)
    lasting = TopRow(np.array(tokens, np.int32), logits)
    return Place(lambda _: lasting)
