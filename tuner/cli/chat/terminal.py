"""The chat's loop: read a line, and answer it or obey it."""

import shlex
from contextlib import closing, suppress
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from rich.console import Console
from rich.text import Text

from spectune.runtime.errors import SpectuneError
from spectune.tuner.cli.chat.display import AnswerDisplay, printable, summary
from spectune.tuner.cli.chat.session import Answer, Session
from spectune.tuner.config.fields import expand_home

_HELP = """\
Enter sends, and Alt-Enter adds a line. Ctrl-C stops an answer, and Ctrl-D leaves.
/clear starts afresh. /image FILE shows the model a picture with your next message."""


def converse(session: Session, model: str, history_file: Path) -> None:
    console = Console(highlight=False)
    console.print(Text(printable(model), "bold"))
    console.print(Text(_HELP, "dim"))
    prompt = PromptSession[str](history=_history(history_file), key_bindings=_key_bindings())
    while True:
        console.print()
        try:
            line = prompt.prompt("> ")
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
        if line.strip() in ("/exit", "/quit", "/bye"):
            return
        try:
            _take(line, session, console)
        except SpectuneError as error:
            console.print(Text(printable(str(error)), "red"))


def _take(line: str, session: Session, console: Console) -> None:
    match line.strip().split(maxsplit=1):
        case []:
            pass
        case ["/help" | "/?" | "/image"]:
            console.print(Text(_HELP, "dim"))
        case ["/clear"]:
            session.clear()
        case ["/image", name]:
            session.attach(_path_of(name))
        case _:
            _answer(line, session, console)


def _path_of(name: str) -> Path:
    """A terminal quotes the name of a file that is dropped on it."""
    path = expand_home(name)
    with suppress(ValueError, OSError):
        if not path.exists():
            return expand_home(" ".join(shlex.split(name)))
    return path


def _answer(question: str, session: Session, console: Console) -> None:
    answer = Answer()
    with (
        suppress(KeyboardInterrupt),
        AnswerDisplay(console, answer) as display,
        closing(session.ask(question, answer)) as pieces,
    ):
        for _ in pieces:
            display.update()
    console.print(Text(summary(answer), "dim"))


def _history(path: Path) -> History:
    """What was typed is kept for its owner alone."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
    except OSError:
        return InMemoryHistory()
    return FileHistory(path)


def _key_bindings() -> KeyBindings:
    bindings = KeyBindings()

    @bindings.add("escape", "enter")
    def add_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return bindings
