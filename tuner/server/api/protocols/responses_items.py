"""The kinds of item in a response, each with the events that stream it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from spectune.tuner.server.api.protocols.common.answer import Json, new_id
from spectune.tuner.server.api.protocols.common.custom_tools import input_of, partial_object
from spectune.tuner.server.api.protocols.responses_tools import SEARCH, Callee


class Item(ABC):
    TYPE: str
    ID_PREFIX: str

    def __init__(self) -> None:
        self._id = new_id(self.ID_PREFIX)
        self._texts: list[str] = []

    def whole(self, text: str, status: str) -> Json:
        return {"id": self._id, "type": self.TYPE, "status": status, **self._fields(text)}

    def begin(self) -> Iterator[Json]:
        yield {"type": "output_item.added", "item": self.whole("", "in_progress")}

    def add(self, text: str) -> Iterator[Json]:
        self._texts.append(text)
        return self._deltas(text)

    def end(self, status: str) -> Iterator[Json]:
        text = "".join(self._texts)
        yield from self._endings(text)
        yield {"type": "output_item.done", "item": self.whole(text, status)}

    @abstractmethod
    def _fields(self, text: str) -> Json: ...

    def _deltas(self, text: str) -> Iterator[Json]:
        return iter(())

    def _endings(self, text: str) -> Iterator[Json]:
        return iter(())

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": kind, "item_id": self._id, **fields}


class _TextItem(Item):
    """The content of such an item is one part."""

    PART: str

    def begin(self) -> Iterator[Json]:
        yield from super().begin()
        yield self._event("content_part.added", content_index=0, part=self._part(""))

    def _content(self, text: str) -> list[Json]:
        return [self._part(text)] if text else []

    def _part(self, text: str) -> Json:
        return {"type": self.PART, "text": text}

    def _deltas(self, text: str) -> Iterator[Json]:
        yield self._event(f"{self.PART}.delta", content_index=0, delta=text, logprobs=[])

    def _endings(self, text: str) -> Iterator[Json]:
        yield self._event(f"{self.PART}.done", content_index=0, text=text, logprobs=[])
        yield self._event("content_part.done", content_index=0, part=self._part(text))


class Reasoning(_TextItem):
    TYPE = "reasoning"
    ID_PREFIX = "rs_"
    PART = "reasoning_text"

    def _fields(self, text: str) -> Json:
        return {"summary": [], "content": self._content(text), "encrypted_content": ""}


class Message(_TextItem):
    TYPE = "message"
    ID_PREFIX = "msg_"
    PART = "output_text"

    def __init__(self, take_logprobs: Callable[[], list[Json]]) -> None:
        """`take_logprobs` returns the entries that have come since its last call."""
        super().__init__()
        self._take_logprobs = take_logprobs
        self._logprobs: list[Json] = []

    def whole(self, text: str, status: str) -> Json:
        if text:
            self._logprobs += self._take_logprobs()
        return super().whole(text, status)

    def _fields(self, text: str) -> Json:
        return {"role": "assistant", "content": self._content(text)}

    def _part(self, text: str) -> Json:
        return super()._part(text) | {"annotations": [], "logprobs": list(self._logprobs)}

    def _deltas(self, text: str) -> Iterator[Json]:
        logprobs = self._take_logprobs()
        self._logprobs += logprobs
        for event in super()._deltas(text):
            yield event | {"logprobs": logprobs}


class _Call(Item):
    """The text of such an item is the JSON of the arguments that the model wrote."""

    def __init__(self, call_id: str, callee: Callee) -> None:
        super().__init__()
        self._call_id = call_id
        self._call_fields = {"call_id": call_id, "name": callee.name}
        if callee.namespace:
            self._call_fields["namespace"] = callee.namespace


class _FunctionCall(_Call):
    TYPE = "function_call"
    ID_PREFIX = "fc_"

    def _fields(self, text: str) -> Json:
        return self._call_fields | {"arguments": text}

    def _deltas(self, text: str) -> Iterator[Json]:
        yield self._event("function_call_arguments.delta", delta=text)

    def _endings(self, text: str) -> Iterator[Json]:
        yield self._event(
            "function_call_arguments.done", name=self._call_fields["name"], arguments=text
        )


class _CustomCall(_Call):
    TYPE = "custom_tool_call"
    ID_PREFIX = "ctc_"

    def _fields(self, text: str) -> Json:
        return self._call_fields | {"input": input_of(text)}

    def _endings(self, text: str) -> Iterator[Json]:
        whole = self._fields(text)["input"]
        yield self._event("custom_tool_call_input.delta", delta=whole)
        yield self._event("custom_tool_call_input.done", input=whole)


class _SearchCall(_Call):
    TYPE = "tool_search_call"
    ID_PREFIX = "tsc_"

    def _fields(self, text: str) -> Json:
        return {"call_id": self._call_id, "execution": "client", "arguments": partial_object(text)}


CALLS: dict[str, type[_Call]] = {
    "function": _FunctionCall,
    "custom": _CustomCall,
    SEARCH: _SearchCall,
}
"""Each type of tool has its own kind of item for a call."""
