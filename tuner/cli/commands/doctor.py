import json
import sys

import click

from spectune.tuner.cli.llama_args import LlamaServerCommand
from spectune.tuner.config import (
    Config,
    DraftingConfig,
    ImageConfig,
    ModelConfig,
    RequestConfig,
    ServerConfig,
)
from spectune.tuner.config.settings import with_config


@click.command(cls=LlamaServerCommand)
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
@with_config(ModelConfig, ImageConfig, ServerConfig, RequestConfig, DraftingConfig)
def doctor(as_json: bool, config: Config) -> None:
    """Report the build and its devices, and whether the models suit each other and fit.

    Give it the flags that you would give `serve`. It exits with 1 if they would not start.
    """
    from spectune.tuner.tools.doctor import examine

    findings = list(examine(config))
    if as_json:
        report = {"findings": [finding.model_dump() for finding in findings]}
        click.echo(json.dumps(report, indent=2))
    else:
        for finding in findings:
            click.echo(f"{finding.level:8}{finding.topic:8}{finding.text}")
    if any(finding.level == "error" for finding in findings):
        sys.exit(1)
