"""One repository on Hugging Face, and what this machine has of it."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from filelock import FileLock
from huggingface_hub import constants
from huggingface_hub import errors as hub_errors

from spectune.runtime.errors import ConfigError, SpectuneError
from spectune.tuner.util.files import default_cache_dir, write_atomically

_REFERENCE = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(:(?P<quantisation>\w[\w-]*))?", re.ASCII)


class Repository:
    def __init__(self, reference: str, cache_dir: Path, token: str | None, offline: bool) -> None:
        if not (parsed := _REFERENCE.fullmatch(reference)):
            raise ConfigError(f"{reference!r} is not a model reference: write OWNER/NAME[:QUANT].")
        self.name, self.quantisation = parsed["repo"], (parsed["quantisation"] or "").upper()
        self.folder = (cache_dir / "models" / self.name.replace("/", "--")).absolute()
        """Ours: conversions, and notes of what was chosen."""
        self.is_offline = offline or constants.HF_HUB_OFFLINE
        self._token = token
        self._listing = self.folder / "files.txt"
        self._shared = Path(os.environ.get("LLAMA_CACHE") or constants.HF_HUB_CACHE).absolute()
        """The Hugging Face cache, which llama-server uses too."""
        self._downloads_to = None if cache_dir == default_cache_dir() else self.folder

    def files(self) -> list[str]:
        """Asks the hub."""
        if self.is_offline:
            raise ConfigError(f"What is asked of {self.name} is not cached, and this is offline.")
        files: list[str] = huggingface_hub.list_repo_files(self.name, token=self._token)
        write_atomically(self._listing, "\n".join(files))
        return files

    def known_files(self) -> list[str]:
        """What the hub last listed, or else what the shared cache holds."""
        if self._listing.exists():
            return self._listing.read_text(encoding="utf-8").splitlines()
        return sorted(self.shared_files())

    def shared_files(self) -> dict[str, Path]:
        """The GGUF files of the main branch in the Hugging Face cache."""
        home = self._shared / f"models--{self.name.replace('/', '--')}"
        if not (main := home / "refs/main").is_file():
            return {}
        snapshot = home / "snapshots" / main.read_text(encoding="utf-8").strip()
        found = filter(Path.is_file, snapshot.rglob("*.gguf"))
        return {each.relative_to(snapshot).as_posix(): each for each in found}

    def cached(self, names: Sequence[str]) -> Path | None:
        """The first, if all are in one place."""
        shared = self.shared_files()
        if all(name in shared for name in names):
            return shared[names[0]]
        is_ours = all((self.folder / name).is_file() for name in names)
        return self.folder / names[0] if is_ours else None

    def download(self, names: Sequence[str], folder: Path | None = None) -> list[Path]:
        """Into the shared cache, unless the user has named another."""
        to, shared, token = folder or self._downloads_to, self._shared, self._token
        get = huggingface_hub.hf_hub_download
        return [Path(get(self.name, e, cache_dir=shared, local_dir=to, token=token)) for e in names]

    @contextmanager
    def fetching(self) -> Iterator[None]:
        """One process at a time, with the hub's errors in plain words."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder / ".lock"):
                yield
        except (hub_errors.RepositoryNotFoundError, hub_errors.GatedRepoError) as error:
            raise ConfigError(
                f"Hugging Face has no repository {self.name} that you may read. Check the name; "
                "if it is gated or private, set HF_TOKEN."
            ) from error
        except SpectuneError:
            raise
        except Exception as error:  # The hub client passes on those of whichever library it uses.
            reason = " ".join(str(error).split()) or type(error).__name__
            raise SpectuneError(f"Could not fetch {self.name}: {reason}") from error
