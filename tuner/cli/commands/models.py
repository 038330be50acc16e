import json
import sys

import click

from spectune.tuner.config import Config, StorageConfig
from spectune.tuner.config.settings import with_config


@click.group(invoke_without_command=True)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@with_config(StorageConfig)
def models(as_json: bool, config: Config) -> None:
    """List the models that have been fetched, or remove one."""
    context = click.get_current_context()
    if context.invoked_subcommand:
        context.obj = config
        return
    import rich

    from spectune.tuner.tools.model_list import as_table, list_models

    listed = list_models(config)
    if as_json:
        entries = [model.model_dump(mode="json") for model in listed]
        click.echo(json.dumps({"models": entries}, indent=2))
    elif listed:
        rich.print(as_table(listed))
    else:
        click.echo("No model has been fetched. `spectune pull REPO[:QUANT]` fetches one.")


@models.command("rm")
@click.argument("reference", metavar="REPO[:QUANT]")
@click.option("--yes", "-y", is_flag=True, help="Do not ask first. A script is never asked.")
@with_config(StorageConfig, only=("cache_dir",))
def remove(reference: str, yes: bool, config: Config) -> None:
    """Remove a fetched model. Its learned head and its tuner's state stay."""
    from rich.filesize import decimal

    from spectune.tuner.loading.draft_copy import copy_path
    from spectune.tuner.loading.hub import inventory

    if "cache_dir" not in config.model_fields_set:  # It may have come before the word rm.
        config = click.get_current_context().obj
    model = inventory.find_fetched(reference, config.cache_dir)
    subject = f"{model.reference} ({decimal(model.size_bytes)})"
    if not yes and sys.stdin.isatty():
        click.confirm(f"Remove {subject}?", abort=True, err=True)
    copy_path(model.path, config.cache_dir).unlink(missing_ok=True)
    inventory.remove(model, config.cache_dir)
    click.echo(f"Removed {subject}.")
