"""Puts an agent's messages into the order of turns that every chat template takes."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from spectune.runtime.errors import RequestError
from spectune.runtime.sandbox.cancellation import checked
from spectune.tuner.server.api.protocols.common.answer import Json


def turns(messages: Iterable[Json]) -> list[Json]:
    """Neighbours of one role become one message. Each tool's result stays its own."""
    joined = []
    for role, group in groupby(_with_system_first(messages), lambda each: each["role"]):
        neighbours = sorted(group, key=lambda each: "leads" not in each)
        joined += neighbours if role == "tool" else [_joined(role, neighbours)]
    if not joined:
        raise RequestError("There is no message to answer.")
    return joined


def newest_from_user(messages: list[Json]) -> Any:
    """The content of the last message, instructions aside, if that is the user's."""
    spoken = (
        each for each in reversed(messages) if each.get("role") not in ("system", "developer")
    )
    last = next(spoken, {})
    return last.get("content") if last.get("role") == "user" else None


def past_call(call_id: str, name: str, arguments: object) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _with_system_first(messages: Iterable[Json]) -> Iterator[Json]:
    """A later system message is the user's. Moved to the top, it would spoil the cached prefix.

    It leads its turn, because an agent's new chats repeat it and differ in the user's own words.
    """
    has_begun = False
    for message in checked(messages):
        has_begun = has_begun or message["role"] != "system"
        if message["role"] != "system":
            yield message
        elif message["content"]:
            yield message | {"role": "user", "leads": True} if has_begun else message


def _joined(role: str, messages: list[Json]) -> Json:
    def text(key: str) -> str:
        return "\n\n".join(each[key] for each in messages if each.get(key))

    calls = [call for each in messages for call in each.get("tool_calls", ())]
    optional = {"reasoning_content": text("reasoning_content"), "tool_calls": calls}
    return {"role": role, "content": text("content")} | {k: v for k, v in optional.items() if v}
