"""The models that have been fetched, in our cache and in Hugging Face's, and their removal."""

import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from spectune.runtime.errors import ConfigError
from spectune.tuner.loading.hub.choose import (
    choose_head,
    choose_model,
    choose_projector,
    models_among,
    parts_of,
)
from spectune.tuner.loading.hub.repository import Repository, shared_cache

_QUANTISATION = re.compile(r"[-.]((UD-)?([IT]?Q|B?F|[A-Z]{2}FP)\d\w*)[-.]", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Fetched:
    reference: str
    """What -hf takes for it."""
    name: str
    """The file's name in its repository."""
    path: Path
    size_bytes: int
    head: Path | None
    projector: Path | None


def fetched_models(cache_dir: Path) -> Iterator[Fetched]:
    folders = [*cache_dir.glob("models/*--*"), *shared_cache().glob("models--*--*")]
    names = {folder.name.removeprefix("models--").replace("--", "/", 1) for folder in folders}
    for name in sorted(names, key=str.lower):
        with suppress(ConfigError):  # That folder is no repository's.
            yield from _models_of(Repository(name, cache_dir, token=None, offline=True))


def find_fetched(reference: str, cache_dir: Path) -> Fetched:
    """Unlike -hf, it picks none of several by default."""
    repo = Repository(reference, cache_dir, token=None, offline=True)
    models = {model.name: model for model in _models_of(repo)}
    names = list(models)
    if repo.file:
        names = [name for name in names if name == parts_of(repo.file)[0]]
    elif repo.quantisation:
        tagged = f":{repo.quantisation}"
        names = [name for name in names if models[name].reference.endswith(tagged)]
    if len(names) == 1:
        return models[names[0]]
    if not models:
        raise ConfigError(f"Nothing of {repo.name} has been fetched. `spectune models` lists all.")
    choices = ", ".join(model.reference for model in models.values())
    raise ConfigError(f"{reference} is not one fetched model. Name one of: {choices}.")


def remove(model: Fetched, cache_dir: Path) -> None:
    """A repository's last model takes its heads and projectors with it. Only GGUF files go."""
    repo = Repository(model.reference, cache_dir, token=None, offline=True)
    with repo.fetching():
        files = _files_of(repo)
        is_last = models_among(list(files)) == [model.name]
        for name in list(files) if is_last else parts_of(model.name):
            (repo.folder / name).unlink(missing_ok=True)
            _remove_shared(repo.shared_home, name)
    if is_last:
        shutil.rmtree(repo.folder)


def _models_of(repo: Repository) -> Iterator[Fetched]:
    files = _files_of(repo)
    names = sorted(files)
    for name in models_among(names):
        head = choose_head(names, "", ())
        yield Fetched(
            reference=_reference(repo.name, name, names),
            name=name,
            path=files[name],
            size_bytes=sum(files[part].stat().st_size for part in parts_of(name) if part in files),
            head=files[head] if head and head != name else None,
            projector=files.get(choose_projector(names, name) or ""),
        )


def _files_of(repo: Repository) -> dict[str, Path]:
    ours = {path.relative_to(repo.folder).as_posix(): path for path in repo.folder.rglob("*.gguf")}
    return ours | repo.shared_files()


def _reference(repo: str, name: str, names: list[str]) -> str:
    """Names it by its quantisation where that picks this very file, and else by its address."""
    for tag, *_ in _QUANTISATION.findall(name)[-1:]:
        if choose_model(names, tag, repo) == name:
            return f"{repo}:{tag.upper()}"
    return f"hf.co/{repo}/blob/main/{name}"


def _remove_shared(home: Path, name: str) -> None:
    """There a file is a link in each revision's snapshot, to a blob that others may share."""
    links = [snapshot / name for snapshot in home.glob("snapshots/*")]
    blobs = {link.resolve() for link in links if link.is_symlink()}
    for link in links:
        link.unlink(missing_ok=True)
    still_linked = {link.resolve() for link in home.glob("snapshots/**/*")}
    for blob in blobs - still_linked:
        if blob.is_relative_to(home.resolve()):
            blob.unlink(missing_ok=True)
