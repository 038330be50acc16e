"""Resolves `REPO[:QUANT]` to a GGUF file on this machine."""

import re
import shutil
from contextlib import suppress
from pathlib import Path

import structlog

from spectune.runtime.backends.llama import library
from spectune.runtime.errors import ConfigError, SpectuneError
from spectune.tuner.loading.hub.choose import choose_head, choose_model, choose_projector, parts_of
from spectune.tuner.loading.hub.convert import DIRECT_TYPES, check_supported, convert
from spectune.tuner.loading.hub.repository import Repository
from spectune.tuner.util.files import replacing, scratch_beside, write_atomically

_DEFAULT_CONVERSION = "Q8_0"
_CONFIG_FILES = (
    r"((generation_|tokenizer_)?config|tokenizer|special_tokens_map)\.json|chat_template\.jinja"
)

_log = structlog.get_logger()


def pull(
    reference: str,
    cache_dir: Path,
    *,
    file: str | None = None,
    token: str | None = None,
    offline: bool = False,
) -> Path:
    """Returns the model's local file. It touches the network only the first time.

    `file` overrides the choice by quantisation.
    """
    repo = Repository(reference, cache_dir, token=token, offline=offline)
    if file := file or repo.file:
        return _pull_named(repo, file)
    # Written last, so it only ever names a model that is whole, with every part of it.
    pointer = repo.folder / f"{repo.quantisation or 'default'}.ref"
    if cached := _follow(pointer):
        return cached
    converted = _converted_path(repo)
    if converted.exists():
        return converted
    try:
        with repo.fetching():
            path = _follow(pointer) or _fetch(repo)
            is_ours = path.is_relative_to(repo.folder)
            stored_path = path.relative_to(repo.folder) if is_ours else path
            write_atomically(pointer, str(stored_path), is_private=False)
            return path
    except SpectuneError as error:
        shared = _from_shared_cache(repo)
        if not shared:
            raise
        _log.info("using the Hugging Face cache", path=str(shared), reason=str(error))
        return shared


def pull_head(
    reference: str,
    cache_dir: Path,
    kinds: tuple[str, ...] = (),
    *,
    token: str | None = None,
    offline: bool = False,
) -> Path | None:
    """Returns the repository's head of one of those kinds, or of any kind if none is given.

    If none is given, it goes by the files that were there when the model was fetched.
    """
    repo = Repository(reference, cache_dir, token=token, offline=offline)
    name = choose_head(repo.known_files(), repo.quantisation, kinds)
    if name and (cached := repo.cached([name])):
        return cached
    if not kinds and (repo.is_offline or not name):
        return None
    with repo.fetching():
        name = choose_head(repo.files(), repo.quantisation, kinds)
        return repo.download([name])[0] if name else None


def pull_projector(
    reference: str, cache_dir: Path, model: Path, *, token: str | None = None, offline: bool = False
) -> Path | None:
    """Returns the model's projector, if the repository had one when the model was fetched."""
    repo = Repository(reference, cache_dir, token=token, offline=offline)
    files = repo.known_files()
    model_names = [name for name in files if model.as_posix().endswith(f"/{name}")]
    name = choose_projector(files, max(model_names, key=len, default=model.name))
    if not name:
        return None
    if cached := repo.cached([name]):
        return cached
    with repo.fetching():
        repo.files()
        return repo.download([name])[0]


def _pull_named(repo: Repository, file: str) -> Path:
    if cached := repo.cached(parts_of(file)):
        return cached
    with repo.fetching():
        files = repo.files()
        if file not in files:
            ggufs = ", ".join(name for name in files if name.endswith(".gguf")) or "no GGUF"
            raise ConfigError(f"{repo.name} has no file {file}. It has: {ggufs}.")
        return repo.download(parts_of(file))[0]


def _from_shared_cache(repo: Repository) -> Path | None:
    with suppress(ConfigError):
        files = sorted(repo.shared_files())
        if name := choose_model(files, repo.quantisation, repo.name):
            return repo.cached(parts_of(name))
    return None


def _follow(pointer: Path) -> Path | None:
    try:
        path = pointer.parent / pointer.read_text(encoding="utf-8")
    except OSError:
        return None
    return path if path.is_file() else None


def _fetch(repo: Repository) -> Path:
    for leftover in repo.folder.glob(".*.part"):  # From a process that was killed outright.
        leftover.unlink()
    files = repo.files()
    if name := choose_model(files, repo.quantisation, repo.name):
        return repo.cached(parts_of(name)) or repo.download(parts_of(name))[0]
    path = _converted_path(repo)
    if not path.exists():
        _convert(repo, files, path)
    return path


def _converted_path(repo: Repository) -> Path:
    name = repo.name.partition("/")[2]
    return repo.folder / f"{name}-{repo.quantisation or _DEFAULT_CONVERSION}.gguf"


def _convert(repo: Repository, files: list[str], path: Path) -> None:
    quantisation = repo.quantisation or _DEFAULT_CONVERSION
    if quantisation not in library.quantisations():
        known = ", ".join(library.quantisations())
        raise ConfigError(f"Cannot convert {repo.name} to {quantisation}. Choose from: {known}.")
    weights = [name for name in files if re.fullmatch(r"model[^/]*\.safetensors", name)]
    if not weights:
        raise ConfigError(f"{repo.name} has neither GGUF nor safetensors weights.")
    source = path.parent / "checkpoint"
    name = repo.name.partition("/")[2]
    repo.download([file for file in files if re.fullmatch(_CONFIG_FILES, file)], source)
    check_supported(source, repo.name)
    repo.download(weights, source)
    with replacing(path, is_private=False) as scratch:
        if quantisation in DIRECT_TYPES:
            convert(source, scratch, name=name, quantisation=quantisation)
        else:
            with scratch_beside(path) as unquantised:
                convert(source, unquantised, name=name, quantisation="BF16")
                _log.info("quantising, which can take minutes", model=name, to=quantisation)
                library.quantise(unquantised, scratch, quantisation)
    shutil.rmtree(source)
