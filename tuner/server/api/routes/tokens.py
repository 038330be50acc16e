"""The routes that turn text into tokens and back, and generate nothing."""
# ruff: noqa: RUF012  (pydantic copies defaults)

from collections.abc import Callable
from functools import cache

from pydantic import AliasChoices, Field, StrictInt
from starlette.requests import Request
from starlette.responses import Response

from spectune.runtime.backends.llama.model.vocabulary import LlamaVocabulary
from spectune.runtime.sandbox.cancellation import checked
from spectune.tuner.chat.composer import Composer
from spectune.tuner.server.api.http.access import owner_of
from spectune.tuner.server.api.http.exchange import json_response, work_on_body
from spectune.tuner.server.api.http.frontend import Frontend
from spectune.tuner.server.api.http.recent_items import OwnItems
from spectune.tuner.server.api.protocols.chat import ChatBody
from spectune.tuner.server.api.protocols.common.answer import Json
from spectune.tuner.server.api.protocols.common.bodies import Body, tokens_of
from spectune.tuner.server.api.protocols.common.shapes import Many, Pieces, Shape
from spectune.tuner.util.reading import Model


class TokenizeBody(Shape):
    """Where a field has two names, the second is vLLM's, which lm-eval sends."""

    content: Pieces = Field([], validation_alias=AliasChoices("content", "prompt"))
    add_special: bool = Field(
        False, validation_alias=AliasChoices("add_special", "add_special_tokens")
    )
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(Shape):
    tokens: Many[StrictInt] = []


async def answer_with(
    frontend: Frontend,
    shape: type[Model],
    work: Callable[[Model, Composer, int], Json],
    http: Request,
) -> Response:
    """Answers with the JSON that `work` makes of the body, on a worker thread.

    `work` is also told the most tokens that it may make, which is as many as a body could hold.
    """
    composer = frontend.ready().composer
    limit = frontend.max_values
    recent = OwnItems(frontend.recent_items, owner_of(http))

    def respond(body: Model) -> Response:
        if isinstance(body, Body):
            body.recall(recent)
        return json_response(work(body, composer, limit))

    return await work_on_body(frontend, http, shape, work=respond)


def tokenize(body: TokenizeBody, composer: Composer, limit: int) -> Json:
    vocabulary = composer.vocabulary
    tokens = tokens_of(
        body.content,
        vocabulary,
        limit,
        add_special=body.add_special,
        parse_special=body.parse_special,
    )
    if not body.with_pieces:
        return {"tokens": tokens}

    @cache
    def with_piece(token: int) -> Json:
        return {"id": token, "piece": _piece(token, vocabulary)}

    return {"tokens": list(map(with_piece, checked(tokens)))}


def detokenize(body: DetokenizeBody, composer: Composer, _: int) -> Json:
    text = bytearray()
    for token in checked(body.tokens):
        text += composer.vocabulary.special_piece(token)
    return dict.fromkeys(["content", "prompt"], text.decode(errors="replace"))


def apply_template(body: ChatBody, composer: Composer, _: int) -> Json:
    return {"prompt": composer.text(body.conversation())}


def count_tokens(body: Body, composer: Composer, limit: int) -> Json:
    return {"input_tokens": len(body.compose(composer, limit).tokens)}


def count_chat_tokens(body: Body, composer: Composer, limit: int) -> Json:
    return count_tokens(body, composer, limit) | {"object": "response.input_tokens"}


def _piece(token: int, vocabulary: LlamaVocabulary) -> str | list[int]:
    """Returns the token's text, or its bytes if it holds only part of a character."""
    piece = vocabulary.special_piece(token)
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
