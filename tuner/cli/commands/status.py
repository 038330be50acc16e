import time
from typing import TYPE_CHECKING

import click

from spectune.runtime.errors import SpectuneError
from spectune.tuner.cli.commands.options import with_daemon
from spectune.tuner.config import Config

if TYPE_CHECKING:
    from collections.abc import Iterator

    from spectune.tuner.cli.client import Client
    from spectune.tuner.telemetry.status import Status


@click.command()
@click.option("--watch", "-w", is_flag=True, help="Keep it up to date, until Ctrl-C.")
@click.option(
    "--interval",
    type=click.FloatRange(0.05, 3600),
    default=1.0,
    show_default=True,
    help="Seconds between updates.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON; with --watch, a line an update.")
@with_daemon()
def status(watch: bool, interval: float, as_json: bool, url: str | None, config: Config) -> None:
    """Show whether speculation is helping, and what the tuner is doing."""
    import contextlib

    import rich

    from spectune.tuner.cli.client import Client
    from spectune.tuner.cli.status_display import render
    from spectune.tuner.telemetry.status import Status

    client = Client.find(url, config)
    first = client.ask("GET", "/status", Status)
    if watch:
        show = _print_lines if as_json else _show_live
        with contextlib.suppress(KeyboardInterrupt):
            show(_updates(client, first, interval))
    elif as_json:
        click.echo(first.model_dump_json(indent=2))
    else:
        rich.get_console().print(render(first), crop=False)


def _updates(client: "Client", first: "Status", seconds: float) -> "Iterator[Status | str]":
    """Yields each status, or why there is none just now: a watch outlives the daemon's restart."""
    yield first
    while True:
        time.sleep(seconds)
        try:
            yield client.ask("GET", "/status", type(first))
        except SpectuneError as error:
            yield str(error)


def _print_lines(updates: "Iterator[Status | str]") -> None:
    for update in updates:
        if isinstance(update, str):
            click.echo(update, err=True)
        else:
            click.echo(update.model_dump_json())


def _show_live(updates: "Iterator[Status | str]") -> None:
    from rich.live import Live
    from rich.text import Text

    from spectune.tuner.cli.status_display import render

    with Live(auto_refresh=False) as live:
        for update in updates:
            view = Text(update, style="red") if isinstance(update, str) else render(update)
            if live.console.is_interactive:
                live.update(view, refresh=True)
            else:
                live.console.print(view, Text())
