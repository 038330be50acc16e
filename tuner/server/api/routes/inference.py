"""The routes that llama-server's clients use."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from spectune.tuner.chat.composer import Composer
from spectune.tuner.server.api.http.exchange import json_response
from spectune.tuner.server.api.http.frontend import Frontend
from spectune.tuner.server.api.protocols.anthropic import MessagesBody
from spectune.tuner.server.api.protocols.chat import ChatBody
from spectune.tuner.server.api.protocols.common.answer import Json
from spectune.tuner.server.api.protocols.common.bodies import Body
from spectune.tuner.server.api.protocols.infill import InfillBody
from spectune.tuner.server.api.protocols.native import NativeBody
from spectune.tuner.server.api.protocols.responses import ResponsesBody
from spectune.tuner.server.api.protocols.text import TextBody
from spectune.tuner.server.api.routes import properties, slots, tokens
from spectune.tuner.server.api.routes.completions import complete
from spectune.tuner.util.reading import Model

_Handler = Callable[[Request], Awaitable[Response]]
_Table = dict[str, _Handler]
"""Each key lists a handler's paths, with spaces between them."""

_OUT_OF_SCOPE = {
    "Embeddings are": "/embedding /embeddings /v1/embeddings",
    "Reranking is": "/rerank /reranking /v1/rerank /v1/reranking",
    "Stored responses are": "/v1/responses/{rest:path} /v1/conversations",
    "LoRA adapters are": "/lora-adapters",
    "Audio is": "/audio/{rest:path} /v1/audio/{rest:path} /tts",
    "Making images is": "/v1/images/{rest:path}",
    "Loading other models is": "/models/load /models/unload",
    "Changing properties is": "/props",
    "This route with that method is": "/infill /slots /slots/{slot} /responses "
    "/responses/input_tokens /v1/responses /v1/responses/input_tokens",
}


def routes(frontend: Frontend) -> list[BaseRoute]:
    refusals: _Table = {
        paths: partial(_refuse, subject) for subject, paths in _OUT_OF_SCOPE.items()
    }
    return [
        *_routes_from(_post_handlers(frontend), ["POST"]),
        *_routes_from(_get_handlers(frontend), ["GET"]),
        *_routes_from(refusals, ["GET", "POST"]),
    ]


def _post_handlers(frontend: Frontend) -> _Table:
    def generate(shape: type[Body]) -> _Handler:
        return partial(complete, frontend, shape)

    def answer(shape: type[Model], work: Callable[[Model, Composer, int], Json]) -> _Handler:
        return partial(tokens.answer_with, frontend, shape, work)

    return {
        "/v1/chat/completions /chat/completions": generate(ChatBody),
        "/v1/completions": generate(TextBody),
        "/v1/messages": generate(MessagesBody),
        "/v1/responses /responses": generate(ResponsesBody),
        "/completion /completions": generate(NativeBody),
        "/infill": generate(InfillBody),
        "/v1/responses/input_tokens /responses/input_tokens": answer(
            ResponsesBody, tokens.count_chat_tokens
        ),
        "/v1/messages/count_tokens": answer(MessagesBody, tokens.count_tokens),
        "/v1/chat/completions/input_tokens /chat/completions/input_tokens": answer(
            ChatBody, tokens.count_chat_tokens
        ),
        "/slots/{slot}": partial(slots.act, frontend),
        "/tokenize": answer(tokens.TokenizeBody, tokens.tokenize),
        "/detokenize": answer(tokens.DetokenizeBody, tokens.detokenize),
        "/apply-template": answer(ChatBody, tokens.apply_template),
    }


def _get_handlers(frontend: Frontend) -> _Table:
    return {
        "/v1/models /models": partial(properties.models, frontend),
        "/v1/models/{name:path}": partial(properties.model, frontend),
        "/props": partial(properties.props, frontend),
        "/slots": partial(slots.slots, frontend),
        "/tokenizer_info": partial(_tokenizer_info, frontend),
    }


def _routes_from(table: _Table, methods: list[str]) -> list[BaseRoute]:
    return [
        Route(path, handler, methods=methods)
        for paths, handler in table.items()
        for path in paths.split()
    ]


async def _tokenizer_info(frontend: Frontend, _: Request) -> Response:
    """Answers vLLM's route. Where lm-eval finds it, it tokenizes here and needs no model files."""
    composer = frontend.ready().composer
    vocabulary = composer.vocabulary
    special_tokens = {
        "bos_token": vocabulary.token_text(vocabulary.bos) or None,
        "eos_token": vocabulary.token_text(vocabulary.eos) or None,
    }
    template = await asyncio.to_thread(composer.template.describe)
    return json_response(special_tokens | {"chat_template": template.source})


async def _refuse(subject: str, _: Request) -> Response:
    raise HTTPException(501, f"{subject} not supported by spectune.")
