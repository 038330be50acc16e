"""Removes each of the policy's mechanisms and hand-set numbers in turn, in replay.

    .venv/bin/python benchmarks/ablation.py COSTS... [--only PATTERN]

Our own CPU time is charged to the clock, so a mechanism has to pay for its Python. The traces are
of prompts that the policy was not developed on. `removals.py` says what each removal is.
"""

import ast
import importlib
import lzma
import math
import multiprocessing
import random
import re
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click
from removals import MECHANISMS, NUMBERS, Removal

from spectune.runtime.model import Feed, Row
from spectune.tuner.config import TunerConfig
from spectune.tuner.loading.hardware import usable_cores
from spectune.tuner.tools.replay import ALL, Replay
from spectune.tuner.tools.traces import CostTable, Trace, read_costs

TRACES = Path(__file__).parent / "data" / "traces.jsonl.xz"


@dataclass(frozen=True)
class Scenario:
    costs: CostTable
    settings: dict[str, Any] = field(default_factory=dict)
    clients: int = 1
    is_busy: bool = False


def scenarios(paths: tuple[Path, ...]) -> dict[str, Scenario]:
    """Each curve as it is, the first in three more ways, and the last with four clients."""
    plain = {path.stem: Scenario(read_costs(path)) for path in paths}
    first, last = plain[paths[0].stem].costs, plain[paths[-1].stem].costs
    return plain | {
        "no model": Scenario(first.model_copy(update={"draft_ms": None})),
        "fixed arms": Scenario(first, {"arms": "fixed"}),
        "busy": Scenario(first, is_busy=True),
        "4 clients": Scenario(last, clients=4),
    }


def disturb(replay: Replay) -> None:
    """A machine with a neighbour, on which the first pass at each width is slow too."""
    target, decode, widths = replay.engine.target, replay.engine.target.decode, set[int]()

    def disturbed(feeds: list[Feed]) -> list[list[Row]]:
        width, seconds = sum(len(each.tokens) for each in feeds), replay.clock.true_seconds
        pace = random.Random(int(seconds / 40)).choice([1, 1, 1.5, 2])
        crowded = 3 if seconds < 25 and width > 1 else 1
        stalled = 8 if random.Random(int(seconds * 10)).random() < 0.01 else 1
        replay.clock.slowdown = pace * crowded * stalled * (1 if width in widths else 3)
        widths.add(width)
        rows = decode(feeds)
        replay.clock.slowdown = pace
        return rows

    target.decode = disturbed  # type: ignore[method-assign]


def set_number(qualified: str, value: object) -> None:
    """Runs the module's assignments again, so that what is derived from the number follows."""
    path, _, name = qualified.rpartition(".")
    module = importlib.import_module(f"spectune.{path}")
    getattr(module, name)
    setattr(module, name, value)
    for node in ast.parse(Path(str(module.__file__)).read_text()).body:
        is_derived = any(
            isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load) for n in ast.walk(node)
        )
        if isinstance(node, ast.Assign | ast.AnnAssign) and is_derived:
            exec(compile(ast.Module([node], []), qualified, "exec"), vars(module))


def play(removal: Removal, scenario: Scenario, seed: int, traces: list[Trace]) -> float:
    """The log of the speed-up. It spoils its process."""
    for name, value in removal.numbers.items():
        set_number(name, value)
    for qualified, stand_in in removal.methods.items():
        path, owner, name = qualified.rsplit(".", 2)
        setattr(getattr(importlib.import_module(f"spectune.{path}"), owner), name, stand_in)
    config = TunerConfig(**scenario.settings | removal.settings)
    replay = Replay(scenario.costs, config, seed=seed, clients=scenario.clients, own_time=True)
    if scenario.is_busy:
        disturb(replay)
    return math.log(replay.run(traces).speedups()[ALL])


_runs: list[tuple[Removal, Scenario, int, list[Trace]]] = []


def _play(number: int) -> float:
    return play(*_runs[number])


def results(jobs: int) -> Iterator[float]:
    with multiprocessing.get_context("fork").Pool(jobs, maxtasksperchild=1) as pool:
        yield from pool.imap(_play, range(len(_runs)))


@click.command()
@click.argument("costs", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--only", default="", help="A regular expression for the removals to run.")
@click.option("--seeds", default=1, show_default=True, help="For each removal.")
@click.option("--baseline-seeds", default=6, show_default=True)
@click.option("--jobs", default=usable_cores())
def main(costs: tuple[Path, ...], only: str, seeds: int, baseline_seeds: int, jobs: int) -> None:
    traces = list(map(Trace.model_validate_json, lzma.decompress(TRACES.read_bytes()).splitlines()))
    cases = scenarios(costs)
    removals = MECHANISMS | {name: Removal({name: value}) for name, value in NUMBERS.items()}
    removals = {name: each for name, each in removals.items() if re.search(only, name)}
    for removal, count in (Removal(), baseline_seeds), *((e, seeds) for e in removals.values()):
        _runs.extend((removal, case, n, traces) for case in cases.values() for n in range(count))
    logs = results(jobs)
    baseline = [[next(logs) for _ in range(baseline_seeds)] for _ in cases]
    means = list(map(statistics.fmean, baseline))
    errors = [statistics.stdev(each) * math.sqrt(1 / seeds + 1 / len(each)) for each in baseline]
    errors.append(math.hypot(*errors) / len(cases))
    print("removed", *cases, "mean", sep=" | ")
    print("nothing: speed-up", *(f"{math.exp(each):.3f}" for each in means), "", sep=" | ")
    print("standard error", *(f"{each:.1%}" for each in errors), sep=" | ", flush=True)
    for name in removals:
        changes = [statistics.fmean(next(logs) for _ in range(seeds)) - each for each in means]
        changes.append(statistics.fmean(changes))
        marks = ["*" * (abs(c) > 2.5 * error) for c, error in zip(changes, errors, strict=True)]
        cells = (f"{math.expm1(c):+.1%}{mark}" for c, mark in zip(changes, marks, strict=True))
        print(name, *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
