"""Devices, workers and `doctor`. An RPC worker is a real second device."""

import json
import os
import signal
import socket
import subprocess
import sys

import httpx
import psutil
import pytest

from spectune.runtime.backends.llama import library
from spectune.runtime.backends.llama.devices import rpc
from spectune.runtime.backends.llama.devices.device import local_devices, local_gpus
from spectune.runtime.errors import SpectuneError
from spectune.runtime.model import Feed
from spectune.tuner.config import Config
from spectune.tuner.loading import hardware, models
from spectune.tuner.loading.calibration import fill
from spectune.tuner.loading.fingerprint import digest, fingerprint
from spectune.tuner.server.rehearsal import Rehearsal
from spectune.tuner.tools import doctor
from support import families, tiny
from support.daemon import ROOT, eventually, free_port, spectune
from support.workers import Worker

ASK = {"prompt": "w1 w2 w3 w1 w2", "max_tokens": 60, "ignore_eos": True}
SAME_KERNELS = ("-t", 1, "-fa", "off", "-c", 512)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("placement")


@pytest.fixture(scope="module")
def deep(folder):
    return families.write_deep(folder / "deep.gguf")


@pytest.fixture(scope="module")
def workers(folder):
    started = [Worker(folder), Worker(folder)]
    yield [each.wait().endpoint for each in started]
    for each in started:
        each.kill()


def refusal(tmp_path, *flags):
    ended = spectune("serve", "--port", 0, "--state-dir", tmp_path, *flags)
    assert "Traceback" not in ended.stderr
    return ended.returncode, ended.stderr.splitlines()[-1]


def findings(tmp_path, *flags):
    ended = spectune("doctor", "--json", "--state-dir", tmp_path, *flags)
    found = json.loads(ended.stdout)["findings"]
    assert ended.returncode == any(each["level"] == "error" for each in found)
    return "\n".join(f"{each['level']} {each['topic']}: {each['text']}" for each in found)


def text(daemon):
    return daemon.complete(**ASK)["choices"][0]["text"]


def test_two_workers_give_one_hosts_text_and_each_models_place_is_shown(serve, deep, workers):
    pair = ("-m", deep, "-md", deep, "--no-tune", *SAME_KERNELS)
    daemon = serve(*pair, "--rpc", ",".join(workers), "-ngl", 4, "-ts", "1,1")
    assert text(daemon) == text(serve("-m", deep, "--no-tune", "-dev", "none", *SAME_KERNELS))
    assert daemon.metric("spec_decode_num_accepted_tokens_total") > 20

    placed = daemon.http.get("/props").json()["placement"]
    assert [tuple(each.values()) for each in placed["target"]["layers"]] == [
        ("CPU", 0, 0),
        ("RPC0", 1, 2),
        ("RPC1", 3, 3),
    ]
    assert [each["description"] for each in placed["target"]["devices"][1:]] == workers
    assert not any(each["remote"] for each in placed["draft"]["devices"])
    home = placed["draft"]["output"]
    assert daemon.metric("model_info", role="target", device="CPU,RPC0,RPC1") == 1
    assert daemon.metric("model_info", role="draft", device=home) == 1
    events = {each["event"]: each for each in map(json.loads, daemon.log.splitlines())}
    assert events["target loaded"]["layers"].startswith("0-0 on CPU, 1-2 on RPC0")
    assert events["draft model loaded"]["device"] == home


def test_a_hybrid_target_rolls_back_on_a_worker(serve, folder, deep, workers):
    hybrid = families.write_jamba(folder / "hybrid.gguf")
    flags = ("-m", hybrid, "--no-tune", *SAME_KERNELS)
    daemon = serve(*flags, "-md", deep, "--rpc", ",".join(workers), "-ts", "1,1")
    assert text(daemon) == text(serve(*flags))
    assert daemon.metric("spec_decode_num_draft_tokens_total") > 60


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's TCP counters")
def test_a_widths_first_pass_asks_a_worker_no_more_than_its_second(tmp_path, deep):
    worker = Worker(tmp_path).wait()

    def bytes_received():
        with socket.socket(fileno=os.dup(rpc._links[worker.endpoint])) as link:
            counters = link.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
        return int.from_bytes(counters[128:], sys.byteorder)

    try:
        target = models.load(Config(model=deep, rpc=worker.endpoint, state_dir=tmp_path)).target
        for width in 3, 17, 64:
            marks = [bytes_received()]
            for _ in range(2):
                target.decode([Feed(0, [5] * width, width)])
                marks.append(bytes_received())
            assert marks[1] - marks[0] == marks[2] - marks[1] > 0
    finally:
        worker.kill()


def test_the_draft_is_placed_apart_from_the_target(tmp_path, deep, workers):
    flags = ("-m", deep, "-md", deep, "--rpc", ",".join(workers))
    report = findings(tmp_path, *flags, "-dev", "RPC1", "-devd", "RPC0", "-ngld", 2)
    assert "target: deep.gguf: layers 0-3 on RPC1, output on RPC1" in report
    assert "draft: deep.gguf: layers 0-2 on CPU, 3-3 on RPC0, output on RPC0" in report


