"""The answer to Anthropic's `/v1/messages`, whole or as events."""

from collections.abc import Iterator

from pydantic_core import from_json

from spectune.runtime.step import Round
from spectune.tuner.chat.parts import Arguments, Call, Content, Part, Thought
from spectune.tuner.server.api.http.errors import error_body
from spectune.tuner.server.api.protocols.common.answer import Answer, Json, ToolCall, Writer, new_id


class MessageWriter(Writer):
    def __init__(self, answer: Answer) -> None:
        super().__init__(answer)
        self._id = new_id("msg_")
        self._has_begun = False
        self._block_index = -1
        self._open_block_type: str | None = None

    def whole(self) -> Json:
        answer = self.answer
        blocks = []
        if answer.thought:
            blocks.append(_thinking(answer.thought))
        if answer.content:
            blocks.append(_text(answer.content))
        blocks += [_tool_use(call) for call in answer.calls]
        message = self._message(blocks, len(answer.tokens))
        return message | self._ending() | {"timings": answer.timings()}

    def chunks(self, parts: Iterator[Part], round_: Round) -> Iterator[Json]:
        if not self._has_begun:
            self._has_begun = True
            yield {"type": "message_start", "message": self._message([], 0)}
        for part in parts:
            yield from self._events(part)
        if self.answer.finish_reason:
            yield from self._close_block()
            usage = {"output_tokens": len(self.answer.tokens)}
            yield {"type": "message_delta", "delta": self._ending(), "usage": usage}
            yield {"type": "message_stop"}

    def ping(self) -> str:
        return self.event({"type": "ping"})

    def event(self, payload: Json) -> str:
        return f"event: {payload['type']}\n{super().event(payload)}"

    def error(self, status: int, message: str) -> str:
        return self.event({"type": "error", **error_body(status, message)})

    def _events(self, part: Part) -> Iterator[Json]:
        match part:
            case Thought(text):
                if self._open_block_type != "thinking":
                    yield from self._begin_block(_thinking(""))
                yield self._delta(type="thinking_delta", thinking=text)
            case Content(text):
                if self._open_block_type != "text":
                    yield from self._begin_block(_text(""))
                yield self._delta(type="text_delta", text=text)
            case Call():
                yield from self._begin_block(_tool_use(self.answer.calls[-1]))
            case Arguments(text):
                yield self._delta(type="input_json_delta", partial_json=text)

    def _begin_block(self, block: Json) -> Iterator[Json]:
        yield from self._close_block()
        self._block_index += 1
        self._open_block_type = block["type"]
        yield {"type": "content_block_start", "index": self._block_index, "content_block": block}

    def _delta(self, **delta: str) -> Json:
        return {"type": "content_block_delta", "index": self._block_index, "delta": delta}

    def _close_block(self) -> Iterator[Json]:
        if self._open_block_type == "thinking":
            yield self._delta(type="signature_delta", signature="")
        if self._open_block_type:
            yield {"type": "content_block_stop", "index": self._block_index}

    def _message(self, blocks: list[Json], output_tokens: int) -> Json:
        cached_tokens = self.answer.job.cached_tokens
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.answer.model,
            "content": blocks,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {
                "cache_read_input_tokens": cached_tokens,
                "input_tokens": self.answer.prompt_tokens - cached_tokens,
                "output_tokens": output_tokens,
            },
        }

    def _ending(self) -> Json:
        answer = self.answer
        if answer.fills_context:
            reason = "model_context_window_exceeded"
        elif answer.finish_reason == "length":
            reason = "max_tokens"
        elif answer.stop_string is not None:
            reason = "stop_sequence"
        elif answer.calls:
            reason = "tool_use"
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": answer.stop_string}


def _thinking(text: str) -> Json:
    return {"type": "thinking", "thinking": text, "signature": ""}


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _tool_use(call: ToolCall) -> Json:
    try:
        arguments = from_json(call.arguments, allow_partial=True)
    except ValueError:  # None has come yet.
        arguments = {}
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
