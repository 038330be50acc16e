from contextlib import suppress
from typing import TYPE_CHECKING

import click

from spectune.runtime.errors import SpectuneError
from spectune.tuner.config import Config, StorageConfig
from spectune.tuner.settings import with_config

if TYPE_CHECKING:
    from spectune.tuner.report import Report


@click.command()
@click.option("--url", help="Ask the daemon there, instead of reading the newest saved state.")
@click.option("--format", "form", type=click.Choice(["table", "flags", "json"]), default="table")
@with_config(StorageConfig, only=("state_dir",))
def best(url: str | None, form: str, config: Config) -> None:
    """Show the best setting that llama-server can run, from what the daemon has learned."""
    import rich

    from spectune.tuner import export
    from spectune.tuner.report import THIN_STEPS

    report = _ask(url) if url else _read(config)
    if (winner := report.winner) is None:
        raise SpectuneError("No evidence yet: send the daemon some requests first.")
    if winner.steps < THIN_STEPS:
        warning = f"thin evidence ({winner.steps} steps; {THIN_STEPS} would be a fair start)"
        click.echo(f"Warning: {warning}. Serve more of your usual requests.", err=True)
    if form == "table":
        rich.print(export.as_table(report, winner))
        click.echo(f"llama-server flags: {export.as_flags(report, winner)}")
    else:
        click.echo((export.as_flags if form == "flags" else export.as_json)(report, winner))


def _ask(url: str) -> "Report":
    import httpx

    from spectune.tuner.report import Report

    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    try:
        response = httpx.get(f"{base}/best", timeout=30)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise SpectuneError(f"Could not reach a daemon at {url}: {error}") from error
    if response.status_code == httpx.codes.SERVICE_UNAVAILABLE:
        raise SpectuneError(f"The daemon at {url} is still loading its models.")
    try:
        return Report.model_validate_json(response.content)
    except ValueError as error:
        raise SpectuneError(
            f"{url} answered {response.status_code} with no report. Is it a spectune daemon?"
        ) from error


def _read(config: Config) -> "Report":
    from spectune.tuner.state import newest_state

    if state := newest_state(config.state_dir):
        return state.report
    if "state_dir" not in config.model_fields_set:
        # A service keeps its state where only it can look, so ask the daemon on this machine.
        with suppress(SpectuneError):
            return _ask(f"127.0.0.1:{config.port}")
    raise SpectuneError(
        f"No evidence: nothing is saved in {config.state_dir}. "
        "Serve some requests first, or name the daemon with --url or its --state-dir."
    )
