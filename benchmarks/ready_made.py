"""A device that answers with ready-made logits, and notes how long it is kept waiting."""

import math
import time
from typing import Any

import numpy as np

from spectune.runtime.backends.recorded import ListContext
from spectune.runtime.model import Feed, Row, path_to
from spectune.runtime.sampling import logits

VOCABULARY = 150_000
_ROWS = 64
_PEAK = 25.0

Choices = list[tuple[int, float]]


class Clock:
    """Real time, less what goes to making logits, plus modelled passes."""

    def __init__(self) -> None:
        self.offset = self.busy_until = self.idle_seconds = 0.0

    def __call__(self) -> float:
        return time.perf_counter() + self.offset


class ReadyMade(ListContext):
    """Plays one trace at a time. Off the recorded text, a row is another position's."""

    size = 2**20
    batch_size = 512

    def __init__(
        self, clock: Clock, table: dict[str, Any], role: str, branches: int, top_k: int
    ) -> None:
        """With a `top_k`, that many logits of a chain's rows reach the host, and not all."""
        super().__init__(slots=1)
        self.branches, self.is_async, self.repeats = branches, table.get("is_async", False), 0
        self.max_rows = 32 if top_k else _ROWS
        self.trace: dict[str, Any] = {}
        self._clock, self._role, self._top_k = clock, role, top_k
        self._curve = sorted((int(width), ms) for width, ms in table[f"{role}_ms"].items())
        self._change_ms = [*table.get(f"{role}_change_ms", (0, 0)), 0]
        self._noise = np.random.default_rng(0).normal(size=VOCABULARY).astype(np.float32)
        self._logits = np.tile(self._noise, (_ROWS, 1))
        self._touched: list[list[int]] = [[] for _ in range(_ROWS)]
        self._shape: object = None
        self._ready: list[Any] = []

    def launch(self, feeds: list[Feed]) -> None:
        clock, launched = self._clock, self._clock()
        clock.idle_seconds += launched - clock.busy_until
        (feed,) = feeds
        shape = len(feed.tokens), feed.rows, feed.parents
        self.repeats, self._shape = min(self.repeats + 1, 2) if shape == self._shape else 0, shape
        self.run(feeds)
        ms = np.interp(len(feed.tokens), *zip(*self._curve, strict=True))
        clock.busy_until = launched + (float(ms) + self._change_ms[self.repeats]) / 1000
        clock.offset += (launched if self.is_async else clock.busy_until) - clock()

    def collect(self) -> list[list[Row]]:
        self._clock.offset += max(0.0, self._clock.busy_until - self._clock())
        if len(self._ready) == 1:
            return [list(map(logits.LogitRow, self._ready[0]))]
        return [list(map(logits.TopRow, *(each.copy() for each in self._ready)))]

    def run(self, feeds: list[Feed]) -> list[list[Row]]:
        (feed,) = feeds
        all_choices = [self._choices(feed, each) for each in range(-feed.rows, 0)]
        self.append(feed)
        if self._top_k and not feed.parents:
            tokens = np.tile(VOCABULARY - 1 - np.arange(self._top_k, dtype=np.int32), (_ROWS, 1))
            values = np.tile(self._noise[: self._top_k], (_ROWS, 1))
            for row, choices in enumerate(all_choices):
                tokens[row, : len(choices)], values[row, : len(choices)] = zip(
                    *choices, strict=True
                )
            self._ready = [tokens[: feed.rows], values[: feed.rows]]
            return []
        for row, choices in enumerate(all_choices):
            self._logits[row, self._touched[row]] = self._noise[self._touched[row]]
            self._touched[row] = [token for token, _ in choices]
            self._logits[row, self._touched[row]] = [logit for _, logit in choices]
        self._ready = [self._logits[: feed.rows]]
        return []

    def _choices(self, feed: Feed, from_end: int) -> Choices:
        """Tokens and their logits, for the row that far from the feed's end."""
        output, node = self.trace["output_tokens"], len(feed.tokens) + from_end
        nodes = path_to(node, feed.parents) if feed.parents else range(node + 1)
        text = self.cached[0] + [feed.tokens[each] for each in nodes]
        answer = text[len(self.trace["prompt_tokens"]) :]
        at = len(answer) % len(output)
        if self._role == "draft":
            shares = self.trace["draft_choices"][at]
        else:
            at = at if answer == output[: len(answer)] else (at * 31 + text[-1]) % len(output)
            # A sampled answer is played as a greedy one, so its token is put first.
            others = [each for each in self.trace["target_choices"][at] if each[0] != output[at]]
            shares = [(output[at], 1.01 - sum(share for _, share in others)), *others]
            shares[0] = (output[at], max(share for _, share in shares) + 0.01)
        return [(token, _PEAK + math.log(share)) for token, share in shares]
