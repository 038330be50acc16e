"""Llama 3.1 to 3.3, whose call is the whole answer:

{"name": "weather", "parameters": {"city": "Oslo"}}
"""

from spectune.tuner.chat.formats.format import ToolFormat

_TAG = "<|python_tag|>"
_STARTS = ('{"name": "', '{"type": "function", "name": "')

LLAMA_3 = ToolFormat(
    name="Llama 3",
    openings=(*_STARTS, *(_TAG + start for start in _STARTS)),
    head='NAME", "parameters": ',
    tail="}",
    separator=None,
    follows_text=False,
    markers=(_TAG,),
)
