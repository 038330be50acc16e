"""Turns a conversation into a prompt, with a Jinja chat template."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from spectune.runtime.errors import RequestError
from spectune.runtime.llama.vocabulary import LlamaVocabulary

# What llama-server falls back on, too, for a model that has no template.
_CHATML = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TRAINING_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
"""Marks what a trainer learns from. It changes nothing in the text."""


class ChatTemplate:
    """Runs in Jinja's sandbox. A template that does not compile leaves plain completions usable."""

    def __init__(
        self,
        source: str | None,
        vocabulary: LlamaVocabulary,
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        self.source = source or _CHATML
        self.fault: str | None = None
        self._vocabulary = vocabulary
        self._defaults = {"add_generation_prompt": True, **(defaults or {})}
        try:
            self._template = _compile(self.source)
        except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
            line = getattr(error, "lineno", None)
            self.fault = f"line {line}: {error}" if line else str(error)

    def prompt(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        return self.tokenize(self.render(messages))

    def render(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any] | None = None
    ) -> str:
        if self.fault:
            raise RequestError(f"This model's chat template does not compile: {self.fault}")
        vocabulary = self._vocabulary
        known = {
            **self._defaults,
            **(variables or {}),
            "messages": messages,
            "bos_token": vocabulary.token_text(vocabulary.bos),
            "eos_token": vocabulary.token_text(vocabulary.eos),
        }
        try:
            return self._template.render(known)
        except Exception as error:  # A template is a program, and can raise anything.
            raise RequestError(f"The chat template refused these messages: {error}") from error

    def tokenize(self, text: str) -> list[int]:
        vocabulary = self._vocabulary
        tokens = vocabulary.tokenize(text, add_special=False)
        # Some templates write the BOS token themselves, and some leave it to the tokenizer.
        if vocabulary.adds_bos and tokens[:1] != [vocabulary.bos]:
            tokens.insert(0, vocabulary.bos)
        return tokens


def _compile(source: str) -> jinja2.Template:
    """With the settings and helpers of Transformers, which templates are written for."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.filters["from_json"] = json.loads
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    plain = _TRAINING_TAG.sub(lambda tag: f"{tag[1]}{tag[2] or ''}with{tag[3]}", source)
    return environment.from_string(plain)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes for HTML and sorts the keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
