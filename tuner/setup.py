"""Settles what will run, and how, from the settings, the machine and any calibration."""

import hashlib
import re
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from spectune.runtime.llama import library
from spectune.runtime.llama.weights import check_gguf
from spectune.tuner.config import DEFAULT_DRAFT, DEFAULT_TARGET, ModelConfig
from spectune.tuner.hardware import usable_cores
from spectune.tuner.hub.pull import pull

_FINGERPRINT_BYTES = 2**16
_FINGERPRINT_PLACES = 16


class Kernels(BaseModel):
    """The settings that change what a model's pass costs, and nothing else."""

    model_config = ConfigDict(frozen=True)

    threads: int
    flash_attn: Literal["on", "off", "auto"]
    repack: bool


class ModelSetup(BaseModel):
    path: Path
    gpu_layers: int | None
    kernels: Kernels

    def key(self, *, with_kernels: bool = True) -> str:
        """Names the model's contents on this machine and build, wherever the file is kept."""
        machine = [library.build(), str(usable_cores()), *map(str, library.devices())]
        kernels = self.kernels.model_dump_json() if with_kernels else ""
        return digest(_fingerprint(self.path), str(self.gpu_layers), kernels, *machine)


class Setup(BaseModel):
    target: ModelSetup
    draft: ModelSetup | None

    def key(self) -> str:
        return digest(self.target.key(), self.draft.key() if self.draft else "")


def find_models(config: ModelConfig) -> tuple[Path, Path | None]:
    """The target's file and the draft's, fetched if need be."""
    target, draft = config.model or config.hf_repo, config.model_draft or config.hf_repo_draft
    if target is None:
        target, draft = DEFAULT_TARGET, draft or DEFAULT_DRAFT
    for local in target, draft:
        if isinstance(local, Path):  # Before any long download.
            check_gguf(local)

    def locate(model: Path | str) -> Path:
        return model if isinstance(model, Path) else pull(model, config.cache_dir)

    return locate(target), locate(draft) if draft else None


def default_kernels(gpu_layers: int | None) -> Kernels:
    """Until calibration says otherwise.

    On a CPU, flash attention works through a narrow batch one row at a time, which makes it the
    slower choice for exactly the passes that decoding and verifying are made of.
    """
    on_gpu = gpu_layers != 0 and any(device.is_gpu for device in library.devices())
    return Kernels(threads=usable_cores(), flash_attn="auto" if on_gpu else "off", repack=True)


def chosen_kernels(config: ModelConfig, *, for_draft: bool) -> dict[str, object]:
    """The fields of `Kernels` that the user has set."""
    threads, flash_attn, repack = config.threads, config.flash_attn, config.repack
    if for_draft:
        threads = config.threads_draft or threads
        flash_attn = flash_attn if config.flash_attn_draft == "auto" else config.flash_attn_draft
        repack = repack if config.repack_draft is None else config.repack_draft
    chosen = {"threads": threads, "flash_attn": flash_attn, "repack": repack}
    return {name: value for name, value in chosen.items() if value not in (None, "auto")}


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]


def _fingerprint(path: Path) -> str:
    """Reads a megabyte and not the whole file, which can take minutes."""
    size = path.stat().st_size
    fingerprint = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for place in range(_FINGERPRINT_PLACES):
            file.seek(size * place // _FINGERPRINT_PLACES)
            fingerprint.update(file.read(_FINGERPRINT_BYTES))
    # The first part of a split model can hold nothing but what its quantisations have in common.
    is_split = re.search(r"-00001-of-\d{5}\.gguf$", path.name)
    return fingerprint.hexdigest() + (path.name if is_split else "")
