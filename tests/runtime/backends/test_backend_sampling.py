"""llama.cpp's samplers on the backend, with launches that are collected late. On real models."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from spectune.runtime.model import Feed
from spectune.runtime.request import Request
from spectune.runtime.sampling.logits import LogitRow, TopRow
from spectune.runtime.sampling_params import GREEDY, Sampling
from spectune.runtime.structured.grammar.compiler import Compiler
from spectune.runtime.structured.grammar.source import Schema
from spectune.tuner.chat.composer import Composer
from spectune.tuner.config import Config
from spectune.tuner.loading import models
from spectune.tuner.policy.tuner import Tuner
from spectune.tuner.tools.recorder import measure_costs
from support import families, tiny
from support.engines import BUSHY, fixed, run, run_pipelined, tokens_of

pytestmark = pytest.mark.device


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    state_dir = tmp_path_factory.mktemp("state")

    def load(backend_sampling, **settings):
        config = Config(
            state_dir=state_dir, ctx_size=512, backend_sampling=backend_sampling, **settings
        )
        loaded = models.load(config)
        for context in loaded.by_role.values():
            context.is_async |= backend_sampling
        return loaded

    return load


def assert_alike(loaded, tokens, plain):
    """Only own kernels give the same logits at any width, so elsewhere a near-tie may part them."""
    count = len(plain) if loaded.target.weights.instructions else 3
    assert tokens[:count] == plain[:count]


def test_the_device_picks_the_likeliest_tokens_of_each_row(load, small_model):
    target = load(True, model=small_model).target
    feeds = [Feed(0, [1, 300, 400], 2), Feed(1, [1, 9], 0), Feed(2, [1, 500, 600, 700], 4)]
    picked = [row for rows in target.decode(feeds) for row in rows]
    for slot in range(3):
        target.keep(slot, 0)
        target.want_whole_rows(slot, True)
    whole = [row for rows in target.decode(feeds) for row in rows]
    assert [type(each) for each in picked + whole] == [TopRow] * 6 + [LogitRow] * 6
    for top, row in zip(picked, whole, strict=True):
        assert set(top.tokens) >= set(np.argsort(-row.logits)[:64])
        np.testing.assert_allclose(top.logits, row.logits[top.tokens], atol=1e-3)


@pytest.mark.parametrize("way", ["tuned", "fixed", "trees"])
def test_any_mixture_of_requests_gets_the_text_of_plain_decoding(load, small_model, way):
    loaded = load(True, model=small_model, model_draft=small_model, parallel=2)
    weights, schema = loaded.target.weights, Schema({"type": "array", "items": {"type": "integer"}})
    words = [{"role": "user", "content": "Count from one to ten, twice."}]
    base = Request(tuple(Composer(Config(), weights).prompt(words)), 16, GREEDY)

    def batch():
        samplings = Sampling(seed=1), Sampling(top_k=0, seed=2), replace(GREEDY, repeat_penalty=1.5)
        return [
            replace(base),
            *(replace(base, sampling=each) for each in samplings),
            replace(base, constraint=Compiler(weights).compile(schema)),
            replace(base, logprobs=2),
            replace(base, sampling=Sampling(top_k=64, seed=3)),
        ]

    engine = loaded.engine(Config())
    tuner = Tuner(Config(tuner_seed=0), engine.traits)
    choose = {"tuned": tuner.choose, "fixed": lambda _: fixed(5), "trees": lambda _: BUSHY}[way]
    rounds = run_pipelined(engine, batch(), choose, tuner.observe if way == "tuned" else id)
    plain = load(False, model=small_model).engine(Config())
    for own, request in zip(rounds.values(), batch(), strict=True):
        assert_alike(loaded, tokens_of(own), tokens_of(run(plain, request, fixed())))


@pytest.mark.parametrize("family", [*families.WRITERS, "mtp"])
def test_so_does_each_family(load, tmp_path, family):
    write = families.WRITERS.get(family, lambda path: families.write_qwen(path, head=True))
    path = write(tmp_path / "model.gguf")
    settings = {"model": path, "threads": 1} | ({} if family == "mtp" else {"model_draft": path})
    loaded = load(True, **settings)
    engine = loaded.engine(Config())
    batch = [Request((1, *range(20 + each, 40, each)), 24, GREEDY) for each in (1, 2, 3)]
    rounds = run_pipelined(engine, batch, lambda _: fixed(3))
    assert sum(each.accepted for own in rounds.values() for each in own) > 5
    plain = load(False, **settings).engine(Config())
    for request, own in rounds.items():
        assert_alike(loaded, tokens_of(own), tokens_of(run(plain, request, fixed())))


def test_a_draft_models_padding_is_never_proposed(load, tiny_model, tmp_path):
    padded = tiny.write_llama(tmp_path / "padded.gguf", padding=64)
    engine = load(True, model=tiny_model, model_draft=padded).engine(Config())
    rounds = run(engine, Request((1, 270), 40, replace(GREEDY, logit_bias={2: -100})), fixed(40))
    nodes = [node for each in rounds for node in each.draft.nodes]
    assert all(each.token < tiny.VOCABULARY and 0 < each.confidence <= 1 for each in nodes)
    assert max(len(each.draft.nodes) for each in rounds) == 31


def test_costs_are_recorded_with_the_price_of_a_change(load, tiny_model):
    table = measure_costs(load(True, model=tiny_model, model_draft=tiny_model, threads=1), 8, 1)
    assert table.is_async
    assert {"verify_change_ms", "draft_change_ms"} <= table.model_fields_set
    assert table.verify_seconds(64, repeats=0) >= table.verify_seconds(64) > 0


def test_every_context_and_then_every_model_is_freed_at_exit(tmp_path):
    path = families.write_qwen(tmp_path / "model.gguf", head=True)
    script = f"""
import llama_cpp
for name in "llama_free", "llama_model_free":
    free = getattr(llama_cpp, name)
    setattr(llama_cpp, name, lambda handle, name=name, free=free: print(name) or free(handle))
from spectune.tuner.config import Config
from spectune.tuner.loading import models
models.load(Config(model={str(path)!r}, state_dir={str(tmp_path)!r}, ctx_size=256))
print("exit")
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.split("exit")[-1].split() == ["llama_free", "llama_free", "llama_model_free"]
