"""The kernels for what an offloaded model leaves on the CPU. An RPC worker is the device."""

import pytest

from spectune.runtime.backends.llama import library, native
from spectune.runtime.backends.llama.devices import rpc
from spectune.runtime.backends.llama.devices.device import MIB, local_gpus
from spectune.runtime.backends.llama.model.placed import PlacedTensor
from spectune.runtime.backends.llama.model.tensors import tensor_bytes
from spectune.runtime.model import Feed
from spectune.tuner.config import Config
from spectune.tuner.config.coverage import Coverage
from spectune.tuner.loading import kernel_set, models, remainder
from spectune.tuner.loading.calibration import Calibration, save_calibration
from support import families
from support.daemon import spectune
from support.workers import Worker


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("remainder")


@pytest.fixture(scope="module")
def experts(folder):
    path = folder / "q8_0.gguf"
    floats = families.write_experts(folder / "f32.gguf", experts=1024, used=2)
    library.quantise(floats, path, "Q8_0")
    return path


@pytest.fixture(scope="module")
def worker(folder):
    started = Worker(folder, "-dev", "none")
    yield started.wait().endpoint
    started.kill()


@pytest.fixture
def configure(tmp_path, experts, worker):
    usual = {"model": experts, "state_dir": tmp_path, "ctx_size": 256, "ubatch_size": 64}
    usual |= {"rpc": worker, "device": rpc.connect(worker)[0].name}
    return lambda **settings: Config(**usual | settings)


def expert_bytes(path, prefix="blk."):
    sizes = tensor_bytes(path)
    return sum(sizes[name] for name in sizes if name.startswith(prefix) and "_exps" in name)


@pytest.mark.parametrize(
    ("name", "used", "count", "instructions", "least_threads"),
    [
        ("ffn_up_exps", 8, 256, "avx2", 10),
        ("ffn_up_exps", 8, 128, "avx512", 19),
        ("ffn_up_exps", 8, 128, "avx512_vnni", 11),
        ("ffn_up_exps", 4, 32, "dotprod", 21),
        ("ffn_up_exps", 0, 32, "avx2", 304),
        ("ffn_up", 8, 1, "avx_vnni", 166),
        ("attn_k_b", 8, 128, "avx2", 304),
    ],
)
def test_enough_threads_multiply_a_batch_as_fast_as_the_link_sends_it(
    name, used, count, instructions, least_threads
):
    matrix = PlacedTensor(
        name=f"blk.0.{name}.weight",
        type_name="q4_K",
        shape=(256, 64, count, 1),
        size_bytes=144 * 64 * count,
        buffer_name="CPU",
        device="CPU",
    )
    fewer, enough = (
        remainder.multiplying_seconds(
            [matrix], tokens=512, experts_used=used, threads=threads, instructions=instructions
        )
        for threads in (least_threads - 1, least_threads)
    )
    assert enough <= remainder.sending_seconds([matrix]) < fewer


@pytest.mark.parametrize(
    ("settings", "prefix"),
    [
        ({"cpu_moe": True}, "blk."),
        ({"n_cpu_moe": 1}, "blk.0."),
        ({"override_tensor": "blk.1.ffn_up_exps=CPU"}, "blk.1.ffn_up"),
    ],
)
def test_experts_beside_a_worker_run_on_our_kernels(configure, experts, settings, prefix):
    config = configure(**settings)
    loaded = models.load(config)
    assert native.BUFFER_NAME in loaded.target.weights.buffers
    assert loaded.coverage.own_bytes == expert_bytes(experts, prefix)
    assert loaded.coverage.reason == f"it has weights on {config.device[0]}"
    assert loaded.setup.target.kernels.flash_attn == "auto"


