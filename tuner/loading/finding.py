"""Finds the files of the models that the settings name, and fetches those that are on the hub.

The hub's client and the converter are slow to import, and a local file needs neither.
"""

from pathlib import Path
from typing import TypedDict

import structlog

from spectune.runtime.backends.llama.heads.kinds import has_head, kind_of
from spectune.runtime.backends.llama.model.tensors import check_gguf
from spectune.runtime.errors import ConfigError, SpectuneError
from spectune.tuner.config import DEFAULT_DRAFT, DEFAULT_TARGET, Config, ModelConfig
from spectune.tuner.config.reference import parse_reference

WITHOUT_IMAGES = "the repository's projector cannot be used, so images are refused"

_log = structlog.get_logger()


class _Access(TypedDict):
    token: str | None
    offline: bool


def find_target(config: ModelConfig) -> Path:
    if config.model:
        return config.model
    from spectune.tuner.loading.hub.pull import pull

    reference = DEFAULT_TARGET if config.hf_repo is None else config.hf_repo
    return pull(reference, config.cache_dir, file=config.hf_file, **_access(config))


def find_models(config: ModelConfig) -> tuple[Path, Path | None]:
    """Returns the target's file, and the draft model's or head's if there is one."""
    draft = config.model_draft or config.hf_repo_draft
    if not config.model and config.hf_repo is None:
        draft = draft or DEFAULT_DRAFT
    for local in config.model, draft:
        if isinstance(local, Path):  # Before any long download.
            check_gguf(local)

    target = find_target(config)
    if kind := kind_of(target):
        raise ConfigError(f"{target} is a head ({kind}). Name it with -md, and its model with -m.")
    if isinstance(draft, str):
        return target, _pull_draft(config, draft)
    return target, draft or find_head_beside(config, target)


def _pull_draft(config: ModelConfig, reference: str) -> Path:
    """Fetches the repository's head of a kind that the settings name, or else its model."""
    from spectune.tuner.loading.hub.pull import pull, pull_head

    access = _access(config)
    kinds = config.head_kinds
    if kinds and not parse_reference(reference).file:
        head = pull_head(reference, config.cache_dir, kinds, **access)
        if head:
            return head
    return pull(reference, config.cache_dir, **access)


def find_head_beside(config: ModelConfig, target: Path) -> Path | None:
    """Returns the head in the target's repository, unless the target's own file has one."""
    kinds = config.head_kinds
    has_own_head = has_head(target) and set(kinds) <= {"mtp"}
    if not config.hf_repo or not config.mtp or has_own_head:
        return None
    from spectune.tuner.loading.hub.pull import pull_head

    return pull_head(config.hf_repo, config.cache_dir, kinds, **_access(config))


def find_projector(config: Config, target: Path) -> Path | None:
    """Returns the projector that is named, or else the one in the target's repository."""
    if config.mmproj or not (config.hf_repo and config.mmproj_auto):
        return config.mmproj
    from spectune.tuner.loading.hub.pull import pull_projector

    try:
        return pull_projector(config.hf_repo, config.cache_dir, target, **_access(config))
    except SpectuneError as error:
        _log.warning(WITHOUT_IMAGES, reason=str(error))
        return None


def _access(config: ModelConfig) -> _Access:
    token = config.hf_token.get_secret_value() if config.hf_token else None
    return {"token": token, "offline": config.offline}
