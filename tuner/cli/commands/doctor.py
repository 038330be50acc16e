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
from spectune.tuner.util import logs


@click.command(cls=LlamaServerCommand)
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
@with_config(ModelConfig, ImageConfig, ServerConfig, RequestConfig, DraftingConfig)
def doctor(as_json: bool, config: Config) -> None:
    """Check that `serve` would start, and report the devices and what fits on them.

    Give it the flags that you would give `serve`. It exits with 1 if they would not start.
    """
    from spectune.tuner.server.rehearsal import Rehearsal
    from spectune.tuner.tools.doctor import examine

    logs.configure("error")  # The findings say the rest.
    findings = list(examine(config, Rehearsal(config)))
    if as_json:
        report = {"findings": [finding.model_dump() for finding in findings]}
        click.echo(json.dumps(report, indent=2))
    else:
        for finding in findings:
            click.echo(f"{finding.level:8}{finding.topic:8}{finding.text}")
    if any(finding.level == "error" for finding in findings):
        sys.exit(1)
