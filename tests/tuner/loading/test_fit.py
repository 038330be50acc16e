"""Fitting, and the flags that place tensors. An RPC worker is a real second device.

A worker calls all of its memory free, so --fit-target makes it as small as a test needs.
"""

import json

import gguf
import pytest

from spectune.runtime.backends.llama.devices import rpc
from spectune.runtime.backends.llama.devices.device import MIB
from spectune.runtime.backends.llama.model.fitting import Layout
from spectune.runtime.errors import ConfigError
from spectune.runtime.model import Feed
from spectune.tuner.config import Config
from spectune.tuner.loading import fit, models
from spectune.tuner.loading.calibration import fill
from support import families, heads
from support.peer import running
from support.workers import Worker

LAYERS, HEAD = 8, 512
"""So a layer's cache takes 2 KiB a token."""
TRAINED = 16384


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fit")


@pytest.fixture(scope="module")
def wide(folder):
    return families.write_deep(folder / "wide.gguf", LAYERS, HEAD)


@pytest.fixture(scope="module")
def experts(folder):
    return families.write_experts(folder / "experts.gguf", experts=1024)


@pytest.fixture(scope="module")
def workers(folder):
    started = [Worker(folder, "-dev", "none"), Worker(folder, "-dev", "none")]
    yield [each.wait().endpoint for each in started]
    for each in started:
        each.kill()


@pytest.fixture
def configure(tmp_path, wide, workers):
    def make(*room_mib, count=1, **settings):
        """With that much room on each worker, and a target that was trained on TRAINED tokens."""
        devices = [rpc.connect(each)[0] for each in workers[: len(room_mib) or count]]
        if room_mib:
            free = [each.memory_bytes()[0] // MIB for each in devices]
            settings["fit_target"] = [a - b for a, b in zip(free, room_mib, strict=True)]
        usual = {"model": wide, "state_dir": tmp_path, "threads": 1, "ubatch_size": 64}
        usual |= {"rpc": workers, "device": [each.name for each in devices]}
        return Config(**usual | {"override_kv": f"llama.context_length=int:{TRAINED}"} | settings)

    return make


def fitted(config):
    """The target's setup, and the MiB that both models take on each device."""
    setup = fit.fitted(config, models.settle(config))
    return setup.target, [each.needed_bytes / MIB for each in fit.budgets(config, setup)]


def logits(config):
    """With the MiB of the target's weights on its first device."""
    target = models.load(config).target
    (rows,) = target.decode([Feed(0, list(range(260, 270)), 1)])
    use = Layout(target.weights, target.params, target.handle).uses()[0]
    return list(rows[0].logits), use.weight_bytes / MIB


def test_a_model_that_fits_gets_its_trained_context_and_every_layer(configure):
    loaded = models.load(configure(500))
    assert loaded.target.size == TRAINED
    assert len(set(loaded.target.weights.layer_devices) - {"CPU"}) == 1


def test_the_context_shrinks_before_a_layer_leaves(configure):
    target, (used,) = fitted(configure(150))
    assert 4096 < target.fitted_context < TRAINED
    assert (target.fitted_placement.gpu_layers, 135 < used < 151) == (None, True)


def test_layers_leave_once_the_context_is_at_its_least(configure):
    target, (used,) = fitted(configure(50, fit_ctx=8192))
    assert (target.fitted_context, target.fitted_placement.gpu_layers) == (8192, 3)
    assert used <= 50
    assert target.key() == fitted(configure(150))[0].key()


@pytest.mark.parametrize(("asked", "size"), [(4096, 4096), (0, TRAINED)])
def test_a_context_that_is_set_is_kept(configure, asked, size):
    loaded = models.load(configure(50, ctx_size=asked))
    assert (loaded.target.size, loaded.target.weights.layer_devices[0]) == (size, "CPU")


def test_layers_that_are_set_are_kept(configure):
    target, (used,) = fitted(configure(25, n_gpu_layers=99))
    assert (target.fitted_context, target.fitted_placement.gpu_layers) == (4096, 99)
    assert used > 25


def test_fit_off_changes_nothing(configure):
    target, _ = fitted(configure(25, fit="off"))
    assert (target.fitted_context, target.fitted_placement) == (None, None)


@pytest.mark.parametrize("draft_size", [None, 2048])
def test_a_draft_model_on_the_device_is_fitted_too(configure, wide, draft_size):
    config = configure(90, ctx_size=4096)
    draft = {"model_draft": wide, "device_draft": config.device, "ctx_size_draft": draft_size}
    assert fitted(config)[0].fitted_placement is None
    target, (used,) = fitted(configure(90, ctx_size=4096, **draft))
    assert (target.fitted_placement.gpu_layers < LAYERS, used <= 90) == (True, True)


@pytest.mark.parametrize("name", heads.PAIRS)
def test_a_head_is_fitted_too(configure, tmp_path, name):
    write_target, write_head = heads.PAIRS[name]
    path, head = write_target(tmp_path / "a.gguf"), write_head and write_head(tmp_path / "b.gguf")
    architecture = gguf.GGUFReader(path).fields["general.architecture"].contents()
    settings = {"model": path, "override_kv": f"{architecture}.context_length=int:{2**17}"}
    settings |= {"model_draft": head, "device_draft": configure().device}
    _, (whole,) = fitted(configure(**settings))
    target, (used,) = fitted(configure(room := int(whole * 0.7), **settings))
    # Gemma's head reads the target's cache, so llama.cpp measures it at the unfitted context.
    least_share = 0.75 if name == "mtp-gemma" else 0.95
    assert target.fitted_context < 2**17
    assert least_share * room < used <= room + 1


def test_layers_are_shared_by_each_devices_room(configure):
    target, used = fitted(configure(20, 40, ctx_size=4096))
    first, second = target.fitted_placement.tensor_split
    assert (0 < first < second, used[0] <= 20, used[1] <= 40) == (True, True, True)


def test_experts_leave_before_layers_and_the_logits_stay(configure, experts):
    whole, all_mib = logits(configure(model=experts, ctx_size=256))
    config = configure(int(all_mib * 0.8), model=experts, ctx_size=256)
    placement = fitted(config)[0].fitted_placement
    assert (placement.gpu_layers, {device for _, device in placement.overrides}) == (3, {"CPU"})
    values, mib = logits(config)
    assert (values, 0 < mib < all_mib * 0.8) == (pytest.approx(whole, abs=1e-3), True)


@pytest.mark.parametrize(
    ("settings", "share"),
    [
        ({"n_cpu_moe": 1}, 1 / 2),
        ({"n_cpu_moe": 9999}, 0),
        ({"override_tensor": "ffn_up_exps=CPU"}, 2 / 3),
        ({"override_tensor": "blk.0=DEVICE", "cpu_moe": True}, 1 / 2),
    ],
)
def test_overrides_move_the_tensors_that_they_name(configure, experts, settings, share):
    config = configure(model=experts, ctx_size=256)
    if text := settings.get("override_tensor"):
        settings = settings | {"override_tensor": text.replace("DEVICE", config.device[0])}
    whole, all_mib = logits(config)
    values, mib = logits(configure(model=experts, ctx_size=256, **settings))
    assert values == pytest.approx(whole, abs=1e-3)
    assert mib / all_mib == pytest.approx(share, abs=0.03)


def test_split_mode_none_uses_the_main_gpu_alone(configure):
    config = configure(count=2, split_mode="none", main_gpu=1, ctx_size=256)
    assert set(models.load(config).target.weights.layer_devices) == {config.device[1]}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"split_mode": "none", "main_gpu": 1}, "--main-gpu 1 is none of the devices"),
        ({"override_tensor": "ffn=CUDA9"}, "names 'CUDA9', but this model's devices are: CPU, RPC"),
    ],
)
def test_what_cannot_be_placed_is_refused_with_advice(configure, settings, message):
    with pytest.raises(ConfigError, match=message):
        models.load(configure(**settings))


