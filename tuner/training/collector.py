"""Has the target write and read texts, many at a time, and keeps what it made of each token."""

from collections.abc import Callable, Generator, Iterator

import numpy as np

from spectune.runtime.backends.llama.context import LlamaContext
from spectune.runtime.drafters.learned.network import unit_taps
from spectune.runtime.model import Feed, Row, State, shared_prefix
from spectune.tuner.training.examples import CHOICES, Example, TargetOutput

SLOTS = 32
"""Passes this wide cost as little a token as a prefill."""
SLOT_TOKENS = 256

Script = Generator[list[int], TargetOutput, None]
"""Yields a text and is sent the output of its last token. The last text makes the example."""


class _Slot:
    def __init__(self, script: Script) -> None:
        self.script = script
        self.text = next(script)
        self.outputs: list[TargetOutput] = []
        """These belong to the last tokens in the cache."""


def collect(
    target: LlamaContext,
    taps: tuple[int, ...],
    scripts: Iterator[Script],
    should_continue: Callable[[], bool],
) -> Iterator[Example]:
    """Yields examples until no script is left, or until `should_continue` says no.

    That is asked before each pass. The texts that are then unfinished become examples too.
    """
    hidden = target.tap(taps, kept_tokens=1)
    slots: dict[int, _Slot] = {}
    while should_continue():
        _fill_free_slots(slots, len(target.cached), scripts)
        if not slots:
            return
        feeds = [_next_token(target, number, slot) for number, slot in slots.items()]
        for feed, (row,) in zip(feeds, target.decode(feeds), strict=True):
            slot = slots[feed.slot]
            output = _target_output(row, hidden.slots[feed.slot][-1], len(taps))
            slot.outputs.append(output)
            cached = target.cached[feed.slot]
            if len(cached) != len(slot.text):
                continue
            try:
                slot.text = slot.script.send(output)
            except StopIteration:
                del slots[feed.slot]
                yield Example.of(cached, slot.outputs)
    for number, slot in slots.items():
        yield Example.of(target.cached[number], slot.outputs)


def _fill_free_slots(slots: dict[int, _Slot], slot_count: int, scripts: Iterator[Script]) -> None:
    for number in range(slot_count):
        if number in slots:
            continue
        if script := next(scripts, None):
            slots[number] = _Slot(script)


def _target_output(row: Row, state: State, taps: int) -> TargetOutput:
    scaled_state = unit_taps(state, taps)
    choices, shares = zip(*row.likeliest(CHOICES), strict=True)
    return TargetOutput(
        state=scaled_state.astype(np.float16),
        choices=np.array(choices, np.int32),
        shares=np.array(shares, np.float16),
    )


def _next_token(target: LlamaContext, number: int, slot: _Slot) -> Feed:
    """Rolls the cache and the outputs back to where they agree with the text, and feeds a token."""
    cached = target.cached[number]
    tokens_before = len(cached)
    reusable_tokens = min(shared_prefix(cached, slot.text), len(slot.text) - 1)
    target.keep(number, reusable_tokens)
    dropped_tokens = tokens_before - len(cached)
    kept_outputs = max(0, len(slot.outputs) - dropped_tokens)
    del slot.outputs[kept_outputs:]
    return Feed(number, [slot.text[len(cached)]], rows=1)
