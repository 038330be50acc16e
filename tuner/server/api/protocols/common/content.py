"""The text of a message's parts, in any API's shape. An image becomes a mark in that text."""

import base64
import re
from collections.abc import Iterable
from typing import Any

from pydantic import ValidationInfo

from spectune.runtime.sandbox.cancellation import checked
from spectune.tuner.chat.images import NO_PROJECTOR, PLACEHOLDER, has_image, marked

_TEXT_TYPE = re.compile(r"text/[\w.+-]+|application/(json|xml|x-yaml|yaml)")
_DATA_URL = re.compile(r"data:([^;,]*)(?:;[^;,]*)*;base64,")


def text_of_part(part: Any) -> str | None:
    """Returns the text, or None for a sound, or a document that is not plain text."""
    if not isinstance(part, dict):
        raise ValueError("a part of the content must be an object")
    match part:
        case {"text": str(text)} | {"refusal": str(text)} | {"resource": {"text": str(text)}}:
            return text
        case {"image_url": str(url) | {"url": str(url)}}:
            return marked(url)
        case {"type": "image", "source": {"data": str(source)} | {"url": str(source)}}:
            return marked(source)
        case {"type": "image", "data": str(data)}:  # As MCP's tools return one.
            return marked(data)
        case {"type": "search_result", "content": list(parts)}:
            return _join_lines([part.get("title"), part.get("source"), join_parts(parts)])
        case {"type": "document", "source": dict(source)}:
            body = _document_text(source)
            if body is None:
                return None
            return _join_lines([part.get("title"), part.get("context"), body])
        case {"type": "file", "file": dict(file)}:
            return _file_text(file)
        case {"type": "input_file"}:
            return _file_text(part)
        case {"type": "text" | "input_text" | "output_text"}:
            raise ValueError("a text part needs its text")
    return None


def join_parts(parts: Iterable[Any]) -> str:
    texts = map(text_of_part, checked(parts))
    return "\n".join(PLACEHOLDER if text is None else text for text in texts)


def refuse_unreadable(content: Any, info: ValidationInfo) -> None:
    """Refuses the newest message's content if it has a part that the model cannot read.

    In an older message, a refusal would come again with each later turn.
    """
    if not isinstance(content, list):
        return
    reads_images = bool(info.context and info.context.reads_images)
    for part in checked(content):
        text = text_of_part(part)
        subject = f"content of type {str(part.get('type'))[:40]!r} is not supported"
        if text is None:
            raise ValueError(f"{subject}: send text, or an image's base64")
        if has_image(text) and not reads_images:
            raise ValueError(f"{subject}: {NO_PROJECTOR}")


def _document_text(source: dict[str, Any]) -> str | None:
    match source:
        case {"type": "text", "data": str(text)} | {"type": "content", "content": str(text)}:
            return text
        case {"type": "content", "content": list(parts)}:
            return join_parts(parts)
        case {"type": "base64", "media_type": str(media_type), "data": str(data)}:
            return _decode_text(media_type, data)
    return None


def _file_text(file: dict[str, Any]) -> str | None:
    url = file.get("file_data")
    if not isinstance(url, str):
        return None
    header = _DATA_URL.match(url)
    if not header:
        return None
    text = _decode_text(header[1], url[header.end() :])
    return None if text is None else _join_lines([file.get("filename"), text])


def _decode_text(media_type: str, data: str) -> str | None:
    if media_type.startswith("image/"):
        return marked(data)
    if not _TEXT_TYPE.fullmatch(media_type):
        return None
    return base64.b64decode(data).decode(errors="replace")


def _join_lines(texts: list[Any]) -> str:
    return "\n".join(text for text in texts if text and isinstance(text, str))
