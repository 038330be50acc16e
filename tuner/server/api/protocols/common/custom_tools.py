"""OpenAI's custom tools, which take free text. To the model, each is a function of one string."""

from pydantic_core import from_json

from spectune.tuner.chat.conversation import Tool
from spectune.tuner.server.api.protocols.common.answer import Json
from spectune.tuner.server.api.protocols.common.shapes import Shape

_TEXT_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class InputGrammar(Shape):
    syntax: str = ""
    definition: str = ""


def custom_tool(name: str, description: str, grammar: InputGrammar) -> Tool:
    text = f"{description}\nGive its whole text as the string `input`."
    if grammar.definition:
        text += f" That must match this {grammar.syntax} grammar:\n{grammar.definition}"
    return Tool(name, text.lstrip(), _TEXT_INPUT)


def input_of(arguments: str) -> str:
    return str(partial_object(arguments).get("input", ""))


def partial_object(text: str) -> Json:
    """Returns as much of a JSON object as the text holds."""
    try:
        value = from_json(text, allow_partial="trailing-strings")
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
