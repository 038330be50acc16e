import click

from spectune.tuner.config import Config, ModelConfig
from spectune.tuner.config.settings import with_config


@click.command()
@click.option(
    "--depth",
    type=click.IntRange(1, 2**17),
    default=256,
    show_default=True,
    help="Tokens of context to measure behind. Use your usual prompt length.",
)
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True, help="For a trial.")
@with_config(ModelConfig)
def calibrate(depth: int, rounds: int, config: Config) -> None:
    """Find the fastest threads, flash attention and repacking for each model.

    The daemon uses the result from its next start, for whatever you have not set yourself.
    """
    from spectune.tuner.loading import calibration
    from spectune.tuner.loading.models import arrange
    from spectune.tuner.loading.setup import chosen_kernels

    setup = arrange(config)
    plans = [(setup.target, calibration.TARGET_WIDTHS), (setup.draft, calibration.DRAFT_WIDTHS)]
    for model, widths in plans:
        if model is None or model.head_kind:
            continue
        chosen = set(chosen_kernels(config, for_draft=model is setup.draft))
        result = calibration.calibrate(model, chosen, widths, depth=depth, rounds=rounds)
        calibration.save_calibration(config.state_dir, model, result)
        click.echo(f"{result.model}: {result.kernels}")
        for trial in result.trials:
            spread = f"{trial.slowest:.2f} to {trial.fastest:.2f}"
            click.echo(f"  tried {trial.kernels}: {trial.speedup:.2f}× ({spread})")
