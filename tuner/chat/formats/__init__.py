"""The ways in which models write a tool call, one a file."""

from spectune.tuner.chat.formats.format import ToolFormat
from spectune.tuner.chat.formats.hermes import HERMES
from spectune.tuner.chat.formats.llama3 import LLAMA_3

__all__ = ["FORMATS", "ToolFormat"]

FORMATS = (HERMES, LLAMA_3)
