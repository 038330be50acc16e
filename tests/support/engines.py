"""Driving an engine by hand, and a target whose logits are a fixed function of its text."""

import itertools
import random
import zlib
from dataclasses import replace

import numpy as np

from spectune.runtime.backends.recorded import ListContext, VirtualClock
from spectune.runtime.draft import Draft
from spectune.runtime.drafters.grammar import GrammarDrafter
from spectune.runtime.drafters.model import ModelDrafter
from spectune.runtime.drafters.recycled import RecycledDrafter
from spectune.runtime.drafters.suffix import SuffixDrafter
from spectune.runtime.engine.engine import Engine
from spectune.runtime.engine.pipeline import Pipeline
from spectune.runtime.model import path_to
from spectune.runtime.plan import Decision, Plan
from spectune.runtime.sampling.logits import LogitRow, TopRow
from spectune.runtime.sampling_params import GREEDY
from spectune.tuner.policy.drafting.rules import FixedRule
from spectune.tuner.policy.scoring.shadow import Setting

PIECES = [b"", *(bytes([letter]) for letter in b"abcdefgh "), b"\xe6\x97", b"\xa5"]
END = 0
UNENDING = replace(GREEDY, logit_bias={END: -100})
_NOISE = np.random.default_rng(0).normal(size=(2**16 + 1, len(PIECES)))


def fixed(n_max=0, p_min=0.0, drafter="model"):
    setting = Setting(n_max, p_min)
    return Plan(setting.name, FixedRule(drafter, n_max, p_min))


def one_step(engine, plan):
    """Runs a step as the daemon does, and reports it at once."""
    steps = []
    pipeline = Pipeline(engine, lambda _: plan, steps.append)
    while not steps:  # The cache may have to move first.
        pipeline.step()
        pipeline.flush()
    steps[0].raise_failure()
    return steps[0]


def run(engine, request, *plans):
    """The request's rounds, with the plans taking turns."""
    engine.add(request)
    rounds, turns = [], itertools.cycle(plans)
    while engine.sequences:
        rounds += one_step(engine, next(turns)).rounds
    return rounds


def run_tuned(engine, request, tuner):
    engine.add(request)
    rounds = []
    while engine.sequences:
        step = one_step(engine, tuner.choose(engine.tuned_requests()))
        tuner.observe(step)
        rounds += step.rounds
    return rounds


def run_together(engine, requests, choose, update=lambda step: None, every=1):
    """Each request's rounds. A new one arrives every few steps, as slots come free."""
    waiting, rounds = list(requests), {each: [] for each in requests}
    numbers = itertools.count()
    while waiting or engine.sequences:
        if next(numbers) % every == 0 and waiting and engine.has_free_slot:
            engine.add(waiting.pop(0))
        if engine.sequences:
            step = one_step(engine, choose(engine.tuned_requests()))
            update(step)
            for each in step.rounds:
                rounds[each.request].append(each)
    return rounds


def run_pipelined(engine, requests, choose, observe=lambda step: None, cancels=None):
    """As the daemon's loop runs them. `cancels` says in which turn's pass each is cancelled."""
    waiting, rounds = list(requests), {each: [] for each in requests}

    def note(step):
        observe(step)
        for each in step.rounds:
            rounds[each.request].append(each)

    def choose_and_cancel(load):
        for request, when in (cancels or {}).items():
            if when == turn:
                request.cancelled.set()
        return choose(load)

    pipeline = Pipeline(engine, choose_and_cancel, note)
    turn = 0
    while True:
        for request in [each for each in engine.sequences if each.cancelled.is_set()]:
            pipeline.flush()
            engine.remove(request)
        if waiting and engine.has_free_slot:
            pipeline.flush()
            engine.add(waiting.pop(0))
        if not engine.sequences:
            return rounds
        pipeline.step()
        turn += 1


class Bushy:
    """Drafts every drafter's every choice, breadth first, as far as there is room."""

    def decide(self, views, drafters, width):
        branches = views[0].branches // len(views)
        return Decision([self._tree(view, drafters, branches) for view in views])

    def _tree(self, view, drafters, branches):
        proposals, parents, forks, paths = [], [], 0, {-1: []}
        for parent in itertools.takewhile(paths.__contains__, itertools.count(-1)):
            names = ["grammar", "suffix", "datastore", "recycled", *["model"] * (parent < 1)]
            offers = [drafters.propose(name, {view: paths[parent]}).get(view) for name in names]
            choices = {g.token: g for each in offers if each for g in (each, *each.alternatives)}
            # Unlikeliest first, so that the path that is accepted is seldom the first one.
            for number, proposal in enumerate(list(choices.values())[:3][::-1]):
                if len(proposals) < min(view.room, 12) and (not number or forks < branches):
                    forks += bool(number)
                    paths[len(proposals)] = [*paths[parent], proposal]
                    proposals.append(proposal)
                    parents.append(parent)
        return Draft(tuple(proposals), tuple(parents))


