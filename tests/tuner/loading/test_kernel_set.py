"""Choosing between our kernels and stock, and keeping what is learned on each apart."""

import re
import resource
import sys
from pathlib import Path

import numpy as np
import pytest

from spectune.runtime.backends.llama import library, native
from spectune.runtime.backends.llama.ggml import selftest
from spectune.runtime.backends.llama.ggml.graph import Graph
from spectune.runtime.backends.llama.ggml.products import Products
from spectune.runtime.errors import ConfigError
from spectune.tuner.config import Config, TunerConfig
from spectune.tuner.loading import kernel_set, models
from spectune.tuner.policy.costs.table import VERIFY_WIDTHS, Stock
from spectune.tuner.policy.export.report import make_report
from spectune.tuner.server.stock_costs import stock_curve
from spectune.tuner.tools import export
from spectune.tuner.tools.replay import Replay
from support.daemon import spectune
from support.traces import CHEAP_WIDTH, edits


@pytest.fixture
def settle(tmp_path, tiny_model):
    selftest.best_instruction_set.cache_clear()
    yield lambda **more: models.settle(
        Config(**{"state_dir": tmp_path, "model": tiny_model} | more)
    )
    selftest.best_instruction_set.cache_clear()


def test_own_kernels_run_by_default_and_everything_says_so(serve, small_model):
    daemon, best = serve("-m", small_model, "-c", 256), native.instruction_sets()[0]
    assert (
        "Paris" in daemon.chat("What is the capital of France?")["choices"][0]["message"]["content"]
    )
    expected = {"name": "own", "instructions": best, "reason": None}
    assert daemon.http.get("/status").json()["kernels"] == expected
    assert daemon.metric("kernels_info", role="target", kernels="own", instructions=best) == 1
    assert daemon.http.get("/best").json()["own_winner"]
    for command in ["doctor"], ["status", "--url", daemon.url]:
        assert f"own ({best})" in spectune(*command).stdout
    assert str(small_model) not in Path(f"/proc/{daemon.process.pid}/maps").read_text()


@pytest.mark.parametrize(
    ("content", "reason"), [(None, "was not built"), (b"no library", "does not load here")]
)
def test_without_the_library_it_serves_on_stock_and_says_why(
    serve, tiny_model, tmp_path, content, reason
):
    variables = {"SPECTUNE_NATIVE_LIBRARY": tmp_path / "native.so"}
    if content:
        (tmp_path / "native.so").write_bytes(content)
    daemon = serve("-m", tiny_model, env=variables)
    assert daemon.chat("hello", max_tokens=3, ignore_eos=True)["usage"]["completion_tokens"] == 3
    assert reason in daemon.http.get("/status").json()["kernels"]["reason"]
    assert reason in daemon.log
    assert daemon.metric("kernels_info", kernels="stock") == 1
    assert reason in " ".join(spectune("doctor", env=variables).stdout.split())
    refused = spectune("serve", "-m", tiny_model, "--port", 0, "--kernels", "own", env=variables)
    assert refused.returncode == 78
    assert reason in refused.stderr


def test_a_library_for_another_llama_cpp_is_not_used(monkeypatch):
    monkeypatch.setattr(library, "version", lambda: "0.0.1")
    with pytest.raises(native.KernelsError, match=r"and 0\.0\.1 is installed"):
        native._load.__wrapped__()


@pytest.mark.parametrize("fault", [1.1, np.nan])
def test_kernels_that_fail_the_self_test_are_not_used(settle, monkeypatch, fault):
    evaluate = Graph.evaluate

    def faulty(graph, result):
        return evaluate(graph, result) * (fault if graph.instructions else 1)

    monkeypatch.setattr(Graph, "evaluate", faulty)
    target = settle().target
    assert "self-test failed" in target.kernel_set.reason
    assert target == settle(kernels="stock").target.model_copy(
        update={"kernel_set": target.kernel_set}
    )


def test_a_cpu_without_the_instructions_gets_stock(settle, monkeypatch):
    monkeypatch.setattr(native, "instruction_sets", list)
    assert "neither AVX2 nor" in settle().target.kernel_set.reason


