"""The routes that show the tuner and steer it."""

from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from spectune.tuner.api.front import Front


def routes(front: Front) -> list[BaseRoute]:
    return [Route("/best", partial(_best, front))]


# These wait for the tuner's lock, so they are plain functions and run on a worker thread.


def _best(front: Front, _: Request) -> Response:
    return Response(front.ready().report().model_dump_json(), media_type="application/json")
