"""One repository on Hugging Face, and what this machine has of it."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import huggingface_hub
from filelock import FileLock, Timeout
from huggingface_hub import constants

from spectune.runtime.errors import ConfigError, SpectuneError
from spectune.tuner.config.reference import parse_reference
from spectune.tuner.loading.hub.failures import explained
from spectune.tuner.util.files import default_cache_dir, write_atomically

_CONVERSION_COPIES = 2.5
"""A checkpoint, a GGUF of the same size and its quantised copy are on disk together."""


def shared_cache() -> Path:
    """Returns the Hugging Face cache, which llama-server uses too."""
    return Path(os.environ.get("LLAMA_CACHE") or constants.HF_HUB_CACHE).absolute()


class Repository:
    def __init__(self, reference: str, cache_dir: Path, token: str | None, offline: bool) -> None:
        self.name, self.quantisation, self.file = parse_reference(reference)
        self.folder = (cache_dir / "models" / self.name.replace("/", "--")).absolute()
        """spectune's own folder, which holds conversions and notes of what was chosen."""
        self.is_offline = offline or constants.HF_HUB_OFFLINE
        self._token = token
        self._endpoint = (os.environ.get("MODEL_ENDPOINT") or constants.ENDPOINT).rstrip("/")
        self._revision: str | None = None
        self._listing = self.folder / "files.txt"
        self._sizes: dict[str, int] = {}
        self._shared = shared_cache()
        self.shared_home = self._shared / f"models--{self.name.replace('/', '--')}"
        self._downloads_to = None if cache_dir == default_cache_dir() else self.folder

    def files(self) -> list[str]:
        """Asks the hub for the repository's file names, and keeps the list for `known_files`."""
        if self.is_offline:
            raise ConfigError(f"What is asked of {self.name} is not cached, and this is offline.")
        hub = huggingface_hub.HfApi(self._endpoint, token=self._token)
        # Unlike this call, the client's `list_repo_tree` waits for ever.
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        info = hub.model_info(self.name, files_metadata=True, timeout=timeout)
        self._sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
        files = list(self._sizes)
        write_atomically(self._listing, "\n".join(files), is_private=False)
        return files

    def known_files(self) -> list[str]:
        """Returns the files that the hub last listed, or else those that the shared cache holds."""
        if self._listing.exists():
            return self._listing.read_text(encoding="utf-8").splitlines()
        return sorted(self.shared_files())

    def shared_files(self) -> dict[str, Path]:
        """Returns the GGUF files of the main branch in the Hugging Face cache."""
        main_ref = self.shared_home / "refs/main"
        if not main_ref.is_file():
            return {}
        revision = main_ref.read_text(encoding="utf-8").strip()
        snapshot = self.shared_home / "snapshots" / revision
        paths = [path for path in snapshot.rglob("*.gguf") if path.is_file()]
        return {path.relative_to(snapshot).as_posix(): path for path in paths}

    def cached(self, names: Sequence[str]) -> Path | None:
        """Returns the first file's path, if all the files are cached in one place."""
        shared = self.shared_files()
        if all(name in shared for name in names):
            return shared[names[0]]
        is_ours = all((self.folder / name).is_file() for name in names)
        return self.folder / names[0] if is_ours else None

    def download(self, names: Sequence[str], folder: Path | None = None) -> list[Path]:
        """Downloads the files into the shared cache, unless the user has named another.

        All that this object downloads is of one revision, even if the repository changes meanwhile.
        """
        folder = folder or self._downloads_to
        self._discard_abandoned_downloads(folder)
        self._check_space(names, folder)
        paths = [self._download(name, folder) for name in names]
        if self._revision and not folder:  # The hub's client notes it only if asked for a branch.
            write_atomically(self.shared_home / "refs/main", self._revision, is_private=False)
        return paths

    def _check_space(self, names: Sequence[str], folder: Path | None) -> None:
        present = {} if folder else self.shared_files()
        missing = [
            name
            for name in names
            if name not in present and not (folder and (folder / name).exists())
        ]
        needed_bytes: float = sum(self._sizes.get(name, 0) for name in missing)
        if any(name.endswith(".safetensors") for name in missing):
            needed_bytes *= _CONVERSION_COPIES
        destination = folder or self._shared
        destination.mkdir(parents=True, exist_ok=True)
        free_bytes = shutil.disk_usage(destination).free
        if needed_bytes > free_bytes:
            raise ConfigError(
                f"{self.name} needs {needed_bytes / 1e9:.1f} GB in {destination}, which has "
                f"{free_bytes / 1e9:.1f} GB free. Make room, or name another --cache-dir."
            )

    def _download(self, name: str, folder: Path | None) -> Path:
        if not self._revision:
            url = huggingface_hub.hf_hub_url(self.name, name, endpoint=self._endpoint)
            found = huggingface_hub.get_hf_file_metadata(url, self._token, endpoint=self._endpoint)
            self._revision = found.commit_hash
        path = huggingface_hub.hf_hub_download(
            self.name,
            name,
            revision=self._revision,
            cache_dir=self._shared,
            local_dir=folder,
            token=self._token,
            endpoint=self._endpoint,
        )
        return Path(path)

    def _discard_abandoned_downloads(self, folder: Path | None) -> None:
        """Removes what killed downloads left, since the hub's client never resumes one."""
        if folder:
            for part in folder.glob(".cache/huggingface/**/*.incomplete"):
                part.unlink()
            return
        for part in self.shared_home.glob("blobs/*.incomplete"):
            blob = part.name.partition(".")[0]
            # Another program that is downloading the blob holds this.
            lock_path = self._shared / ".locks" / self.shared_home.name / f"{blob}.lock"
            lock = FileLock(lock_path, timeout=0)
            with suppress(Timeout), lock:
                part.unlink(missing_ok=True)

    @contextmanager
    def fetching(self) -> Iterator[None]:
        """Lets one process fetch at a time, and puts the hub's errors in plain words."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder / ".lock"):
                yield
        except SpectuneError:
            raise
        except Exception as error:  # The hub client passes on those of whichever library it uses.
            raise explained(error, self.name, self._token) from error
