"""Looks over the build, the machine and the models, and says what to change."""

from collections.abc import Iterator
from typing import Literal, Protocol

import psutil
from pydantic import BaseModel

from spectune.runtime.backends.llama import library
from spectune.runtime.backends.llama.devices import rpc
from spectune.runtime.backends.llama.devices.device import HOST, Device, local_devices, local_gpus
from spectune.runtime.backends.llama.devices.placement import Placement
from spectune.runtime.errors import SpectuneError
from spectune.tuner.config import ModelConfig
from spectune.tuner.config.kernel_set import KernelSet
from spectune.tuner.loading import fit, hardware
from spectune.tuner.loading.coverage import coverage_of
from spectune.tuner.loading.kernel_set import choose_kernel_set
from spectune.tuner.loading.models import NO_GPU, Models
from spectune.tuner.loading.placement import summarise, target_placement
from spectune.tuner.loading.setup import ModelSetup, Setup

_REBUILD = "Run `make install`, or reinstall llama-cpp-python with pip's --no-cache-dir"


class Finding(BaseModel):
    level: Literal["ok", "warning", "error"]
    topic: str
    text: str


class Start(Protocol):
    """A rehearsal of `serve`'s own start."""

    busy_address: str

    def run(self) -> Models | None: ...


def examine(config: ModelConfig, start: Start) -> Iterator[Finding]:
    yield from _build()
    yield from map(_device, local_devices())
    try:
        for worker in config.rpc:
            yield from map(_device, rpc.connect(worker))
        placement = target_placement(config)
        placement.params()  # With no model named, the flags can still be wrong.
        if placement.lacks_gpu:
            yield _warning("gpu", f"{NO_GPU}.")
        models = start.run()
        if start.busy_address:
            yield _warning("address", f"{start.busy_address} Or is the daemon running already?")
        if models and (config.model or config.hf_repo):
            yield _kernels(config, placement, models.setup.target.kernel_set)
            yield from _models(config, models)
        else:
            kernels = choose_kernel_set(config.kernels, None, placement, config.repack)
            yield _kernels(config, placement, kernels)
    except SpectuneError as error:
        yield Finding(level="error", topic="set-up", text=str(error))


def _build() -> Iterator[Finding]:
    built = library.cpu_features()
    cores = hardware.usable_cores()
    backends = ", ".join(library.backends())
    yield _ok("build", f"llama-cpp-python {library.version()}, with backends {backends}")
    yield _ok("cpu", f"{cores} usable cores; built with {' '.join(built)}")
    unused = [feature for feature in hardware.vector_features() if feature not in built]
    if unused:
        text = f"This CPU has {', '.join(unused)}, which the build does not use. {_REBUILD}."
        yield _warning("cpu", text)
    if local_gpus():
        return
    if gpu := hardware.installed_gpu():
        yield _warning(
            "gpu",
            f"This machine has {gpu}, which llama.cpp does not see. Check the driver, and that "
            "CUDA_VISIBLE_DEVICES or GGML_VK_VISIBLE_DEVICES does not hide it. To build for it, "
            "run `make install` with SPECTUNE_BACKEND=cuda, vulkan or metal.",
        )


def _kernels(config: ModelConfig, placement: Placement, kernels: KernelSet) -> Finding:
    if kernels.instructions:
        return _ok("kernels", f"{kernels}, which passed the self-test against stock")
    if config.kernels == "stock" or config.repack is False or placement.is_offloaded:
        return _ok("kernels", str(kernels))
    return _warning("kernels", str(kernels))


def _device(device: Device) -> Finding:
    return _ok("device", device.summary())


def _models(config: ModelConfig, models: Models) -> Iterator[Finding]:
    setup = models.setup
    target = models.target.weights
    yield _ok("target", f"{target.path.name}: layers {summarise(target)}")
    yield _ok("target", str(models.coverage))
    if setup.target.fitted_context is not None:
        yield _ok("target", f"a context of {models.target.size} tokens fits")
    yield from _drafters(models)
    if models.projector:
        yield _ok("images", f"{models.projector.path.name} is a projector for the target")
    for role, model in zip(("target", "draft"), setup.models, strict=False):
        yield from _idle_resources(role, model)
    yield from _memory(config, setup)


def _drafters(models: Models) -> Iterator[Finding]:
    setup = models.setup
    if setup.target.with_head:
        yield _ok("draft", "the target's own MTP head")
    drafter = models.draft or models.head
    if setup.draft and drafter:
        weights = drafter.weights
        yield _ok("draft", f"{weights.path.name}: layers {summarise(weights)}")
        coverage = coverage_of(weights, setup.draft.kernels.flash_attn)
        yield _ok("draft", f"{coverage.percentage} of the weights run on own kernels")
        yield _ok("pair", "the vocabularies match")
    if models.learned:
        taught_tokens = models.learned.file.header.taught_tokens
        yield _ok("draft", f"a head that was learned from {taught_tokens:,} tokens")


def _memory(config: ModelConfig, setup: Setup) -> Iterator[Finding]:
    for budget in fit.budgets(config, setup):
        yield _ok("memory", str(budget))
    memory = psutil.virtual_memory()
    host = fit.Budget(HOST, fit.needs(config, setup)[HOST], memory.available, memory.total)
    if host.needed_bytes > host.free_bytes:
        yield _warning("memory", f"{host}. Use a smaller quantisation or -c, or add --rpc workers.")
    else:
        yield _ok("memory", str(host))


def _idle_resources(role: str, model: ModelSetup) -> Iterator[Finding]:
    if local_gpus() and not model.placement.is_offloaded:
        flags = "-ngl and --device" if role == "target" else "-ngld and --device-draft"
        yield _warning(role, f"It is on the CPU, though there is a GPU. Leave out {flags}.")
    cores = hardware.usable_cores()
    if model.kernels.threads > cores:
        text = f"{model.kernels.threads} threads on {cores} cores wait for each other. Lower -t."
        yield _warning(role, text)


def _ok(topic: str, text: str) -> Finding:
    return Finding(level="ok", topic=topic, text=text)


def _warning(topic: str, text: str) -> Finding:
    return Finding(level="warning", topic=topic, text=text)
