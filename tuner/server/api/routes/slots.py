"""`/slots`: what each slot is working on, in numbers, and only to the key whose work it is."""

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from spectune.tuner.server.api.http.exchange import json_response, owner_of
from spectune.tuner.server.api.http.frontend import Frontend
from spectune.tuner.server.api.protocols.common.answer import Json
from spectune.tuner.server.api.protocols.native import settings_of
from spectune.tuner.server.job import Job


async def slots(frontend: Frontend, http: Request) -> Response:
    if not frontend.config.slots:
        raise HTTPException(501, "/slots is not supported with --no-slots.")
    engine = frontend.ready().loop.engine
    sequences = engine.sequences.copy()  # In one go, as the loop's thread changes it.
    jobs = (job for handle in frontend.handles for job in handle.jobs)
    job_by_slot = {sequences[job.request].slot: job for job in jobs if job.request in sequences}
    if http.query_params.get("fail_on_no_slot") and len(job_by_slot) == len(engine.target.cached):
        raise HTTPException(503, "There is no slot available.")

    owner = owner_of(http)
    entries = []
    for slot, cached_tokens in enumerate(engine.target.cached):
        job = job_by_slot.get(slot)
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
