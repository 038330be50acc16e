"""Plays a coding agent's long session against spectune and its peers, and compares their times.

Run it with `.venv/bin/python benchmarks/agent.py MODEL --llama-server PATH --ik PATH`, on an idle
machine, with a model that was trained for 32,768 tokens. Every server gets the same requests. They
take each in a rotating order, while the others are suspended. spectune starts untuned.
"""

import shlex
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import click
import numpy as np
from agent_session import Body, Stage, stages
from passes import spread

from spectune.tuner.loading.hardware import usable_cores
from spectune.tuner.tools.bench.contender import SERVE, Contender, Result, Server, running

OWN = "spectune"
NGRAMS = "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 7"
LLAMA_SERVERS = {"llama-server -fa on": ("on", ""), "llama-server -fa off": ("off", NGRAMS)}
"""Its flash attention prefills faster and decodes slower, and verifies drafts a row at a time."""
IK_FLAGS = "-fa on -rtr --no-context-shift -np 1"
SUFFIX = "--spec-type suffix:n_max=16,n_min=2,suffix_min_match_len=5"
WARM_UP = {"messages": [{"role": "user", "content": "."}], "max_tokens": 1}
DEEP_TOKENS = 32
DEEP_ROUNDS = 5
RESAMPLES = 2000
File = click.Path(exists=True, path_type=Path)


@dataclass
class Player:
    """A server through the session, and its restarts."""

    name: str
    command: list[str]
    drafting_flags: list[str]
    plain_flags: list[str]
    folder: Path
    stack: ExitStack = field(default_factory=ExitStack)
    saved_slots: list[int] = field(default_factory=list)
    server: Server = field(init=False)

    def start(self, flags: list[str]) -> float:
        """Returns the seconds that restoring its slots took. spectune needs no telling."""
        slots = self.folder / "slots"
        slots.mkdir(parents=True, exist_ok=True)
        command = [*self.command, "--slot-save-path", f"{slots}/", *flags]
        contender = Contender(name=self.name, command=command, has_draft_model=False)
        self.server = self.stack.enter_context(running(contender, self.folder / "log"))
        started = time.perf_counter()
        for slot in self.saved_slots:
            self._act(slot, "restore")
        return time.perf_counter() - started

    def save_slots(self) -> None:
        if self.name != OWN:
            slots = range(len(self.server.client.get("/slots").json()))
            self.saved_slots = [slot for slot in slots if self._act(slot, "save")["n_saved"]]

    def _act(self, slot: int, action: str) -> dict[str, int]:
        url = f"/slots/{slot}?action={action}"
        response = self.server.client.post(url, json={"filename": f"{slot}.bin"})
        return dict(response.raise_for_status().json())


@dataclass
class Played:
    seconds: float
    results: list[Result]
    restore_seconds: float = 0.0


def play(player: Player, stage: Stage) -> Played:
    started = time.perf_counter()
    if not stage.bodies:
        player.save_slots()
        player.stack.close()
        restore_seconds = player.start(player.drafting_flags)
        return Played(time.perf_counter() - started, [], restore_seconds)
    with ThreadPoolExecutor(len(stage.bodies)) as clients:
        results = list(clients.map(partial(player.server.answer, 0, stage.name), stage.bodies))
    return Played(time.perf_counter() - started, results)


def decoding_speed(result: Result) -> float:
    return (result.tokens - 1) / (result.seconds - result.first_token_seconds)


def over_target_only(player: Player, body: Body, tuned: Result) -> str:
    """Asks for the same answer again with no draft. This is no part of the session's time."""
    plain = player.server.answer(0, "target-only", body | {"speculative.n_max": 0})
    same = "" if plain.text == tuned.text else ", with another text"
    return f"{decoding_speed(tuned) / decoding_speed(plain):.2f}{same}"


def in_turn(players: list[Player], number: int) -> list[Player]:
    first = number % len(players)
    return players[first:] + players[:first]


