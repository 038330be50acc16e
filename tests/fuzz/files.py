"""Stored files that are nearly right. Each is refused with a `SpectuneError`, or works."""

import hashlib
import io
import itertools
import json
from contextlib import suppress
from functools import partial

import numpy as np

from fuzz.mutations import NUMBERS, mutated, mutated_bytes
from spectune.runtime.backends.llama.context import LlamaContext
from spectune.runtime.drafters.datastore import Datastore, layout
from spectune.runtime.drafters.learned.drafter import KEPT_STATES
from spectune.runtime.drafters.learned.head import LearnedHead
from spectune.runtime.drafters.learned.network import Question
from spectune.runtime.errors import SpectuneError
from spectune.runtime.request import Request
from spectune.runtime.sampling_params import Sampling
from spectune.tuner.config import Config
from spectune.tuner.loading.learned import read_for
from spectune.tuner.loading.models import settle
from spectune.tuner.policy.export.report import make_report
from spectune.tuner.policy.tuner import Tuner
from spectune.tuner.state.file import read_state
from spectune.tuner.state.snapshot import restore, snapshot
from spectune.tuner.tools import export
from spectune.tuner.training.run import train
from support.daemon import ROOT
from support.engines import letter_engine, run_tuned
from support.stores import write_store


class Files:
    def __init__(self, folder, model):
        self.path = folder / "fuzzed"
        config = Config(model=model, state_dir=folder, cache_dir=folder, threads=1, tuner_seed=0)
        setup, clock = settle(config).target, partial(next, itertools.count())
        train(config, setup, folder / "head.npz", 60, None, clock=clock)
        self._weights, self._head = setup.load(), (folder / "head.npz").read_bytes()
        self._store = write_store(folder / "store", [[1, 2, 3, 1, 2, 4]] * 5, None, 8).read_bytes()
        released = (ROOT / "tests/released/6584c26/state.json").read_text()
        self._states = [json.loads(each) for each in (self._serve(None, 200), released)]

    def try_one(self, random):
        """Returns the kind of file, and whether it was taken."""
        make, use = random.choice(
            [
                (self._state, self._use_state),
                (self._datastore, self._use_datastore),
                (self._learned_head, self._use_head),
            ]
        )
        self.path.write_bytes(make(random))
        return make.__name__[1:], use()

    def _state(self, random):
        state = random.choice(self._states)
        if random.random() < 0.2:
            return mutated_bytes(random, json.dumps(state).encode())
        return json.dumps(mutated(random, state)).encode()

    def _use_state(self):
        with suppress(SpectuneError):
            state = read_state(self.path)
            if winner := state.report.winner:
                assert all(form(state.report, winner) for form in export.TEXT_FORMS.values())
            return bool(self._serve(state, 6))
        return False

    def _serve(self, state, tokens):
        engine = letter_engine()
        tuner = Tuner(
            Config(tuner_seed=0, draft_lengths=(2, 4), draft_thresholds=(0,)), engine.traits
        )
        if state:
            restore(tuner, state)
        run_tuned(engine, Request((1, 2), tokens, Sampling(0, logit_bias={0: -99})), tuner)
        return snapshot(tuner, make_report(tuner, self.path, None)).model_dump_json()

    def _datastore(self, random):
        """A changed summary gets a new checksum, or it would never be read."""
        if random.random() < 0.4:
            return mutated_bytes(random, self._store)
        end = len(self._store) - layout.TRAILER.size
        start = end - layout.TRAILER.unpack_from(self._store, end)[0]
        summary = json.dumps(mutated(random, json.loads(self._store[start:end]))).encode()
        data = self._store[:start] + summary + len(summary).to_bytes(4, "little")
        return data + hashlib.sha256(data).digest()

    def _use_datastore(self):
        with suppress(SpectuneError):
            store = Datastore.open(self.path)
            for suffix in [1, 2], [3, 1, 2], [2**17, 4]:
                if node := store.lookup(suffix):
                    node.likeliest(2)
            return True
        return False

    def _learned_head(self, random):
        if (kind := random.random()) < 0.3:
            return mutated_bytes(random, self._head)
        arrays, file = dict(np.load(io.BytesIO(self._head))), io.BytesIO()
        name = random.choice(list(arrays))
        if kind < 0.6:
            header = mutated(random, json.loads(arrays["header"].tobytes()))
            arrays["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
        else:
            values = arrays.pop(name)
            changes = [
                values.ravel()[1:],
                values[None],
                values.ravel()[:0],
                values.astype(random.choice(["i1", "f8", "c8", "U3", "?"])),
                np.full(values.shape, float(random.choice(NUMBERS))),
            ]
            arrays[random.choice([name] * 5 + ["other"])] = random.choice(changes)
        np.savez(file, **arrays)
        return file.getvalue()

    def _use_head(self):
        with suppress(SpectuneError):
            file = read_for(self.path, self._weights)
            target = LlamaContext(self._weights, size=64, threads=1)
            head = LearnedHead(target, file, KEPT_STATES)
            state = np.ones(len(file.header.taps) * self._weights.width, np.float32)
            (answer,) = head.answer([Question(np.array([1, 5, 6], np.int32), state, None)])
            head.close()
            target.close()
            return bool(answer.row.likeliest(3))
        return False
