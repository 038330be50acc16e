"""Runs a race, saving each result as it comes so that it can be resumed."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext, suppress
from itertools import pairwise
from pathlib import Path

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


def run(race: Race, folder: Path, baseline: str) -> Results:
    """Runs whatever of `race` the folder does not hold yet."""
    path = folder / FILE_NAME
    if path.exists():
        race = resumed(race, path)
    done = {(each.prompt, each.contender) for each in race.results}
    # The order rotates, so that nobody always runs first or always follows the same contender.
    turns = [
        (first, race.contenders[(number + offset) % len(race.contenders)])
        for number, first in enumerate(range(0, len(race.prompts), race.clients))
        for offset in range(len(race.contenders))
    ]
    if waiting := [(first, each) for first, each in turns if (first, each.name) not in done]:
        folder.mkdir(parents=True, exist_ok=True)
        _take_turns(race, waiting, len(turns), path)
    standings = tally(race, baseline)
    write_atomically(path, _Finished(**dict(race), standings=standings).model_dump_json(indent=1))
    return standings


def _take_turns(race: Race, waiting: list[tuple[int, Contender]], total: int, path: Path) -> None:
    """Every server but the one whose turn it is stays suspended, also while another loads."""
    # The servers stop before the pool does, so an interrupted race waits for no answer.
    with ThreadPoolExecutor(race.clients) as clients, ExitStack() as stack:
        servers = {each.name: _start(race, each, path.parent, stack) for each in race.contenders}
        ran = total - len(waiting)
        for first, each in tqdm(waiting, desc="Racing", unit="turn", total=total, initial=ran):
            server = servers[each.name]
            server.resume()
            _run_round(race, first, server, clients, is_probed=each.is_own)
            race.processes[each.name].resident_memory_bytes = server.resident_memory_bytes()
            server.suspend()
            write_atomically(path, race.model_dump_json(indent=1))
            _warn_of_other_prompts(race)


def _start(race: Race, contender: Contender, folder: Path, stack: ExitStack) -> Server:
    """In a race that has results already, it goes on with the kernels that it began with."""
    name, before = contender.name, race.process(contender.name)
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
    """Or the first to load would wait for the disk on behalf of all."""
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
    race: Race, first: int, server: Server, clients: ThreadPoolExecutor, *, is_probed: bool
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
        with probing(server.client) if is_probed else nullcontext(Findings()) as findings:
            started = time.perf_counter()
            results = list(clients.map(ask, range(first, first + race.clients)))
            seconds = time.perf_counter() - started
    except httpx.HTTPError as error:
        raise SpectuneError(f"{server.name} failed a poll: {error}. See {server.log}.") from error
    tokens = sum(each.tokens for each in results)
    race.results += results
    race.heats.append(
        RaceRound(
            contender=server.name,
            first_prompt=first,
            tokens=tokens,
            seconds=seconds,
            **dict(findings),
        )
    )


def _warn_of_other_prompts(race: Race) -> None:
    """Checks the latest round at once, so that a long race can be stopped early."""
    for own in race.results[-race.clients :]:
        counted = (each for each in race.results if each.prompt_tokens is not None)
        first = next((each for each in counted if each.prompt == own.prompt), own)
        if own.prompt_tokens not in (None, first.prompt_tokens):
            tqdm.write(
                f"Prompt {own.prompt + 1} has {own.prompt_tokens} tokens for {own.contender}, and "
                f"{first.prompt_tokens} for {first.contender}. Check their chat templates and -c.",
                file=sys.stderr,
            )
