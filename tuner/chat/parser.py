"""Splits an answer's text into reasoning, content and tool calls as it arrives."""

import copy
from collections.abc import Sequence

from spectune.tuner.chat.parts import Content, Part, Thought
from spectune.tuner.chat.reasoning import ReasoningParser, Thinking
from spectune.tuner.chat.tools import Calling, ToolCallParser


class OutputParser:
    """However the text is cut into pieces, the parts join to the same answer."""

    def __init__(
        self,
        thinking: Thinking | None = None,
        calling: Calling | None = None,
        splits_thinking: bool = True,
    ) -> None:
        self._splits_thinking = splits_thinking
        self._opening: list[Part] = []
        self._stages: list[ReasoningParser | ToolCallParser] = []
        if thinking:
            self._stages.append(ReasoningParser(thinking, is_verbatim=not splits_thinking))
        if calling:
            self._stages.append(ToolCallParser(calling))

    def begin_with(self, parts: Sequence[Part]) -> None:
        """Puts what the prompt holds of the answer ahead of what is generated."""
        self._opening = list(parts)

    def another(self) -> "OutputParser":
        """For a second answer to the same prompt. Call it before the first `feed`."""
        return copy.deepcopy(self)

    def feed(self, text: str, *, is_last: bool) -> list[Part]:
        parts: list[Part] = [Content(text)] if text else []
        for stage in self._stages:
            parts = [each for part in parts for each in _through(stage, part)]
            if is_last:
                parts += stage.flush()
        if self._opening:
            parts, self._opening = self._opening + parts, []
        if self._splits_thinking:
            return parts
        return [Content(each.text) if isinstance(each, Thought) else each for each in parts]


def _through(stage: ReasoningParser | ToolCallParser, part: Part) -> Sequence[Part]:
    return stage.feed(part.text) if isinstance(part, Content) else [part]