def test_a_model_that_does_not_fit_in_ram_stays_mapped_unless_own_is_asked_for(settle, monkeypatch):
    monkeypatch.setattr(kernel_set, "usable_memory_bytes", lambda: 1000)
    assert "in RAM" in settle().target.kernel_set.reason
    assert settle(kernels="own").target.kernel_set.name == "own"


@pytest.mark.parametrize("kernels", ["auto", "stock"])
def test_it_is_then_paged_from_its_file_and_not_repacked(
    settle, monkeypatch, small_q4_model, kernels
):
    monkeypatch.setattr(kernel_set, "usable_memory_bytes", lambda: 1000)
    weights = settle(model=small_q4_model, kernels=kernels).target.load()
    assert weights.buffers == ["CPU_Mapped"]
    weights.close()
    assert settle(kernels=kernels, repack=True).target.kernels.repack


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_mlock_locks_the_packed_weights_or_says_that_it_cannot(serve, small_model):
    def locked_bytes(daemon):
        status = Path(f"/proc/{daemon.process.pid}/status").read_text()
        return 1024 * int(re.search(r"VmLck:\s*(\d+)", status)[1])

    daemon, size = serve("-m", small_model, "-c", 256, "--mlock"), small_model.stat().st_size
    if "could not lock the weights" in daemon.log:
        assert 0 <= resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] < size
    else:
        assert 0.95 * size < locked_bytes(daemon) < 1.3 * size


def test_a_model_that_may_not_be_repacked_runs_on_stock(settle, tiny_model):
    setup = settle(model_draft=tiny_model, repack_draft=False)
    assert [each.kernel_set.name for each in setup.models] == ["own", "stock"]
    with pytest.raises(ConfigError, match="repacking is turned off"):
        settle(repack=False, kernels="own")


def test_state_and_calibration_belong_to_one_set_of_kernels(settle):
    own, stock = (settle(kernels=each, flash_attn="on") for each in ("own", "stock"))
    assert own.target.kernels == stock.target.kernels
    assert own.key() != stock.key()
    assert own.target.key(with_kernels=False) != stock.target.key(with_kernels=False)


def test_best_exports_to_llama_server_only_what_pays_on_stock_kernels():
    replay = Replay(CHEAP_WIDTH, TunerConfig())
    replay.run(edits(4))
    files, no_gain_from_width = (Path("target"), Path("draft")), np.arange(1.0, VERIFY_WIDTHS + 1)
    on_own = make_report(replay.tuner, *files).winner
    report = make_report(replay.tuner, *files, stock=Stock(no_gain_from_width))
    assert on_own.speedup > 1.5
    assert report.own_winner == on_own
    assert export.as_flags(report, report.winner) == "--spec-type none"
    assert f"length {on_own.n_max}," in export.as_toml(report, report.winner)


@pytest.mark.parametrize("name", ["tiny_model", "small_q4_model"])
def test_stocks_curve_has_a_cost_for_every_width(settle, request, name, tmp_path):
    curve = stock_curve(settle(model=request.getfixturevalue(name)).target, tmp_path)
    assert curve.shape == (VERIFY_WIDTHS,)
    assert curve[0] == 1
    assert (curve > 0).all()


def test_stocks_timings_are_kept_unless_disturbed_or_damaged(
    settle, small_q4_model, tmp_path, monkeypatch
):
    def third_cost(*slopes, **settings):
        """Each further token adds the round's slope to the time of a product."""
        each_width = iter(np.repeat(slopes, 8))
        monkeypatch.setattr(
            Products, "seconds", lambda _, width: 1 + next(each_width) * (width - 1)
        )
        return stock_curve(settle(model=small_q4_model, **settings).target, tmp_path)[2]

    assert third_cost(1, 9) == 3
    assert third_cost(2, 2) == 5
    assert third_cost(3, 3) == 5
    (kept,) = tmp_path.glob("stock-costs/*.json")
    kept.write_text('{"seconds": [0]}')
    assert third_cost(3, 3) == 7
    assert third_cost(4, 4, threads=99) == 9
