"""Hermes 2 and 3, Qwen 2.5 and 3, Granite 4:

<tool_call>
{"name": "weather", "arguments": {"city": "Oslo"}}
</tool_call>
"""

from spectune.tuner.chat.formats.format import ToolFormat

HERMES = ToolFormat(
    name="Hermes",
    openings=("<tool_call>",),
    head='\n{"name": "NAME", "arguments": ',
    tail="}\n</tool_call>",
    separator="\n",
    follows_text=True,
    markers=("<tool_call>", "</tool_call>"),
)
