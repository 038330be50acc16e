"""A race and its results so far, as race.json holds them."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from spectune.runtime.errors import ConfigError
from spectune.tuner.tools.bench.contender import Contender, Result
from spectune.tuner.tools.bench.probe import STOCK, Findings, KernelSet
from spectune.tuner.tools.bench.prompts import Prompt
from spectune.tuner.util.reading import parse_json, read_text

FILE_NAME = "race.json"


class RaceRound(Findings):
    """One contender's turn: a prompt for each client, all sent at once."""

    contender: str
    first_prompt: int
    tokens: int
    seconds: float
    """Until the last client has its whole answer."""


class Process(BaseModel):
    """A contender's server. The defaults stand for one of a race that was saved without these."""

    kernels: KernelSet = KernelSet()
    load_seconds: float | None = None
    resident_memory_bytes: int | None = None
    """After its latest turn."""


class Race(BaseModel):
    """The file of a finished race has `standings` too. They are derived, and never read back."""

    version: Literal[1, 2] = 2
    """Format 1 had one client, and no heats."""
    contenders: list[Contender]
    prompts: list[Prompt]
    max_tokens: int
    temperature: float
    clients: int = 1
    results: list[Result] = []
    heats: list[RaceRound] = []
    processes: dict[str, Process] = {}
    """By contender."""

    def process(self, contender: str) -> Process:
        return self.processes.get(contender, Process())

    def results_of(self, contender: str | None) -> list[Result]:
        own = (each for each in self.results if each.contender == contender)
        return sorted(own, key=lambda each: each.prompt)

    def rounds_of(self, contender: str) -> list[RaceRound]:
        own = (each for each in self.heats if each.contender == contender)
        return sorted(own, key=lambda each: each.first_prompt)

    def reference(self, contender: str) -> str | None:
        """The first contender that drafts nothing, on the same kernels as this one."""
        kernels = self.process(contender).kernels
        plain = (each.name for each in self.contenders if each.is_target_only)
        return next((name for name in plain if self.process(name).kernels == kernels), None)


def began_on_stock(folder: Path) -> bool:
    """Whether the folder holds a race in which spectune has only llama.cpp's kernels."""
    if not (path := folder / FILE_NAME).exists():
        return False
    saved = parse_json(Race, read_text(path), str(path))
    own = (saved.process(each.name) for each in saved.contenders if each.is_own)
    return {each.kernels.name for each in own} == {STOCK}


def resumed(race: Race, path: Path) -> Race:
    """What `path` holds of that same race."""
    saved = parse_json(Race, read_text(path), str(path))
    if saved.version == 1 and list(map(_as_format_1, race.contenders)) == saved.contenders:
        saved = saved.model_copy(update={"version": 2, "contenders": race.contenders})
    for field in "clients", "contenders", "prompts", "max_tokens", "temperature":
        if getattr(saved, field) != getattr(race, field):
            raise ConfigError(f"{path} holds a race with other {field}. Choose another --output.")
    return saved


def _as_format_1(contender: Contender) -> Contender:
    """Our own servers had one slot and no MTP then, and no flags to say so."""
    command = [word for word in contender.command if word != "--no-mtp"]
    if contender.is_own and command[(at := command.index("-np")) + 1] == "1":
        del command[at : at + 2]
    return contender.model_copy(update={"command": command})
