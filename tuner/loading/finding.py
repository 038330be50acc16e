"""Finds the files of the models that the settings name, and fetches those that are on the hub."""

from pathlib import Path
from typing import TypedDict

from spectune.runtime.backends.llama.heads.kinds import has_head, kind_of
from spectune.runtime.backends.llama.model.tensors import check_gguf
from spectune.runtime.errors import ConfigError
from spectune.tuner.config import DEFAULT_DRAFT, DEFAULT_TARGET, ModelConfig
from spectune.tuner.loading.hub.pull import pull, pull_head


class _Access(TypedDict):
    token: str | None
    offline: bool


def find_target(config: ModelConfig) -> Path:
    reference = DEFAULT_TARGET if config.hf_repo is None else config.hf_repo
    return config.model or pull(reference, config.cache_dir, file=config.hf_file, **_access(config))


def find_models(config: ModelConfig) -> tuple[Path, Path | None]:
    """The target's file and the draft's."""
    draft = config.model_draft or config.hf_repo_draft
    cache, kinds = config.cache_dir, config.head_kinds
    if not config.model and config.hf_repo is None:
        draft = draft or DEFAULT_DRAFT
    for local in config.model, draft:
        if isinstance(local, Path):  # Before any long download.
            check_gguf(local)

    path, access = find_target(config), _access(config)
    if kind := kind_of(path):
        raise ConfigError(f"{path} is a head ({kind}). Name it with -md, and its model with -m.")
    if isinstance(draft, str):
        head = pull_head(draft, cache, kinds, **access) if kinds else None
        return path, head or pull(draft, cache, **access)
    return path, draft or find_head_beside(config, path)


def find_head_beside(config: ModelConfig, target: Path) -> Path | None:
    """The head in the target's repository, unless the target's own file has one."""
    kinds = config.head_kinds
    has_own = has_head(target) and set(kinds) <= {"mtp"}
    if not config.hf_repo or not config.mtp or has_own:
        return None
    return pull_head(config.hf_repo, config.cache_dir, kinds, **_access(config))


def _access(config: ModelConfig) -> _Access:
    token = config.hf_token.get_secret_value() if config.hf_token else None
    return {"token": token, "offline": config.offline}
