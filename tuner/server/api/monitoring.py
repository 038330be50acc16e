"""The routes that show the tuner and steer it."""

from functools import partial

from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from spectune.tuner.server.api import generate, page
from spectune.tuner.server.api.frontend import Frontend
from spectune.tuner.server.collect_status import collect_status


def routes(frontend: Frontend) -> list[BaseRoute]:
    return [
        *page.routes(),
        *generate.routes(frontend),
        Route("/best", partial(_best, frontend)),
        Route("/status", partial(_status, frontend)),
        Route("/freeze", partial(_freeze, frontend), methods=["POST"]),
        Route("/unfreeze", partial(_unfreeze, frontend), methods=["POST"]),
        Route("/reset", partial(_reset, frontend), methods=["POST"]),
    ]


# These wait for the tuner's lock, so they are plain functions and run on a worker thread.


def _best(frontend: Frontend, _: Request) -> Response:
    return _json(frontend.ready().report())


def _status(frontend: Frontend, _: Request) -> Response:
    return _json(collect_status(frontend.ready()))


def _freeze(frontend: Frontend, http: Request) -> Response:
    tuner = frontend.ready().tuner
    with tuner.lock:
        tuner.freeze()
        return _status(frontend, http)


def _unfreeze(frontend: Frontend, http: Request) -> Response:
    tuner = frontend.ready().tuner
    with tuner.lock:
        tuner.unfreeze()
        return _status(frontend, http)


def _reset(frontend: Frontend, http: Request) -> Response:
    service = frontend.ready()
    service.reset()
    return _status(frontend, http)


def _json(model: BaseModel) -> Response:
    return Response(model.model_dump_json(), media_type="application/json")
