"""How conversations become prompts, and answers become messages."""

import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from spectune.tuner.config.fields import Also, Section, Switch, UserPath

ReasoningFormat = Literal["auto", "deepseek", "deepseek-legacy", "none"]
ThinkingBudget = Annotated[int, Field(ge=-1, lt=2**31)]


def _parsed(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


class ChatConfig(Section):
    chat_template: str | None = None
    """A Jinja chat template to use instead of the GGUF's, or the name of one of llama.cpp's."""
    chat_template_file: UserPath | None = None
    """A Jinja chat template to use instead of the GGUF's."""
    chat_template_kwargs: Annotated[dict[str, Any] | None, BeforeValidator(_parsed)] = None
    """A JSON object of variables for the chat template. A request's own override them."""
    jinja: bool = True
    """Without it, only llama.cpp's built-in templates work, and those have no tools."""
    prefill_assistant: bool = True
    """Continue a last message from the assistant, instead of answering it."""
    skip_chat_parsing: bool = False
    """Leave thinking and tool calls in content, as the model wrote them."""
    reasoning: Annotated[Switch, Also("-rea")] = "auto"
    """Whether the model thinks. With auto it does if its template can."""
    reasoning_effort: str = "default"
    """The effort that the chat template is told, such as low or high."""
    reasoning_budget: ThinkingBudget = -1
    """The most tokens in one thought; -1 is no limit."""
    reasoning_budget_message: str = ""
    """What a thought is made to end with when its budget runs out."""
    reasoning_preserve: bool = True
    """Keep the thoughts of earlier turns in the prompt, if the template can."""
    reasoning_format: ReasoningFormat = "auto"
    """With none, thinking stays in content. With the others it goes to reasoning_content."""
