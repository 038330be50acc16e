import click
from click.shell_completion import get_completion_class


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that completes commands, flags and their values.

    \b
    bash  eval "$(spectune completion bash)"
    zsh   eval "$(spectune completion zsh)"
    fish  spectune completion fish | source
    """
    script = get_completion_class(shell)
    assert script is not None
    click.echo(script(context.find_root().command, {}, "spectune", "_SPECTUNE_COMPLETE").source())
