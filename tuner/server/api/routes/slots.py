"""`/slots`: what each slot is working on, and saving, restoring and erasing what it holds.

A key sees and saves only its own work.
"""

import asyncio
import time
from functools import partial

from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from spectune.runtime.errors import RequestError
from spectune.tuner.conversations.named import Done, SlotActions, check_name
from spectune.tuner.server.actions import Action
from spectune.tuner.server.api.http.access import owner_of
from spectune.tuner.server.api.http.exchange import json_response, work_on_body
from spectune.tuner.server.api.http.frontend import Frontend
from spectune.tuner.server.api.protocols.common.answer import Json
from spectune.tuner.server.api.protocols.native import settings_of
from spectune.tuner.server.job import Job

_FIELDS = {"save": ("n_saved", "n_written"), "restore": ("n_restored", "n_read")}
"""llama-server's names for the tokens and the bytes of each action on a file."""


class FileBody(BaseModel):
    filename: str


async def slots(frontend: Frontend, http: Request) -> Response:
    if not frontend.config.slots:
        raise HTTPException(501, "/slots is not supported with --no-slots.")
    engine = frontend.ready().loop.engine
    sequences = engine.sequences.copy()  # In one go, as the loop's thread changes it.
    jobs = (job for handle in frontend.handles for job in handle.jobs)
    job_by_slot = {sequences[job.request].slot: job for job in jobs if job.request in sequences}
    if http.query_params.get("fail_on_no_slot") and len(job_by_slot) >= engine.parallel:
        raise HTTPException(503, "There is no slot available.")

    owner = owner_of(http)
    entries = []
    for slot, cached_tokens in enumerate(engine.target.cached):
        job = job_by_slot.get(slot)
        if slot >= engine.parallel and job is None:  # The spare one.
            continue
        entry: Json = {
            "id": slot,
            "n_ctx": engine.target.size,
            "speculative": bool(engine.drafters),
            "is_processing": job is not None,
        }
        if job is not None and job.request.owner.startswith(owner):
            entry |= _describe_job(job, len(cached_tokens))
        entries.append(entry)
    return json_response(entries)


async def act(frontend: Frontend, http: Request) -> Response:
    service = frontend.ready()
    if not service.conversations:
        raise HTTPException(501, "Actions on slots need a daemon with --slot-save-path.")
    slot_by_name = {str(slot): slot for slot in range(frontend.config.parallel)}
    slot = slot_by_name.get(http.path_params["slot"])
    if slot is None:
        raise RequestError(f"Invalid slot ID. It must be from 0 to {len(slot_by_name) - 1}.")
    actions = SlotActions(service.conversations, service.loop.engine.cache, slot, owner_of(http))
    verb = http.query_params.get("action")
    if verb == "erase":
        erased = await _carry_out(frontend, Action(slot, actions.erase))
        return json_response({"id_slot": slot, "n_erased": erased.tokens})
    if verb not in _FIELDS:
        raise RequestError("Invalid action. It must be save, restore or erase.")

    name = await work_on_body(frontend, http, FileBody, work=lambda body: body.filename)
    check_name(name)
    started_at = time.perf_counter()
    start = partial(actions.save if verb == "save" else actions.restore, name)
    done = await _carry_out(frontend, Action(slot, start))
    timings = {f"{verb}_ms": 1000 * (time.perf_counter() - started_at)}
    counts = dict(zip(_FIELDS[verb], done, strict=True))
    return json_response({"id_slot": slot, "filename": name, **counts, "timings": timings})


async def _carry_out(frontend: Frontend, action: Action) -> Done:
    loop = frontend.ready().loop
    if len(loop.actions) > frontend.config.parallel + frontend.config.max_queue:
        message = "Too many actions are waiting already. Try again later."
        raise HTTPException(429, message, {"Retry-After": "1"})
    loop.act(action)
    return await asyncio.wrap_future(action.outcome)


def _describe_job(job: Job, held_tokens: int) -> Json:
    request = job.request
    generated = job.generated_tokens
    settings = settings_of(request.sampling, request.max_tokens)
    remaining = -1 if request.max_tokens is None else request.max_tokens - generated
    return {
        "id_task": job.number,
        "n_prompt_tokens": held_tokens,
        "n_prompt_tokens_processed": job.prefilled_tokens,
        "n_prompt_tokens_cache": job.cached_tokens,
        "params": {
            name: value for name, value in settings.items() if isinstance(value, int | float)
        },
        "next_token": [{"has_next_token": True, "n_remain": remaining, "n_decoded": generated}],
    }
