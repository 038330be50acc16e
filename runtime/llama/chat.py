"""Turns a conversation into a prompt, with a Jinja chat template."""

import json
import re
import sys
from collections.abc import Mapping, Sequence, Sized
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from spectune.runtime.checkpoints import checked, checkpoint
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
_MAX_CHARACTERS = 2**25
_MAX_BITS = 2**16
_MAX_FAULT_CHARACTERS = 1000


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
            pieces, size = [], 0
            for piece in checked(self._template.generate(known)):
                size += len(piece)
                _check_size(size)
                pieces.append(piece)
            return "".join(pieces)
        except RequestError:
            raise
        except Exception as error:  # A template is a program, and can raise anything.
            fault = str(error)[:_MAX_FAULT_CHARACTERS]
            raise RequestError(f"The chat template refused these messages: {fault}") from error

    def tokenize(self, text: str, limit: int = sys.maxsize) -> list[int]:
        vocabulary = self._vocabulary
        tokens = vocabulary.tokenize(text, add_special=False, limit=limit)
        # Some templates write the BOS token themselves, and some leave it to the tokenizer.
        if vocabulary.adds_bos and tokens[:1] != [vocabulary.bos]:
            tokens.insert(0, vocabulary.bos)
        return tokens


class _Sandbox(ImmutableSandboxedEnvironment):
    """Has a checkpoint wherever a loop that writes nothing could spend its time."""

    intercepted_binops = frozenset({"*", "**"})

    def getattr(self, obj: Any, attribute: str) -> Any:
        checkpoint()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        checkpoint()
        return super().getitem(obj, argument)

    def call(self, context: Context, obj: Any, /, *arguments: Any, **options: Any) -> Any:
        checkpoint()
        return super().call(context, obj, *arguments, **options)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """Neither can be interrupted, so its result is sized first."""
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length()
            if (bits * right if operator == "**" else bits + right.bit_length()) > _MAX_BITS:
                raise RequestError(f"The chat template makes a number of over {_MAX_BITS} bits.")
        for repeated, times in (left, right), (right, left):
            if isinstance(repeated, Sized) and isinstance(times, int):
                _check_size(len(repeated) * times)
        return super().call_binop(context, operator, left, right)


def _check_size(characters: int) -> None:
    if characters > _MAX_CHARACTERS:
        raise RequestError(f"The chat template writes more than {_MAX_CHARACTERS} characters.")


def _compile(source: str) -> jinja2.Template:
    """With the settings and helpers of Transformers, which templates are written for."""
    environment = _Sandbox(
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
