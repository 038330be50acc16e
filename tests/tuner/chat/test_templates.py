"""Every real chat template in llama.cpp's source, beside llama-server.

Both servers run the same reciting model, so a prompt, a grammar, a budget or a parser that differs
gives another message.
"""

import json
import os
from contextlib import suppress
from pathlib import Path

import pytest

from spectune.runtime.errors import SpectuneError
from support import peer, recitals
from support.recitals import ARGUMENTS, THOUGHT

CHAT = "/v1/chat/completions"
FOLDER = Path(os.environ.get("LLAMA_SOURCE", ""), "models/templates")
THINKING = [
    "openai-gpt-oss-120b",
    "google-gemma-4-31B-it",
    "Qwen3.5-4B",
    "deepseek-ai-DeepSeek-V3.2",
]
THINKING += ["mistralai-Ministral-3-14B-Reasoning-2512"]
CALLING = [*THINKING, "Qwen3-Coder", "Mistral-Small-3.2-24B-Instruct-2506"]
"""These must also come out as the model meant them."""
LONG_OPENINGS = ["Apriel-1.6-15b-Thinker-fixed", "tencent-Hy3"]
"""Their prompts spend the whole budget, and llama-server then forces only part of the closing."""
INDENTING = "google-translategemma-4b-it"
"""It writes spaces before an answer, which our JSON never has."""
UNFIT = ["Reka-Edge", "NVIDIA-Nemotron-Nano-v2"]
"""They write a past call in a way that llama.cpp's grammar for them does not allow."""


def first_called(message):
    return message["calls"][0][0] if message and message["calls"] else None


def ours(work, request):
    try:
        return work(request)
    except SpectuneError as error:
        return "none can be made" if "none can be made" in str(error) else None


def structured(message):
    """Its thought, if it has the JSON that was recited. llama-server may insist on a code fence."""
    with suppress(ValueError, TypeError):
        return json.loads(message["content"]) == ARGUMENTS and [message["thought"]]


def first_call(message):
    if message and message["calls"] and not message["content"].strip():
        return message["thought"], message["calls"][0]
    return None


@pytest.mark.parametrize("name", sorted(each.stem for each in FOLDER.glob("*.jinja")))
def test_a_conversation_has_llama_servers_prompt_and_its_message(llama_server, tmp_path, name):
    if name.endswith("-tts"):
        pytest.skip("llama-server does not start with a speech model's template for chat")
    model = tmp_path / "model.gguf"
    requests = recitals.write_recital(model, (FOLDER / f"{name}.jinja").read_text())
    flags = ["-m", model, "-t", 1, "-np", 1, "--no-warmup", "--fit", "off", "--cache-ram", 0]
    with (
        recitals.serving(model) as server,
        peer.running(llama_server, tmp_path / "log", *flags) as http,
    ):
        for scene, request in requests.items():
            prompt = http.post("/apply-template", json=request).json().get("prompt")
            assert ours(server.prompt, request) == prompt, scene
            theirs = [
                recitals.message_of(http.post(CHAT, json=request | {"stream": is_streamed}))
                for is_streamed in (True, False)
            ]
            own = ours(server.messages, request) or [None, None]
            if own == "none can be made":
                assert (scene, theirs[1]["calls"]) == ("required", [])
            elif scene == "required":  # llama-server lets text come first, and we do not.
                assert own[0] == own[1]
                if first_call(theirs[1]):
                    assert first_call(own[1]) == first_call(theirs[1])
            elif scene == "unknown tool" or (scene == "call" and name in UNFIT):
                # The grammar has led the model off its text, so the arguments are noise.
                assert own[0] == own[1]
                if (tool := first_called(own[1])) and (other := first_called(theirs[1])):
                    assert tool == ("tides" if "Inkling" in name else other)
            elif scene == "schema":
                assert own[0] == own[1]
                if structured(theirs[1]) and name != INDENTING:
                    assert structured(own[1]) == structured(theirs[1])
            elif scene != "budget" or name not in LONG_OPENINGS:
                assert own == theirs, scene
            if scene == "call" and name in CALLING:
                ((tool, arguments),) = own[1]["calls"]
                assert (tool, json.loads(arguments)) == ("weather", ARGUMENTS)
                assert name not in THINKING or own[1]["thought"].strip() == THOUGHT
