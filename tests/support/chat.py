"""Chat templates with tools and thinking, and a tiny model that has their control tokens."""

import gguf

from support import tiny

HERMES = """\
{% if tools %}
<|im_start|>system
You can call these tools:
{% for tool in tools %}
{{ tool.function | tojson }}
{% endfor %}
<|im_end|>
{% endif %}
{% for message in messages %}
<|im_start|>{{ 'user' if message.role == 'tool' else message.role }}
{{ 'The tool says: ' if message.role == 'tool' }}{{ message.content }}
{%- for call in message.tool_calls %}
<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>
{%- endfor %}
<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}
"""

_THOUGHT = """\
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
"""
THINKING = (
    HERMES.replace("{{ 'The tool says", _THOUGHT + "{{ 'The tool says")
    + "{% if add_generation_prompt %}"
    + "{% if enable_thinking is false %}<think></think>{% elif eager %}<think>{% endif %}"
    + "{% endif %}"
)

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>"]
MARKER_IDS = {marker: tiny.VOCABULARY + at for at, marker in enumerate(MARKERS)}
END = 2

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "days": {"type": "integer", "minimum": 1, "maximum": 7},
    },
    "required": ["city", "days"],
}


def tool(name, parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def write_model(path, template, more_words=()):
    tiny.write_llama(path, words=[*tiny.WORDS, *MARKERS, *more_words, "▁"], template=template)
    reader = gguf.GGUFReader(path, "r+")
    kinds = reader.fields["tokenizer.ggml.token_type"]
    for token in MARKER_IDS.values():
        kinds.parts[kinds.data[token]][0] = gguf.TokenType.CONTROL
    reader.data.flush()
    return path
