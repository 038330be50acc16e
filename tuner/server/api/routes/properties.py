"""The routes that tell a client what is being served."""

import asyncio
import time

from starlette.requests import Request
from starlette.responses import Response

from spectune.runtime.structured.chat.values import Description
from spectune.tuner.chat.images import MEDIA_MARKER
from spectune.tuner.loading import placement
from spectune.tuner.server.api.http.exchange import json_response
from spectune.tuner.server.api.http.frontend import Frontend
from spectune.tuner.server.api.protocols.common.answer import BUILD, Json
from spectune.tuner.server.api.protocols.native import settings_of

_STARTED_UNIX_SECONDS = int(time.time())
_NAMED_FORMATS = {
    "Hermes": ("<tool_call>", '"arguments": '),
    "Llama 3": ("<|start_header_id|>", '"parameters": '),
}
"""A format's templates contain these strings. llama.cpp has no names for those that it derives."""


async def models(frontend: Frontend, _: Request) -> Response:
    entry = _model(frontend)
    name = entry["id"]
    capabilities = ["completion"]
    if frontend.ready().composer.reads_images:
        capabilities.append("multimodal")
    # Clients written for Ollama read this second list.
    ollama_entry = {"name": name, "model": name, "type": "model", "capabilities": capabilities}
    return json_response({"object": "list", "data": [entry], "models": [ollama_entry]})


async def model(frontend: Frontend, _: Request) -> Response:
    """Describes the one model under any name, since a request may use any name too."""
    return json_response(_model(frontend))


async def props(frontend: Frontend, _: Request) -> Response:
    service = frontend.ready()
    composer = service.composer
    target = service.models.target
    vocabulary = composer.vocabulary
    template = await asyncio.to_thread(composer.template.describe)
    defaults = settings_of(composer.sampling, frontend.config.n_predict)
    return json_response(
        {
            "default_generation_settings": {"params": defaults, "n_ctx": target.size},
            "total_slots": frontend.config.parallel,
            "model_alias": composer.model_name,
            "model_path": str(target.weights.path),
            "model_files": {role: file._asdict() for role, file in service.files.items()},
            "modalities": {"vision": composer.reads_images, "video": False, "audio": False},
            "media_marker": MEDIA_MARKER,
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
                role: placement.describe_model(loaded.weights)
                for role, loaded in service.models.by_role.items()
            },
        }
    )


def _tool_format(template: Description) -> str | None:
    if not template.caps.get("supports_tool_calls"):
        return None
    source = template.source.replace("\\", "")
    for name, markers in _NAMED_FORMATS.items():
        if all(marker in source for marker in markers):
            return name
    return "llama.cpp"


def _model(frontend: Frontend) -> Json:
    service = frontend.ready()
    target = service.models.target
    name = service.composer.model_name
    inputs = ["text", "image"] if service.composer.reads_images else ["text"]
    return {
        "id": name,
        "aliases": frontend.config.aliases or [name],
        "tags": frontend.config.tags,
        "object": "model",
        "created": _STARTED_UNIX_SECONDS,
        "owned_by": "spectune",
        "architecture": {"input_modalities": inputs, "output_modalities": ["text"]},
        "meta": {
            "n_ctx": target.size,
            "n_ctx_train": target.weights.trained_context,
            "n_vocab": target.weights.vocabulary.size,
        },
    }
