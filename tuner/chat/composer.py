"""Makes prompts and sampling defaults for one model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from spectune.runtime.llama.chat import ChatTemplate
from spectune.runtime.llama.weights import Weights
from spectune.runtime.request import Sampling
from spectune.tuner.config import RequestConfig

_SAMPLING_METADATA = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


class Composer:
    def __init__(self, config: RequestConfig, weights: Weights) -> None:
        self.vocabulary = weights.vocabulary
        self.sampling = _default_sampling(weights)
        """The defaults: llama-server's, under any that the GGUF recommends."""
        self._template = ChatTemplate(weights.chat_template, weights.vocabulary)

    def prompt(self, messages: list[Mapping[str, Any]]) -> list[int]:
        return self._template.prompt(messages)


def _default_sampling(weights: Weights) -> Sampling:
    recommended: dict[str, Any] = {}
    for field, key in _SAMPLING_METADATA.items():
        if value := weights.metadata(f"general.sampling.{key}"):
            recommended[field] = int(float(value)) if field == "top_k" else float(value)
    return replace(Sampling(), **recommended)
