"""A conversation with the daemon, whatever shows it."""

import base64
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from spectune.runtime.errors import SpectuneError
from spectune.tuner.cli.client import Client
from spectune.tuner.config import Config
from spectune.tuner.config.sampling import SamplingConfig

Json = dict[str, Any]


@dataclass(slots=True)
class Answer:
    thought: str = ""
    text: str = ""
    finish_reason: str | None = None
    timings: Json = field(default_factory=dict)


class Session:
    def __init__(self, client: Client, config: Config, system: str | None) -> None:
        self._client = client
        self._fields = _request_fields(config)
        self._opening: list[Json] = [{"role": "system", "content": system}] if system else []
        self._turns: list[Json] = []
        self._images: list[Json] = []

    def clear(self) -> None:
        self._turns.clear()
        self._images.clear()

    def attach(self, path: Path) -> None:
        """Adds an image to the next question."""
        try:
            data = base64.b64encode(path.read_bytes()).decode()
        except OSError as error:
            raise SpectuneError(f"Could not read {path}: {error.strerror}.") from error
        self._images.append(
            {"type": "image_url", "image_url": {"url": f"data:image/*;base64,{data}"}}
        )

    def ask(self, question: str, answer: Answer) -> Generator[str, None, None]:
        """Fills the answer in, and yields each new piece of its text, which may be empty.

        Whatever text has come stays in the conversation, also if the answer is stopped.
        """
        content = [*self._images, {"type": "text", "text": question}] if self._images else question
        self._images = []
        asked = {"role": "user", "content": content}
        body = self._fields | {"messages": [*self._opening, *self._turns, asked], "stream": True}
        try:
            with closing(self._client.events("/v1/chat/completions", body)) as events:
                for event in events:
                    yield _absorb(event, answer)
            if not answer.finish_reason:
                raise SpectuneError("The daemon stopped in the middle of the answer.")
        finally:
            if answer.text:
                self._turns += [asked, _as_message(answer)]


def _absorb(event: Json, answer: Answer) -> str:
    if "error" in event:
        raise SpectuneError(event["error"]["message"])
    answer.timings = event.get("timings", answer.timings)
    text = ""
    for choice in event["choices"]:
        answer.thought += choice["delta"].get("reasoning_content") or ""
        text += choice["delta"].get("content") or ""
        answer.finish_reason = choice.get("finish_reason") or answer.finish_reason
    answer.text += text
    return text


def _as_message(answer: Answer) -> Json:
    message = {"role": "assistant", "content": answer.text}
    if answer.thought:
        message["reasoning_content"] = answer.thought
    return message


def _request_fields(config: Config) -> Json:
    """A daemon that is running already learns of these flags only from each request."""
    names = {*SamplingConfig.model_fields, "n_predict", "reasoning_effort", "chat_template_kwargs"}
    fields = config.model_dump(mode="json", include=names & config.model_fields_set)
    if config.reasoning != "auto":
        fields["enable_thinking"] = config.reasoning == "on"
    return fields
