"""Options that `bench` and `record` share."""

from collections.abc import Callable
from pathlib import Path

import click

from spectune.tuner.settings import Command

prompts_option = click.option(
    "--prompts",
    type=click.Path(path_type=Path),
    help="JSON lines with prompt and task, or one prompt a line. By default, 14 built-in ones.",
)


def max_tokens_option(default: int) -> Callable[[Command], Command]:
    return click.option(
        "--max-tokens",
        type=click.IntRange(2),
        default=default,
        show_default=True,
        help="For each answer.",
    )