def test_cpu_moe_leaves_the_experts_at_home(tmp_path, serve):
    model = families.write_experts(tmp_path / "experts.gguf", experts=1024)
    worker, texts, growth = Worker(tmp_path, "-dev", "none").wait(), [], []
    try:
        resident = psutil.Process(worker.process.pid).memory_info
        idle = resident().rss
        for flag in "--cpu-moe", "--no-cpu-moe":
            daemon = serve("-m", model, "--rpc", worker.endpoint, flag, *SAME_KERNELS, "-ub", 64)
            texts.append(text(daemon))
            growth.append(resident().rss - idle)
            daemon.kill()
    finally:
        worker.kill()
    assert texts[0] == texts[1]
    assert growth[1] - growth[0] > model.stat().st_size / 2


def test_a_model_that_does_not_fit_is_told_the_layers_that_would(tmp_path, folder, workers):
    head, layers = 8192, 16
    model = families.write_deep(folder / "wide.gguf", layers, head)
    twice_the_memory = 2 * psutil.virtual_memory().total // (layers * head * 4)
    flags = ("-m", model, "--rpc", workers[0], "-dev", "RPC0", "-c", twice_the_memory, "-ub", 64)
    code, message = refusal(tmp_path, *flags, "-ngl", 99)
    assert (code, "wide.gguf does not fit: RPC0 needs" in message) == (78, True)
    assert "-ctk q8_0 -ctv q8_0" in message
    advised = int(message.partition("would get -ngl ")[2].partition(".")[0])
    assert 4 <= advised <= 8
    report = findings(tmp_path, *flags)
    assert f"{layers + 1 - advised}-{layers - 1} on RPC0" in report
    assert "ok memory: RPC0 needs" in report


def test_an_unreachable_worker_is_named_with_a_code_that_systemd_retries(tmp_path, deep, workers):
    absent = f"127.0.0.1:{free_port()}"
    code, message = refusal(tmp_path, "-m", deep, "--rpc", f"{workers[0]},{absent}")
    assert (code, absent in message, workers[0] in message) == (1, True, False)


def test_a_worker_that_never_answers_does_not_hang_the_start(monkeypatch):
    monkeypatch.setattr(rpc, "_ANSWER_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(SpectuneError, match=f"{endpoint} did not answer"):
            rpc.connect(endpoint)


def test_losing_a_worker_closes_the_stream_and_keeps_the_state(serve, tmp_path, deep, workers):
    doomed = Worker(tmp_path).wait()
    try:
        flags = ("-m", deep, "--rpc", f"{workers[0]},{doomed.endpoint}", "-ts", "1,1", "-t", 1)
        flags += ("-c", 65536, "--save-seconds", 1)
        daemon = serve(*flags)
        text(daemon)
        eventually(lambda: list(daemon.state_dir.glob("tuner-*.json")))
        body = {"prompt": "w1", "ignore_eos": True, "stream": True}
        with daemon.http.stream("POST", "/v1/completions", json=body) as response:
            lines = response.iter_lines()
            assert next(filter(None, lines)).startswith("data: ")
            doomed.kill()
            with pytest.raises((httpx.RemoteProtocolError, httpx.ReadError)):
                list(lines)
        assert daemon.process.wait(120) == 1
        last = json.loads(daemon.log.splitlines()[-1])
        assert (last["event"], last["worker"]) == ("lost a worker", doomed.endpoint)

        doomed = Worker(tmp_path, port=doomed.port).wait()
        assert "learning restored" in serve(*flags).log
    finally:
        doomed.kill()


def test_a_worker_listens_on_loopback_names_a_busy_port_and_stops_cleanly(tmp_path):
    worker = Worker(tmp_path).wait()
    try:
        (listener,) = psutil.Process(worker.process.pid).net_connections()
        assert listener.laddr == ("127.0.0.1", worker.port)
        second = spectune("worker", "--port", worker.port)
        assert (second.returncode, worker.endpoint in second.stderr) == (1, True)
        worker.process.send_signal(signal.SIGTERM)
        assert worker.process.wait(120) == 0
    finally:
        worker.kill()


def test_systemd_accepts_the_workers_unit(tmp_path, program):
    unit = (ROOT / "deploy/spectune-worker.service").read_text()
    copy = tmp_path / "spectune-worker.service"
    copy.write_text(unit.replace("/opt/spectune/bin/spectune", "/bin/true"))
    checked = subprocess.run([program("systemd-analyze"), "verify", copy], capture_output=True)
    assert (checked.returncode, copy.name.encode() in checked.stderr) == (0, False)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device": "CUDA99"}, "no device 'CUDA99'"),
        ({"device_draft": "CUDA99"}, "no device 'CUDA99'"),
        ({"device": "none", "tensor_split": "1,1"}, "--tensor-split has 2 shares"),
        ({"cache_type_v": "q8_0", "flash_attn": "off"}, "needs flash attention"),
        ({"rpc": "nowhere"}, "HOST:PORT"),
        ({"rpc": "127.0.0.1:70000"}, "HOST:PORT"),
        ({"rpc": "127.0.0.1:1,127.0.0.1:1"}, "named twice"),
    ],
)
def test_a_placement_that_cannot_be_is_refused(tmp_path, deep, settings, message):
    with pytest.raises((SpectuneError, ValueError), match=message):
        models.load(Config(model=deep, model_draft=deep, state_dir=tmp_path, **settings))


