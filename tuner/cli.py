"""The `spectune` command. Each subcommand imports what it needs late, so --help answers at once."""

import os
import signal
import sys

import click

from spectune.runtime.errors import ConfigError, SpectuneError

EXIT_CONFIG = 78
"""sysexits.h's EX_CONFIG. The systemd unit does not restart on it."""

# Our matrices are tiny, and a BLAS thread that spins after one takes a core from llama.cpp.
# numpy reads this once, when it is first imported.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from spectune.tuner import logs  # noqa: E402
from spectune.tuner.commands import COMMANDS  # noqa: E402


@click.group(commands=COMMANDS, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="spectune")
def cli() -> None:
    """Serves GGUF models through llama.cpp, and tunes speculative decoding while it serves."""
    logs.configure()


def main() -> None:
    # Unwinding removes scratch files and stops a benchmark's servers.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        cli()
    except SpectuneError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(EXIT_CONFIG if isinstance(error, ConfigError) else 1)
    except OSError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(1)
