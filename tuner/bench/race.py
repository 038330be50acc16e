"""Runs a race, saving each result as it comes so that it can be resumed."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Literal

import httpx
from pydantic import BaseModel
from tqdm import tqdm

from spectune.runtime.errors import ConfigError, SpectuneError
from spectune.tuner.bench.contender import Contender, Result, Server, running
from spectune.tuner.bench.probe import Findings, probing
from spectune.tuner.bench.prompts import Prompt
from spectune.tuner.files import write_atomically
from spectune.tuner.reading import parse_json, read_text

_WARM_UP = {"messages": [{"role": "user", "content": "."}], "max_tokens": 1}
"""Brings the weights into memory. It ends with its first token, so it teaches no tuner anything."""


class Heat(Findings):
    """One contender's turn: a prompt for each client, all sent at once."""

    contender: str
    first_prompt: int
    tokens: int
    seconds: float
    """Until the last client has its whole answer."""


class Race(BaseModel):
    version: Literal[1, 2] = 2
    """Format 1 had one client, and no heats."""
    contenders: list[Contender]
    prompts: list[Prompt]
    max_tokens: int
    temperature: float
    clients: int = 1
    results: list[Result] = []
    heats: list[Heat] = []


def run(race: Race, folder: Path) -> Race:
    """Runs whatever of `race` the folder does not hold yet."""
    path = folder / "race.json"
    if path.exists():
        race = _resumed(race, path)
    done = {(each.prompt, each.contender) for each in race.results}
    # The order rotates, so that nobody always runs first or always follows the same rival.
    turns = [
        (first, race.contenders[(number + offset) % len(race.contenders)])
        for number, first in enumerate(range(0, len(race.prompts), race.clients))
        for offset in range(len(race.contenders))
    ]
    if not (waiting := [(first, each) for first, each in turns if (first, each.name) not in done]):
        return race
    folder.mkdir(parents=True, exist_ok=True)
    # The servers stop before the pool does, so an interrupted race waits for no answer.
    with ThreadPoolExecutor(race.clients) as clients, ExitStack() as stack:
        servers = {
            each.name: stack.enter_context(running(each, folder / f"{each.name}.log"))
            for each in race.contenders
        }
        for server in servers.values():
            server.answer(0, "warm-up", dict(_WARM_UP))
        ran = len(turns) - len(waiting)
        for first, each in tqdm(waiting, desc="Racing", unit="turn", total=len(turns), initial=ran):
            _run_heat(race, first, servers[each.name], clients, is_probed=each.is_own)
            write_atomically(path, race.model_dump_json(indent=1))
    return race


def _run_heat(
    race: Race, first: int, server: Server, clients: ThreadPoolExecutor, *, is_probed: bool
) -> None:
    def ask(number: int) -> Result:
        prompt = race.prompts[number]
        request = {
            "messages": [{"role": "user", "content": prompt.prompt}],
            "max_tokens": race.max_tokens,
            "temperature": race.temperature,
            "seed": number,
        }
        return server.answer(number, prompt.task, request)

    try:
        with probing(server.client) if is_probed else nullcontext(Findings()) as findings:
            started = time.perf_counter()
            results = list(clients.map(ask, range(first, first + race.clients)))
            seconds = time.perf_counter() - started
    except httpx.HTTPError as error:
        raise SpectuneError(f"{server.name} failed a poll: {error}. See {server.log}.") from error
    tokens = sum(each.tokens for each in results)
    race.results += results
    race.heats.append(
        Heat(
            contender=server.name,
            first_prompt=first,
            tokens=tokens,
            seconds=seconds,
            **dict(findings),
        )
    )


def _resumed(race: Race, path: Path) -> Race:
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
