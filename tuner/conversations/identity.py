"""What a saved state is good for. llama.cpp checks only its shapes, which many models share."""

from pathlib import Path
from typing import NamedTuple

from spectune.runtime.backends.llama import library
from spectune.runtime.backends.llama.model.tensors import parts_of
from spectune.tuner.loading.fingerprint import digest, fingerprint
from spectune.tuner.loading.setup import ModelSetup, Setup

_PLACES = 256
"""A fine-tune may differ from its base in only a few of the matrices."""


class Identity(NamedTuple):
    target: str
    drafters: str


def identity_of(setup: Setup) -> Identity:
    drafters = _model_identity(setup.draft) if setup.draft else ""
    return Identity(_model_identity(setup.target), drafters)


def _model_identity(model: ModelSetup) -> str:
    """Each of these changes the keys and values that a text gives, or how they are laid out."""
    settings = (
        library.state_version(),
        model.cache_types,
        model.kernels.flash_attn == "off",
        model.kernel_set.name,
        model.kv_overrides,
        sorted(item for item in model.context_params.items() if _is_about_positions(item[0])),
    )
    return digest(repr(settings), *map(_contents, parts_of(model.path)))


def _is_about_positions(parameter: str) -> bool:
    return parameter.startswith(("rope", "yarn"))


def _contents(path: Path) -> str:
    return fingerprint(path, _PLACES)
