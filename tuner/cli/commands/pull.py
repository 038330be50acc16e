import click

from spectune.tuner.config import Config, ModelConfig
from spectune.tuner.config.settings import with_config


@click.command()
@click.argument("reference", metavar="REPO[:QUANT]")
@with_config(ModelConfig, only=("cache_dir", "hf_token", "offline"))
def pull(reference: str, config: Config) -> None:
    """Fetch a model from Hugging Face, converting it if need be, and print its path."""
    from spectune.tuner.loading.finding import find_target

    named = {"hf_repo": reference, "hf_file": None, "model": None}
    click.echo(find_target(config.model_copy(update=named)))
