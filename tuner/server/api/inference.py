"""The routes that llama-server's clients use."""

from functools import partial

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from spectune.tuner.server.api import properties, tokens
from spectune.tuner.server.api.completions import complete
from spectune.tuner.server.api.dialects.anthropic import MessagesBody
from spectune.tuner.server.api.dialects.chat import ChatBody
from spectune.tuner.server.api.dialects.native import NativeBody
from spectune.tuner.server.api.dialects.openai import TextBody
from spectune.tuner.server.api.frontend import Frontend

_OUT_OF_SCOPE = {
    "Embeddings are": "/embedding /embeddings /v1/embeddings",
    "Reranking is": "/rerank /reranking /v1/rerank /v1/reranking",
    "The Responses API is": "/responses /v1/responses",
    "Counting for the Responses API is": "/responses/input_tokens /v1/responses/input_tokens",
    "Infill is": "/infill",
    "LoRA adapters are": "/lora-adapters",
    "Audio is": "/audio/{rest:path} /v1/audio/{rest:path} /tts",
    "Images are": "/v1/images/{rest:path}",
    "Inspecting and saving slots is": "/slots /slots/{slot}",
    "Loading other models is": "/models/load /models/unload",
    "Changing properties is": "/props",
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
        "/completion /completions": generate(NativeBody),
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
    }
    refusals = {paths: partial(_refuse, subject) for subject, paths in _OUT_OF_SCOPE.items()}
    tables = [(posts, ["POST"]), (gets, ["GET"]), (refusals, ["GET", "POST"])]
    return [
        Route(path, handler, methods=methods)
        for table, methods in tables
        for paths, handler in table.items()
        for path in paths.split()
    ]


async def _refuse(subject: str, _: Request) -> Response:
    raise HTTPException(501, f"{subject} not supported by spectune.")
