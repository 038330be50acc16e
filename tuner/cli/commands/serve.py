import click
import structlog

from spectune.tuner.cli.llama_args import LlamaServerCommand, unused_flags
from spectune.tuner.config import (
    Config,
    DraftingConfig,
    ImageConfig,
    ModelConfig,
    RequestConfig,
    ServerConfig,
)
from spectune.tuner.config.settings import gathering_again, with_config
from spectune.tuner.util import logs


@click.command(cls=LlamaServerCommand)
@with_config(ModelConfig, ImageConfig, ServerConfig, RequestConfig, DraftingConfig)
@click.option("--list-devices", is_flag=True, help="Print what --device can name, and exit.")
@click.version_option(package_name="spectune")
def serve(config: Config, list_devices: bool) -> None:
    """Start the daemon.

    Each flag is also a variable (--ctx-size is SPECTUNE_CTX_SIZE) and a key in the TOML file.
    llama-server's other flags and its LLAMA_ARG_* variables work too. The log says which of them
    set nothing here, and those that ask for a missing feature are refused together.
    """
    if list_devices:
        from spectune.runtime.backends.llama.devices.placement import Placement

        devices = Placement(workers=config.rpc).devices()
        click.echo("\n".join(device.summary() for device in devices) or "There is only the CPU.")
        return
    from spectune.tuner.server.launch import launch

    logs.configure(config.log_level, config.log_format)
    if config.log_file:
        logs.copy_to(config.log_file)
    for reason, flags in unused_flags(click.get_current_context()).items():
        structlog.get_logger().info("flags with no effect here", flags=flags, reason=reason)
    launch(config, gathering_again(click.get_current_context(), config))
