import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from spectune.runtime.errors import ConfigError
from spectune.tuner.config import Config
from spectune.tuner.config.settings import with_config

if TYPE_CHECKING:
    from spectune.runtime.drafters.learned.file import Header
    from spectune.tuner.training.run import Corpus

_SETTINGS = (
    *("model", "hf_repo", "state_dir", "cache_dir", "head", "threads", "kernels", "n_gpu_layers"),
    *("device", "tensor_split", "cpu_moe", "chat_template_file", "tuner_seed"),
    *("n_cpu_moe", "override_tensor", "split_mode", "main_gpu", "fit", "fit_target"),
    *("hf_file", "hf_token", "offline"),
)
_USEFUL_SHARE = 0.25
"""The lookups alone get about 15% of prose right, and cost nothing."""


@click.group()
def head() -> None:
    """Teach a draft head for a model that has none, or look at one."""


@head.command()
@click.option(
    "--minutes",
    type=click.FloatRange(0, 10**6, min_open=True),
    default=30,
    show_default=True,
    help="How long it may take. Run it again to go on.",
)
@click.option(
    "--corpus",
    metavar="PATH",
    multiple=True,
    type=click.Path(path_type=Path),
    help="A folder, text file or JSON lines to learn from, instead of the target's own answers.",
)
@click.option(
    "--continue",
    "keeps_other_text",
    is_flag=True,
    help="Go on from the head that is there, though it was taught other text.",
)
@with_config(
    Config,
    only=_SETTINGS,
    head="The file to write. By default, where `serve` looks for it.",
    tuner_seed="Seeds the questions and the training. Random by default.",
)
def train(minutes: float, corpus: tuple[Path, ...], keeps_other_text: bool, config: Config) -> None:
    """Make a head that drafts for the target, from the target's own hidden states."""
    from spectune.tuner.loading.finding import find_target
    from spectune.tuner.loading.models import arrange
    from spectune.tuner.loading.setup import learned_head_path
    from spectune.tuner.training.run import train

    texts = _corpus(corpus) if corpus else None
    target_only = config.model_copy(
        update={
            "model": find_target(config),
            "model_draft": None,
            "hf_repo_draft": None,
            "spec_type": (),
            "mtp": False,
        }
    )
    setup = arrange(target_only).target
    path = config.head or learned_head_path(config.state_dir, setup.path)
    trained = train(
        config, setup, path, seconds=60 * minutes, corpus=texts, keeps_other_text=keeps_other_text
    )
    click.echo(_verdict(trained.head.header, is_named=bool(config.head)))
    action = "Wrote" if trained.is_new else "This run did no better, so it kept"
    click.echo(f"{action} {click.format_filename(path)}")
    _show(trained.head.header)


@head.command()
@click.argument("path", metavar="FILE", type=click.Path(path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def info(path: Path, as_json: bool) -> None:
    """Check a head for damage, and say how well it drafts."""
    from spectune.runtime.drafters.learned.file import read_head

    header = read_head(path).header
    if as_json:
        click.echo(header.model_dump_json())
    else:
        _show(header)


def _verdict(header: "Header", *, is_named: bool) -> str:
    """Says whether the head should help, and what to do next."""
    share = next(iter(header.acceptance), 0.0)
    finding = f"The head guesses {share:.0%} of next tokens right"
    if share < _USEFUL_SHARE:
        return f"{finding}, which is too few to help much. Run this again to train it further."
    start = "Serve with --head and this file" if is_named else "Restart the daemon, which finds it"
    return f"{finding}, which should help. {start}, and `spectune status` shows the gain."


def _show(header: "Header") -> None:
    click.echo(f"For {header.model!r}, taught on {header.taught_tokens:,} tokens.")
    click.echo("Accepted on held-out text, once the tokens before were:")
    for position, share in enumerate(header.acceptance, start=1):
        click.echo(f"  token {position}  {share:.1%}")


def _corpus(paths: tuple[Path, ...]) -> "Corpus":
    """Returns a corpus whose files are found at once, and read as they are needed."""
    import random

    from spectune.tuner.loading.fingerprint import digest
    from spectune.tuner.tools.datastore import documents
    from spectune.tuner.tools.datastore.walk import Selection, find_sources
    from spectune.tuner.training.run import Corpus

    def skip(reason: str) -> None:
        print(f"Skipped: {reason}", file=sys.stderr)

    sources = list(find_sources(paths, Selection(), skip))
    stamps = [
        f"{source.path.resolve()!r} {source.size_bytes} {source.path.stat().st_mtime_ns}"
        for source in sources
    ]
    random.shuffle(sources)  # Time may run out before they are all read.

    def read() -> Iterator[str]:
        for source in sources:
            try:
                blocks = documents.read_blocks(source, documents.DEFAULT_FIELDS, lambda _: None)
                for block in blocks:
                    yield block.text
            except ConfigError as error:
                if source.is_named:
                    raise
                if not isinstance(error, documents.BinaryFileError):
                    skip(str(error))

    return Corpus(read(), digest(*sorted(stamps)))
