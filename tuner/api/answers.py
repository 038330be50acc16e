"""The JSON of an answer, whole or in chunks, for chat and for plain completions."""

import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from spectune.tuner.api.errors import error_body
from spectune.tuner.job import Job, Reply

Json = dict[str, Any]


class Answer:
    def __init__(self, job: Job, model: str, *, is_chat: bool) -> None:
        self._job = job
        self._is_chat = is_chat
        prefix = "chatcmpl" if is_chat else "cmpl"
        self._head = {
            "id": f"{prefix}-{secrets.token_hex(16)}",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, text: str, finish_reason: str | None) -> Json:
        kind = "chat.completion" if self._is_chat else "text_completion"
        said = {"message": {"role": "assistant", "content": text}}
        choice = _choice(said if self._is_chat else {"text": text}, finish_reason)
        counts = {"usage": self._usage(), "timings": self._timings()}
        return {**self._head, "object": kind, "choices": [choice], **counts}

    async def events(
        self, replies: AsyncIterator[Reply | None], include_usage: bool
    ) -> AsyncIterator[str]:
        """Server-sent events. As in llama-server, none leaves before the first token."""
        role = {"role": "assistant"}
        async for reply in replies:
            if reply is None:
                yield ": ping\n\n"
            elif reply.error:
                yield _event(error_body(500, reply.error))
            else:
                chunks = [self._chunk(reply.text, None, role)] if reply.text or role else []
                chunks += self._closing(reply.finish_reason, include_usage)
                role = {}
                yield "".join(map(_event, chunks))
        yield "data: [DONE]\n\n"

    def _closing(self, finish_reason: str | None, include_usage: bool) -> list[Json]:
        if not finish_reason:
            return []
        chunks = [self._chunk("", finish_reason, {})]
        if include_usage:
            chunks.append(chunks[0] | {"choices": [], "usage": self._usage()})
        chunks[-1]["timings"] = self._timings()
        return chunks

    def _chunk(self, text: str, finish_reason: str | None, role: Json) -> Json:
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        delta = {"delta": role | ({} if finish_reason else {"content": text})}
        choice = _choice(delta if self._is_chat else {"text": text}, finish_reason)
        return {**self._head, "object": kind, "choices": [choice]}

    def _usage(self) -> Json:
        job, prompt_tokens = self._job, len(self._job.request.prompt)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": job.generated_tokens,
            "total_tokens": prompt_tokens + job.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": job.cached_tokens},
        }

    def _timings(self) -> Json:
        job = self._job
        read = len(job.request.prompt) - job.cached_tokens
        prompt_ms = (job.first_token_at - job.started_at) * 1000
        speed = job.tokens_per_second or 0.0
        return {
            "cache_n": job.cached_tokens,
            "prompt_n": read,
            "prompt_ms": prompt_ms,
            "prompt_per_token_ms": prompt_ms / read,
            "prompt_per_second": 1000 * read / prompt_ms,
            "predicted_n": job.generated_tokens,
            "predicted_ms": (job.last_token_at - job.first_token_at) * 1000,
            "predicted_per_token_ms": 1000 / speed if speed else 0.0,
            "predicted_per_second": speed,
            "draft_n": job.drafted_tokens,
            "draft_n_accepted": job.accepted_tokens,
        }


def _choice(said: Json, finish_reason: str | None) -> Json:
    return {"index": 0, **said, "logprobs": None, "finish_reason": finish_reason}


def _event(payload: Json) -> str:
    # ASCII, because some clients split a stream on U+2028 and its kin as well as on newlines.
    return f"data: {json.dumps(payload, separators=(',', ':'))}\n\n"
