"""The routes that tell a client what is being served."""

import asyncio
import time

from starlette.requests import Request
from starlette.responses import Response

from spectune.runtime.structured.chat.values import Description
from spectune.tuner.loading import placement
from spectune.tuner.server.api.http.exchange import json_response
from spectune.tuner.server.api.http.frontend import Frontend
from spectune.tuner.server.api.protocols.common.answer import BUILD, Json
from spectune.tuner.server.api.protocols.native import settings_of

_STARTED = int(time.time())
_NAMED_FORMATS = {
    "Hermes": ("<tool_call>", '"arguments": '),
    "Llama 3": ("<|start_header_id|>", '"parameters": '),
}
"""What their templates contain. llama.cpp has no names for the formats that it derives."""


async def models(frontend: Frontend, _: Request) -> Response:
    entry = _model(frontend)
    name = entry["id"]
    # Clients written for Ollama read this second list.
    listed = {"name": name, "model": name, "type": "model", "capabilities": ["completion"]}
    return json_response({"object": "list", "data": [entry], "models": [listed]})


async def model(frontend: Frontend, _: Request) -> Response:
    """Any name is accepted, as it is in a request."""
    return json_response(_model(frontend))


async def props(frontend: Frontend, _: Request) -> Response:
    service = frontend.ready()
    composer, target = service.composer, service.models.target
    vocabulary, template = composer.vocabulary, await asyncio.to_thread(composer.template.describe)
    defaults = settings_of(composer.sampling, frontend.config.n_predict)
    return json_response(
        {
            "default_generation_settings": {"params": defaults, "n_ctx": target.size},
            "total_slots": frontend.config.parallel,
            "model_alias": composer.model_name,
            "model_path": str(target.weights.path),
            "modalities": dict.fromkeys(["vision", "video", "audio"], False),
            "endpoint_slots": frontend.config.slots,
            "endpoint_props": False,
            "endpoint_metrics": True,
            "chat_template": template.source,
            "chat_template_caps": template.caps,
            "tool_format": _tool_format(template),
            "bos_token": vocabulary.token_text(vocabulary.bos),
            "eos_token": vocabulary.token_text(vocabulary.eos),
            "build_info": BUILD,
            "is_sleeping": False,
            "placement": {
                role: placement.describe_model(each.weights)
                for role, each in service.models.by_role.items()
            },
        }
    )


def _tool_format(template: Description) -> str | None:
    if not template.caps.get("supports_tool_calls"):
        return None
    source = template.source.replace("\\", "")
    named = (name for name, marks in _NAMED_FORMATS.items() if all(e in source for e in marks))
    return next(named, "llama.cpp")


def _model(frontend: Frontend) -> Json:
    service, config = frontend.ready(), frontend.config
    target, name = service.models.target, service.composer.model_name
    meta = {
        "n_ctx": target.size,
        "n_ctx_train": target.weights.trained_context,
        "n_vocab": target.weights.vocabulary.size,
    }
    owned = {"object": "model", "created": _STARTED, "owned_by": "spectune"}
    modalities = {"input_modalities": ["text"], "output_modalities": ["text"]}
    names = {"id": name, "aliases": config.aliases or [name], "tags": config.tags}
    return {**names, **owned, "architecture": modalities, "meta": meta}