BUSHY = Plan("bushy", Bushy())


def depth_of(draft):
    return max((len(path_to(node, draft.parents)) for node in range(len(draft.parents))), default=0)


def tokens_of(rounds):
    return [token for each in rounds for token in each.tokens]


def prefill_of(rounds):
    return sum(round_.prefill_tokens for round_ in rounds)


def letters(seed, count):
    return tuple(random.Random(seed).choices(range(1, 10), k=count))


def text_of(rounds):
    return "".join(each.text for each in rounds)


class Letters:
    def piece(self, token):
        return PIECES[token]

    def is_end(self, token):
        return token == END


class FixedLogits(ListContext):
    """Its logits depend on the text and not on the batch. A little of them depends on all of it."""

    def __init__(self, clock, pass_seconds, *, blur=0.0, size=4096, slots=1, branches=0):
        super().__init__(slots)
        self.size, self.batch_size, self.branches = size, 64, branches
        self._clock, self._pass_seconds, self._blur = clock, pass_seconds, blur
        self.change_seconds, self.picks_on_device = 0.0, False
        self._whole, self._is_running = set(), False

    def want_whole_rows(self, slot, is_whole):
        self._whole = self._whole | {slot} if is_whole else self._whole - {slot}

    def keep(self, slot, count):
        assert not self._is_running
        super().keep(slot, count)

    def collect(self):
        self._is_running = False
        return super().collect()

    def run(self, feeds):
        assert sum(len(feed.tokens) for feed in feeds) <= self.batch_size
        forks = sum(len(feed.parents) - len(set(feed.parents)) for feed in feeds)
        assert forks <= self.branches
        assert not self._is_running
        self._is_running = True
        self._clock.spend(self._pass_seconds + self.change_seconds * (not self.repeats))
        is_whole = not self.picks_on_device or any(
            e.parents or e.slot in self._whole for e in feeds
        )
        rows = []
        for feed in feeds:
            count, known = len(feed.tokens), list(self.cached[feed.slot])
            parents = feed.parents or tuple(range(-1, count - 1))
            paths = [path_to(node, parents) for node in range(count - feed.rows, count)]
            texts = [known + [feed.tokens[node] for node in path] for path in paths]
            rows.append(
                [(LogitRow if is_whole else _top_row)(self._logits(text)) for text in texts]
            )
            self.append(feed)
        assert self.cells.held() <= self.size
        return rows

    def _logits(self, text):
        logits = 2 * _noise(text[-2:]) + 0.4 * _noise(text) + self._blur * _noise([*text, 255])
        logits[END] -= 2
        return logits.astype(np.float32)


def _top_row(logits):
    """In no order that would help."""
    tokens = np.roll(np.arange(len(logits), dtype=np.int32)[::-1], 5)
    return TopRow(tokens, logits[tokens])


def _noise(text):
    return _NOISE[zlib.crc32(bytes(text)) % len(_NOISE)]


def letter_engine(
    *,
    blur=0.7,
    size=4096,
    draft_size=4096,
    slots=1,
    branches=8,
    ram_bytes=0,
    disk=None,
    spare_slots=0,
):
    clock = VirtualClock()
    draft = FixedLogits(clock, 0.001, blur=blur, size=draft_size, slots=slots)
    target = FixedLogits(clock, 0.02, size=size, slots=slots, branches=branches)
    drafters = [
        ModelDrafter(draft, clock, 32),
        SuffixDrafter(1000),
        RecycledDrafter(),
        GrammarDrafter(),
    ]
    return Engine(target, Letters(), drafters, clock, ram_bytes, disk, spare_slots)


def on_a_device(engine):
    """Passes then run by themselves, pick their rows' tokens, and pay for a change of shape."""
    for context in engine.target, engine.drafters["model"]._context:
        context.is_async = context.picks_on_device = True
        context.change_seconds = context._pass_seconds
    return engine
