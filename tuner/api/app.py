"""The routes."""

import time
from functools import partial

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from spectune.runtime.errors import RequestError
from spectune.tuner.api.bodies import ChatBody, CompletionBody
from spectune.tuner.api.completions import Completions
from spectune.tuner.api.errors import error_response
from spectune.tuner.api.front import Front


def create_app(front: Front) -> Starlette:
    routes = [
        Route("/v1/chat/completions", Completions(front, ChatBody), methods=["POST"]),
        Route("/v1/completions", Completions(front, CompletionBody), methods=["POST"]),
        Route("/v1/models", partial(_models, front, int(time.time()))),
        Route("/health", partial(_health, front)),
        Route("/metrics", partial(_metrics, front)),
        Route("/best", partial(_best, front)),
    ]
    faults = (HTTPException, RequestError, Exception)
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(faults, error_response))


async def _health(front: Front, _: Request) -> Response:
    if front.service is None:
        unknown = dict.fromkeys(["device", "target_model", "draft_model"])
        return JSONResponse({"status": "loading", **unknown}, 503)
    target, draft = front.service.models.target, front.service.models.draft
    return JSONResponse(
        {
            "status": "ok",
            "device": target.weights.device,
            "target_model": target.weights.path.name,
            "draft_model": draft.weights.path.name if draft else None,
        }
    )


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


# These two wait for the tuner's lock, so they are plain functions and run on a worker thread.


def _metrics(front: Front, _: Request) -> Response:
    return Response(generate_latest(front.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def _best(front: Front, _: Request) -> Response:
    return Response(front.ready().report().model_dump_json(), media_type="application/json")
