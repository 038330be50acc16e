"""Images on their way through a chat template, which takes only text.

A protocol writes an image into its message's text, between two marks that no client can guess. The
template gets the image's number in its place, and the prompt is then cut at those numbers.
"""

import re
import secrets
from collections.abc import Callable, Sequence
from typing import Any

from spectune.runtime.sandbox.cancellation import checked
from spectune.tuner.chat.conversation import Message

PLACEHOLDER = "[A part of this message is not text, and cannot be shown.]"
NO_PROJECTOR = "the model reads only text, unless the daemon is given its --mmproj"
MEDIA_MARKER = "<__media__>"
"""This stands for an image in a prompt that a client writes or is shown, as in llama-server."""

_NONCE = secrets.token_hex(12)
_OPEN = f"{_NONCE}a"
_CLOSE = f"{_NONCE}z"
_MARKED = re.compile(f"{_OPEN}(.*?){_CLOSE}", re.DOTALL)


def marked(source: str) -> str:
    """Returns the text that stands for the image with that address or base64."""
    return f"{_OPEN}{source}{_CLOSE}"


def has_image(text: str) -> bool:
    return _OPEN in text


def split_at_images(text: str) -> tuple[list[str], list[str]]:
    """Returns the texts around the images, and what is between each image's marks."""
    pieces = _MARKED.split(text)
    return pieces[::2], pieces[1::2]


def with_markers(text: str) -> str:
    return _MARKED.sub(MEDIA_MARKER, text)


def number_images(messages: Sequence[Message]) -> tuple[list[Message], list[str]]:
    """Returns the messages with a number for each image, and the images' sources.

    As in llama-server, a message with an image is one text, with no line break beside the image.
    """
    sources = []

    def number(found: re.Match[str]) -> str:
        sources.append(found[1])
        return marked(str(len(sources) - 1))

    def numbered(text: str) -> str:
        text = _MARKED.sub(number, text)
        return text.replace(f"\n{_OPEN}", _OPEN).replace(f"{_CLOSE}\n", _CLOSE)

    changed = []
    for message in checked(messages):
        if message["role"] == "assistant":  # Its text may be sent back as the start of an answer.
            changed.append(_changed(message, _without_images))
        else:
            changed.append(_changed(_as_one_text(message), numbered))
    return changed, sources


def drop_images(messages: Sequence[Message]) -> list[Message]:
    return [_changed(message, _without_images) for message in checked(messages)]


def _without_images(text: str) -> str:
    return _MARKED.sub(PLACEHOLDER, text)


def _as_one_text(message: Message) -> Message:
    content = message.get("content")
    if not isinstance(content, list) or not all("text" in part for part in content):
        return message
    texts = [part["text"] for part in content]
    return {**message, "content": "\n".join(texts)} if any(map(has_image, texts)) else message


def _changed(message: Message, change: Callable[[str], str]) -> Message:
    """Applies `change` to each of the message's texts that has an image."""

    def visit(value: Any) -> Any:
        if isinstance(value, list):
            return [
                part | {"text": visit(part["text"])} if "text" in part else part for part in value
            ]
        return change(value) if isinstance(value, str) and has_image(value) else value

    names = [name for name in ("content", "reasoning_content") if name in message]
    return {**message, **{name: visit(message[name]) for name in names}}
