"""The routes that llama-server's clients use."""

import time
from functools import partial

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route

from spectune.tuner.api.bodies import ChatBody, CompletionBody
from spectune.tuner.api.completions import complete
from spectune.tuner.api.front import Front


def routes(front: Front) -> list[BaseRoute]:
    return [
        Route("/v1/chat/completions", partial(complete, front, ChatBody), methods=["POST"]),
        Route("/v1/completions", partial(complete, front, CompletionBody), methods=["POST"]),
        Route("/v1/models", partial(_models, front, int(time.time()))),
    ]


async def _models(front: Front, created: int, _: Request) -> Response:
    target = front.ready().models.target
    weights = target.weights
    meta = {
        "n_ctx": target.size,
        "n_ctx_train": weights.trained_context,
        "n_vocab": weights.vocabulary.size,
    }
    model = {"id": weights.path.name, "object": "model", "created": created, "owned_by": "spectune"}
    return JSONResponse({"object": "list", "data": [model | {"meta": meta}]})
