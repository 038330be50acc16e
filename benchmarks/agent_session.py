"""The requests of a coding agent's session, from data/agent.toml."""

import importlib
import inspect
import pkgutil
import tomllib
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

SESSION = Path(__file__).parent / "data" / "agent.toml"

Message = dict[str, str]
Body = dict[str, Any]


class Turn(BaseModel):
    name: str
    kind: Literal[
        "next", "edited message", "side request", "sub-agents", "compaction", "restart"
    ] = "next"
    reads: list[str] = []
    """Modules whose source comes before the user's words, as a tool's result."""
    user: str = ""
    questions: list[str] = []
    """One for each sub-agent. They share the system prompt and what is read."""
    max_tokens: int = 0
    reply: str = ""
    """What the history then holds, whatever the server answered."""
    rewrites: str = ""
    """A function whose source stands for the reply."""


class Stage(NamedTuple):
    """Requests that are sent together. With none, the server is restarted."""

    name: str
    bodies: list[Body]


def stages() -> list[Stage]:
    session = tomllib.loads(SESSION.read_text())
    reference = "\n".join(topics[name] for name in session["reference"])
    system = _message("system", session["system"] + reference[: session["reference_characters"]])
    history = [system]
    found = []
    files = ""
    for turn in map(Turn.model_validate, session["turns"]):
        if turn.kind == "edited message":
            del history[-2:]
        else:
            files = "".join(map(_file, turn.reads))
        question = _message("user", files + turn.user)
        chats = []
        if turn.kind == "side request":
            chats = [[question]]
        elif turn.kind == "sub-agents":
            chats = [[system, _message("user", files + text)] for text in turn.questions]
        elif turn.kind != "restart":
            chats = [[*history, question]]
            history += [question, _message("assistant", _reply(turn))]
        if turn.kind == "compaction":
            history[1:-2] = []
        limits = {"max_tokens": turn.max_tokens, "temperature": 0}
        found.append(Stage(turn.name, [{"messages": chat, **limits} for chat in chats]))
    return found


def _message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _file(module: str) -> str:
    source = inspect.getsource(importlib.import_module(module))
    return f"The text of {module}.py:\n```python\n{source}```\n"


def _reply(turn: Turn) -> str:
    if turn.rewrites:
        return f"```python\n{inspect.getsource(pkgutil.resolve_name(turn.rewrites))}```"
    return turn.reply
