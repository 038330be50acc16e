"""A race's standings, for a terminal."""

import math

from rich import box
from rich.bar import Bar
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from spectune.tuner.bench.lineup import TUNED
from spectune.tuner.bench.probe import WATCHED_ROUTES
from spectune.tuner.bench.standings import ALL, Clock, Ratio, Standings

_BAR_CHARACTERS = 40


def render(standings: Standings) -> RenderableType:
    clock: Clock = "decode"
    title = "Speed-up over target-only, with a 90% interval over the prompts"
    if standings.clients > 1:
        clock, heats = "with_prefill", standings.prompts // standings.clients
        title = f"Total speed of {standings.clients} clients over target-only, "
        title += f"with a 90% interval over {heats} heats" if heats > 1 else "from a single heat"
    parts: list[RenderableType] = [
        Text(title, style="bold"),
        _table(standings, clock),
        _chart(standings, clock),
    ]
    drafters = _drafters(standings)
    return Group(*parts, drafters) if drafters.rows else Group(*parts)


def _table(standings: Standings, clock: Clock) -> Table:
    contenders = standings.contenders.values()
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    table.add_column("task")
    for name in standings.contenders:
        table.add_column(name, justify="right")
    tasks = list(standings.contenders[TUNED].clocks[clock])
    for task in *tasks[1:], ALL:
        # Text, and not markup, because the task's name is the user's.
        cells = (_spread(each.clocks[clock][task].speedup) for each in contenders)
        table.add_row(Text(task), *cells, style="bold" if task == ALL else None)
    table.add_section()
    rows = {
        other.replace("_", " "): [_spread(each.clocks[other][ALL].speedup) for each in contenders]
        for other in standings.contenders[TUNED].clocks
        if other != clock
    }
    rows |= {
        "tuned over it": [_spread(each.clocks[clock][ALL].tuned_over_it) for each in contenders],
        "first token": [_milliseconds(each.first_token_seconds) for each in contenders],
        "same text": [f"{each.same_text} of {standings.prompts}" for each in contenders],
        "peak memory": [f"{each.peak_memory_bytes / 2**20:.0f} MiB" for each in contenders],
    }
    for route in WATCHED_ROUTES:
        worst = (each.worst_latency_seconds.get(route) for each in contenders)
        rows[f"worst {route}"] = list(map(_milliseconds, worst))
    for label, row in rows.items():
        table.add_row(label, *row)
    return table


def _drafters(standings: Standings) -> Table:
    table = Table("contender", "drafter", box=box.SIMPLE_HEAD)
    for heading in "drafted", "accepted", "ms a guess", "of its time":
        table.add_column(heading, justify="right")
    for contender, standing in standings.contenders.items():
        for name, work in standing.drafters.items():
            drafted = work.drafted_tokens
            table.add_row(
                contender,
                name,
                str(drafted),
                f"{work.accepted_tokens / drafted:.0%}" if drafted else "",
                f"{1000 * work.seconds / drafted:.2f}" if drafted else "",
                f"{work.time_share:.1%}",
            )
    return table


def _milliseconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{1000 * seconds:.0f} ms"


def _chart(standings: Standings, clock: Clock) -> Table:
    speeds = {
        name: each.clocks[clock][ALL].tokens_per_second
        for name, each in standings.contenders.items()
    }
    speeds = {name: speed for name, speed in speeds.items() if not math.isnan(speed)}
    chart = Table.grid(padding=(0, 1))
    chart.add_row()
    for name, speed in speeds.items():
        colour = "green" if name == TUNED else "default"
        bar = Bar(max(speeds.values()), 0, speed, width=_BAR_CHARACTERS, color=colour)
        chart.add_row(name, bar, f"{speed:.1f} tokens/s")
    return chart


def _spread(ratio: Ratio) -> str:
    if math.isnan(ratio.low):
        return "too noisy"
    if ratio.high - ratio.low < 0.005:
        return f"{ratio.value:.2f}"
    return f"{ratio.value:.2f} ({ratio.low:.2f}-{ratio.high:.2f})"
