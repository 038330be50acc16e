"""How a template begins an answer, found by having it write samples."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from os.path import commonprefix

from spectune.runtime.structured.chat.shims import Session
from spectune.runtime.structured.chat.values import Chat, Json, Tags
from spectune.runtime.structured.grammar.shims import LlamaError

QUESTION = [{"role": "user", "content": "A question."}]
CONTENT = '{"sample": 1}'

_FUNCTION = {"name": "sample", "description": "One.", "parameters": {"type": "object"}}
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": "sample", "arguments": "{}"}}


class Samples:
    def __init__(self, session: Callable[[Chat], Session], chat: Chat, tags: Tags | None) -> None:
        self._session = session
        self._chat = replace(chat, tools=(), tool_choice="auto", schema=None, continues=False)
        self._tags = [tags.opening.strip(), tags.closings[0].strip()] if tags else []

    def heading(self) -> str:
        """What it writes before the content, apart from a thought."""
        prompts = self._prompts(self._chat, {"content": CONTENT})
        shared = commonprefix(prompts)  # noqa: RUF071
        between: str = prompts[1][len(shared) :].partition(CONTENT)[0]
        if "".join(self._tags).endswith("".join(between.split())):
            return ""
        return between.rpartition(self._tags[1])[2] if self._tags else between

    def opens_call_with(self, patterns: Iterable[str]) -> bool:
        """Whether nothing but a thought comes before one of them."""
        chat = replace(self._chat, tools=[{"type": "function", "function": _FUNCTION}])
        asking, answered = self._prompts(chat, {"content": "", "tool_calls": [_CALL]})
        starts = (found.start() for each in patterns for found in re.finditer(each, answered))
        turn = self._bare(asking[asking.rfind(QUESTION[0]["content"]) :])
        return any(self._bare(answered[:at]).endswith(turn) for at in starts)

    def _prompts(self, chat: Chat, answer: Json) -> list[str]:
        """The question's, and the same with its answer. They are empty if it refuses."""
        messages = [*QUESTION, {"role": "assistant", **answer}]
        asking = replace(chat, messages=QUESTION, adds_generation_prompt=True)
        answered = replace(chat, messages=messages, adds_generation_prompt=False)
        try:
            return [self._session(each).facts["prompt"] for each in (asking, answered)]
        except LlamaError:
            return ["", ""]

    def _bare(self, text: str) -> str:
        for tag in self._tags:
            text = text.replace(tag, "")
        return "".join(text.split())
