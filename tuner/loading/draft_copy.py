"""A draft model drafts from a smaller copy of itself. On a CPU its pass waits on memory.

The copy proposes slightly worse tokens far sooner, and the target's text cannot depend on them.
"""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import structlog

from spectune.runtime.backends.llama import library
from spectune.runtime.backends.llama.model.tensors import type_bytes
from spectune.runtime.backends.llama.model.weights import Weights
from spectune.runtime.errors import ConfigError
from spectune.tuner.loading.fingerprint import digest, fingerprint
from spectune.tuner.loading.setup import ModelSetup
from spectune.tuner.util.files import replacing

_TYPE = "Q5_0"
"""With four bits, or a cut vocabulary, more drafts are lost than the time is worth."""
_WIDE_TYPES = ("f32", "f16", "bf16", "q8_0")
_MIN_WIDE_SHARE = 0.9
_MIN_BYTES = 64 * 2**20
"""Much of a smaller model stays in the CPU's cache."""

_log = structlog.get_logger()


def load_draft(setup: ModelSetup, cache_dir: Path) -> Weights:
    """Loads the copy, which it makes the first time. Failing that, it loads the file itself."""
    if not _would_gain(setup):
        return setup.load()
    copy = copy_path(setup.path, cache_dir)
    try:
        if not copy.exists():
            _write_copy(setup.path, copy)
        weights = setup.load(copy=copy)
    except (OSError, ConfigError, subprocess.CalledProcessError) as error:
        with suppress(OSError):  # If it is damaged, the next start makes it again.
            copy.unlink()
        _log.warning("drafting without a smaller copy", path=str(setup.path), reason=str(error))
        return setup.load()
    _log.info("drafting from a smaller copy", path=str(copy))
    return weights


def copy_path(model: Path, cache_dir: Path) -> Path:
    return cache_dir / "drafts" / f"{digest(fingerprint(model))}-{_TYPE}.gguf"


def _would_gain(setup: ModelSetup) -> bool:
    """A GPU waits on launches instead, and stock kernels are slower on that type."""
    if setup.head_kind or setup.placement.is_offloaded or not setup.kernel_set.instructions:
        return False
    sizes = type_bytes(setup.path)
    wide_bytes = sum(sizes[name] for name in _WIDE_TYPES)
    return wide_bytes >= max(_MIN_BYTES, _MIN_WIDE_SHARE * sizes.total())


def _write_copy(source: Path, copy: Path) -> None:
    """llama.cpp's quantiser aborts on some models that it can run, so it has its own process."""
    with replacing(copy) as scratch:
        command = [sys.executable, "-P", "-m", __name__, str(source), str(scratch)]
        subprocess.run(command, check=True, capture_output=True)


if __name__ == "__main__":
    library.quantise(Path(sys.argv[1]), Path(sys.argv[2]), _TYPE, is_pure=True)
