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

# llama_dflash_variant
_DFLASH2 = 1
_DSPARK = 2
_LILICORR = 3


class BlockHead:
    """The target's states go straight into its cache, so catching up needs no attention."""

    kind: Literal["dflash"] = "dflash"

    def __init__(self, target: LlamaContext, weights: Weights, threads: int | None) -> None:
        self.target = target
        self.weights = weights
        self._variant: int = llama_cpp.llama_model_dflash_variant(weights.handle)
        self._choices: int = llama_cpp.llama_model_dflash_selector_top_k(weights.handle)
        if self._variant == _LILICORR:
            self._choices = int(weights.metadata("lilicorr.candidate_topk") or 0)
        self._has_lattice = self._variant in (_DFLASH2, _LILICORR)
        self._has_confidence = "conf_proj.weight" in tensor_bytes(weights.path)
        from_anchor = weights.metadata("dflash.sample_from_anchor") != "false"
        anchor_row_drafts = self._variant == _DSPARK and from_anchor
        self._idle_rows = 0 if anchor_row_drafts else 1
        """The rows at the start of a block that yield no draft token."""
        self._rows = min(MAX_DRAFT_TOKENS + 1, target.batch_size)
        self.max_depth = min(block_size(weights), self._rows) - self._idle_rows
        picks = not self._has_lattice and block_size(weights) <= target.max_rows
        self._context = HeadContext(target, weights, threads=threads, picks_on_device=picks)
        self.contexts = [self._context]
        self.cut = self._context.cut
        self.close = self._context.close
        handle = self._context.handle
        llama_cpp.llama_set_embeddings_nextn(handle, True, not self._has_lattice)
        is_causal = weights.metadata("dflash.attention.causal") == "true"
        llama_cpp.llama_set_causal_attn(handle, is_causal)
        self.hidden = target.tap(taps_of(self.kind, weights, target.weights))
        self._latest: list[State | None] = [None] * len(target.cached)
        """LiliCorr's scorer also reads what the last injected state became."""

    def inject(self, runs: list[tuple[int, int, list[State]]]) -> None:
        """Writes runs into the cache. A run is a slot, a first position and the target's states."""
        inputs = [
            Input(slot, position, None, state)
            for slot, first_position, states in runs
            for position, state in enumerate(states, start=first_position)
        ]
        for start in range(0, len(inputs), self.target.batch_size):
            chunk = inputs[start : start + self.target.batch_size]
            self._context.decode(chunk)
            if self._variant == _LILICORR:
                for item, state in zip(chunk, self._context.states(len(chunk)), strict=True):
                    self._latest[item.slot] = state

    def blocks(self, anchors: list[Anchor], length: int) -> list[list[Place]]:
        """Returns `length` places after each anchor.

        The places attend to each other, so the length changes them.
        """
        draft_rows = self.max_depth if self._variant == _LILICORR else length
        size = self._idle_rows + draft_rows
        anchors_per_pass = self._rows // size
        blocks = []
        for start in range(0, len(anchors), anchors_per_pass):
            for block in self._blocks(anchors[start : start + anchors_per_pass], size):
                blocks.append(block[:length])
        return blocks

    def _blocks(self, anchors: list[Anchor], size: int) -> list[list[Place]]:
        rows = self._context.decode(self._masked_inputs(anchors, size))
        places = list(map(_place, rows))
        if self._has_lattice:
            lattice = self._context.states(size * len(anchors))
            places = [
                self._in_lattice(lattice, index, is_first=index % size == 1)
                for index in range(len(lattice))
            ]
        elif self._has_confidence:
            states = self._context.states(size * len(anchors))
            places = [
                place._replace(confidence=states.item(index, 0))
                for index, place in enumerate(places)
            ]
        for anchor in anchors:
            self.cut(anchor.slot, anchor.position)
        starts = range(0, len(places), size)
        return [places[start + self._idle_rows : start + size] for start in starts]

    def _masked_inputs(self, anchors: list[Anchor], size: int) -> list[Input]:
        """Returns a block for each anchor: the anchor's token, and then mask tokens."""
        mask = self.weights.vocabulary.mask
        wants_row = not self._has_lattice
        inputs = []
        for slot, position, anchor_token in anchors:
            state = self._latest[slot]
            for offset in range(size):
                token = mask if offset else anchor_token
                inputs.append(Input(slot, position + offset, token, None, state, wants_row))
        return inputs

    def _in_lattice(self, lattice: NDArray[np.float32], index: int, is_first: bool) -> Place:
        """A row holds its candidates, then their scores after each candidate of the row before."""
        count = self._choices

        def row_after(token: int) -> Row | None:
            previous = [token] if is_first else lattice[index - 1, :count].tolist()
            if token not in previous:
                return None
            start = count * (1 + previous.index(token))
            scores = lattice[index, start : start + count]
            return TopRow(lattice[index, :count].astype(np.int32), scores)

        return Place(row_after)


def _place(row: Row) -> Place:
    tokens, shares = zip(*row.likeliest(CONFIDENCE_TOKENS), strict=True)
    logits = np.log(np.array(shares, np.float32) + 1e-30)
    lasting = TopRow(np.array(tokens, np.int32), logits)
    return Place(lambda _: lasting)
