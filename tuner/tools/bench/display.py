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
    has_mixed_kernels = len({result.kernels.name for result in results.contenders.values()}) > 1
    clock = _main_clock(results, has_mixed_kernels)
    tables = [
        *_ratio_tables(results, has_mixed_kernels),
        _tasks(results, clock),
        _chart(results, clock),
        _servers(results),
        _latencies(results),
        _drafters(results),
    ]
    parts: list[RenderableType] = []
    for table in tables:
        if table.rows:
            parts += [table, Text()]
    return Group(*parts, *_warnings(results))


def _main_clock(results: Results, has_mixed_kernels: bool) -> Clock:
    """Returns the clock for the tables that show only one."""
    if results.clients > 1:
        return "with_prefill"
    if has_mixed_kernels or not results.contenders[results.baseline].reference:
        return "from_first_token"
    return "decode"


def _ratio_tables(results: Results, has_mixed_kernels: bool) -> list[Table]:
    over_baseline = _ratios(
        results,
        title=_speedup_title(results),
        ratio_of=lambda speed: speed.speedup,
        compared_with=lambda _: results.baseline,
    )
    tables = [over_baseline]
    if has_mixed_kernels:
        over_reference = _ratios(
            results,
            title="What drafting gives: speed over no draft on the same kernels",
            ratio_of=lambda speed: speed.over_reference,
            compared_with=lambda result: result.reference,
        )
        tables.append(over_reference)
    if TUNED in results.contenders:
        tuned_over_others = _ratios(
            results,
            title=f"Speed of {TUNED} over each",
            ratio_of=lambda speed: speed.tuned_over_it,
            compared_with=lambda _: TUNED,
        )
        tables.append(tuned_over_others)
    return tables


def _speedup_title(results: Results) -> str:
    if results.clients <= 1:
        return f"Speed over {results.baseline}, with a 90% interval over the prompts"
    rounds = results.prompts // results.clients
    basis = f"with a 90% interval over {rounds} rounds" if rounds > 1 else "from a single round"
    return f"Total speed of {results.clients} clients over {results.baseline}, {basis}"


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
    *,
    title: str,
    ratio_of: Callable[[Speed], Ratio],
    compared_with: Callable[[ContenderResult], str | None],
) -> Table:
    clocks = [clock for clock in _ORDER if clock in results.contenders[results.baseline].clocks]
    table = _table(title, (clock.replace("_", " ") for clock in clocks))
    for name, result in results.contenders.items():
        other = compared_with(result)
        if not other:
            continue
        shares_clock = result.reference and result.reference == results.contenders[other].reference
        missing = "too noisy" if shares_clock else _NONE
        ratios = [ratio_of(result.clocks[clock][ALL]) for clock in clocks]
        table.add_row(name, *(_spread(ratio, missing) for ratio in ratios))
    return table


def _tasks(results: Results, clock: Clock) -> Table:
    tasks = list(results.contenders[results.baseline].clocks[clock])[1:]
    table = _table(f"Speed over {results.baseline} by task: {clock.replace('_', ' ')}", tasks)
    if len(tasks) <= 1:
        return table
    for name, result in results.contenders.items():
        speedups = [result.clocks[clock][task].speedup.value for task in tasks]
        cells = [_NONE if math.isnan(speedup) else f"{speedup:.2f}" for speedup in speedups]
        table.add_row(name, *cells)
    return table


def _servers(results: Results) -> Table:
    title = "Texts that match no draft on the same kernels, loading and memory"
    table = _table(title, ["kernels", "same text", "load", "resident", "peak"])
    for name, result in results.contenders.items():
        same_texts = result.same_text_as_reference
        table.add_row(
            name,
            " ".join(filter(None, [result.kernels.name, result.kernels.instructions])),
            _NONE if same_texts is None else f"{same_texts} of {results.prompts}",
            _NONE if result.load_seconds is None else f"{result.load_seconds:.1f} s",
            _mebibytes(result.resident_memory_bytes),
            _mebibytes(result.peak_memory_bytes),
        )
    return table


def _latencies(results: Results) -> Table:
    table = _table("Latency", ["first token", *(f"worst {route}" for route in WATCHED_ROUTES)])
    for name, result in results.contenders.items():
        worst = [_milliseconds(result.worst_latency_seconds.get(route)) for route in WATCHED_ROUTES]
        table.add_row(name, _milliseconds(result.first_token_seconds), *worst)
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
    speeds: dict[str, float] = {}
    for name, result in results.contenders.items():
        speed = result.clocks[clock][ALL].tokens_per_second
        if not math.isnan(speed):
            speeds[name] = speed
    chart = _table(f"Speed: {clock.replace('_', ' ')}", ["", "tokens/s"])
    for name, speed in speeds.items():
        colour = "green" if name == TUNED else "default"
        bar = Bar(max(speeds.values()), 0, speed, width=_BAR_CHARACTERS, color=colour)
        chart.add_row(name, bar, f"{speed:.1f}")
    return chart


def _warnings(results: Results) -> list[Text]:
    return [
        Text(
            f"{name} tokenized {result.other_prompts} of {results.prompts} prompts to another "
            f"length than {results.baseline}, so its figures do not compare.",
            style="red",
        )
        for name, result in results.contenders.items()
        if result.other_prompts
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
