"""The answer to OpenAI's `/v1/responses`: a list of items, whole or as events."""

import json
import time
from collections.abc import Iterator, Mapping
from itertools import accumulate, count

from spectune.runtime.errors import ContextOverflowError
from spectune.runtime.step import Round
from spectune.tuner.chat.parts import Call, Content, Part, Thought
from spectune.tuner.server.api.http.recent_items import OwnItems
from spectune.tuner.server.api.protocols import responses_items as items
from spectune.tuner.server.api.protocols.common.answer import Answer, Json, ToolCall, Writer, new_id
from spectune.tuner.server.api.protocols.responses_tools import Callee


def overflow_events(error: ContextOverflowError) -> str:
    """Returns a whole stream that fails as OpenAI's does. Codex compacts on nothing else."""
    response: Json = {
        "id": new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "output": [],
    }
    failure = {"code": "context_length_exceeded", "message": str(error)}
    responses = {
        "response.created": response | {"status": "in_progress"},
        "response.failed": response | {"status": "failed", "error": failure},
    }
    events = [
        {"type": kind, "response": payload, "sequence_number": number}
        for number, (kind, payload) in enumerate(responses.items())
    ]
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)


class ResponseWriter(Writer):
    def __init__(
        self, answer: Answer, callees: Mapping[str, Callee], echoed: Json, recent: OwnItems | None
    ) -> None:
        """A response repeats its request's `echoed` fields. `recent` gets each finished item."""
        super().__init__(answer)
        self._callees = callees
        self._recent = recent
        request = answer.job.request
        self._common_fields: Json = echoed | {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": answer.model,
            "max_output_tokens": request.max_tokens,
            "temperature": request.sampling.temperature,
            "top_p": request.sampling.top_p,
            "store": False,
            "tools": [],
            "error": None,
            "incomplete_details": None,
        }
        self._sequence_numbers = count()
        self._has_begun = False
        self._sent_logprobs = 0
        self._output: list[Json] = []
        self._open_item: items.Item | None = None

    def whole(self) -> Json:
        answer = self.answer
        texts: dict[items.Item, str] = {}
        if answer.thought:
            texts[items.Reasoning()] = answer.thought
        if answer.content:
            texts[items.Message(self._take_logprobs)] = answer.content
        for call in answer.calls:
            texts[self._call_item(call)] = call.arguments
        for number, (item, text) in enumerate(texts.items(), start=1):
            # Only the last item can have been cut short.
            status = self._status if number == len(texts) else "completed"
            self._add_to_output(item.whole(text, status))
        return self._final_response() | {"timings": answer.timings()}

    def chunks(self, parts: Iterator[Part], round_: Round) -> Iterator[Json]:
        if not self._has_begun:
            yield from self.empty_chunks()
        for part in parts:
            yield from self._events(part)
        if self.answer.finish_reason:
            yield from self._close_item(self._status)
            # Also for one that is incomplete: the SDKs take any other ending for a failure.
            yield {"type": "response.completed", "response": self._final_response()}

    def empty_chunks(self) -> list[Json]:
        kinds = ["in_progress"] if self._has_begun else ["created", "in_progress"]
        self._has_begun = True
        response = self._common_fields | {"status": "in_progress", "output": []}
        return [{"type": f"response.{kind}", "response": response} for kind in kinds]

    def ping(self) -> str:
        """Returns an event, not a comment: Codex hangs up after five minutes with no event."""
        return "".join(map(self.event, self.empty_chunks()))

    def event(self, payload: Json) -> str:
        numbered = payload | {"sequence_number": next(self._sequence_numbers)}
        return f"event: {payload['type']}\n{super().event(numbered)}"

    def error(self, status: int, message: str) -> str:
        code = "invalid_prompt" if status < 500 else "server_error"
        error = {"code": code, "message": message}
        response = self._common_fields | {
            "status": "failed",
            "output": self._output,
            "error": error,
        }
        opening = "" if self._has_begun else self.ping()
        return opening + self.event({"type": "response.failed", "response": response})

    @property
    def _status(self) -> str:
        is_cut = self.answer.finish_reason == "length" or self.answer.has_cut_call
        return "incomplete" if is_cut else "completed"

    def _events(self, part: Part) -> Iterator[Json]:
        match part:
            case Call():
                yield from self._begin_item(self._call_item(self.answer.calls[-1]))
                return
            case Thought() if not isinstance(self._open_item, items.Reasoning):
                yield from self._begin_item(items.Reasoning())
            case Content() if not isinstance(self._open_item, items.Message):
                yield from self._begin_item(items.Message(self._take_logprobs))
        if self._open_item:
            yield from map(self._output_event, self._open_item.add(part.text))

    def _take_logprobs(self) -> list[Json]:
        unsent = self.answer.logprobs[self._sent_logprobs :]
        self._sent_logprobs += len(unsent)
        return self.answer.logprob_entries(unsent)

    def _begin_item(self, item: items.Item) -> Iterator[Json]:
        yield from self._close_item("completed")
        self._open_item = item
        yield from map(self._output_event, item.begin())

    def _close_item(self, status: str) -> Iterator[Json]:
        if self._open_item:
            events = list(map(self._output_event, self._open_item.end(status)))
            self._add_to_output(events[-1]["item"])
            yield from events

    def _add_to_output(self, item: Json) -> None:
        self._output.append(item)
        if self._recent:
            self._recent.remember(item)

    def _output_event(self, event: Json) -> Json:
        return event | {"type": f"response.{event['type']}", "output_index": len(self._output)}

    def _call_item(self, call: ToolCall) -> items.Item:
        callee = self._callees.get(call.name) or Callee("function", call.name)
        return items.CALLS[callee.type](call.id, callee)

    def _final_response(self) -> Json:
        answer = self.answer
        status = self._status
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        return self._common_fields | {
            "status": status,
            "incomplete_details": details,
            "completed_at": int(time.time()),
            "output": self._output,
            "usage": {
                "input_tokens": answer.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": answer.job.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": len(answer.tokens),
                "output_tokens_details": {"reasoning_tokens": _count_reasoning_tokens(answer)},
                "total_tokens": answer.prompt_tokens + len(answer.tokens),
            },
        }


def _count_reasoning_tokens(answer: Answer) -> int:
    """Counts the tokens that begin within as many bytes as the thought has."""
    thought_bytes = len(answer.thought.encode())
    token_bytes = (len(answer.vocabulary.piece(token)) for token in answer.tokens)
    offsets = accumulate(token_bytes, initial=0)
    return min(len(answer.tokens), sum(offset < thought_bytes for offset in offsets))
