import sys
from pathlib import Path

import click

from spectune.runtime.errors import ConfigError
from spectune.tuner.cli.llama_args import LlamaServerCommand
from spectune.tuner.config import Config
from spectune.tuner.config.settings import with_config


@click.command(cls=LlamaServerCommand)
@click.option("--url", help="The daemon's address. By default, this machine's.")
@click.option("--system", "-sys", "--system-prompt", help="A system prompt.")
@click.option("--prompt", "-p", help="Ask this, before any piped text, and print only the answer.")
@click.option(
    "--image",
    "images",
    multiple=True,
    type=click.Path(path_type=Path),
    help="A picture to go with the first message.",
)
@with_config(Config)
def chat(
    url: str | None,
    system: str | None,
    prompt: str | None,
    images: tuple[Path, ...],
    config: Config,
) -> None:
    """Talk to a model in the terminal.

    It uses the running daemon. If you name a model with -m or -hf, or none is running, it serves
    one for as long as the chat lasts, and takes the flags of `serve`. With piped input it prints
    only the answer.
    """
    from spectune.tuner.cli.chat.daemon import daemon_for, model_name
    from spectune.tuner.cli.chat.display import printable
    from spectune.tuner.cli.chat.session import Answer, Session

    question = _single_question(prompt)
    with daemon_for(url, config) as client:
        session = Session(client, config, system)
        for path in images:
            session.attach(path)
        if question is None:
            from spectune.tuner.cli.chat.terminal import converse

            converse(session, model_name(client), config.state_dir / "chat-history")
            return
        answer = Answer()
        for text in session.ask(question, answer):
            print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
        if not answer.text.endswith("\n"):
            print()


def _single_question(prompt: str | None) -> str | None:
    """Returns None if there is to be a conversation."""
    if sys.stdin.isatty():
        return prompt
    piped = sys.stdin.buffer.read().decode("utf-8-sig", errors="replace")
    question = "\n\n".join(text for text in (prompt, piped.rstrip("\r\n")) if text and text.strip())
    if not question:
        raise ConfigError("There is nothing to ask: pipe a question in, or give --prompt.")
    return question
