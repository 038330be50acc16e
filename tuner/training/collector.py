"""Has the target write and read texts, many at a time, and keeps what it made of each token."""

from collections.abc import Callable, Generator, Iterator

import numpy as np

from spectune.runtime.backends.llama.context import LlamaContext
from spectune.runtime.drafters.learned.network import unit_taps
from spectune.runtime.model import Feed, shared_prefix
from spectune.tuner.training.examples import CHOICES, Example, TargetOutput

SLOTS = 32
"""Passes this wide cost as little a token as a prefill."""
SLOT_TOKENS = 256

Script = Generator[list[int], TargetOutput, None]
"""Yields a text and is sent the output of its last token. The last text makes the example."""


class _Slot:
    def __init__(self, script: Script) -> None:
        self.script, self.text = script, next(script)
        self.outputs: list[TargetOutput] = []
        """Of the last tokens in the cache."""


def collect(
    target: LlamaContext,
    taps: tuple[int, ...],
    scripts: Iterator[Script],
    goes_on: Callable[[], bool],
) -> Iterator[Example]:
    """Until no script is left, or `goes_on` says no. It is asked before each pass."""
    hidden, slots = target.tap(taps, 1), dict[int, _Slot]()
    while goes_on():
        for number in range(len(target.cached)):
            if number not in slots and (script := next(scripts, None)):
                slots[number] = _Slot(script)
        if not slots:
            return
        feeds = [_next_token(target, *each) for each in slots.items()]
        for feed, (row,) in zip(feeds, target.decode(feeds), strict=True):
            slot, state = slots[feed.slot], unit_taps(hidden.slots[feed.slot][-1], len(taps))
            choices, shares = zip(*row.likeliest(CHOICES), strict=True)
            slot.outputs.append(
                TargetOutput(
                    state.astype(np.float16),
                    np.array(choices, np.int32),
                    np.array(shares, np.float16),
                )
            )
            if len(cached := target.cached[feed.slot]) == len(slot.text):
                try:
                    slot.text = slot.script.send(slot.outputs[-1])
                except StopIteration:
                    yield Example.of(cached, slots.pop(feed.slot).outputs)
    yield from (Example.of(target.cached[number], e.outputs) for number, e in slots.items())


def _next_token(target: LlamaContext, number: int, slot: _Slot) -> Feed:
    cached = target.cached[number]
    before = len(cached)
    target.keep(number, min(shared_prefix(cached, slot.text), len(slot.text) - 1))
    del slot.outputs[max(0, len(slot.outputs) - before + len(cached)) :]
    return Feed(number, [slot.text[len(cached)]], 1)