def test_a_new_process_offers_them_the_experts_after_a_dry_run(serve, experts, tmp_path):
    worker = Worker(tmp_path, "-dev", "none").wait()  # A worker serves one process at a time.
    flags = ("-m", experts, "-c", 256, "-ub", 64, "--rpc", worker.endpoint, "--cpu-moe")
    try:
        report = spectune("doctor", *flags, "-dev", "RPC0", "--state-dir", tmp_path).stdout
        daemon = serve(*flags, "-dev", "RPC0")
        coverage = daemon.http.get("/status").json()["coverage"]
        answer = daemon.complete("a", max_tokens=4, ignore_eos=True)
    finally:
        worker.kill()
    assert coverage["own_bytes"] == expert_bytes(experts)
    assert f"target  {Coverage(**coverage)}" in report
    assert answer["usage"]["completion_tokens"] == 4


def test_layers_beside_a_worker_run_on_our_kernels_and_predict_the_same(configure, small_model):
    feeds = [Feed(0, [504, 3575, 282, 4649, 314], 1)]  # The capital of France is
    shares = {}
    picks = set()
    for kernels in "auto", "stock":
        loaded = models.load(configure(model=small_model, n_gpu_layers=2, kernels=kernels))
        (rows,) = loaded.target.decode(feeds)
        picks.add(rows[0].logits.argmax())
        shares[kernels] = loaded.coverage.own_bytes
    sizes = tensor_bytes(small_model)
    layer_bytes = sum(sizes[name] for name in sizes if "blk.0." in name and "norm" not in name)
    assert shares == {"auto": 29 * layer_bytes, "stock": 0}
    assert len(picks) == 1


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({}, "on a GPU or a worker"),
        ({"n_gpu_layers": 99}, "on a GPU or a worker"),
        ({"cpu_moe": True, "kernels": "stock"}, "--kernels stock"),
        ({"cpu_moe": True, "repack": False}, "repacking is turned off"),
    ],
)
def test_stock_stays_where_nothing_is_left_or_it_is_asked_for(configure, settings, reason):
    assert reason in models.arrange(configure(**settings)).target.kernel_set.reason


def test_experts_that_a_gpu_caches_are_not_repacked(configure):
    config = configure(cpu_moe=True, moe_cache_mib=1)
    chosen = remainder.kernels_for_remainder(config, models.settle(config).target, for_draft=False)
    assert "--moe-cache-mib" in chosen.reason


def test_only_what_stays_must_fit_in_ram(configure, experts, monkeypatch):
    needed_bytes = expert_bytes(experts, "blk.0.") + tensor_bytes(experts)["token_embd.weight"]
    for free_bytes, name in (needed_bytes, "own"), (needed_bytes - 1, "stock"):
        monkeypatch.setattr(kernel_set, "usable_memory_bytes", lambda free=free_bytes: free)
        assert models.arrange(configure(n_cpu_moe=1)).target.kernel_set.name == name


def test_a_fit_that_spills_has_a_state_and_a_calibration_of_its_own(configure, worker, tmp_path):
    free_mib = rpc.connect(worker)[0].memory_bytes()[0] // MIB

    def arranged(room_mib):
        return models.arrange(configure(fit_target=[free_mib - room_mib]))

    whole, spilled, more_spilled = map(arranged, (500, 5, 3))
    assert spilled.target.fitted_placement != more_spilled.target.fitted_placement
    assert (whole.target.kernel_set.name, spilled.target.kernel_set.name) == ("stock", "own")
    assert whole.key() != spilled.key() == more_spilled.key()

    for setup, threads in (whole, 11), (spilled, 13):
        assert arranged(5).key() == spilled.key()
        kernels = setup.target.kernels.model_copy(update={"threads": threads})
        save_calibration(tmp_path, setup.target, Calibration(model="", kernels=kernels, trials=[]))
    assert [arranged(room).target.kernels.threads for room in (500, 5)] == [11, 13]


@pytest.mark.device
@pytest.mark.skipif(not local_gpus(), reason="there is no GPU")
@pytest.mark.parametrize(("op_offload", "name"), [(True, "stock"), (False, "own")])
def test_a_gpu_that_takes_the_batch_beats_one_thread(tmp_path, experts, op_offload, name):
    settings = {"n_gpu_layers": 1, "threads": 1, "ctx_size": 2048, "ubatch_size": 2048}
    config = Config(model=experts, state_dir=tmp_path, op_offload=op_offload, **settings)
    assert models.arrange(config).target.kernel_set.name == name
