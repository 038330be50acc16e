"""A race's standings, for a terminal."""

import math

from rich import box
from rich.bar import Bar
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from spectune.tuner.bench.lineup import TUNED
from spectune.tuner.bench.standings import ALL, Ratio, Standings

_BAR_CHARACTERS = 40


def render(standings: Standings) -> RenderableType:
    return Group(
        Text("Speed-up over target-only, with a 90% interval over the prompts", style="bold"),
        _table(standings),
        _chart(standings),
    )


def _table(standings: Standings) -> Table:
    contenders = standings.contenders.values()
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    table.add_column("task")
    for name in standings.contenders:
        table.add_column(name, justify="right")
    tasks = list(standings.contenders[TUNED].clocks["decode"])
    for task in *tasks[1:], ALL:
        # Text, and not markup, because the task's name is the user's.
        cells = (_spread(each.clocks["decode"][task].speedup) for each in contenders)
        table.add_row(Text(task), *cells, style="bold" if task == ALL else None)
    table.add_section()
    rows = {
        "from first token": [
            _spread(each.clocks["from_first_token"][ALL].speedup) for each in contenders
        ],
        "with prefill": [_spread(each.clocks["with_prefill"][ALL].speedup) for each in contenders],
        "tuned over it": [_spread(each.clocks["decode"][ALL].tuned_over_it) for each in contenders],
        "same text": [f"{each.same_text} of {standings.prompts}" for each in contenders],
        "peak memory": [f"{each.peak_memory_bytes / 2**20:.0f} MiB" for each in contenders],
    }
    for label, row in rows.items():
        table.add_row(label, *row)
    return table


def _chart(standings: Standings) -> Table:
    speeds = {
        name: each.clocks["decode"][ALL].tokens_per_second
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
