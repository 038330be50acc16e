"""Runs a race, saving each result as it comes so that it can be resumed."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext, suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import httpx
from tqdm import tqdm

from spectune.runtime.errors import ConfigError, SpectuneError
from spectune.tuner.tools.bench.contender import Contender, Result, Server, running
from spectune.tuner.tools.bench.probe import Findings, KernelSet, kernels_in_use, probing
from spectune.tuner.tools.bench.race import FILE_NAME, Process, Race, RaceRound, resumed
from spectune.tuner.tools.bench.results import Results, tally
from spectune.tuner.util.files import write_atomically

_WARM_UP = {"messages": [{"role": "user", "content": "."}], "max_tokens": 1}
"""Brings the weights into memory. It ends with its first token, so it teaches no tuner anything."""
_READ_BYTES = 2**22


class _Finished(Race):
    standings: Results
    """The results, under the key that race.json has for them."""


class _Turn(NamedTuple):
    """A round that is to be run."""

    first_prompt: int
    contender: Contender


def run(race: Race, folder: Path, baseline: str) -> Results:
    """Runs whatever of `race` the folder does not hold yet."""
    path = folder / FILE_NAME
    if path.exists():
        race = resumed(race, path)
    done = {(result.prompt, result.contender) for result in race.results}
    turns = _schedule(race)
    waiting = [turn for turn in turns if (turn.first_prompt, turn.contender.name) not in done]
    if waiting:
        folder.mkdir(parents=True, exist_ok=True)
        _take_turns(race, waiting, total_turns=len(turns), path=path)
    results = tally(race, baseline)
    finished = _Finished(**dict(race), standings=results)
    write_atomically(path, finished.model_dump_json(indent=1))
    return results


def _schedule(race: Race) -> list[_Turn]:
    """Returns every turn of the race, in order.

    The order rotates, so that nobody always runs first or always follows the same contender.
    """
    turns = []
    for rotation, first_prompt in enumerate(range(0, len(race.prompts), race.clients)):
        for offset in range(len(race.contenders)):
            contender = race.contenders[(rotation + offset) % len(race.contenders)]
            turns.append(_Turn(first_prompt, contender))
    return turns


def _take_turns(race: Race, waiting: list[_Turn], *, total_turns: int, path: Path) -> None:
    """Runs the waiting turns, and saves the race after each.

    Every server but the one whose turn it is stays suspended, also while another loads.
    """
    # The servers stop before the pool does, so an interrupted race waits for no answer.
    with ThreadPoolExecutor(race.clients) as clients, ExitStack() as stack:
        servers = {
            contender.name: _start(race, contender, folder=path.parent, stack=stack)
            for contender in race.contenders
        }
        done_turns = total_turns - len(waiting)
        for first_prompt, contender in tqdm(
            waiting, desc="Racing", unit="turn", total=total_turns, initial=done_turns
        ):
            server = servers[contender.name]
            server.resume()
            _run_round(
                race, server, first_prompt=first_prompt, clients=clients, is_probed=contender.is_own
            )
            race.processes[contender.name].resident_memory_bytes = server.resident_memory_bytes()
            server.suspend()
            write_atomically(path, race.model_dump_json(indent=1))
            _warn_of_other_prompts(race)


def _start(race: Race, contender: Contender, *, folder: Path, stack: ExitStack) -> Server:
    """Starts a contender's server, warms it up and suspends it.

    In a race that has results already, the server goes on with the kernels that it began with.
    """
    name = contender.name
    before = race.process(name)
    variables = {"SPECTUNE_KERNELS": before.kernels.name} if race.results else {}
    _cache_models(contender)
    server = stack.enter_context(running(contender, folder / f"{name}.log", variables))
    kernels = _kernels(contender, server)
    if race.results and kernels.name != before.kernels.name:
        raise ConfigError(
            f"{name} began this race on {before.kernels.name} kernels, and now has "
            f"{kernels.name} ones. Choose another --output."
        )
    race.processes[name] = Process(
        kernels=kernels,
        load_seconds=server.load_seconds,
        resident_memory_bytes=before.resident_memory_bytes,
    )
    server.answer(0, "warm-up", dict(_WARM_UP))
    server.suspend()
    return server


def _cache_models(contender: Contender) -> None:
    """Reads the models into the page cache, so that the first to load does not pay for all."""
    for flag, path in pairwise(contender.command):
        if flag in ("-m", "-md"):
            # A file that cannot be read is for the server to report.
            with suppress(OSError), Path(path).open("rb") as file:
                while file.read(_READ_BYTES):
                    pass


def _kernels(contender: Contender, server: Server) -> KernelSet:
    if not contender.is_own:
        return KernelSet(name="ik") if contender.is_ik else KernelSet()
    try:
        return kernels_in_use(server.client)
    except httpx.HTTPError as error:
        raise SpectuneError(f"{server.name} has no status: {error}. See {server.log}.") from error


def _run_round(
    race: Race, server: Server, *, first_prompt: int, clients: ThreadPoolExecutor, is_probed: bool
) -> None:
    def ask(number: int) -> Result:
        prompt = race.prompts[number]
        request = {
            "messages": prompt.messages,
            "max_tokens": race.max_tokens,
            "temperature": race.temperature,
            "seed": number,
        }
        return server.answer(number, prompt.task, request | prompt.request)

    try:
        probe = probing(server.client) if is_probed else nullcontext(Findings())
        with probe as findings:
            started = time.perf_counter()
            results = list(clients.map(ask, range(first_prompt, first_prompt + race.clients)))
            seconds = time.perf_counter() - started
    except httpx.HTTPError as error:
        raise SpectuneError(f"{server.name} failed a poll: {error}. See {server.log}.") from error
    tokens = sum(result.tokens for result in results)
    race.results += results
    race.heats.append(
        RaceRound(
            contender=server.name,
            first_prompt=first_prompt,
            tokens=tokens,
            seconds=seconds,
            **dict(findings),
        )
    )


def _warn_of_other_prompts(race: Race) -> None:
    """Warns of prompts in the latest round that another contender tokenized to another length.

    This is checked at once, so that a long race can be stopped early.
    """
    counted = [result for result in race.results if result.prompt_tokens is not None]
    for latest in race.results[-race.clients :]:
        first = next((result for result in counted if result.prompt == latest.prompt), latest)
        if latest.prompt_tokens not in (None, first.prompt_tokens):
            tqdm.write(
                f"Prompt {latest.prompt + 1} has {latest.prompt_tokens} tokens for "
                f"{latest.contender}, and {first.prompt_tokens} for {first.contender}. "
                "Check their chat templates and -c.",
                file=sys.stderr,
            )
