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
        """Returns what the template writes before the content, apart from a thought."""
        asking, answered = self._prompts(self._chat, {"content": CONTENT})
        shared = commonprefix([asking, answered])  # noqa: RUF071
        between = answered[len(shared) :].partition(CONTENT)[0]
        empty_thought = "".join(self._tags)
        if empty_thought.endswith("".join(between.split())):
            return ""
        if not self._tags:
            return between
        _, closing = self._tags
        return between.rpartition(closing)[2]

    def opens_call_with(self, patterns: Iterable[str]) -> bool:
        """Says whether, in a tool call, nothing but a thought comes before one of the patterns."""
        chat = replace(self._chat, tools=[{"type": "function", "function": _FUNCTION}])
        asking, answered = self._prompts(chat, {"content": "", "tool_calls": [_CALL]})
        question_start = asking.rfind(QUESTION[0]["content"])
        turn = self._without_tags_or_space(asking[question_start:])
        for pattern in patterns:
            for found in re.finditer(pattern, answered):
                if self._without_tags_or_space(answered[: found.start()]).endswith(turn):
                    return True
        return False

    def _prompts(self, chat: Chat, answer: Json) -> list[str]:
        """Renders the question without and with an answer. If that is refused, both are empty."""
        messages = [*QUESTION, {"role": "assistant", **answer}]
        asking = replace(chat, messages=QUESTION, adds_generation_prompt=True)
        answered = replace(chat, messages=messages, adds_generation_prompt=False)
        try:
            return [self._session(sample).facts["prompt"] for sample in (asking, answered)]
        except LlamaError:
            return ["", ""]

    def _without_tags_or_space(self, text: str) -> str:
        for tag in self._tags:
            text = text.replace(tag, "")
        return "".join(text.split())
