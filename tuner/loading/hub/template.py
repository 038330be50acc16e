"""Completes a converted model's chat template, where llama.cpp could not learn its format."""

import re

_CONTENT = re.compile(r"\{%-? set content = message\.content.*?%\}")
_WHOLE_MESSAGE = r"""
{%- set whole = namespace(text=content) -%}
{%- for call in message.tool_calls or [] -%}
  {%- set line = '{"name": "' ~ call.function.name ~ '", "arguments": ' -%}
  {%- set line = line ~ (call.function.arguments | tojson) ~ '}' -%}
  {%- set whole.text = whole.text ~ ('\n' if whole.text else '') -%}
  {%- set whole.text = whole.text ~ '<tool_call>' ~ line ~ '</tool_call>' -%}
{%- endfor -%}
{%- if message.reasoning_content and reasoning_mode == '/think' -%}
  {%- set whole.text = '<think>\n' ~ message.reasoning_content ~ '\n</think>\n' ~ whole.text -%}
{%- endif -%}
{%- set content = whole.text -%}"""


def with_past_calls(template: str) -> str:
    """Returns the template, made to write tool calls and thoughts in earlier turns.

    SmolLM3's template asks for Hermes calls, but leaves them and its thoughts out of earlier turns.
    llama.cpp finds a format by having a template write such a turn, and so would find none.
    White space that a template writes beside a marker becomes required, and any other is allowed.
    The model writes its calls both ways, so this writes none.
    """
    if "<tool_call>" not in template or "tool_calls" in template:
        return template
    return _CONTENT.sub(lambda found: found[0] + _WHOLE_MESSAGE, template, count=1)
