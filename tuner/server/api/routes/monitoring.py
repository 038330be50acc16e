"""The routes that show the tuner and steer it."""

from functools import partial

from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from spectune.tuner.server.api.http.frontend import Frontend
from spectune.tuner.server.api.routes import generate, page
from spectune.tuner.server.collect_status import collect_status


def routes(frontend: Frontend) -> list[BaseRoute]:
    return [
        *(page.routes() if frontend.config.ui else []),
        *generate.routes(frontend),
        Route("/best", partial(_best, frontend)),
        Route("/status", partial(_status, frontend)),
        Route("/freeze", partial(_freeze, frontend, True), methods=["POST"]),
        Route("/unfreeze", partial(_freeze, frontend, False), methods=["POST"]),
        Route("/reset", partial(_reset, frontend), methods=["POST"]),
    ]


# These wait for the tuner's lock, so they are plain functions and run on a worker thread.


def _best(frontend: Frontend, _: Request) -> Response:
    return _json(frontend.ready().report())


def _status(frontend: Frontend, _: Request) -> Response:
    return _json(collect_status(frontend.ready(), frontend.config))


def _freeze(frontend: Frontend, is_frozen: bool, http: Request) -> Response:
    frontend.ready().freeze(is_frozen)
    return _status(frontend, http)


def _reset(frontend: Frontend, http: Request) -> Response:
    frontend.ready().reset()
    return _status(frontend, http)


def _json(model: BaseModel) -> Response:
    return Response(model.model_dump_json(), media_type="application/json")
