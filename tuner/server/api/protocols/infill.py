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
"""llama-server's -b, which is the room for the text around the cursor."""
_MAX_FILENAME_CHARACTERS = 4096
_CHARACTERS_A_TOKEN = 64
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
        vocabulary, fim, size = composer.vocabulary, composer.vocabulary.fim, limit // 2
        if min(fim["pre"], fim["suf"], fim["mid"]) < 0:
            reason = "it has no tokens for a prefix, a suffix and a middle"
            raise HTTPException(501, f"Infill is not supported by this model: {reason}.")
        room = min(config.batch_size or _DEFAULT_BATCH, size // 2)
        typed = tokens_of([self.prompt], vocabulary, limit, add_special=False)
        prefix = _last(self.input_prefix, 3 * (room // 4), vocabulary)
        suffix = _first(self.input_suffix, max(0, room // 4 - 2 - len(typed)), vocabulary)
        # Not the request's own limit: an editor warms the cache with a limit of 0.
        for_answer = max(2 * config.n_predict, size // 16)
        extra = self._extra(size - room - for_answer, vocabulary)
        around = [fim["pre"], *prefix, *typed, fim["suf"], *suffix, fim["mid"]]
        tokens = [*extra, *[vocabulary.bos] * vocabulary.adds_bos, *around]
        yield Composition.without_template(tokens, self.answer_grammar())

    def _extra(self, count: int, vocabulary: LlamaVocabulary) -> list[int]:
        """The other files, ahead of this one's name."""
        repository, separator = vocabulary.fim["rep"], vocabulary.fim["sep"]
        pieces: list[str | int] = [repository, "myproject\n"] if repository >= 0 else []
        for chunk in checked(self.input_extra):
            named: list[str | int] = [separator, f"{chunk.filename}\n"]
            pieces += [*(named if separator >= 0 else ["\n\n--- snippet ---\n\n"]), chunk.text]
        if separator >= 0:
            pieces += [separator, "filename\n"]
        return _last(pieces, count, vocabulary)


def _first(pieces: list[str | int], count: int, vocabulary: LlamaVocabulary) -> list[int]:
    tokens: list[int] = []
    for piece in checked(pieces):
        if len(tokens) < count:
            near = piece if isinstance(piece, int) else piece[: count * _CHARACTERS_A_TOKEN]
            tokens += _plain(near, vocabulary)
    return tokens[:count]


def _last(pieces: list[str | int], count: int, vocabulary: LlamaVocabulary) -> list[int]:
    backwards: list[int] = []
    for piece in checked(reversed(pieces)):
        if len(backwards) < count:
            near = piece if isinstance(piece, int) else piece[-count * _CHARACTERS_A_TOKEN :]
            backwards += reversed(_plain(near, vocabulary))
    return backwards[:count][::-1]


def _plain(piece: str | int, vocabulary: LlamaVocabulary) -> list[int]:
    """A file that spells out a control token has only that text."""
    if isinstance(piece, int):
        return [vocabulary.check(piece)]
    return vocabulary.tokenize(piece, add_special=False, parse_special=False)
