"""Replays a coding agent's session against spectune and llama-server, and compares their times.

Run it with `.venv/bin/python benchmarks/agent.py --llama-server PATH`, on an idle machine. Every
server gets the same history, greedily, and starts each round afresh: spectune untuned. The first
round has each of llama-server's flag sets. The best for each clock then goes on against spectune,
for as many rounds as fit in `--minutes`.
"""

import argparse
import os
import shlex
import sys
import tempfile
import time
import tomllib
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from spectune.tuner.loading.hardware import usable_cores
from spectune.tuner.loading.hub.pull import pull
from spectune.tuner.tools.bench.contender import SERVE, Contender, Result, running
from spectune.tuner.util.files import default_cache_dir

SESSION = Path(__file__).parent / "data" / "agent.toml"
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct:Q8_0"
OWN = "spectune"
NGRAMS = "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 7"
PEER_FLAGS = ["-fa on", f"-fa on {NGRAMS}", f"-fa off {NGRAMS}", "-fa on --spec-default"]
CLOCKS = {"first token": "first_token_seconds", "total": "seconds"}
WARM_UP = {"messages": [{"role": "user", "content": "."}], "max_tokens": 1}
RESAMPLES = 2000

Requests = dict[str, dict[str, Any]]
Rounds = list[list[Result]]


def requests(turns: int | None, most_tokens: int) -> Requests:
    """By name. Each holds the whole conversation so far, except a side request."""
    session, found = tomllib.loads(SESSION.read_text()), {}
    history = [{"role": "system", "content": session["system"]}]
    for turn in session["turns"][:turns]:
        messages = [{"role": "user", "content": turn["user"]}]
        if not turn.get("is_side_request"):
            messages = history + messages
            history = [*messages, {"role": "assistant", "content": turn.get("reply", "")}]
        max_tokens = min(turn["max_tokens"], most_tokens)
        found[turn["name"]] = {"messages": messages, "max_tokens": max_tokens, "temperature": 0}
    return found


def play(commands: dict[str, list[str]], session: Requests, logs: Path) -> dict[str, list[Result]]:
    """One round. The servers take each turn in a rotating order, while the others are suspended."""
    results: dict[str, list[Result]] = {name: [] for name in commands}
    with tempfile.TemporaryDirectory() as state, ExitStack() as stack:
        servers = []
        for number, (name, command) in enumerate(commands.items()):
            own = ["--state-dir", state] * (name == OWN)
            contender = Contender(name=name, command=command + own, has_draft_model=False)
            servers.append(stack.enter_context(running(contender, logs / f"{number}.log")))
            servers[-1].answer(0, "warm-up", dict(WARM_UP))
            servers[-1].suspend()
        for number, (task, request) in enumerate(session.items()):
            first = number % len(servers)
            for server in servers[first:] + servers[:first]:
                server.resume()
                results[server.name].append(server.answer(number, task, request))
                server.suspend()
    return results


def seconds(rounds: Rounds, clock: str) -> Any:
    """A row for each round, and a column for each turn."""
    return np.array([[getattr(each, CLOCKS[clock]) for each in own] for own in rounds])


def ratio(peer: Rounds, own: Rounds, clock: str) -> str:
    """The peer's time over ours, with a 90% interval from resampling the rounds and the turns."""
    theirs, ours = seconds(peer, clock), seconds(own[: len(peer)], clock)
    random, (rounds, turns) = np.random.default_rng(0), theirs.shape
    drawn = (
        random.integers(rounds, size=(RESAMPLES, rounds, 1)),
        random.integers(turns, size=(RESAMPLES, 1, turns)),
    )
    low, high = np.quantile(theirs[drawn].sum((1, 2)) / ours[drawn].sum((1, 2)), [0.05, 0.95])
    return f"{theirs.sum() / ours.sum():.2f} ({low:.2f}-{high:.2f})"


def report(results: dict[str, Rounds], finalists: list[str]) -> None:
    print("Seconds for the whole session. A ratio above 1 is in spectune's favour.\n")
    print("| Server | Rounds | To first tokens | Ratio | Total | Ratio | Tokens | Same answers |")
    print("|---" * 8 + "|")
    for name, rounds in results.items():
        cells = [name, str(len(rounds))]
        for clock in CLOCKS:
            cells.append(f"{seconds(rounds, clock).sum(1).mean():.1f}")
            cells.append("" if name == OWN else ratio(rounds, results[OWN], clock))
        same = sum(a.text == b.text for a, b in zip(rounds[0], results[OWN][0], strict=True))
        cells += [str(sum(each.tokens for each in rounds[0])), f"{same} of {len(rounds[0])}"]
        print(f"| {' | '.join(cells)} |")
    names = [OWN, *finalists]
    print("\nSeconds to the first token / in total, for each turn.\n")
    print(f"| Turn | Prompt tokens | {' | '.join(names)} |\n{'|---' * (2 + len(names))}|")
    for turn, result in enumerate(results[OWN][0]):
        cells = [
            " / ".join(f"{seconds(results[name], clock)[:, turn].mean():.2f}" for clock in CLOCKS)
            for name in names
        ]
        print(f"| {result.task} | {result.prompt_tokens} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    program = os.environ.get("LLAMA_SERVER")
    parser.add_argument("--llama-server", default=program, required=not program)
    parser.add_argument("-m", "--model", type=Path, help=f"By default {MODEL}.")
    parser.add_argument("-t", "--threads", type=int, default=usable_cores())
    parser.add_argument("--peer-flags", action="append", help="A flag set; write it after '='.")
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--turns", type=int, help="Only the first so many.")
    parser.add_argument("--max-tokens", type=int, default=sys.maxsize)
    given = parser.parse_args()
    model = given.model or pull(MODEL, default_cache_dir())
    shared = ["-m", str(model), "-c", "4096", "-t", str(given.threads)]
    commands = {OWN: [*SERVE, *shared]} | {
        f"llama-server {flags}": [given.llama_server, *shared, *shlex.split(flags)]
        for flags in given.peer_flags or PEER_FLAGS
    }
    session, logs = requests(given.turns, given.max_tokens), Path(tempfile.mkdtemp(prefix="agent-"))
    print(f"The servers' logs are in {logs}.", file=sys.stderr)
    results: dict[str, Rounds] = defaultdict(list)
    deadline = time.monotonic() + 60 * given.minutes
    while True:
        started, played = time.monotonic(), play(commands, session, logs)
        for name, own in played.items():
            results[name].append(own)
        spent = {name: sum(each.seconds for each in own) for name, own in played.items()}
        if len(results[OWN]) == 1:
            peers = list(commands)[1:]
            best = [min(peers, key=lambda n: seconds(results[n], clock).sum()) for clock in CLOCKS]
            commands = {name: commands[name] for name in (OWN, *best)}
        share = sum(spent[name] for name in commands) / sum(spent.values())
        if time.monotonic() + share * (time.monotonic() - started) > deadline:
            break
    report(results, list(commands)[1:])


if __name__ == "__main__":
    main()
