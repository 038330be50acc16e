"""The routes that show the tuner and steer it."""

from functools import partial

from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from spectune.tuner.server.api import generate, page
from spectune.tuner.server.api.front import Front
from spectune.tuner.server.collect_status import collect_status


def routes(front: Front) -> list[BaseRoute]:
    return [
        *page.routes(),
        *generate.routes(front),
        Route("/best", partial(_best, front)),
        Route("/status", partial(_status, front)),
        Route("/freeze", partial(_freeze, front), methods=["POST"]),
        Route("/unfreeze", partial(_unfreeze, front), methods=["POST"]),
        Route("/reset", partial(_reset, front), methods=["POST"]),
    ]


# These wait for the tuner's lock, so they are plain functions and run on a worker thread.


def _best(front: Front, _: Request) -> Response:
    return _json(front.ready().report())


def _status(front: Front, _: Request) -> Response:
    return _json(collect_status(front.ready()))


def _freeze(front: Front, http: Request) -> Response:
    tuner = front.ready().tuner
    with tuner.lock:
        tuner.freeze()
        return _status(front, http)


def _unfreeze(front: Front, http: Request) -> Response:
    tuner = front.ready().tuner
    with tuner.lock:
        tuner.unfreeze()
        return _status(front, http)


def _reset(front: Front, http: Request) -> Response:
    service = front.ready()
    service.reset()
    return _status(front, http)


def _json(model: BaseModel) -> Response:
    return Response(model.model_dump_json(), media_type="application/json")
