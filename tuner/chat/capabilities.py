"""What a chat template can do, found by showing it sample conversations."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from spectune.runtime.checkpoints import checked
from spectune.runtime.errors import RequestError
from spectune.runtime.llama.chat import ChatTemplate
from spectune.tuner.chat.conversation import Message, Tool
from spectune.tuner.chat.formats import FORMATS, ToolFormat
from spectune.tuner.chat.reasoning import Tags, tags_of

_SAMPLE = "sample_tool"
_QUESTION = {"role": "user", "content": "A question."}


@dataclass(frozen=True, slots=True)
class Capabilities:
    has_system_role: bool
    tool_format: ToolFormat | None
    thinking_tags: Tags | None


def capabilities_of(template: ChatTemplate) -> Capabilities:
    system = {"role": "system", "content": "An instruction."}
    has_system_role = system["content"] in _rendered(template, [system, _QUESTION])
    return Capabilities(has_system_role, _tool_format(template), tags_of(template.source))


def without_system_role(messages: Sequence[Message]) -> list[Message]:
    """Each system message becomes the start of the next user message, or a user message itself."""
    folded: list[Message] = []
    pending: list[Message] = []

    def fold() -> None:
        if pending:
            content = "\n\n".join(each["content"] for each in pending)
            folded.append({**pending[-1], "role": "user", "content": content})
            pending.clear()

    for message in checked(messages):
        if message["role"] in ("system", "user"):
            pending.append(message)
        if message["role"] != "system":
            fold()
        if message["role"] not in ("system", "user"):
            folded.append(message)
    fold()
    return folded


def _tool_format(template: ChatTemplate) -> ToolFormat | None:
    parameter = {"type": "string", "description": "A place."}
    tool = Tool(_SAMPLE, "A tool.", {"type": "object", "properties": {"place": parameter}})
    function = {"name": _SAMPLE, "arguments": {"place": "here"}}
    call = {"id": "a" * 9, "type": "function", "function": function}
    messages: list[Message] = [
        _QUESTION,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "A result.", "tool_call_id": call["id"], "name": _SAMPLE},
    ]
    prompt = _rendered(template, messages, tools=[tool.for_template()])
    if tool.description not in prompt:
        return None
    # Some templates list a tool in the shape of a call, so the sample's argument must follow.
    return next((each for each in FORMATS if each.is_in(prompt, _SAMPLE, '{"place"')), None)


def _rendered(template: ChatTemplate, messages: list[Message], **variables: Any) -> str:
    try:
        return template.render(messages, variables)
    except RequestError:
        return ""
