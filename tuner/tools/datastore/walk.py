"""Which files a folder contributes."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pathspec import GitIgnoreSpec

from spectune.runtime.errors import ConfigError
from spectune.tuner.util.reading import read_text

_IGNORE_FILES = (".gitignore", ".ignore")
"""The later one wins."""
_END = "\0"
"""A last part for paths and patterns, which no file's name can hold."""

Skip = Callable[[str], None]
"""A callback that is told why something in a folder was left out."""


@dataclass(frozen=True, slots=True)
class Selection:
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    obeys_ignore_files: bool = True


@dataclass(frozen=True, slots=True)
class Source:
    path: Path
    size_bytes: int
    is_named: bool
    """The user asked for this very file, so leaving it out would be an error."""


@dataclass(frozen=True, slots=True)
class _Rules:
    folder: Path
    patterns: GitIgnoreSpec

    def verdict(self, path: Path, is_folder: bool) -> bool | None:
        """Returns whether the last pattern to match is a plain one, and not a negation (`!`).

        It returns None if no pattern matches.
        """
        relative = path.relative_to(self.folder).as_posix()
        kind = "folder" if is_folder else ""
        return self.patterns.check_file(f"{relative}/{_END}{kind}").include


def find_sources(paths: Sequence[Path], selection: Selection, skip: Skip) -> list[Source]:
    """Returns each file once, in an order that depends only on the names."""
    sources: dict[Path, Source] = {}
    for path in paths:
        if path.is_dir():
            for source in _Walk(path.resolve(), selection, skip).sources():
                sources.setdefault(source.path, source)
        elif path.is_file():
            sources[path.resolve()] = Source(path, path.stat().st_size, is_named=True)
        else:
            fault = "is neither a file nor a folder" if path.exists() else "does not exist"
            raise ConfigError(f"{path} {fault}.")
    return list(sources.values())


class _Walk:
    def __init__(self, root: Path, selection: Selection, skip: Skip) -> None:
        self._root = root
        self._selection = selection
        self._skip = skip
        self._include = _from_flag("--include", selection.include or ("*",), root)
        self._exclude = _from_flag("--exclude", selection.exclude, root)

    def sources(self) -> Iterator[Source]:
        return self._descend(self._root, self._inherited())

    def _inherited(self) -> list[_Rules]:
        """Returns the rules from further up the repository, unless they ignore the named folder."""
        lineage = [self._root, *self._root.parents]
        repositories = (level for level, folder in enumerate(lineage) if (folder / ".git").exists())
        repository_level = next(repositories, 0)
        rules: list[_Rules] = []
        for level in range(repository_level, 0, -1):
            rules += self._rules_in(lineage[level])
            if _is_ignored(rules, lineage[level - 1], is_folder=True):
                return []
        return rules

    def _descend(self, folder: Path, rules: list[_Rules]) -> Iterator[Source]:
        try:
            with os.scandir(folder) as listing:
                entries = sorted(listing, key=lambda entry: entry.name)
        except OSError as error:
            self._skip(f"Could not list {folder}: {error.strerror}.")
            return
        rules = rules + self._rules_in(folder)
        for entry in entries:
            path = folder / entry.name
            is_folder = entry.is_dir(follow_symlinks=False)
            # Hidden files are where secrets are kept, and a datastore holds its text readably.
            if entry.name.startswith(".") or _is_ignored([*rules, self._exclude], path, is_folder):
                continue
            if is_folder:
                yield from self._descend(path, rules)
            elif entry.is_file(follow_symlinks=False) and self._include.verdict(path, False):
                try:
                    yield Source(path, entry.stat().st_size, is_named=False)
                except OSError as error:
                    self._skip(f"Could not read {path}: {error.strerror}.")

    def _rules_in(self, folder: Path) -> list[_Rules]:
        if not self._selection.obeys_ignore_files:
            return []
        files = [folder / name for name in _IGNORE_FILES if (folder / name).is_file()]
        lines = [line for file in files for line in read_text(file).split("\n")]
        patterns = [_whole_path(line) for line in lines if _is_pattern(line)]
        return [_Rules(folder, GitIgnoreSpec.from_lines(patterns))] if patterns else []


def _is_ignored(rules: list[_Rules], path: Path, is_folder: bool) -> bool:
    for folder_rules in reversed(rules):
        verdict = folder_rules.verdict(path, is_folder)
        if verdict is not None:
            return verdict
    return False


def _is_pattern(line: str) -> bool:
    """Returns whether the line is a well-formed pattern.

    git passes over a malformed line, where pathspec would refuse the whole file.
    """
    try:
        patterns = GitIgnoreSpec.from_lines([line]).patterns
    except ValueError:
        return False
    return any(pattern.include is not None for pattern in patterns)


def _whole_path(pattern: str) -> str:
    """Makes a pattern speak of a path itself, as git's do. pathspec's also take in all below it.

    So `!src/` would bring back every ignored file in `src`, and `data/**` would take `data` itself.
    """
    negation = "!" if pattern.startswith("!") else ""
    glob = pattern.removeprefix("!")
    if not glob.endswith("\\ "):
        glob = glob.rstrip()
    kind = "folder" if glob.endswith("/") else "*"
    glob = glob.removesuffix("/")
    if "/" not in glob:
        glob = f"**/{glob}"
    if glob.endswith("/**"):
        glob += "/*"
    return f"{negation}{glob}/{_END}{kind}"


def _from_flag(flag: str, patterns: tuple[str, ...], root: Path) -> _Rules:
    for pattern in patterns:
        if not _is_pattern(pattern):
            raise ConfigError(f"{flag} {pattern!r} is not a pattern as .gitignore has them.")
    return _Rules(root, GitIgnoreSpec.from_lines(patterns))
