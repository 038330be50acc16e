"""Makes one reply of a request's answers, each of which was written as if it were alone."""

from collections.abc import Iterator

from spectune.tuner.server.api.protocols.common.answer import Json


class Merger:
    """llama-server's way: a list of answers, each with its `index`."""

    def whole(self, answers: list[Json]) -> Json | tuple[Json, ...]:
        numbered = tuple(_numbered(each, index) for index, each in enumerate(answers))
        return numbered if len(numbered) > 1 else numbered[0]

    def chunks(self, chunks: list[Json], index: int, is_last: bool) -> Iterator[Json]:
        """`is_last` is for the end of the answer that ends last."""
        return (_numbered(each, index) for each in chunks)


class ChoicesMerger(Merger):
    """OpenAI's way: one id, a list of `choices`, and one `usage` at the very end."""

    def __init__(self, answers_a_prompt: int) -> None:
        self._answers_a_prompt = answers_a_prompt
        self._id: str | None = None
        self._prompt_tokens = self._cached_tokens = self._completion_tokens = 0

    def whole(self, answers: list[Json]) -> Json:
        for index, each in enumerate(answers):
            self._count(each["usage"], index)
        choices = tuple(_numbered(each["choices"][0], at) for at, each in enumerate(answers))
        return answers[0] | {"choices": choices, "usage": self._usage()}

    def chunks(self, chunks: list[Json], index: int, is_last: bool) -> Iterator[Json]:
        for chunk in chunks:
            chunk["id"] = self._id = self._id or chunk["id"]
            chunk["choices"] = [_numbered(each, index) for each in chunk["choices"]]
            if usage := chunk.pop("usage", None):
                self._count(usage, index)
                if is_last:
                    chunk["usage"] = self._usage()
            if chunk["choices"] or is_last:
                yield chunk

    def _count(self, usage: Json, index: int) -> None:
        self._completion_tokens += usage["completion_tokens"]
        if index % self._answers_a_prompt == 0:
            self._prompt_tokens += usage["prompt_tokens"]
            self._cached_tokens += usage["prompt_tokens_details"]["cached_tokens"]

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }


def _numbered(answer: Json, index: int) -> Json:
    return answer | {"index": index} if index and "index" in answer else answer
