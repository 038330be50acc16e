"""Turns a conversation into a prompt, with the template that the GGUF carries."""

from collections.abc import Mapping
from typing import Any

import jinja2
from llama_cpp.llama_chat_format import Jinja2ChatFormatter

from spectune.runtime.errors import RequestError
from spectune.runtime.llama.vocabulary import LlamaVocabulary

# What llama-server falls back on, too, for a model that has no template.
_CHATML = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n"
)


class ChatTemplate:
    """Runs in Jinja's sandbox. A template that does not compile leaves plain completions usable."""

    def __init__(self, source: str | None, vocabulary: LlamaVocabulary) -> None:
        self._vocabulary = vocabulary
        self._formatter: Jinja2ChatFormatter | None = None
        self._fault = ""
        eos, bos = vocabulary.spelling(vocabulary.eos), vocabulary.spelling(vocabulary.bos)
        try:
            self._formatter = Jinja2ChatFormatter(source or _CHATML, eos, bos)
        except jinja2.TemplateError as error:
            self._fault = str(error)

    def prompt(self, messages: list[Mapping[str, Any]]) -> list[int]:
        if self._formatter is None:
            raise RequestError(f"This model's chat template does not compile: {self._fault}")
        try:
            text = self._formatter(messages=messages).prompt  # type: ignore[arg-type]
        except Exception as error:  # A template is a program, and can raise anything.
            raise RequestError(f"The chat template refused these messages: {error}") from error
        vocabulary = self._vocabulary
        tokens = vocabulary.tokenize(text, add_special=False)
        # Some templates write the BOS token themselves, and some leave it to the tokenizer.
        if vocabulary.adds_bos and tokens[:1] != [vocabulary.bos]:
            tokens.insert(0, vocabulary.bos)
        return tokens
