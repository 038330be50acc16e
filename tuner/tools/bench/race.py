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
    """The time until the last client has its whole answer."""


class Process(BaseModel):
    """A contender's server. The defaults apply to a race that was saved without these fields."""

    kernels: KernelSet = KernelSet()
    load_seconds: float | None = None
    resident_memory_bytes: int | None = None
    """It is measured after the contender's latest round."""


class Race(BaseModel):
    """The contents of race.json.

    A finished race's file also has its results under `standings`. Those are derived, and are never
    read back.
    """

    version: Literal[1, 2] = 2
    """Format 1 had one client, and no rounds."""
    contenders: list[Contender]
    prompts: list[Prompt]
    max_tokens: int
    temperature: float
    clients: int = 1
    results: list[Result] = []
    heats: list[RaceRound] = []
    """The rounds that have run, under the key that race.json has for them."""
    processes: dict[str, Process] = {}
    """The keys are contenders' names."""

    def process(self, contender: str) -> Process:
        return self.processes.get(contender, Process())

    def results_of(self, contender: str | None) -> list[Result]:
        results = (result for result in self.results if result.contender == contender)
        return sorted(results, key=lambda result: result.prompt)

    def rounds_of(self, contender: str) -> list[RaceRound]:
        rounds = (race_round for race_round in self.heats if race_round.contender == contender)
        return sorted(rounds, key=lambda race_round: race_round.first_prompt)

    def reference(self, contender: str) -> str | None:
        """Returns the first contender that drafts nothing, on the same kernels as this one."""
        kernels = self.process(contender).kernels
        for other in self.contenders:
            if other.is_target_only and self.process(other.name).kernels == kernels:
                return other.name
        return None


def began_on_stock(folder: Path) -> bool:
    """Returns whether the folder holds a race in which spectune has only llama.cpp's kernels."""
    path = folder / FILE_NAME
    if not path.exists():
        return False
    saved = parse_json(Race, read_text(path), str(path))
    names = [contender.name for contender in saved.contenders if contender.is_own]
    return {saved.process(name).kernels.name for name in names} == {STOCK}


def began_without(contender: str, folder: Path) -> bool:
    """Returns whether the folder holds a race that lacks that contender."""
    path = folder / FILE_NAME
    if not path.exists():
        return False
    saved = parse_json(Race, read_text(path), str(path))
    return contender not in {entered.name for entered in saved.contenders}


def resumed(race: Race, path: Path) -> Race:
    """Returns the race that is saved at `path`, which must have been set up as `race` is."""
    saved = parse_json(Race, read_text(path), str(path))
    if saved.version == 1 and list(map(_as_format_1, race.contenders)) == saved.contenders:
        saved = saved.model_copy(update={"version": 2, "contenders": race.contenders})
    for field in "clients", "contenders", "prompts", "max_tokens", "temperature":
        if getattr(saved, field) != getattr(race, field):
            raise ConfigError(f"{path} holds a race with other {field}. Choose another --output.")
    return saved


def _as_format_1(contender: Contender) -> Contender:
    """Returns the contender as format 1 stores it, where spectune has one slot and no MTP.

    That format has no flags to say so.
    """
    command = [word for word in contender.command if word != "--no-mtp"]
    if contender.is_own:
        index = command.index("-np")
        if command[index + 1] == "1":
            del command[index : index + 2]
    return contender.model_copy(update={"command": command})
