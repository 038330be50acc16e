import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click
from click.core import ParameterSource

from spectune.runtime.errors import SpectuneError
from spectune.tuner.cli.commands.options import with_daemon
from spectune.tuner.config import Config

if TYPE_CHECKING:
    from spectune.tuner.policy.report import Report


@click.command()
@click.option(
    "--format",
    "form",
    type=click.Choice(["table", "flags", "env", "ik", "toml", "json"]),
    default="table",
    help="flags and env are for llama-server, ik for ik_llama.cpp, and toml for spectune.",
)
@with_daemon("state_dir")
def best(url: str | None, form: str, config: Config) -> None:
    """Show the best setting that llama-server can run, from what the daemon has learned.

    With no daemon named, it reads the newest saved state.
    """
    import rich

    from spectune.tuner.policy.report import THIN_STEPS
    from spectune.tuner.tools import export

    sources = map(click.get_current_context().get_parameter_source, ("url", "host", "port"))
    report = _ask(url, config) if ParameterSource.COMMANDLINE in sources else _read(config)
    if (winner := report.winner) is None:
        raise SpectuneError("No evidence yet: send the daemon some requests first.")
    if winner.steps < THIN_STEPS:
        warning = f"thin evidence ({winner.steps} steps; {THIN_STEPS} would be a fair start)"
        click.echo(f"Warning: {warning}. Serve more of your usual requests.", err=True)
    if form == "table":
        rich.print(export.as_table(report, winner))
        click.echo(f"llama-server flags: {export.as_flags(report, winner)}")
    else:
        click.echo(export.TEXT_FORMS[form](report, winner))
    if form == "env" and winner.ngram:
        click.echo(f"Warning: {export.NO_NGRAM_VARIABLES}", err=True)


def _ask(url: str | None, config: Config) -> "Report":
    from spectune.tuner.cli.client import Client
    from spectune.tuner.policy.report import Report

    return Client.find(url, config).ask("GET", "/best", Report)


def _read(config: Config) -> "Report":
    from spectune.tuner.cli.client import NoDaemonError
    from spectune.tuner.state.file import newest_state

    is_hidden = _is_hidden(config.state_dir)
    if not is_hidden and (state := newest_state(config.state_dir)):
        return state.report
    if is_hidden or "state_dir" not in config.model_fields_set:
        # A service keeps its state where only it can look, so ask the daemon on this machine.
        with suppress(NoDaemonError):
            return _ask(None, config)
    fault = "you may not read" if is_hidden else "nothing is saved in"
    raise SpectuneError(
        f"No evidence: {fault} {config.state_dir}. "
        "Serve some requests first, or name the daemon with --url or its --state-dir."
    )


def _is_hidden(folder: Path) -> bool:
    try:
        os.scandir(folder).close()
    except OSError as error:
        return isinstance(error, PermissionError)
    return False
