import click

from spectune.tuner.config import Config, StorageConfig
from spectune.tuner.config.settings import with_config


@click.command()
@click.argument("reference", metavar="REPO[:QUANT]")
@with_config(StorageConfig, only=("cache_dir",))
def pull(reference: str, config: Config) -> None:
    """Fetch a model from Hugging Face, converting it if need be, and print its path."""
    from spectune.tuner.loading.hub import pull as hub

    click.echo(hub.pull(reference, config.cache_dir))
