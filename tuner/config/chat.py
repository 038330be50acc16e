"""How conversations become prompts, and answers become messages."""

import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from spectune.tuner.config.fields import Section, UserPath

ReasoningFormat = Literal["auto", "deepseek", "none"]


def _parsed(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


class ChatConfig(Section):
    chat_template_file: UserPath | None = None
    """A Jinja chat template to use instead of the GGUF's."""
    chat_template_kwargs: Annotated[dict[str, Any] | None, BeforeValidator(_parsed)] = None
    """A JSON object of variables for the chat template. A request's own override them."""
    reasoning_format: ReasoningFormat = "auto"
    """With auto or deepseek, thinking goes to reasoning_content; with none it stays in content."""
