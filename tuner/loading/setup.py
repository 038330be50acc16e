"""Settles what will run, and how, from the settings, the machine and any calibration."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from spectune.runtime.backends.llama import library
from spectune.runtime.backends.llama.devices.device import local_devices
from spectune.runtime.backends.llama.devices.placement import FITTED_LAYERS, Placement
from spectune.runtime.backends.llama.heads.kinds import Kind, has_head, kind_of
from spectune.runtime.backends.llama.model.weights import Weights
from spectune.runtime.errors import ConfigError
from spectune.tuner.config import ModelConfig
from spectune.tuner.config.kernel_set import KernelSet
from spectune.tuner.config.model import DEFAULT_SNAPSHOTS
from spectune.tuner.loading.fingerprint import digest, fingerprint
from spectune.tuner.loading.hardware import usable_cores
from spectune.tuner.loading.kernel_set import choose_kernel_set
from spectune.tuner.loading.passed_on import context_params, model_params
from spectune.tuner.loading.placement import draft_placement, target_placement

_PLAIN_CACHE = ("f16", "f16")


class Kernels(BaseModel):
    """The settings that change what a model's pass costs, and nothing else."""

    model_config = ConfigDict(frozen=True)

    threads: int
    flash_attn: Literal["on", "off", "auto"]
    repack: bool


class ModelSetup(BaseModel):
    path: Path
    placement: Placement
    """The requested placement. Saved state is kept under this, since free memory varies."""
    fitted_placement: Placement | None = None
    fitted_context: int | None = None
    kernels: Kernels
    kernel_set: KernelSet = KernelSet()
    cache_types: tuple[str, str] = _PLAIN_CACHE
    """The KV cache's type for keys, and its type for values."""
    load_mode: str = "auto"
    with_head: bool = False
    head_kind: Kind | None = None
    """The head's kind, if the file is used for its head alone."""
    snapshots: int = DEFAULT_SNAPSHOTS
    spare_slots: int = 0
    """These come on top of -np."""
    kv_overrides: tuple[str, ...] = ()
    model_params: dict[str, int] = {}
    context_params: dict[str, int | float] = {}

    @property
    def gpu_layers(self) -> int | None:
        return self.placement.gpu_layers

    @property
    def needs_flash_attn(self) -> bool:
        is_split = self.placement.split_mode == "tensor" and self.placement.is_offloaded
        return is_split or self.cache_types[1] not in ("f32", "f16", "bf16")

    def load(self, *, copy: Path | None = None, dry_run: bool = False) -> Weights:
        return Weights(
            self.path,
            self.fitted_placement or self.placement,
            copy=copy,
            instructions=self.kernel_set.instructions,
            repack=self.kernels.repack,
            load_mode=self.load_mode,
            with_head=self.with_head,
            is_head=bool(self.head_kind),
            dry_run=dry_run,
            kv_overrides=self.kv_overrides,
            extra_params=self.model_params,
        )

    def with_kernels(self, changes: Mapping[str, object]) -> "ModelSetup":
        kernels = self.kernels.model_copy(update=changes)
        return self.model_copy(update={"kernels": kernels})

    def key(self, *, with_kernels: bool = True) -> str:
        """Names the model's contents on this machine and build, wherever the file is kept."""
        machine = [library.build(), str(usable_cores()), *map(str, local_devices())]
        kernels = self.kernels.model_dump_json() if with_kernels else ""
        placement = self.placement
        optional = {
            "devices": placement.device_names,
            "split": placement.tensor_split,
            "cpu_moe": placement.cpu_moe,
            "workers": placement.workers,
            "cache": self.cache_types != _PLAIN_CACHE and self.cache_types,
            "snapshots": self.snapshots != DEFAULT_SNAPSHOTS and str(self.snapshots),
            "kernels": self.kernel_set.instructions,
            "head": with_kernels and self.with_head,
            "mode": placement.split_mode != "layer" and (placement.split_mode, placement.main_gpu),
            "tensors": placement.overrides,
            "metadata": self.kv_overrides,
            "context": self.context_params,
        }
        # What is not in use adds nothing, so that a new setting leaves old keys as they were.
        in_use = [f"{name}={value}" for name, value in optional.items() if value]
        layers = self.gpu_layers and max(self.gpu_layers, FITTED_LAYERS)
        return digest(fingerprint(self.path), str(layers), kernels, *machine, *in_use)


class Setup(BaseModel):
    target: ModelSetup
    draft: ModelSetup | None
    learned_head: Path | None = None
    offloaded_projector_bytes: int = 0
    """What a projector will take on the first GPU, beside the models."""

    @property
    def models(self) -> list[ModelSetup]:
        return [self.target, self.draft] if self.draft else [self.target]

    def key(self) -> str:
        parts = [self.target.key(), self.draft.key() if self.draft else ""]
        if self.learned_head:
            parts.append("learned")
        return digest(*parts)


