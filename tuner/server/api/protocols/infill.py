"""llama-server's `/infill`, which editors ask for the text at the cursor.

The prompt has the layout that Qwen2.5-Coder was trained on, and llama-server's shares of the room.
"""
# ruff: noqa: RUF012  (pydantic copies defaults)

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field
from starlette.exceptions import HTTPException

from spectune.runtime.backends.llama.model.vocabulary import LlamaVocabulary
from spectune.runtime.sandbox.cancellation import checked
from spectune.tuner.chat.composer import Composer, Composition
from spectune.tuner.config import Config
from spectune.tuner.server.api.protocols.common.bodies import tokens_of
from spectune.tuner.server.api.protocols.common.shapes import Many, Pieces, Shape
from spectune.tuner.server.api.protocols.native import NativeFields

_DEFAULT_BATCH = 2048
"""This is llama-server's -b, which is the room for the text around the cursor."""
_MAX_FILENAME_CHARACTERS = 4096
_MAX_CHARACTERS_PER_TOKEN = 64
"""Text that is further from the cursor than this allows is not even tokenized."""


class Chunk(Shape):
    text: str
    filename: Annotated[str, Field(max_length=_MAX_FILENAME_CHARACTERS)] = "tmp"


class InfillBody(NativeFields):
    input_prefix: Pieces
    input_suffix: Pieces
    input_extra: Many[Chunk] = []
    prompt: str = ""

    def compositions(self, composer: Composer, config: Config, limit: int) -> Iterator[Composition]:
        vocabulary = composer.vocabulary
        fim = vocabulary.fim
        if not vocabulary.can_infill:
            reason = "it has no tokens for a prefix, a suffix and a middle"
            raise HTTPException(501, f"Infill is not supported by this model: {reason}.")

        context_size = limit // 2
        cursor_budget = min(config.batch_size or _DEFAULT_BATCH, context_size // 2)
        typed = tokens_of([self.prompt], vocabulary, limit, add_special=False)
        prefix_budget = 3 * (cursor_budget // 4)
        suffix_budget = max(0, cursor_budget // 4 - 2 - len(typed))
        prefix = _last_tokens(self.input_prefix, prefix_budget, vocabulary)
        suffix = _first_tokens(self.input_suffix, suffix_budget, vocabulary)
        # Not the request's own limit: an editor warms the cache with a limit of 0.
        answer_budget = max(2 * config.n_predict, context_size // 16)

        tokens = self._extra_tokens(context_size - cursor_budget - answer_budget, vocabulary)
        if vocabulary.adds_bos:
            tokens.append(vocabulary.bos)
        tokens += [fim["pre"], *prefix, *typed, fim["suf"], *suffix, fim["mid"]]
        yield Composition.without_template(tokens, self.answer_grammar())

    def _extra_tokens(self, count: int, vocabulary: LlamaVocabulary) -> list[int]:
        """Returns the last `count` tokens of the other files, followed by this file's name."""
        repository = vocabulary.fim["rep"]
        separator = vocabulary.fim["sep"]
        pieces: list[str | int] = []
        if repository >= 0:
            pieces += [repository, "myproject\n"]
        for chunk in checked(self.input_extra):
            if separator >= 0:
                pieces += [separator, f"{chunk.filename}\n"]
            else:
                pieces.append("\n\n--- snippet ---\n\n")
            pieces.append(chunk.text)
        if separator >= 0:
            pieces += [separator, "filename\n"]
        return _last_tokens(pieces, count, vocabulary)


def _first_tokens(pieces: list[str | int], count: int, vocabulary: LlamaVocabulary) -> list[int]:
    tokens: list[int] = []
    for piece in checked(pieces):
        if len(tokens) < count:
            near = piece if isinstance(piece, int) else piece[: count * _MAX_CHARACTERS_PER_TOKEN]
            tokens += _plain_tokens(near, vocabulary)
    return tokens[:count]


def _last_tokens(pieces: list[str | int], count: int, vocabulary: LlamaVocabulary) -> list[int]:
    backwards: list[int] = []
    for piece in checked(reversed(pieces)):
        if len(backwards) < count:
            near = piece if isinstance(piece, int) else piece[-count * _MAX_CHARACTERS_PER_TOKEN :]
            backwards += reversed(_plain_tokens(near, vocabulary))
    return backwards[:count][::-1]


def _plain_tokens(piece: str | int, vocabulary: LlamaVocabulary) -> list[int]:
    """Tokenizes a piece as plain text, even where a file spells out a control token."""
    if isinstance(piece, int):
        return [vocabulary.check(piece)]
    return vocabulary.tokenize(piece, add_special=False, parse_special=False)
