import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from spectune.runtime.errors import ConfigError, SpectuneError
from spectune.tuner.config import Config, ModelConfig
from spectune.tuner.config.settings import with_config

if TYPE_CHECKING:
    from spectune.runtime.backends.llama.model.tokenizer import Tokenizer
    from spectune.runtime.drafters.datastore import Node

_TARGET = ("model", "hf_repo", "hf_file", "hf_token", "offline", "cache_dir")
_SHOWN_TOKENS = 10

_store_argument = click.argument("path", metavar="FILE", type=click.Path(path_type=Path))
_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@click.group()
def datastore() -> None:
    """Build a corpus for `serve --datastore` to draft from, or look inside one."""


@datastore.command()
@click.argument(
    "paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(path_type=Path)
)
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="The datastore to write. The text can be read back from it.",
)
@click.option("--append", is_flag=True, help="Add to the datastore, if there is one.")
@click.option("--replace", is_flag=True, help="Start afresh, if there is one.")
@click.option(
    "--field",
    "fields",
    metavar="NAME",
    multiple=True,
    help="Where JSON lines keep their text, at any depth. Repeatable.  [default: text, content]",
)
@click.option("--include", metavar="GLOB", multiple=True, help="In folders, read only these files.")
@click.option("--exclude", metavar="GLOB", multiple=True, help="In folders, leave these out.")
@click.option("--no-ignore", is_flag=True, help="Disregard .gitignore and .ignore files.")
@with_config(ModelConfig, only=(*_TARGET, "threads"))
def build(
    paths: tuple[Path, ...],
    output: Path,
    append: bool,
    replace: bool,
    fields: tuple[str, ...],
    include: tuple[str, ...],
    exclude: tuple[str, ...],
    no_ignore: bool,
    config: Config,
) -> None:
    """Tokenize folders, text files and JSON lines with the target's tokenizer, and index them."""
    from tqdm import tqdm

    from spectune.tuner.loading.hardware import usable_cores
    from spectune.tuner.tools.datastore import build as building
    from spectune.tuner.tools.datastore.documents import DEFAULT_FIELDS
    from spectune.tuner.tools.datastore.walk import Selection, find_sources

    def skip(reason: str) -> None:
        tqdm.write(f"Skipped: {reason}", file=sys.stderr)

    _check_output(output, append, replace)
    selection = Selection(include, exclude, obeys_ignore_files=not no_ignore)
    sources = find_sources(paths, selection, skip)
    built = building.build(
        output.resolve(),  # A link stays a link.
        sources,
        _tokenizer(config),
        skip,
        fields=fields or DEFAULT_FIELDS,
        threads=config.threads or usable_cores(),
        append=append,
    )
    click.echo(
        f"{click.format_filename(output)} holds {built.summary.tokens:,} tokens. "
        f"Tokens added: {built.added_tokens:,}; documents added: {built.added_documents:,}; "
        f"binary files left out: {built.binary_files:,}."
    )


@datastore.command()
@_store_argument
@_json_option
def info(path: Path, as_json: bool) -> None:
    """Check a datastore for damage, and say what it holds."""
    from spectune.runtime.drafters.datastore import Datastore, layout

    store = Datastore.open(path)
    summary = store.summary
    facts = {
        "version": layout.VERSION,
        "model": summary.vocabulary.model,
        "vocabulary_size": summary.vocabulary.size,
        "vocabulary_digest": summary.vocabulary.digest,
        "documents": summary.documents,
        "tokens": summary.tokens,
        "chunks": len(summary.chunk_positions),
        "bytes": store.file_bytes,
        "bytes_per_token": round(store.file_bytes / max(summary.tokens, 1), 2),
    }
    if as_json:
        click.echo(json.dumps(facts))
        return
    for name, value in facts.items():
        shown = f"{value:,}" if isinstance(value, int) else value
        click.echo(f"{name.replace('_', ' '):<19}{shown}")


@datastore.command()
@_store_argument
@click.argument("text")
@click.option(
    "--top", type=click.IntRange(1), default=10, show_default=True, help="Continuations to show."
)
@_json_option
@with_config(ModelConfig, only=_TARGET)
def search(path: Path, text: str, top: int, as_json: bool, config: Config) -> None:
    """Show what follows the longest ending of TEXT that the datastore holds."""
    from spectune.runtime.drafters.datastore import Datastore

    store = Datastore.open(path)
    tokenizer = _search_tokenizer(config, path, built_for=store.summary.vocabulary.model)
    store.check_vocabulary(tokenizer.vocabulary)

    def detokenize(tokens: list[int]) -> str:
        return b"".join(map(tokenizer.vocabulary.piece, tokens)).decode(errors="replace")

    tokens = tokenizer.tokenize(text).tolist()
    match = store.match(tokens)
    root = store.lookup(tokens, continuation_tokens=_SHOWN_TOKENS)
    if not match or not root:
        raise SpectuneError(f"Nothing in {path} goes on from the end of {text!r}.")
    matched = detokenize(tokens[-match.tokens :])
    rows = []
    for first_token, count in root.likeliest(top):
        ids = [first_token, *_likeliest_path(root.child(first_token))]
        rows.append({"share": count / root.count, "text": detokenize(ids), "tokens": ids})
    if as_json:
        found = {"match": matched, "match_tokens": match.tokens, "uses": match.uses}
        click.echo(json.dumps(found | {"continuations": rows}))
        return
    click.echo(f"{matched!r} (the last {match.tokens} of {len(tokens)} tokens)")
    click.echo(f"Uses: {match.uses:,}. Each next token's share, and how it most often goes on:")
    for row in rows:
        click.echo(f"{row['share']:7.1%}  {row['text']!r}")


def _likeliest_path(node: "Node | None") -> Iterator[int]:
    while node:
        token, _ = node.likeliest(1)[0]
        yield token
        node = node.child(token)


def _check_output(path: Path, append: bool, replace: bool) -> None:
    from spectune.runtime.drafters.datastore import layout

    if append and replace:
        raise click.UsageError("Choose one of --append and --replace.")
    if not path.exists():
        return
    if not path.is_file() or not layout.is_datastore(path):
        raise ConfigError(f"{path} exists and is not a datastore. Name another file with -o.")
    if not append and not replace:
        raise ConfigError(f"{path} exists already. Add to it with --append, or use --replace.")


def _search_tokenizer(config: Config, path: Path, built_for: str) -> "Tokenizer":
    if config.model or config.hf_repo:
        return _tokenizer(config)
    try:  # The default target is not worth a download, unless it has been asked for.
        return _tokenizer(config.model_copy(update={"offline": True}))
    except ConfigError:
        raise ConfigError(f"{path} is for {built_for!r}. Name that model with -m or -hf.") from None


def _tokenizer(config: Config) -> "Tokenizer":
    """Returns the tokenizer of the target that `serve` would load."""
    from spectune.runtime.backends.llama.model.tokenizer import Tokenizer
    from spectune.tuner.loading.finding import find_target

    return Tokenizer(find_target(config))