def check_kinds(config: ModelConfig, setup: Setup) -> None:
    """Checks that each head which --spec-type names is at hand."""
    found_kinds: set[str] = set()
    if setup.draft and setup.draft.head_kind:
        found_kinds.add(setup.draft.head_kind)
    if setup.target.with_head:
        found_kinds.add("mtp")
    path = setup.draft.path if setup.draft else setup.target.path
    for kind in config.head_kinds:
        needed_kind = kind if kind in ("mtp", "eagle3") else "dflash"
        if needed_kind not in found_kinds:
            if config.names_draft_model:
                path = setup.target.path
            raise ConfigError(
                f"{path} has no {kind.upper()} head. Leave out --spec-type draft-{kind}."
            )
    if config.names_draft_model and setup.draft and setup.draft.head_kind:
        raise ConfigError(f"{path} is a head. Leave out --spec-type draft-simple.")


def learned_head_path(state_dir: Path, target: Path) -> Path:
    """Returns where `head train` puts the target's learned head, and where `serve` looks."""
    return state_dir / f"head-{digest(fingerprint(target))}.npz"


def find_learned_head(config: ModelConfig, setup: Setup) -> Path | None:
    """Returns the learned head's file. It is looked for only if the target has no better head."""
    has_other_head = setup.target.with_head or (setup.draft and setup.draft.head_kind)
    if config.head or has_other_head or not config.mtp:
        return config.head
    path = learned_head_path(config.state_dir, setup.target.path)
    return path if os.path.exists(path) else None  # noqa: PTH110  The folder may be unreadable.


def target_setup(config: ModelConfig, path: Path, *, has_draft: bool) -> ModelSetup:
    placement = target_placement(config)
    kernel_set = choose_kernel_set(config.kernels, path, placement, repack=config.repack)
    setup = ModelSetup(
        path=path,
        placement=placement,
        kernels=default_kernels(placement, kernel_set),
        kernel_set=kernel_set,
        cache_types=(config.cache_type_k, config.cache_type_v),
        load_mode=config.reading_mode,
        with_head=config.wants_head(has_draft=has_draft) and has_head(path),
        snapshots=config.state_snapshots,
        kv_overrides=config.override_kv,
        model_params=model_params(config),
        context_params=context_params(config, for_draft=False),
    )
    return _with_needed_attention(setup, config, for_draft=False)


def draft_setup(config: ModelConfig, path: Path) -> ModelSetup:
    placement = draft_placement(config)
    repack = config.repack if config.repack_draft is None else config.repack_draft
    kernel_set = choose_kernel_set(config.kernels, path, placement, repack=repack)
    kind = kind_of(path)
    if "mtp" in config.head_kinds and not config.names_draft_model and has_head(path):
        kind = "mtp"
    setup = ModelSetup(
        path=path,
        head_kind=kind,
        with_head=kind == "mtp",
        placement=placement,
        kernels=default_kernels(placement, kernel_set),
        kernel_set=kernel_set,
        cache_types=(config.cache_type_k_draft, config.cache_type_v_draft),
        load_mode=config.reading_mode,
        model_params=model_params(config),
        context_params=context_params(config, for_draft=True),
    )
    return _with_needed_attention(setup, config, for_draft=True)


def _with_needed_attention(
    setup: ModelSetup, config: ModelConfig, *, for_draft: bool
) -> ModelSetup:
    if not setup.needs_flash_attn:
        return setup
    if chosen_kernels(config, for_draft=for_draft).get("flash_attn") == "off":
        if setup.placement.split_mode == "tensor":
            cause = "-sm tensor"
        else:
            flag = "-ctvd" if for_draft else "-ctv"
            cause = f"{flag} {setup.cache_types[1]}"
        raise ConfigError(f"{cause} needs flash attention. Leave out either that or -fa off.")
    return setup.with_kernels({"flash_attn": "on"})


def default_kernels(placement: Placement, kernel_set: KernelSet) -> Kernels:
    """Returns the kernels to use until calibration says otherwise.

    On a CPU, stock flash attention works through a narrow batch one row at a time, which makes it
    the slower choice for exactly the passes that decoding and verifying are made of. Our own
    attention takes its place.
    """
    kernels = Kernels(threads=usable_cores(), flash_attn="auto", repack=True)
    if placement.is_offloaded:
        return kernels
    return kernels.model_copy(update={"flash_attn": "on" if kernel_set.instructions else "off"})


def chosen_kernels(config: ModelConfig, *, for_draft: bool) -> dict[str, object]:
    """Returns the fields of `Kernels` that the user has set."""
    threads = config.threads
    flash_attn = config.flash_attn
    repack = config.repack
    if for_draft:
        if config.threads_draft:
            threads = config.threads_draft
        if config.flash_attn_draft != "auto":
            flash_attn = config.flash_attn_draft
        if config.repack_draft is not None:
            repack = config.repack_draft
    chosen = {"threads": threads, "flash_attn": flash_attn, "repack": repack}
    return {name: value for name, value in chosen.items() if value not in (None, "auto")}
