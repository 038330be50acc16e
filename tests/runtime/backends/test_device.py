"""Placing a model on a real device. `make vulkan-check` has one on any machine."""

import json

import pytest

from spectune.runtime.backends.llama import native
from spectune.runtime.backends.llama.devices.device import local_gpus
from spectune.runtime.errors import ConfigError
from spectune.runtime.request import Request
from spectune.tuner.config import Config
from spectune.tuner.loading import models
from spectune.tuner.loading.placement import describe_model
from support import families
from support.engines import BUSHY, fixed, run, run_pipelined, tokens_of
from support.exact import ENDLESS, assert_is_the_targets_own, words

pytestmark = [pytest.mark.device, pytest.mark.skipif(not local_gpus(), reason="there is no GPU")]

SMALL = {"ctx_size": 512, "ubatch_size": 64, "threads": 1}
PLACEMENTS = {
    "whole": (families.write_deep, {}),
    "some layers": (families.write_deep, {"n_gpu_layers": 2}),
    "the draft on the CPU": (families.write_deep, {"n_gpu_layers_draft": 0}),
    "the target on the CPU": (families.write_deep, {"n_gpu_layers": 0}),
    "the cache in RAM": (families.write_deep, {"kv_offload": False}),
    "split by tensor": (families.write_two_headed, {"split_mode": "tensor"}),
    "experts on the CPU": (families.write_experts, {"cpu_moe": True}),
    "some experts on the CPU": (families.write_experts, {"n_cpu_moe": 1}),
    "part of a hybrid": (families.write_qwen, {"n_gpu_layers": 2}),
    "part of a sliding window": (families.write_sliding, {"n_gpu_layers": 2}),
}


def reference(path):
    settings = {"model": path, "state_dir": path.parent, "device": ("none",)}
    return models.load(Config(**SMALL | settings)).target


@pytest.mark.parametrize(("write", "settings"), PLACEMENTS.values(), ids=PLACEMENTS)
def test_every_placement_gives_the_text_of_the_cpu(tmp_path, write, settings):
    path = write(tmp_path / "model.gguf")
    config = Config(model=path, model_draft=path, state_dir=tmp_path, **SMALL | settings)
    loaded = models.load(config)
    assert any(each.weights.device != "CPU" for each in loaded.by_role.values())
    assert describe_model(loaded.target.weights)["devices"]
    for plan in fixed(4), BUSHY:
        requests = [Request((1, *words(seed, 70)), 16, ENDLESS) for seed in range(3)]
        rounds = run_pipelined(loaded.engine(config), requests, lambda _, plan=plan: plan)
        for request in requests:
            assert_is_the_targets_own(reference(path), request, tokens_of(rounds[request]))
            # A model that cannot fork gets only the unlikeliest of a tree's branches.
            if plan is not BUSHY or not loaded.target.is_recurrent:
                assert sum(each.accepted for each in rounds[request]) > 4


@pytest.mark.parametrize("family", families.WRITERS)
def test_a_conversation_goes_from_the_device_to_ram_and_back(tmp_path, family):
    path = families.WRITERS[family](tmp_path / "model.gguf")
    config = Config(model=path, state_dir=tmp_path, parallel=1, **SMALL)
    engine = models.load(config).engine(config)
    first = Request((1, *words(0, 90)), 8, ENDLESS)
    answer = tokens_of(run(engine, first, fixed()))
    run(engine, Request((1, *words(1, 90)), 8, ENDLESS), fixed())
    follow_up = Request((*first.prompt, *answer, *words(2, 5)), 8, ENDLESS)
    rounds = run(engine, follow_up, fixed())
    assert rounds[0].depth >= len(first.prompt)
    assert_is_the_targets_own(reference(path), follow_up, tokens_of(rounds))


def test_a_model_that_is_kept_on_the_cpu_runs_on_our_kernels(small_model, tmp_path):
    config = Config(model=small_model, state_dir=tmp_path, n_gpu_layers=0, ctx_size=256)
    weights = models.load(config).target.weights
    assert weights.instructions
    assert native.BUFFER_NAME in weights.buffers


def test_a_split_by_row_is_refused_where_llama_cpp_has_none(tmp_path):
    path = families.write_deep(tmp_path / "model.gguf")
    with pytest.raises(ConfigError, match=r"does not support split buffers.*-sm"):
        models.load(Config(model=path, state_dir=tmp_path, split_mode="row", **SMALL))


def test_a_real_model_chats_on_the_device_with_its_drafts_accepted(serve, small_model):
    daemon = serve("-m", small_model, "-md", small_model, "-c", 512, "-np", 2)
    assert daemon.http.get("/health").json()["device"] == local_gpus()[0].name
    question = "What is the capital of France?"
    answer = daemon.chat(question, max_tokens=12, speculative={"n_max": 3})
    assert "Paris" in answer["choices"][0]["message"]["content"]
    assert answer["timings"]["draft_n_accepted"] >= 4
    schema = {"properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
    answer = daemon.chat(question, json_schema=schema | {"type": "object"})
    assert json.loads(answer["choices"][0]["message"]["content"])["city"] in ("Paris", "Rome")
