"""A call is an opening, a head that names the tool, a JSON object of arguments, and a tail."""

import json
import re
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ToolFormat:
    name: str
    openings: tuple[str, ...]
    """Any of these commits the model to a call. A forced call begins with the first."""
    head: str
    """With NAME in place of the tool's."""
    tail: str
    separator: str | None
    """What stands between two calls, if an answer may hold several."""
    follows_text: bool
    """Whether a call may come after text. If not, an opening further on is just text."""
    markers: tuple[str, ...]
    """What a vocabulary may hold as control tokens, which an answer would not show."""

    def head_of(self, tool: str) -> str:
        return self.head.replace("NAME", json.dumps(tool, ensure_ascii=False)[1:-1])

    def is_in(self, prompt: str, tool: str, arguments: str) -> bool:
        """Whether `prompt` holds a call of `tool` in this format, give or take white space."""
        call = self.openings[0] + self.head_of(tool) + arguments
        return re.sub(r"\s", "", call) in re.sub(r"\s", "", prompt)
