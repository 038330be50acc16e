"""Resolves `REPO[:QUANT]` to a GGUF file on this machine."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
import structlog
from filelock import FileLock
from huggingface_hub import errors as hub_errors

from spectune.runtime.errors import ConfigError, SpectuneError
from spectune.runtime.llama import library
from spectune.tuner.loading.hub.convert import DIRECT_TYPES, check_supported, convert
from spectune.tuner.util.files import replacing, scratch_beside, write_atomically

_REFERENCE = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(:(?P<quantisation>\w[\w-]*))?", re.ASCII)
_PART = re.compile(r"-\d{5}-of-\d{5}\.gguf$")
_HEADS = ("mtp", "dspark", "dflash", "eagle3")
"""A repository's head has one of these and a hyphen in its name. The first are preferred."""
_LISTING = "files.txt"
_PREFERRED_DOWNLOAD = "Q4_K_M"  # As llama-server's -hf.
_DEFAULT_CONVERSION = "Q8_0"

_log = structlog.get_logger()


def pull(reference: str, cache_dir: Path) -> Path:
    """Touches the network only if the model is not cached. `HF_TOKEN` opens gated repositories."""
    repo, quantisation, folder = _parse(reference, cache_dir)
    # Written last, so it only ever names a model that is whole, with every part of it.
    pointer = folder / f"{quantisation or 'default'}.ref"
    if cached := _follow(pointer):
        return cached
    if (converted := _converted_path(repo, quantisation, folder)).exists():
        return converted
    with _fetching(repo, folder):
        path = _follow(pointer) or _fetch(repo, quantisation, folder)
        write_atomically(pointer, path.relative_to(folder).as_posix())
        return path


def pull_head(reference: str, cache_dir: Path, kinds: tuple[str, ...] = ()) -> Path | None:
    """The repository's head of one of those kinds, or with none of any kind.

    With none, it goes by the files that were there when the model was fetched.
    """
    repo, quantisation, folder = _parse(reference, cache_dir)
    if name := _choose_head(folder, quantisation, kinds):
        if (folder / name).is_file():
            return folder / name
    elif not kinds:
        return None
    with _fetching(repo, folder):
        _list(repo, folder)
        name = _choose_head(folder, quantisation, kinds)
        return _download(repo, [name], folder)[0] if name else None


def _choose_head(folder: Path, quantisation: str, kinds: tuple[str, ...]) -> str | None:
    listing = folder / _LISTING
    files = listing.read_text(encoding="utf-8").splitlines() if listing.exists() else []
    for kind in [each if each in _HEADS else "dflash" for each in kinds] or _HEADS:
        if names := [e for e in files if e.endswith(".gguf") and f"{kind}-" in Path(e).name]:
            tags = [f"-{each}." for each in (quantisation, _DEFAULT_CONVERSION)]
            return max(sorted(names), key=lambda name: [tag in name.upper() for tag in tags])
    return None


def _parse(reference: str, cache_dir: Path) -> tuple[str, str, Path]:
    if not (parsed := _REFERENCE.fullmatch(reference)):
        raise ConfigError(f"{reference!r} is not a model reference: write OWNER/NAME[:QUANT].")
    folder = (cache_dir / "models" / parsed["repo"].replace("/", "--")).absolute()
    return parsed["repo"], (parsed["quantisation"] or "").upper(), folder


def _list(repo: str, folder: Path) -> list[str]:
    files: list[str] = huggingface_hub.list_repo_files(repo)
    write_atomically(folder / _LISTING, "\n".join(files))
    return files


@contextmanager
def _fetching(repo: str, folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            yield
    except (hub_errors.RepositoryNotFoundError, hub_errors.GatedRepoError) as error:
        raise ConfigError(
            f"Hugging Face has no repository {repo} that you may read. Check the name; "
            "if it is gated or private, set HF_TOKEN."
        ) from error
    except SpectuneError:
        raise
    except Exception as error:  # The hub client passes on the errors of whichever library it uses.
        reason = " ".join(str(error).split()) or type(error).__name__
        raise SpectuneError(f"Could not fetch {repo} into {folder}: {reason}") from error


def choose_files(files: list[str], quantisation: str, repo: str) -> list[str]:
    """One model's GGUF file, or all of its parts in order."""
    models = sorted(files, key=lambda name: (len(_PART.sub(".gguf", name)), name))
    tag = re.escape(quantisation or _PREFERRED_DOWNLOAD)
    tagged = [name for name in models if re.search(rf"(^|[-._/]){tag}[-./]", name, re.I)]
    if quantisation and not tagged:
        raise ConfigError(f"{repo} has no {quantisation} file. It has: {', '.join(models)}.")
    first = (tagged or models)[0]
    if not _PART.search(first):
        return [first]
    return [name for name in models if _PART.sub("", name) == _PART.sub("", first)]


def _follow(pointer: Path) -> Path | None:
    try:
        path = pointer.parent / pointer.read_text(encoding="utf-8")
    except OSError:
        return None
    return path if path.is_file() else None


def _fetch(repo: str, quantisation: str, folder: Path) -> Path:
    for leftover in folder.glob(".*.part"):  # From a process that was killed outright.
        leftover.unlink()
    files = _list(repo, folder)
    if ggufs := [name for name in files if name.endswith(".gguf") and "mmproj" not in name.lower()]:
        models = [e for e in ggufs if not any(f"{kind}-" in Path(e).name for kind in _HEADS)]
        return _download(repo, choose_files(models or ggufs, quantisation, repo), folder)[0]
    path = _converted_path(repo, quantisation, folder)
    if not path.exists():
        _convert(repo, files, quantisation or _DEFAULT_CONVERSION, path)
    return path


def _converted_path(repo: str, quantisation: str, folder: Path) -> Path:
    return folder / f"{repo.partition('/')[2]}-{quantisation or _DEFAULT_CONVERSION}.gguf"


def _download(repo: str, names: list[str], folder: Path) -> list[Path]:
    return [Path(huggingface_hub.hf_hub_download(repo, name, local_dir=folder)) for name in names]


def _convert(repo: str, files: list[str], quantisation: str, path: Path) -> None:
    if quantisation not in library.quantisations():
        known = ", ".join(library.quantisations())
        raise ConfigError(f"Cannot convert {repo} to {quantisation}. Choose from: {known}.")
    weights = [name for name in files if re.fullmatch(r"model[^/]*\.safetensors", name)]
    if not weights:
        raise ConfigError(f"{repo} has neither GGUF nor safetensors weights.")
    source, name = path.parent / "checkpoint", repo.partition("/")[2]
    settings = r"(config|tokenizer|tokenizer_config|special_tokens_map)\.json|chat_template\.jinja"
    _download(repo, [file for file in files if re.fullmatch(settings, file)], source)
    check_supported(source, repo)
    _download(repo, weights, source)
    with replacing(path) as scratch:
        if quantisation in DIRECT_TYPES:
            convert(source, scratch, name, quantisation)
        else:
            with scratch_beside(path) as unquantised:
                convert(source, unquantised, name, "BF16")
                _log.info("quantising, which can take minutes", model=name, to=quantisation)
                library.quantise(unquantised, scratch, quantisation)
    shutil.rmtree(source)