def play_session(players: list[Player], session: list[Stage]) -> dict[str, list[Played]]:
    played: dict[str, list[Played]] = defaultdict(list)
    print("Seconds to the last first token / in total, and tokens generated.")
    print("stage", "prompt", *(player.name for player in players), "over target-only", sep=" | ")
    for number, stage in enumerate(session):
        gain = ""
        for player in in_turn(players, number):
            player.server.resume()
            played[player.name].append(play(player, stage))
            results = played[player.name][-1].results
            if player.name == OWN and len(results) == 1:
                gain = over_target_only(player, stage.bodies[0], results[0])
            player.server.suspend()
        results = played[OWN][-1].results
        prompt_tokens = results[0].prompt_tokens if results else ""
        cells = [describe(played[player.name][-1]) for player in players]
        print(stage.name, prompt_tokens, *cells, gain, sep=" | ", flush=True)
    return played


def describe(played: Played) -> str:
    if not played.results:
        return f"{played.seconds:.1f}, of which {played.restore_seconds:.2f} restoring"
    wait = max(result.first_token_seconds for result in played.results)
    tokens = sum(result.tokens for result in played.results)
    return f"{wait:.2f} / {played.seconds:.1f}, {tokens}"


def report_totals(played: dict[str, list[Played]]) -> None:
    print("\nserver | seconds | over spectune's, with a 90% interval from resampling the stages")
    seconds = {name: np.array([stage.seconds for stage in rows]) for name, rows in played.items()}
    count = len(seconds[OWN])
    drawn = np.random.default_rng(0).integers(count, size=(RESAMPLES, count))
    for name, times in seconds.items():
        ratios = times[drawn].sum(axis=1) / seconds[OWN][drawn].sum(axis=1)
        low, high = np.quantile(ratios, [0.05, 0.95])
        ratio = f"{times.sum() / seconds[OWN].sum():.2f} ({low:.2f} to {high:.2f})"
        print(name, f"{times.sum():.0f}", ratio, sep=" | ", flush=True)


def race_deep(players: list[Player], body: Body) -> None:
    """Times decoding with no draft, on the conversation as it was saved at the restart."""
    body = body | {"max_tokens": DEEP_TOKENS, "ignore_eos": True}
    speeds: dict[str, list[float]] = defaultdict(list)
    for player in players:
        player.stack.close()
        player.start(player.plain_flags)
        player.server.answer(0, "deep", body)
        player.server.suspend()
    for number in range(DEEP_ROUNDS):
        for player in in_turn(players, number):
            player.server.resume()
            speeds[player.name].append(decoding_speed(player.server.answer(0, "deep", body)))
            player.server.suspend()
    print("\nserver | tokens/s with no draft, at that depth | spectune's over it, with quartiles")
    for name, speed in speeds.items():
        print(name, f"{np.median(speed):.1f}", spread(np.divide(speeds[OWN], speed)), sep=" | ")


@click.command()
@click.argument("model", type=File)
@click.option("--llama-server", type=File, envvar="LLAMA_SERVER")
@click.option("--ik", type=File, envvar="IK_LLAMA_SERVER", help="ik_llama.cpp's server.")
@click.option("--ik-drafter", default=SUFFIX, help="Its flags for drafting.")
@click.option("--threads", default=usable_cores())
def main(
    model: Path,
    llama_server: Path | None,
    ik: Path | None,
    ik_drafter: str,
    threads: int,
) -> None:
    shared = ["-m", str(model), "-t", str(threads)]
    peers_flags = [*shared, "-c", "32768", "--jinja"]
    session = stages()
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        folder = Path(scratch)
        command = [*SERVE, *shared, "--state-dir", str(folder / "state")]
        players = [Player(OWN, command, [], ["--no-tune"], folder / "own")]
        for name, (attention, drafter) in LLAMA_SERVERS.items():
            if llama_server:  # With several slots, each sub-agent prefills the system prompt.
                command = [str(llama_server), *peers_flags, "-np", "1", "-fa", attention]
                players.append(Player(name, command, drafter.split(), [], folder / attention))
        if ik:  # It drafts only with one slot.
            command = [str(ik), *peers_flags, *IK_FLAGS.split()]
            players.append(Player("ik", command, shlex.split(ik_drafter), [], folder / "ik"))
        for player in players:
            stack.enter_context(player.stack)
            player.start(player.drafting_flags)
            player.server.answer(0, "warm-up", dict(WARM_UP))
            player.server.suspend()
        report_totals(play_session(players, session))
        restart = next(number for number, stage in enumerate(session) if not stage.bodies)
        race_deep(players, session[restart - 1].bodies[0])


if __name__ == "__main__":
    main()
