"""A race's results, for a terminal. Each table has a row for each contender."""

import math
from collections.abc import Callable, Iterable

from rich import box
from rich.bar import Bar
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from spectune.tuner.tools.bench.contenders import TUNED
from spectune.tuner.tools.bench.probe import WATCHED_ROUTES
from spectune.tuner.tools.bench.results import ContenderResult, Results
from spectune.tuner.tools.bench.speeds import ALL, Clock, Ratio, Speed

_BAR_CHARACTERS = 40
_ORDER: tuple[Clock, ...] = ("from_first_token", "with_prefill", "decode")
_NONE = "-"


def render(results: Results) -> RenderableType:
    contenders, baseline = results.contenders, results.baseline
    is_mixed = len({each.kernels.name for each in contenders.values()}) > 1
    clock: Clock = (
        "from_first_token" if is_mixed or not contenders[baseline].reference else "decode"
    )
    title = f"Speed over {baseline}, with a 90% interval over the prompts"
    if results.clients > 1:
        clock, rounds = "with_prefill", results.prompts // results.clients
        title = f"Total speed of {results.clients} clients over {baseline}, "
        title += (
            f"with a 90% interval over {rounds} rounds" if rounds > 1 else "from a single round"
        )
    tables = [_ratios(results, title, lambda speed: speed.speedup, lambda _: baseline)]
    if is_mixed:
        title = "What drafting gives: speed over no draft on the same kernels"
        tables.append(
            _ratios(results, title, lambda speed: speed.over_reference, lambda own: own.reference)
        )
    if TUNED in contenders:
        title = f"Speed of {TUNED} over each"
        tables.append(_ratios(results, title, lambda speed: speed.tuned_over_it, lambda _: TUNED))
    tables += [_tasks(results, clock), _chart(results, clock), _servers(results)]
    tables += [_latencies(results), _drafters(results)]
    parts = [part for each in tables if each.rows for part in (each, Text())]
    return Group(*parts, *_warnings(results))


def _table(title: str, headings: Iterable[str]) -> Table:
    table = Table(
        title=Text(title, style="bold"),
        title_justify="left",
        min_width=len(title),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
    )
    table.add_column("contender", no_wrap=True)
    for heading in headings:
        # Text, and not markup, because a task's name is the user's.
        table.add_column(Text(heading), justify="right", overflow="fold")
    return table


def _ratios(
    results: Results,
    title: str,
    pick: Callable[[Speed], Ratio],
    other_of: Callable[[ContenderResult], str | None],
) -> Table:
    clocks = [each for each in _ORDER if each in results.contenders[results.baseline].clocks]
    table = _table(title, (each.replace("_", " ") for each in clocks))
    for name, own in results.contenders.items():
        if other := other_of(own):
            shares_clock = own.reference and own.reference == results.contenders[other].reference
            missing = "too noisy" if shares_clock else _NONE
            table.add_row(name, *(_spread(pick(own.clocks[c][ALL]), missing) for c in clocks))
    return table


def _tasks(results: Results, clock: Clock) -> Table:
    tasks = list(results.contenders[results.baseline].clocks[clock])[1:]
    table = _table(f"Speed over {results.baseline} by task: {clock.replace('_', ' ')}", tasks)
    for name, own in results.contenders.items() if len(tasks) > 1 else ():
        values = (own.clocks[clock][task].speedup.value for task in tasks)
        table.add_row(name, *(_NONE if math.isnan(each) else f"{each:.2f}" for each in values))
    return table


def _servers(results: Results) -> Table:
    title = "Texts that match no draft on the same kernels, loading and memory"
    table = _table(title, ["kernels", "same text", "load", "resident", "peak"])
    for name, own in results.contenders.items():
        same = own.same_text_as_reference
        table.add_row(
            name,
            " ".join(filter(None, [own.kernels.name, own.kernels.instructions])),
            _NONE if same is None else f"{same} of {results.prompts}",
            _NONE if own.load_seconds is None else f"{own.load_seconds:.1f} s",
            _mebibytes(own.resident_memory_bytes),
            _mebibytes(own.peak_memory_bytes),
        )
    return table


def _latencies(results: Results) -> Table:
    table = _table("Latency", ["first token", *(f"worst {route}" for route in WATCHED_ROUTES)])
    for name, own in results.contenders.items():
        seconds = own.first_token_seconds, *map(own.worst_latency_seconds.get, WATCHED_ROUTES)
        table.add_row(name, *map(_milliseconds, seconds))
    return table


def _drafters(results: Results) -> Table:
    table = _table("Drafters", ["drafter", "drafted", "accepted", "ms a token", "of its time"])
    for contender, result in results.contenders.items():
        for name, work in result.drafters.items():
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


def _chart(results: Results, clock: Clock) -> Table:
    speeds = {
        name: each.clocks[clock][ALL].tokens_per_second for name, each in results.contenders.items()
    }
    speeds = {name: speed for name, speed in speeds.items() if not math.isnan(speed)}
    chart = _table(f"Speed: {clock.replace('_', ' ')}", ["", "tokens/s"])
    for name, speed in speeds.items():
        colour = "green" if name == TUNED else "default"
        bar = Bar(max(speeds.values()), 0, speed, width=_BAR_CHARACTERS, color=colour)
        chart.add_row(name, bar, f"{speed:.1f}")
    return chart


def _warnings(results: Results) -> list[Text]:
    return [
        Text(
            f"{name} tokenized {own.other_prompts} of {results.prompts} prompts to another "
            f"length than {results.baseline}, so its figures do not compare.",
            style="red",
        )
        for name, own in results.contenders.items()
        if own.other_prompts
    ]


def _milliseconds(seconds: float | None) -> str:
    return _NONE if seconds is None else f"{1000 * seconds:.0f} ms"


def _mebibytes(size_bytes: int | None) -> str:
    return _NONE if size_bytes is None else f"{size_bytes / 2**20:.0f} MiB"


def _spread(ratio: Ratio, missing: str) -> str:
    if math.isnan(ratio.low):
        return missing
    if ratio.high - ratio.low < 0.005:
        return f"{ratio.value:.2f}"
    return f"{ratio.value:.2f} ({ratio.low:.2f}-{ratio.high:.2f})"
