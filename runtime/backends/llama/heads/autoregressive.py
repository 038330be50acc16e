"""Heads that yield a token a pass: MTP in its three forms, and EAGLE-3."""

from itertools import islice
from typing import Literal

import llama_cpp

from spectune.runtime.backends.llama.context import LlamaContext
from spectune.runtime.backends.llama.heads.context import HeadContext, Input
from spectune.runtime.backends.llama.heads.kinds import ASSISTANT, Kind, taps_of
from spectune.runtime.backends.llama.model.weights import Weights
from spectune.runtime.draft import MAX_DRAFT_TOKENS
from spectune.runtime.model import HeadFeed, HeadOutput, State
from spectune.runtime.shape import ShapeHistory


class AutoregressiveHead:
    """One MTP layer. It reads each token beside the hidden state of the position before."""

    kind: Literal["mtp", "eagle3"] = "mtp"
    first_position = 0
    shares_cache = False
    max_depth = MAX_DRAFT_TOKENS

    def __init__(self, target: LlamaContext, weights: Weights, threads: int | None) -> None:
        self.target = target
        self.weights = weights
        self._threads = threads
        self.shapes = ShapeHistory()
        self.contexts = [self._open()]
        self.hidden = target.tap(taps_of(self.kind, weights, target.weights))

    def cut(self, slot: int, position: int) -> None:
        for context in self.contexts:
            context.cut(slot, max(0, position - self.first_position))

    def decode(self, feeds: list[HeadFeed]) -> list[HeadOutput]:
        """Every token has a row, or none has. Otherwise architectures differ in what they give."""
        shape = tuple([(feed.slot, len(feed.tokens), feed.rows) for feed in feeds])
        self.shapes.note(shape)
        return self._decode(feeds)

    def close(self) -> None:
        for context in self.contexts:
            context.close()

    def _open(self) -> HeadContext:
        is_mtp = self.kind == "mtp"
        context = HeadContext(self.target, self.weights, threads=self._threads, is_mtp=is_mtp)
        llama_cpp.llama_set_embeddings_nextn(context.handle, True, True)
        return context

    def _decode(self, feeds: list[HeadFeed], stage: int = 0) -> list[HeadOutput]:
        context = self.contexts[stage]
        inputs = [item for feed in feeds for item in self._inputs(feed)]
        rows = iter(context.decode(inputs))
        if not feeds[0].rows:
            return [HeadOutput([], []) for _ in feeds]
        states = iter(context.states(len(inputs)))
        outputs = []
        for feed in feeds:
            feed_rows = list(islice(rows, feed.rows))
            feed_states = list(islice(states, feed.rows))
            outputs.append(HeadOutput(feed_rows, feed_states[-1:]))
        return outputs

    def _inputs(self, feed: HeadFeed) -> list[Input]:
        pairs = enumerate(zip(feed.tokens, feed.states, strict=True), start=feed.position)
        return [
            Input(feed.slot, position, token, None, state, bool(feed.rows))
            for position, (token, state) in pairs
        ]


class Assistant(AutoregressiveHead):
    """Gemma 4's head writes no cache, and reads the target's from the last true position."""

    shares_cache = True

    def _inputs(self, feed: HeadFeed) -> list[Input]:
        return super()._inputs(feed._replace(position=feed.position - feed.depth))


class StagedHead(AutoregressiveHead):
    """An MTP layer for each position of a draft. Each has a cache, and reads the draft so far."""

    def __init__(self, target: LlamaContext, weights: Weights, threads: int | None) -> None:
        super().__init__(target, weights, threads)
        self.max_depth = llama_cpp.llama_model_n_layer_nextn(weights.handle)
        self._drafts: list[list[tuple[int, State]]] = [[] for _ in target.cached]
        for stage in range(1, self.max_depth):
            self.contexts.append(self._open())
            llama_cpp.llama_set_nextn_layer_offset(self.contexts[-1].handle, stage)

    def _decode(self, feeds: list[HeadFeed], stage: int = 0) -> list[HeadOutput]:
        outputs: dict[int, HeadOutput] = {}
        for depth in {feed.depth for feed in feeds}:
            group = [feed for feed in feeds if feed.depth == depth]
            if depth:
                group = [self._whole_draft(feed) for feed in group]
            group_outputs = super()._decode(group, depth)
            for feed, (rows, state) in zip(group, group_outputs, strict=True):
                outputs[feed.slot] = HeadOutput(rows[-1:] if depth else rows, state)
        true_feeds = [feed._replace(rows=0) for feed in feeds if not feed.depth]
        if true_feeds:
            for context in self.contexts[1:]:
                context.decode([item for feed in true_feeds for item in self._inputs(feed)])
        return [outputs[feed.slot] for feed in feeds]

    def _whole_draft(self, feed: HeadFeed) -> HeadFeed:
        """Adds the feed's token to the slot's draft, and returns a feed of all of that draft."""
        draft = self._drafts[feed.slot]
        first_position = feed.position + 1 - feed.depth
        draft[feed.depth - 1 :] = zip(feed.tokens, feed.states, strict=True)
        self.contexts[feed.depth].cut(feed.slot, first_position)
        tokens, states = zip(*draft, strict=True)
        rows = feed.depth
        return HeadFeed(feed.slot, first_position, list(tokens), list(states), rows, feed.depth)


class Eagle(AutoregressiveHead):
    """An encoder fuses three of the target's layers. A pair takes its state's position."""

    kind = "eagle3"
    first_position = 1

    def _inputs(self, feed: HeadFeed) -> list[Input]:
        states = feed.states if feed.depth else self.contexts[0].encode(feed.states)
        pairs = enumerate(zip(feed.tokens, states, strict=True), start=feed.position - 1)
        return [
            Input(feed.slot, position, token, state, None, bool(feed.rows))
            for position, (token, state) in pairs
        ]


def open_chain(
    kind: Kind, target: LlamaContext, weights: Weights, threads: int | None
) -> AutoregressiveHead:
    if kind == "eagle3":
        return Eagle(target, weights, threads)
    if weights.architecture == ASSISTANT:
        return Assistant(target, weights, threads)
    if llama_cpp.llama_model_n_layer_nextn(weights.handle) > 1:
        return StagedHead(target, weights, threads)
    return AutoregressiveHead(target, weights, threads)
