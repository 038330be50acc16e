"""Makes one reply of a request's answers, each of which was written as if it were alone."""

from collections.abc import Iterator

from spectune.tuner.server.api.protocols.common.answer import Json


class Merger:
    """Merges as llama-server does, into a list of answers that each have an `index`."""

    def whole(self, answers: list[Json]) -> Json | tuple[Json, ...]:
        numbered = tuple(_with_index(answer, index) for index, answer in enumerate(answers))
        return numbered if len(numbered) > 1 else numbered[0]

    def chunks(self, chunks: list[Json], index: int, is_last: bool) -> Iterator[Json]:
        """Numbers one answer's chunks. `is_last` marks the end of the answer that ends last."""
        return (_with_index(chunk, index) for chunk in chunks)


class ChoicesMerger(Merger):
    """Merges as OpenAI does, with one id, a list of `choices`, and one `usage` at the very end."""

    def __init__(self, answers_per_prompt: int) -> None:
        self._answers_per_prompt = answers_per_prompt
        self._id: str | None = None
        self._prompt_tokens = 0
        self._cached_tokens = 0
        self._completion_tokens = 0

    def whole(self, answers: list[Json]) -> Json:
        choices = []
        for index, answer in enumerate(answers):
            self._add_usage(answer["usage"], index)
            choices.append(_with_index(answer["choices"][0], index))
        # `json_pieces` takes a tuple's items to be large.
        return answers[0] | {"choices": tuple(choices), "usage": self._usage()}

    def chunks(self, chunks: list[Json], index: int, is_last: bool) -> Iterator[Json]:
        for chunk in chunks:
            self._id = self._id or chunk["id"]
            chunk["id"] = self._id
            chunk["choices"] = [_with_index(choice, index) for choice in chunk["choices"]]
            if usage := chunk.pop("usage", None):
                self._add_usage(usage, index)
                if is_last:
                    chunk["usage"] = self._usage()
            if chunk["choices"] or is_last:
                yield chunk

    def _add_usage(self, usage: Json, index: int) -> None:
        self._completion_tokens += usage["completion_tokens"]
        if index % self._answers_per_prompt == 0:
            self._prompt_tokens += usage["prompt_tokens"]
            self._cached_tokens += usage["prompt_tokens_details"]["cached_tokens"]

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }


def _with_index(answer: Json, index: int) -> Json:
    if index and "index" in answer:
        return answer | {"index": index}
    return answer
