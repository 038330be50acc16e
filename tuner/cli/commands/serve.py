import asyncio

import click
import structlog

from spectune.tuner.cli.llama_args import (
    accepts_llama_servers_flags,
    check_llama_variables,
    self_tuned_flags,
)
from spectune.tuner.config import Config, DraftingConfig, ModelConfig, RequestConfig, ServerConfig
from spectune.tuner.config.settings import with_config
from spectune.tuner.util import logs


@click.command()
@with_config(ModelConfig, ServerConfig, RequestConfig, DraftingConfig)
@accepts_llama_servers_flags
def serve(config: Config) -> None:
    """Start the daemon.

    Each flag is also a variable (--ctx-size is SPECTUNE_CTX_SIZE) and a key in the TOML file.
    llama-server's LLAMA_ARG_* variables work too, as do its flags for what is always on here,
    such as --jinja and --metrics.
    """
    check_llama_variables()
    from spectune.tuner.server.daemon import Daemon

    logs.configure(config.log_level, config.log_format)
    if flags := self_tuned_flags(click.get_current_context()):
        structlog.get_logger().warning("the tuner chooses these sizes itself", unused=flags)
    asyncio.run(Daemon(config).run())
