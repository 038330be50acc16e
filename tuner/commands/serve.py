import asyncio

import click

from spectune.tuner import logs
from spectune.tuner.config import Config, ModelConfig, RequestConfig, ServerConfig, TunerConfig
from spectune.tuner.settings import with_config


@click.command()
@with_config(ModelConfig, ServerConfig, RequestConfig, TunerConfig)
def serve(config: Config) -> None:
    """Start the daemon.

    Each flag is also a variable (--ctx-size is SPECTUNE_CTX_SIZE) and a key in the TOML file.
    """
    from spectune.tuner.daemon import Daemon

    logs.configure(config.log_level, config.log_format)
    asyncio.run(Daemon(config).run())
