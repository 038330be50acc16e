"""Removes each of the policy's mechanisms and hand-set numbers in turn, in replay.

    .venv/bin/python benchmarks/ablation.py COSTS... [--only PATTERN] [--seeds N]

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
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import click
import numpy as np
from removals import MECHANISMS, NUMBERS, Removal
from tqdm import tqdm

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
    is_busy: bool = False


def scenarios(paths: tuple[Path, ...]) -> dict[str, Scenario]:
    """Each curve as it is, and the first in two more ways."""
    plain = {path.stem: Scenario(read_costs(path)) for path in paths}
    first = plain[paths[0].stem].costs
    return plain | {
        "fixed arms": Scenario(first, {"arms": "fixed"}),
        "busy": Scenario(first, is_busy=True),
    }


def disturb(replay: Replay) -> None:
    """A machine with a neighbour, on which the first pass at each width is slow too."""
    target, decode, widths = replay.target, replay.target.run, set[int]()

    def disturbed(feeds: list[Feed]) -> list[list[Row]]:
        width, seconds = sum(len(each.tokens) for each in feeds), replay.clock.true_seconds
        pace = random.Random(int(seconds / 40)).choice([1, 1, 1.5, 2])
        starved = 3 if seconds < 25 and width > 1 else 1
        stalled = 8 if random.Random(int(seconds * 10)).random() < 0.01 else 1
        replay.clock.slowdown = pace * starved * stalled * (1 if width in widths else 3)
        widths.add(width)
        rows = decode(feeds)
        replay.clock.slowdown = pace
        return rows

    target.run = disturbed  # type: ignore[method-assign]


def set_number(qualified: str, value: object) -> None:
    """Sets it wherever it has been imported too, and has what is derived from it follow."""
    path, _, name = qualified.rpartition(".")
    home = importlib.import_module(f"spectune.{path}")
    getattr(home, name)
    setattr(home, name, value)
    run_assignments_again(home)
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("spectune.tuner.policy.") and import_again(module, home):
            run_assignments_again(module)


def statements_of(module: ModuleType) -> list[ast.stmt]:
    return ast.parse(Path(str(module.__file__)).read_text()).body


def import_again(module: ModuleType, source: ModuleType) -> bool:
    """Says whether the module takes any name from the source."""
    names = [
        alias.name
        for node in statements_of(module)
        if isinstance(node, ast.ImportFrom) and node.module == source.__name__
        for alias in node.names
    ]
    vars(module).update({name: getattr(source, name) for name in names})
    return bool(names)


def run_assignments_again(module: ModuleType) -> None:
    for node in statements_of(module):
        is_derived = any(
            isinstance(part, ast.Name) and isinstance(part.ctx, ast.Load) for part in ast.walk(node)
        )
        if isinstance(node, ast.Assign | ast.AnnAssign) and is_derived:
            exec(compile(ast.Module([node], []), module.__name__, "exec"), vars(module))


def play(removal: Removal, scenario: Scenario, seed: int, traces: list[Trace]) -> float:
    """The log of the speed-up. It spoils its process."""
    for name, value in removal.numbers.items():
        set_number(name, value)
    for qualified, stand_in in removal.methods.items():
        path, owner, name = qualified.rsplit(".", 2)
        setattr(getattr(importlib.import_module(f"spectune.{path}"), owner), name, stand_in)
    config = TunerConfig(**scenario.settings | removal.settings)
    replay = Replay(scenario.costs, config, seed=seed, own_time=True)
    if scenario.is_busy:
        disturb(replay)
    return math.log(replay.run(traces).speedups()[ALL])


_runs: list[tuple[Removal, Scenario, int, list[Trace]]] = []
"""The workers inherit it, because a stand-in method cannot be pickled."""


def _play(number: int) -> float:
    return play(*_runs[number])


@click.command()
@click.argument("costs", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--only", default="", help="A regular expression for the removals to run.")
@click.option("--seeds", default=1, show_default=True, help="For each removal.")
@click.option("--baselines", default=8, type=click.IntRange(2), show_default=True)
@click.option("--jobs", default=usable_cores())
def main(costs: tuple[Path, ...], only: str, seeds: int, baselines: int, jobs: int) -> None:
    traces = list(map(Trace.model_validate_json, lzma.decompress(TRACES.read_bytes()).splitlines()))
    cases = scenarios(costs)
    removals = MECHANISMS | {name: Removal({name: value}) for name, value in NUMBERS.items()}
    names = [name for name in removals if re.search(only, name)]
    # The whole policy takes turns with the removals, so that its spread has the machine's in it.
    turns = [(name, seed) for name in names for seed in range(seeds)]
    turns += [("", seed) for seed in range(baselines)]
    random.Random(0).shuffle(turns)
    for name, seed in turns:
        _runs.extend((removals.get(name, Removal()), each, seed, traces) for each in cases.values())
    with multiprocessing.get_context("fork").Pool(jobs, maxtasksperchild=1) as pool:
        results = list(tqdm(pool.imap(_play, range(len(_runs))), total=len(_runs), unit="run"))
    table = np.reshape(results, (len(turns), len(cases)))
    table = np.column_stack([table, table.mean(axis=1)])
    logs = {name: table[[turn == name for turn, _ in turns]] for name in ("", *names)}
    means = logs[""].mean(axis=0)
    errors = logs[""].std(axis=0, ddof=1) * math.sqrt(1 / seeds + 1 / baselines)
    print("removed", *cases, "mean", sep=" | ")
    print("nothing: speed-up", *(f"{each:.3f}" for each in np.exp(means)), sep=" | ")
    print("standard error", *(f"{each:.1%}" for each in errors), sep=" | ")
    for name in sorted(names, key=lambda name: logs[name][:, -1].mean()):
        changes = zip(logs[name].mean(axis=0) - means, errors, strict=True)
        cells = (f"{math.expm1(each):+.1%}" + "*" * int(abs(each) > 2 * e) for each, e in changes)
        print(name, *cells, sep=" | ")


if __name__ == "__main__":
    main()
