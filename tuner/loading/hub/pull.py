"""Resolves `REPO[:QUANT]` to a GGUF file on this machine."""

import re
import shutil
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
_PREFERRED_DOWNLOAD = "Q4_K_M"  # As llama-server's -hf.
_DEFAULT_CONVERSION = "Q8_0"

_log = structlog.get_logger()


def pull(reference: str, cache_dir: Path) -> Path:
    """Touches the network only if the model is not cached. `HF_TOKEN` opens gated repositories."""
    parsed = _REFERENCE.fullmatch(reference)
    if not parsed:
        raise ConfigError(f"{reference!r} is not a model reference: write OWNER/NAME[:QUANT].")
    repo, quantisation = parsed["repo"], (parsed["quantisation"] or "").upper()
    folder = (cache_dir / "models" / repo.replace("/", "--")).absolute()
    # Written last, so it only ever names a model that is whole, with every part of it.
    pointer = folder / f"{quantisation or 'default'}.ref"
    if cached := _follow(pointer):
        return cached
    if (converted := _converted_path(repo, quantisation, folder)).exists():
        return converted
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            path = _follow(pointer) or _fetch(repo, quantisation, folder)
            write_atomically(pointer, path.relative_to(folder).as_posix())
            return path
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
    files = huggingface_hub.list_repo_files(repo)
    if ggufs := [name for name in files if name.endswith(".gguf") and "mmproj" not in name.lower()]:
        return _download(repo, choose_files(ggufs, quantisation, repo), folder)[0]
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
