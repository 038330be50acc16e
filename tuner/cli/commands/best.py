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
    from spectune.tuner.policy.export.report import Report


@click.command()
@click.option(
    "--format",
    "form",
    type=click.Choice(["table", "flags", "env", "ik", "toml", "json"]),
    default="table",
    help="flags and env are for llama-server, ik for ik_llama.cpp, and toml for spectune.",
)
@with_daemon(
    "state_dir",
    "model",
    "hf_repo",
    model="The model whose saved state to read. By default, the one that was served last.",
    hf_repo="The same, as REPO[:QUANT].",
)
def best(url: str | None, form: str, config: Config) -> None:
    """Show the best setting that llama-server can run, from what the daemon has learned.

    With no daemon named, it reads the newest saved state.
    """
    import rich

    from spectune.tuner.policy.export.report import THIN_STEPS
    from spectune.tuner.tools import export

    sources = map(click.get_current_context().get_parameter_source, ("url", "host", "port"))
    names_daemon = ParameterSource.COMMANDLINE in sources
    report = _ask(url, config) if names_daemon else _read(config)
    winner = report.winner
    if winner is None:
        raise SpectuneError("No evidence yet: send the daemon some requests first.")
    if form != "table":
        click.echo(f"For {report.target_model}, {export.describe_traffic(report)}.", err=True)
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
    from spectune.tuner.policy.export.report import Report

    return Client.find(url, config).ask("GET", "/best", Report)


def _read(config: Config) -> "Report":
    from spectune.tuner.cli.client import NoDaemonError
    from spectune.tuner.tools.saved_reports import current_reports

    is_hidden = _is_hidden(config.state_dir)
    model = _named_model(config)
    reports = [] if is_hidden else current_reports(config.state_dir, model)
    if reports:
        if not model and len(reports) > 1:
            others = [report.target_model for report in reports[1:]]
            click.echo(f"Also served: {', '.join(others)}. Choose one with -m.", err=True)
        return reports[0]
    if is_hidden or "state_dir" not in config.model_fields_set:
        # A service keeps its state where only it can look, so ask the daemon on this machine.
        with suppress(NoDaemonError):
            report = _ask(None, config)
            if not model or str(model) == report.target_model:
                return report
    subject = f" for {model}, as it is now," if model else ""
    fault = "you may not read" if is_hidden else f"nothing is saved{subject} in"
    raise SpectuneError(
        f"No evidence: {fault} {config.state_dir}. "
        "Serve some requests first, or name the daemon with --url or its --state-dir."
    )


def _named_model(config: Config) -> Path | None:
    if not config.hf_repo:
        return config.model
    from spectune.tuner.loading.finding import find_target

    return find_target(config.model_copy(update={"offline": True}))


def _is_hidden(folder: Path) -> bool:
    try:
        os.scandir(folder).close()
    except OSError as error:
        return isinstance(error, PermissionError)
    return False
