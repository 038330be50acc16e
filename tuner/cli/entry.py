"""The entry point. Each subcommand imports what it needs late, so --help answers at once."""

import io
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

from spectune.tuner.cli.commands import COMMANDS  # noqa: E402
from spectune.tuner.cli.llama_args import normalize_args  # noqa: E402
from spectune.tuner.config.llama_flags import VARIABLES  # noqa: E402
from spectune.tuner.util import logs  # noqa: E402


class _ServesByDefault(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        group_flags = {name for parameter in self.get_params(ctx) for name in parameter.opts}
        if args:
            is_serving = args[0].startswith("-") and args[0] not in group_flags
        else:  # A llama-server that is set up by its variables alone is started with no words.
            is_named = any(os.environ.get(VARIABLES[name]) for name in ("model", "hf_repo"))
            is_serving = is_named and not ctx.resilient_parsing
        if is_serving:
            args = ["serve", *args]
        return super().parse_args(ctx, args)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, words = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            words = normalize_args(command, words, ctx)
        return name, command, words


@click.group(
    cls=_ServesByDefault,
    commands=COMMANDS,
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="spectune")
def cli() -> None:
    """Runs language models on this machine, and makes them answer sooner.

    \b
    To begin:
      spectune chat       talk to a model; -m FILE or -hf REPO names your own
      spectune -m FILE    serve it to other programs, as llama-server would
      spectune status     see whether speculation is helping

    Speculation guesses tokens ahead for the model to check, which changes no answer. spectune
    tunes it while it serves. Flags with no command are for `serve`.
    """
    logs.configure()


def _open_closed_streams() -> None:
    """Otherwise the first socket would take a stream's number, and be sent the log."""
    for name, mode in {"stdin": "r", "stdout": "w", "stderr": "w"}.items():
        if getattr(sys, name) is None:
            stream = open(os.devnull, mode)  # noqa: PTH123, SIM115  It takes the lowest number.
            os.set_inheritable(stream.fileno(), True)
            setattr(sys, name, stream)


def main() -> None:
    _open_closed_streams()
    # Unwinding removes scratch files and stops a benchmark's servers.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding == "ascii":
        sys.stdout.reconfigure(encoding="utf-8")  # As click does for itself, but not for tables.
    try:
        cli(prog_name="spectune")
    except SpectuneError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(EXIT_CONFIG if isinstance(error, ConfigError) else 1)
    except OSError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(1)
