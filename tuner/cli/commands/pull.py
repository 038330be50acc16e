import click

from spectune.tuner.config import Config, ModelConfig
from spectune.tuner.config.settings import with_config


@click.command()
@click.argument("reference", metavar="REPO[:QUANT]")
@with_config(ModelConfig, only=("cache_dir", "hf_token", "offline"))
def pull(reference: str, config: Config) -> None:
    """Fetch a model from Hugging Face, with its head and projector, and print its path."""
    from spectune.tuner.loading.finding import find_head_beside, find_projector, find_target

    named = {"hf_repo": reference, "hf_file": None, "model": None}
    config = config.model_copy(update=named)
    path = find_target(config)
    find_head_beside(config, path)
    find_projector(config.model_copy(update={"mmproj": None}), path)
    click.echo(path)
