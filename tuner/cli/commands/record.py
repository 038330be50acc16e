from pathlib import Path

import click

from spectune.runtime.errors import ConfigError
from spectune.tuner.cli.commands.options import (
    max_tokens_option,
    prompts_option,
    temperature_option,
)
from spectune.tuner.config import Config, ModelConfig
from spectune.tuner.config.settings import with_config


@click.command()
@prompts_option
@max_tokens_option(192)
@temperature_option
@click.option(
    "--traces",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write traces here. They hold your prompts and the answers.",
)
@click.option(
    "--costs", type=click.Path(dir_okay=False, path_type=Path), help="Write a cost file here."
)
@click.option(
    "--depth",
    type=click.IntRange(1),
    default=256,
    show_default=True,
    help="Tokens of context to measure costs behind.",
)
@click.option(
    "--rounds", type=click.IntRange(1), default=5, show_default=True, help="Timings of each width."
)
@with_config(ModelConfig)
def record(
    prompts: Path | None,
    max_tokens: int,
    temperature: float,
    traces: Path | None,
    costs: Path | None,
    depth: int,
    rounds: int,
    config: Config,
) -> None:
    """Make traces and a cost file from your own models and prompts, for `spectune replay`."""
    from tqdm import tqdm

    from spectune.tuner.loading import models
    from spectune.tuner.tools import recorder
    from spectune.tuner.tools.bench.prompts import read_conversations
    from spectune.tuner.util.files import write_atomically

    if not traces and not costs:
        raise click.UsageError("Name --traces FILE, --costs FILE or both.")
    for path in traces, costs:
        if path and path.exists():
            raise ConfigError(f"{path} exists already. Remove it, or name another file.")
    conversations = read_conversations(prompts)
    loaded = models.load(config)
    if costs:
        table = recorder.measure_costs(loaded, depth, rounds)
        write_atomically(costs, table.model_dump_json(exclude_none=True) + "\n", is_private=False)
    if traces:
        lines = ""
        for conversation in tqdm(conversations, desc="Recording", unit="prompt"):
            for trace in recorder.record_traces(loaded, conversation, max_tokens, temperature):
                lines += trace.model_dump_json() + "\n"
            write_atomically(traces, lines)
