"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path

import click

from spectune.tuner.config import Config
from spectune.tuner.config.settings import Command, with_config

_CONNECTION_HELP = {
    "host": "The daemon's host.",
    "port": "The daemon's port.",
    "api_key": "One of the daemon's keys.",
    "api_key_file": "A file whose first key is sent.",
}

prompts_option = click.option(
    "--prompts",
    type=click.Path(path_type=Path),
    help="JSON lines, each a prompt or a chat request, or plain lines. By default, 14 of ours.",
)


def with_daemon(*settings: str, **about: str) -> Callable[[Command], Command]:
    """Gives a command the flags that name a daemon, and passes it `url` and `config`."""
    url = click.option("--url", help="The daemon's address. By default, this machine's service.")
    config = with_config(Config, only=(*_CONNECTION_HELP, *settings), **_CONNECTION_HELP, **about)
    return lambda command: url(config(command))


def max_tokens_option(default: int) -> Callable[[Command], Command]:
    return click.option(
        "--max-tokens",
        type=click.IntRange(2),
        default=default,
        show_default=True,
        help="For each answer.",
    )


temperature_option = click.option(
    "--temperature",
    type=click.FloatRange(0, 100),
    default=0.0,
    show_default=True,
    help="For each prompt that has none of its own. Chat clients mostly send 0.7 to 1.",
)
