"""Runs a race, saving each result as it comes so that it can be resumed."""

from contextlib import ExitStack
from pathlib import Path
from typing import Literal

from pydantic import BaseModel
from tqdm import tqdm

from spectune.runtime.errors import ConfigError
from spectune.tuner.bench.contender import Contender, Result, running
from spectune.tuner.bench.prompts import Prompt
from spectune.tuner.files import write_atomically
from spectune.tuner.reading import parse_json, read_text

_WARM_UP = {"messages": [{"role": "user", "content": "."}], "max_tokens": 1}
"""Brings the weights into memory. It ends with its first token, so it teaches no tuner anything."""


class Race(BaseModel):
    version: Literal[1] = 1
    contenders: list[Contender]
    prompts: list[Prompt]
    max_tokens: int
    temperature: float
    results: list[Result] = []


def run(race: Race, folder: Path) -> Race:
    """Runs whatever of `race` the folder does not hold yet."""
    path = folder / "race.json"
    if path.exists():
        race = _resumed(race, path)
    done = {(each.prompt, each.contender) for each in race.results}
    names = [each.name for each in race.contenders]
    # The order rotates, so that nobody always runs first or always follows the same rival.
    turns = [
        (number, names[(number + offset) % len(names)])
        for number in range(len(race.prompts))
        for offset in range(len(names))
    ]
    if not (waiting := [turn for turn in turns if turn not in done]):
        return race
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        servers = {
            each.name: stack.enter_context(running(each, folder / f"{each.name}.log"))
            for each in race.contenders
        }
        for server in servers.values():
            server.answer(0, "warm-up", dict(_WARM_UP))
        progress = tqdm(waiting, desc="Racing", unit="answer", total=len(turns), initial=len(done))
        for number, name in progress:
            prompt = race.prompts[number]
            request = {
                "messages": [{"role": "user", "content": prompt.prompt}],
                "max_tokens": race.max_tokens,
                "temperature": race.temperature,
                "seed": number,
            }
            race.results.append(servers[name].answer(number, prompt.task, request))
            write_atomically(path, race.model_dump_json(indent=1))
    return race


def _resumed(race: Race, path: Path) -> Race:
    saved = parse_json(Race, read_text(path), str(path))
    for field in "contenders", "prompts", "max_tokens", "temperature":
        if getattr(saved, field) != getattr(race, field):
            raise ConfigError(f"{path} holds a race with other {field}. Choose another --output.")
    return saved
