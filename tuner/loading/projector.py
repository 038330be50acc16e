"""Opens the target's projector. Only then are mtmd and Pillow imported."""

from pathlib import Path
from typing import TYPE_CHECKING

import structlog

from spectune.runtime.backends.llama.context import LlamaContext
from spectune.runtime.backends.llama.devices.device import local_gpus
from spectune.runtime.backends.llama.model.tensors import check_gguf
from spectune.runtime.errors import ConfigError
from spectune.tuner.config import ImageConfig
from spectune.tuner.loading.finding import WITHOUT_IMAGES
from spectune.tuner.loading.fingerprint import fingerprint

if TYPE_CHECKING:
    from spectune.runtime.backends.llama.vision.projector import Projector

_log = structlog.get_logger()


def open_projector(config: ImageConfig, path: Path, target: LlamaContext) -> "Projector | None":
    """A bad projector stops the start only if the user named it."""
    try:
        projector = _open(config, path, target)
    except ConfigError as error:
        if config.mmproj:
            raise
        _log.warning(WITHOUT_IMAGES, reason=str(error))
        return None
    _log.info("projector loaded", path=str(path))
    return projector


def _open(config: ImageConfig, path: Path, target: LlamaContext) -> "Projector":
    check_gguf(path)
    try:
        from spectune.runtime.backends.llama.vision.projector import Options, Projector
    except FileNotFoundError as error:
        raise ConfigError(
            "llama-cpp-python was built without mtmd, which reads images. "
            "Install it again, without -DLLAVA_BUILD=OFF."
        ) from error
    is_target_on_gpu = any(gpu.name in target.weights.device_names for gpu in local_gpus())
    options = Options(
        threads=target.params.n_threads_batch,
        batch_size=target.batch_size,
        uses_gpu=config.mmproj_offload and is_target_on_gpu,
        min_tokens=config.image_min_tokens,
        max_tokens=config.image_max_tokens,
    )
    return Projector(path, target.weights, options, identity=fingerprint(path))
