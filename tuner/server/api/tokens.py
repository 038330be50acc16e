"""The routes that turn text into tokens and back, and generate nothing."""
# ruff: noqa: RUF012  (pydantic copies defaults)

import asyncio
from collections.abc import Callable

from pydantic import StrictInt
from starlette.requests import Request
from starlette.responses import Response

from spectune.runtime.llama.vocabulary import LlamaVocabulary
from spectune.tuner.chat.composer import Composer
from spectune.tuner.server.api.answer import Json
from spectune.tuner.server.api.bodies import Body, Pieces, Shape, tokens_of
from spectune.tuner.server.api.dialects.chat import ChatBody
from spectune.tuner.server.api.exchange import json_response, read_body
from spectune.tuner.server.api.frontend import Frontend
from spectune.tuner.util.reading import Model


class TokenizeBody(Shape):
    content: Pieces = []
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(Shape):
    tokens: list[StrictInt] = []


async def answer_with(
    frontend: Frontend, shape: type[Model], work: Callable[[Model, Composer], Json], http: Request
) -> Response:
    composer = frontend.ready().composer
    body = await read_body(frontend, http, shape)
    return await asyncio.to_thread(lambda: json_response(work(body, composer)))


def tokenize(body: TokenizeBody, composer: Composer) -> Json:
    vocabulary = composer.vocabulary
    tokens = tokens_of(body.content, vocabulary, body.add_special, body.parse_special)
    if not body.with_pieces:
        return {"tokens": tokens}
    return {"tokens": [{"id": each, "piece": _piece(each, vocabulary)} for each in tokens]}


def detokenize(body: DetokenizeBody, composer: Composer) -> Json:
    text = b"".join(map(composer.vocabulary.special_piece, body.tokens))
    return {"content": text.decode(errors="replace")}


def apply_template(body: ChatBody, composer: Composer) -> Json:
    return {"prompt": composer.text(body.conversation())}


def count_tokens(body: Body, composer: Composer) -> Json:
    return {"input_tokens": len(body.compose(composer).tokens)}


def count_chat_tokens(body: ChatBody, composer: Composer) -> Json:
    return count_tokens(body, composer) | {"object": "response.input_tokens"}


def _piece(token: int, vocabulary: LlamaVocabulary) -> str | list[int]:
    """Part of a character is given as its bytes."""
    piece = vocabulary.special_piece(token)
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