def test_the_cache_stays_at_home_when_asked(configure):
    (offloaded,), (kept,) = (
        fitted(configure(ctx_size=4096, kv_offload=each))[1] for each in (True, False)
    )
    assert offloaded - kept == pytest.approx(LAYERS * 8, rel=0.2)


def test_the_draft_has_its_own_cache_types_and_overrides(configure, experts):
    def draft(**settings):
        config = configure(model=experts, model_draft=experts, ctx_size=256)
        changes = {"device_draft": config.device} | settings
        context = models.load(config.model_copy(update=changes)).draft
        fill(context, 100)
        use = Layout(context.weights, context.params, context.handle).uses()[0]
        return context.state_bytes(0), use.weight_bytes

    plain = draft()
    small = draft(cache_type_k_draft="q8_0", cache_type_v_draft="q8_0", n_cpu_moe_draft=1)
    assert small[0] < 0.7 * plain[0]
    assert small[1] < 0.6 * plain[1]


def test_rope_and_metadata_flags_give_llama_servers_text(
    serve, tmp_path, llama_server, small_model
):
    flags = ("-m", small_model, "-c", 512, "-t", 1, "-tb", 2, "-fa", "off")
    changes = ("--rope-scaling", "yarn", "--rope-scale", 4, "--yarn-orig-ctx", 2048)
    changes += (
        "--rope-freq-base",
        20000,
        "--override-kv",
        "tokenizer.ggml.add_bos_token=bool:true",
    )
    body = {"prompt": "The three oldest cities in Europe are", "n_predict": 12, "temperature": 0}
    with running(llama_server, tmp_path / "peer.log", *flags, *changes) as peer:
        theirs = peer.post("/completion", json=body).json()
    ours, plain = (
        serve(*flags, "--kernels", "stock", *more).post("/completion", **body)
        for more in (changes, ())
    )
    assert ours["content"] == theirs["content"] != plain["content"]
    assert ours["tokens_evaluated"] == theirs["tokens_evaluated"] == plain["tokens_evaluated"] + 1


def test_a_long_context_and_llama_cpps_own_warnings_reach_the_log(serve, tiny_model):
    short = ("--override-kv", "llama.context_length=int:256")
    daemon = serve("-m", tiny_model, "-t", 1, "-c", 1024, *short)
    lines = map(json.loads, daemon.log.splitlines())
    warnings = [each for each in lines if each["level"] == "warning"]
    assert [(each["context"], each["trained"]) for each in warnings if "trained" in each] == [
        (1024, 256)
    ]
    assert (
        sum(
            each["event"].startswith("llama.cpp: ") and "1024" in each["event"] for each in warnings
        )
        == 1
    )
