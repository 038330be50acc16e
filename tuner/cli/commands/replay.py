import json
import statistics
from functools import partial
from pathlib import Path

import click

from spectune.tuner.config import Config, TunerConfig
from spectune.tuner.config.settings import with_config


@click.command()
@click.argument("traces_file", metavar="TRACES", type=click.Path(path_type=Path))
@click.option(
    "--costs", type=click.Path(path_type=Path), required=True, help="What each pass costs."
)
@click.option("--seed", type=int, default=0, show_default=True, help="Of the first run.")
@click.option(
    "--runs", type=click.IntRange(1), default=1, show_default=True, help="Cold starts to average."
)
@click.option(
    "--noise",
    type=click.FloatRange(0, 2),
    default=0.1,
    show_default=True,
    help="The spread of the log-normal noise on each timing that the tuner sees.",
)
@click.option(
    "--clients", type=click.IntRange(1, 32), default=1, show_default=True, help="Requests at once."
)
@click.option(
    "--own-time", is_flag=True, help="Charge spectune's own CPU time too. Runs then vary a little."
)
@click.option("--json", "as_json", is_flag=True, help="Print the speed-ups as JSON.")
@with_config(TunerConfig)
def replay(
    traces_file: Path,
    costs: Path,
    seed: int,
    runs: int,
    noise: float,
    clients: int,
    own_time: bool,
    as_json: bool,
    config: Config,
) -> None:
    """Run the real loop and tuner over recorded answers, from a cold start, on modelled costs."""
    from spectune.tuner.tools.replay import FixedSearch, Replay
    from spectune.tuner.tools.traces import read_costs, read_traces

    traces = read_traces(traces_file)
    table = read_costs(costs)
    if not all(trace.draft_tokens for trace in traces):
        table = table.model_copy(update={"draft_ms": None})

    cold_start = partial(Replay, table, config, noise=noise, clients=clients, own_time=own_time)
    scores = [cold_start(seed=seed + run).run(traces) for run in range(runs)]
    tuned = _means([score.speedups() for score in scores])
    tokens_a_step = _means([score.tokens_a_step() for score in scores])
    misses = _means([score.shares_accepting_nothing() for score in scores])
    search = FixedSearch(traces, table, clients=clients, own_time=own_time)
    plain = search.without_lookup()
    combined = search.with_lookup()
    plain_speedups = plain.score.speedups()
    combined_speedups = combined.score.speedups()

    if as_json:
        report = {
            "tuned": tuned,
            "best_fixed": plain_speedups,
            "best_setting": {"n_max": plain.setting.n_max, "p_min": plain.setting.p_min},
            "best_with_lookup": combined_speedups,
            "best_setting_with_lookup": {
                "n_max": combined.setting.n_max,
                "p_min": combined.setting.p_min,
                "ngram": {"size_n": combined.setting.ngram_n, "size_m": combined.setting.ngram_m},
            },
            "tokens_a_step": tokens_a_step,
            "accepting_nothing": misses,
        }
        click.echo(json.dumps(report))
        return
    click.echo(
        f"Modelled speed-up over target-only. The best fixed setting is {plain.setting.name}"
    )
    click.echo(f"and, with lookup, {combined.setting.name}. Each ratio is the tuner's over it.\n")
    width = max(map(len, ["task", *tuned]))
    headings = "tuned  best fixed  ratio  with lookup  ratio  tokens a step  accepting nothing"
    click.echo(f"{'task':{width}}  {headings}")
    for task, speedup in tuned.items():
        cells = [
            f"{task:{width}}",
            f"{speedup:5.2f}",
            f"{plain_speedups[task]:10.2f}",
            f"{speedup / plain_speedups[task]:5.2f}",
            f"{combined_speedups[task]:11.2f}",
            f"{speedup / combined_speedups[task]:5.2f}",
            f"{tokens_a_step[task]:13.2f}",
            f"{misses[task]:17.0%}",
        ]
        click.echo("  ".join(cells))


def _means(runs: list[dict[str, float]]) -> dict[str, float]:
    return {task: statistics.fmean(run[task] for run in runs) for task in runs[0]}
