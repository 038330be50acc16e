"""Driving an engine by hand, and a target whose logits are a fixed function of its text."""

import itertools
import zlib

import numpy as np

from spectune.bandit.shadow import Setting
from spectune.runtime.drafters.model import ModelDrafter
from spectune.runtime.drafters.suffix import SuffixDrafter
from spectune.runtime.engine import Engine
from spectune.runtime.logits import LogitRow
from spectune.runtime.recorded import VirtualClock
from spectune.runtime.step import Plan
from spectune.tuner.arms import FixedRule

PIECES = [b"", *(bytes([letter]) for letter in b"abcdefgh "), b"\xe6\x97", b"\xa5"]
END = 0


def fixed(n_max=0, p_min=0.0):
    setting = Setting(n_max, p_min)
    return Plan(setting.name, FixedRule(setting))


def run(engine, request, *plans):
    """The request's rounds, with the plans taking turns."""
    engine.add(request)
    rounds, turns = [], itertools.cycle(plans)
    while engine.sequences:
        rounds += engine.step(next(turns)).rounds
    return rounds


def run_tuned(engine, request, tuner):
    engine.add(request)
    rounds = []
    while engine.sequences:
        step = engine.step(tuner.choose(engine.load))
        tuner.update(step)
        rounds += step.rounds
    return rounds


def tokens_of(rounds):
    return [token for each in rounds for token in each.tokens]


def text_of(rounds):
    return "".join(each.text for each in rounds)


class Letters:
    def piece(self, token):
        return PIECES[token]

    def is_end(self, token):
        return token == END


class FixedLogits:
    """Its logits depend on the text and not on the batch. A little of them depends on all of it."""

    def __init__(self, clock, pass_seconds, *, blur=0.0, size=4096, batch_size=64, slots=1):
        self.size, self.batch_size = size, batch_size
        self.cached = [[] for _ in range(slots)]
        self._clock, self._pass_seconds, self._blur = clock, pass_seconds, blur

    def keep(self, slot, count):
        del self.cached[slot][count:]

    def decode(self, feeds):
        assert sum(len(feed.tokens) for feed in feeds) <= self.batch_size
        self._clock.spend(self._pass_seconds)
        rows = []
        for feed in feeds:
            text = self.cached[feed.slot]
            text += feed.tokens
            ends = range(len(text) - feed.rows + 1, len(text) + 1)
            rows.append([LogitRow(self._logits(text[:end])) for end in ends])
        assert sum(map(len, self.cached)) <= self.size
        return rows

    def _logits(self, text):
        logits = 2 * _noise(text[-2:]) + 0.4 * _noise(text) + self._blur * _noise([*text, 255])
        logits[END] -= 2
        return logits.astype(np.float32)


def _noise(text):
    return np.random.default_rng(zlib.crc32(bytes(text))).normal(size=len(PIECES))


def letter_engine(*, blur=0.7, size=4096, draft_size=4096, slots=1):
    clock = VirtualClock()
    draft = FixedLogits(clock, 0.001, blur=blur, size=draft_size, slots=slots)
    drafters = {"model": ModelDrafter(draft, clock, 32), "suffix": SuffixDrafter(1000)}
    return Engine(FixedLogits(clock, 0.02, size=size, slots=slots), Letters(), drafters, clock)
