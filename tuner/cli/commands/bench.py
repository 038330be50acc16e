from pathlib import Path

import click

from spectune.runtime.draft import MAX_DRAFT_TOKENS
from spectune.runtime.errors import ConfigError
from spectune.tuner.cli.commands.options import (
    max_tokens_option,
    prompts_option,
    temperature_option,
)
from spectune.tuner.config import Config, ModelConfig, TunerConfig
from spectune.tuner.config.settings import with_config
from spectune.tuner.policy.scoring.shadow import Setting
from spectune.tuner.tools.bench.prompts import Prompt, read_prompts

_PROGRAM = click.Path(exists=True, dir_okay=False, executable=True, path_type=Path)


def _settings(
    _: click.Context, __: click.Parameter, values: tuple[str, ...]
) -> list[Setting] | None:
    if not values:
        return None
    return [_setting(value) for value in values if value != "none"]


def _setting(text: str) -> Setting:
    length, _comma, rest = text.partition(",")
    threshold, _comma, ngram = rest.partition(",")
    n_max = click.IntRange(0 if ngram else 1, MAX_DRAFT_TOKENS)(length)
    p_min = click.FloatRange(0, 1)(threshold or 0)
    if not ngram:
        return Setting(n_max, p_min)
    size_n, _by, size_m = ngram.lower().replace("×", "x").partition("x")
    sizes = click.IntRange(1, MAX_DRAFT_TOKENS)
    return Setting(n_max, p_min, ngram_n=sizes(size_n), ngram_m=sizes(size_m))


def _whole_rounds(prompts: list[Prompt], clients: int) -> list[Prompt]:
    """Returns the prompts that fill whole rounds. A short round would run at another load."""
    count = len(prompts) // clients * clients
    if not count:
        raise ConfigError(f"{clients} clients need as many prompts, and there are {len(prompts)}.")
    if count < len(prompts):
        click.echo(
            f"Racing the first {count} of {len(prompts)} prompts, to fill each round.", err=True
        )
    return prompts[:count]


@click.command()
@prompts_option
@max_tokens_option(96)
@temperature_option
@click.option(
    "--clients",
    type=click.IntRange(1, 32),
    default=1,
    show_default=True,
    help="Prompts sent at once. Every contender gets as many slots, unless -np says otherwise.",
)
@click.option(
    "--fixed",
    multiple=True,
    metavar="LENGTH,THRESHOLD[,NxM]",
    callback=_settings,
    help="A fixed setting to race, or none. With NxM, it copies M tokens wherever N match earlier "
    "text. Repeatable. With a draft model, 3,0 and 3,0,3x7 by default.",
)
@click.option("--alone", is_flag=True, help="Also race the tuner without the draft model.")
@click.option(
    "--stock", is_flag=True, help="Also race target-only and the tuner on llama.cpp's kernels."
)
@click.option("--peer", type=_PROGRAM, help="A llama-server to race.")
@click.option("--peer-flags", multiple=True, help="Its flags. Repeat to race it several ways.")
@click.option(
    "--ik-llama-server",
    type=_PROGRAM,
    help="ik_llama.cpp's llama-server, to race with each drafter, with and without its tuner.",
)
@click.option(
    "--only",
    multiple=True,
    metavar="NAME,NAME",
    help="Race only these contenders. A name may have wildcards, as in 'ik*'.",
)
@click.option(
    "--extra-flags",
    multiple=True,
    metavar="NAME=FLAGS",
    help="More flags for the contenders of that name, which may have wildcards. Repeatable.",
)
@click.option(
    "--baseline",
    metavar="NAME",
    help="The contender that speeds are given over. By default target-only, or else the first.",
)
@click.option(
    "--output",
    "-o",
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder for results and logs. Name it again to resume. By default, a new one.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
@with_config(ModelConfig, TunerConfig)
def bench(
    prompts: Path | None,
    max_tokens: int,
    temperature: float,
    clients: int,
    fixed: list[Setting] | None,
    alone: bool,
    stock: bool,
    peer: Path | None,
    peer_flags: tuple[str, ...],
    ik_llama_server: Path | None,
    only: tuple[str, ...],
    extra_flags: tuple[str, ...],
    baseline: str | None,
    output: Path | None,
    as_json: bool,
    config: Config,
) -> None:
    """Race target-only, fixed settings and the tuner on your models."""
    import time

    import rich

    from spectune.tuner.loading.models import settle
    from spectune.tuner.tools.bench import contenders, display, ik, race, runner

    if peer_flags and not peer:
        raise click.UsageError("--peer-flags needs --peer.")
    if config.rpc:
        raise ConfigError(
            "bench cannot use --rpc: its contenders are all loaded at once, "
            "and a worker serves one daemon at a time."
        )
    raced_prompts = _whole_rounds(read_prompts(prompts), clients)
    if "parallel" not in config.model_fields_set:
        config = config.model_copy(update={"parallel": clients})
    folder = (output or Path(time.strftime("spectune-bench-%Y%m%d-%H%M%S"))).absolute()
    setup = settle(contenders.on_stock(config) if race.began_on_stock(folder) else config)
    state_dir = folder / "state"

    entered = contenders.own_contenders(
        config, setup, fixed=fixed, alone=alone, state_dir=state_dir
    )
    with_lookup = contenders.DEFAULT_WITH_LOOKUP.name
    if fixed is None and race.began_without(with_lookup, folder):
        entered = [contender for contender in entered if contender.name != with_lookup]
    if stock:
        entered += contenders.stock_contenders(config, state_dir)
    if peer:
        entered += contenders.peers(config, setup, program=peer, flag_sets=list(peer_flags) or [""])
    if ik_llama_server:
        entered += ik.contenders(config, setup, program=ik_llama_server, fixed=fixed)
    entered = contenders.with_extra_flags(entered, list(extra_flags))
    patterns = [pattern.strip() for listed in only for pattern in listed.split(",")]
    entered = contenders.picked(entered, patterns)
    baseline = contenders.baseline(entered, baseline)

    click.echo(f"Saving to {folder}. To resume, run this again with that --output.", err=True)
    planned = race.Race(
        contenders=entered,
        prompts=raced_prompts,
        max_tokens=max_tokens,
        temperature=temperature,
        clients=clients,
    )
    results = runner.run(planned, folder, baseline)
    if as_json:
        click.echo(results.model_dump_json(indent=2))
    else:
        rich.print(display.render(results))
