"""The routes that llama-server's clients use."""

import asyncio
from functools import partial

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from spectune.tuner.server.api.http.exchange import json_response
from spectune.tuner.server.api.http.frontend import Frontend
from spectune.tuner.server.api.protocols.anthropic import MessagesBody
from spectune.tuner.server.api.protocols.chat import ChatBody
from spectune.tuner.server.api.protocols.infill import InfillBody
from spectune.tuner.server.api.protocols.native import NativeBody
from spectune.tuner.server.api.protocols.responses import ResponsesBody
from spectune.tuner.server.api.protocols.text import TextBody
from spectune.tuner.server.api.routes import properties, slots, tokens
from spectune.tuner.server.api.routes.completions import complete

_OUT_OF_SCOPE = {
    "Embeddings are": "/embedding /embeddings /v1/embeddings",
    "Reranking is": "/rerank /reranking /v1/rerank /v1/reranking",
    "Stored responses are": "/v1/responses/{rest:path} /v1/conversations",
    "LoRA adapters are": "/lora-adapters",
    "Audio is": "/audio/{rest:path} /v1/audio/{rest:path} /tts",
    "Images are": "/v1/images/{rest:path}",
    "Saving and erasing slots is": "/slots/{slot}",
    "Loading other models is": "/models/load /models/unload",
    "Changing properties is": "/props",
    "This route with that method is": "/infill /slots /responses /responses/input_tokens "
    "/v1/responses /v1/responses/input_tokens",
}


def routes(frontend: Frontend) -> list[BaseRoute]:
    generate, answer = (
        partial(partial, complete, frontend),
        partial(partial, tokens.answer_with, frontend),
    )
    posts = {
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
        "/tokenize": answer(tokens.TokenizeBody, tokens.tokenize),
        "/detokenize": answer(tokens.DetokenizeBody, tokens.detokenize),
        "/apply-template": answer(ChatBody, tokens.apply_template),
    }
    gets = {
        "/v1/models /models": partial(properties.models, frontend),
        "/v1/models/{name:path}": partial(properties.model, frontend),
        "/props": partial(properties.props, frontend),
        "/slots": partial(slots.slots, frontend),
        "/tokenizer_info": partial(_tokenizer_info, frontend),
    }
    refusals = {paths: partial(_refuse, subject) for subject, paths in _OUT_OF_SCOPE.items()}
    tables = [(posts, ["POST"]), (gets, ["GET"]), (refusals, ["GET", "POST"])]
    return [
        Route(path, handler, methods=methods)
        for table, methods in tables
        for paths, handler in table.items()
        for path in paths.split()
    ]


async def _tokenizer_info(frontend: Frontend, _: Request) -> Response:
    """vLLM's route. Where lm-eval finds it, it tokenizes here and needs no files of the model."""
    composer = frontend.ready().composer
    vocabulary = composer.vocabulary
    ends = {"bos_token": vocabulary.bos, "eos_token": vocabulary.eos}
    texts = {name: vocabulary.token_text(token) or None for name, token in ends.items()}
    template = await asyncio.to_thread(composer.template.describe)
    return json_response(texts | {"chat_template": template.source})


async def _refuse(subject: str, _: Request) -> Response:
    raise HTTPException(501, f"{subject} not supported by spectune.")