def test_the_cache_types_the_batch_and_the_load_mode_reach_llama_cpp(tmp_path, deep):
    def state_bytes(**settings):
        target = models.load(Config(model=deep, state_dir=tmp_path, **settings)).target
        fill(target, 100)
        return target.state_bytes(0), target.batch_size

    plain, _ = state_bytes()
    small, batch = state_bytes(cache_type_k="q4_0", cache_type_v="q8_0", batch_size=128)
    assert (small < plain / 2, batch) == (True, 128)
    for mode, is_mapped in ("none", False), ("mmap", True):
        path = families.write_deep(tmp_path / f"{mode}.gguf")
        models.load(Config(model=path, state_dir=tmp_path, load_mode=mode, device="none"))
        assert any(each.path == str(path) for each in psutil.Process().memory_maps()) == is_mapped


def test_only_a_setting_in_use_changes_the_key_of_saved_state(tmp_path, deep):
    def target(**settings):
        config = Config(model=deep, state_dir=tmp_path, kernels="stock", **settings)
        return models.settle(config).target

    devices = [
        f"Device(name={each.name!r}, description={each.description!r}, is_gpu={each.is_gpu})"
        for each in local_devices()
    ]
    machine = [library.build(), str(hardware.usable_cores()), *devices]
    first_format = digest(fingerprint(deep), "None", target().kernels.model_dump_json(), *machine)
    assert target().key() == target(load_mode="none").key() == first_format
    changes = [{"cpu_moe": True}, {"device": "none"}, {"cache_type_k": "q8_0"}, {}]
    assert len({target(**change).key() for change in changes}) == len(changes)


def test_conversations_are_not_parked_across_a_network_unless_asked():
    assert Config(rpc="127.0.0.1:1").cache_ram == 0 < Config().cache_ram
    assert Config(rpc="127.0.0.1:1", cache_ram=64).cache_ram == 64


def test_doctor_names_the_first_difference_in_a_pair(tmp_path, deep):
    other = tiny.write_llama(tmp_path / "other.gguf", words=["x", *tiny.WORDS[1:]])
    report = findings(tmp_path, "-m", deep, "-md", other)
    assert "ok build: llama-cpp-python" in report
    assert "ok device: CPU" in report
    assert "token 259 is '▁w0' in the target and 'x' in the draft" in report


def test_doctor_fails_on_a_gpu_that_is_not_there_with_no_model_named(tmp_path):
    assert ("sees no GPU" in findings(tmp_path, "-ngl", "all")) == (not local_gpus())


def test_doctor_warns_of_an_unused_gpu_and_unused_vector_instructions(tmp_path, monkeypatch):
    (cpuinfo := tmp_path / "cpuinfo").write_text("flags\t: fpu avx2 i8mm\n")
    (card := tmp_path / "0000:01:00.0").mkdir()
    (card / "vendor").write_text("0x10de\n")
    (card / "class").write_text("0x030200\n")
    features, gpu = hardware.vector_features(cpuinfo), hardware.installed_gpu(tmp_path)
    monkeypatch.setattr(hardware, "vector_features", lambda: features)
    monkeypatch.setattr(hardware, "installed_gpu", lambda: gpu)
    config = Config(cache_dir=tmp_path)
    findings = doctor.examine(config, Rehearsal(config))
    warnings = {found.topic: found.text for found in findings if found.level == "warning"}
    assert "which the build does not use" in warnings["cpu"]
    assert ("gpu" in warnings) == (not local_gpus())


def test_two_workers_that_share_each_tensor_give_one_hosts_text(serve, tmp_path, workers):
    path = families.write_two_headed(tmp_path / "model.gguf")
    common = "-m", path, "-md", path, "--no-tune", "-t", 1, "-c", 512
    split = "--rpc", ",".join(workers), "-sm", "tensor"
    daemon = serve(*common, *split)
    assert text(daemon) == text(serve(*common, "-dev", "none"))
    placed = daemon.http.get("/props").json()["placement"]["target"]
    assert [each["name"] for each in placed["devices"]] == ["RPC0", "RPC1"]
    assert placed["output"] == "RPC0,RPC1"
    daemon.kill()
    assert "0-1 on RPC0,RPC1" in findings(tmp_path, *common, *split)
