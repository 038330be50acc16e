"""The commands that steer a running daemon's tuner."""

import sys
from typing import TYPE_CHECKING

import click

from spectune.tuner.cli.commands.options import with_daemon
from spectune.tuner.config import Config

if TYPE_CHECKING:
    from spectune.tuner.telemetry.status import Status


@click.command()
@with_daemon()
def freeze(url: str | None, config: Config) -> None:
    """Hold the leading arm: no exploring, probes or resets."""
    from spectune.tuner.cli.status_display import leaders

    status = _post("/freeze", url, config)
    click.echo(f"Frozen on {leaders(status)}.")


@click.command()
@with_daemon()
def unfreeze(url: str | None, config: Config) -> None:
    """Let a frozen tuner learn again."""
    _post("/unfreeze", url, config)
    click.echo("The tuner is learning.")


@click.command()
@click.option("--yes", "-y", is_flag=True, help="Do not ask first. A script is never asked.")
@with_daemon()
def reset(yes: bool, url: str | None, config: Config) -> None:
    """Make the tuner forget all that it has learned."""
    if not yes and sys.stdin.isatty():
        click.confirm("Forget all that the tuner has learned?", abort=True, err=True)
    status = _post("/reset", url, config)
    note = " It is still frozen." if status.is_frozen else ""
    click.echo(f"The tuner has forgotten what it learned.{note}")


def _post(route: str, url: str | None, config: Config) -> "Status":
    from spectune.tuner.cli.client import Client
    from spectune.tuner.telemetry.status import Status

    return Client.find(url, config).ask("POST", route, Status)
