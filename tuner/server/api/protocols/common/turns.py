"""Puts an agent's messages into the order of turns that every chat template takes."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from spectune.runtime.errors import RequestError
from spectune.runtime.sandbox.cancellation import checked
from spectune.tuner.server.api.protocols.common.answer import Json


def turns(messages: Iterable[Json]) -> list[Json]:
    """Returns the messages with neighbours of one role joined. Each tool's result stays apart."""
    result = []
    for role, group in groupby(_with_system_first(messages), lambda message: message["role"]):
        neighbours = sorted(group, key=lambda message: "leads" not in message)
        if role == "tool":
            result += neighbours
        else:
            result.append(_join_messages(role, neighbours))
    if not result:
        raise RequestError("There is no message to answer.")
    return result


def newest_from_user(messages: list[Json]) -> Any:
    """Returns the content of the last message, instructions aside, if that is the user's."""
    for message in reversed(messages):
        role = message.get("role")
        if role == "user":
            return message.get("content")
        if role not in ("system", "developer"):
            return None
    return None


def past_call(call_id: str, name: str, arguments: object) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _with_system_first(messages: Iterable[Json]) -> Iterator[Json]:
    """Yields a later system message as the user's. At the top, it would spoil the cached prefix.

    It leads its turn, because an agent's new chats repeat it and differ in the user's own words.
    """
    has_begun = False
    for message in checked(messages):
        if message["role"] != "system":
            has_begun = True
            yield message
        elif not message["content"]:
            continue
        elif has_begun:
            yield message | {"role": "user", "leads": True}
        else:
            yield message


def _join_messages(role: str, messages: list[Json]) -> Json:
    def join_texts(key: str) -> str:
        return "\n\n".join(message[key] for message in messages if message.get(key))

    joined: Json = {"role": role, "content": join_texts("content")}
    reasoning = join_texts("reasoning_content")
    if reasoning:
        joined["reasoning_content"] = reasoning
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    if calls:
        joined["tool_calls"] = calls
    return joined
