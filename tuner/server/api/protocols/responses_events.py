"""The answer to OpenAI's `/v1/responses`: a list of items, whole or as events."""

import time
from collections.abc import Iterator, Mapping
from itertools import accumulate, count

from spectune.runtime.step import Round
from spectune.tuner.chat.parts import Call, Content, Part, Thought
from spectune.tuner.server.api.http.recent_items import OwnItems
from spectune.tuner.server.api.protocols import responses_items as items
from spectune.tuner.server.api.protocols.common.answer import Answer, Json, ToolCall, Writer, new_id
from spectune.tuner.server.api.protocols.responses_tools import Callee


class ResponseWriter(Writer):
    def __init__(
        self, answer: Answer, callees: Mapping[str, Callee], asked: Json, recent: OwnItems | None
    ) -> None:
        """`asked` is what a response repeats of its request. `recent` gets each finished item."""
        super().__init__(answer)
        self._callees = callees
        self._recent = recent
        request = answer.job.request
        self._head: Json = asked | {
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
        self._numbers = count()
        self._has_begun = False
        self._output: list[Json] = []
        self._open: items.Item | None = None

    def whole(self) -> Json:
        answer = self.answer
        prose = [(items.Reasoning(), answer.thought), (items.Message(), answer.content)]
        said: list[tuple[items.Item, str]] = [(item, text) for item, text in prose if text]
        said += [(self._call(each), each.arguments) for each in answer.calls]
        for item, text in said:
            self._finish(item.whole(text, self._status if item is said[-1][0] else "completed"))
        return self._ended() | {"timings": answer.timings()}

    def chunks(self, parts: Iterator[Part], round_: Round) -> Iterator[Json]:
        if not self._has_begun:
            yield from self.waiting()
        for part in parts:
            yield from self._events(part)
        if self.answer.finish_reason:
            yield from self._close(self._status)
            # Also for one that is incomplete: the SDKs take any other ending for a failure.
            yield {"type": "response.completed", "response": self._ended()}

    def waiting(self) -> list[Json]:
        kinds = ["in_progress"] if self._has_begun else ["created", "in_progress"]
        self._has_begun = True
        response = self._head | {"status": "in_progress", "output": []}
        return [{"type": f"response.{kind}", "response": response} for kind in kinds]

    def ping(self) -> str:
        """Codex hangs up after five minutes with no event, and a comment is none."""
        return "".join(map(self.event, self.waiting()))

    def event(self, payload: Json) -> str:
        numbered = payload | {"sequence_number": next(self._numbers)}
        return f"event: {payload['type']}\n{super().event(numbered)}"

    def error(self, status: int, message: str) -> str:
        error = {"code": "invalid_prompt" if status < 500 else "server_error", "message": message}
        response = self._head | {"status": "failed", "output": self._output, "error": error}
        opening = "" if self._has_begun else self.ping()
        return opening + self.event({"type": "response.failed", "response": response})

    @property
    def _status(self) -> str:
        is_cut = self.answer.finish_reason == "length" or self.answer.has_cut_call
        return "incomplete" if is_cut else "completed"

    def _events(self, part: Part) -> Iterator[Json]:
        match part:
            case Call():
                yield from self._begin(self._call(self.answer.calls[-1]))
                return
            case Thought() if not isinstance(self._open, items.Reasoning):
                yield from self._begin(items.Reasoning())
            case Content() if not isinstance(self._open, items.Message):
                yield from self._begin(items.Message())
        if self._open:
            yield from map(self._placed, self._open.add(part.text))

    def _begin(self, item: items.Item) -> Iterator[Json]:
        yield from self._close("completed")
        self._open = item
        yield from map(self._placed, item.begin())

    def _close(self, status: str) -> Iterator[Json]:
        if self._open:
            events = list(map(self._placed, self._open.end(status)))
            self._finish(events[-1]["item"])
            yield from events

    def _finish(self, item: Json) -> None:
        self._output.append(item)
        if self._recent:
            self._recent.remember(item)

    def _placed(self, event: Json) -> Json:
        return event | {"type": f"response.{event['type']}", "output_index": len(self._output)}

    def _call(self, call: ToolCall) -> items.Item:
        callee = self._callees.get(call.name) or Callee("function", call.name)
        return items.CALLS[callee.type](call.id, callee)

    def _ended(self) -> Json:
        answer, thought_bytes = self.answer, len(self.answer.thought.encode())
        starts = accumulate((len(answer.vocabulary.piece(t)) for t in answer.tokens), initial=0)
        thinking = min(len(answer.tokens), sum(start < thought_bytes for start in starts))
        cached = {"cached_tokens": answer.job.cached_tokens, "cache_write_tokens": 0}
        reason = {"reason": "max_output_tokens"} if self._status == "incomplete" else None
        return self._head | {
            "status": self._status,
            "incomplete_details": reason,
            "completed_at": int(time.time()),
            "output": self._output,
            "usage": {
                "input_tokens": answer.prompt_tokens,
                "input_tokens_details": cached,
                "output_tokens": len(answer.tokens),
                "output_tokens_details": {"reasoning_tokens": thinking},
                "total_tokens": answer.prompt_tokens + len(answer.tokens),
            },
        }
