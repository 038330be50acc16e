"""Conversations for any chat template, and a model that answers them in that template's format."""

import asyncio
import json
import os
import time
from contextlib import contextmanager, suppress

from spectune.runtime.backends.llama.model.weights import Weights
from spectune.runtime.drafters.grammar import GrammarDrafter
from spectune.runtime.engine.engine import Engine
from spectune.runtime.errors import RequestError
from spectune.runtime.plan import Plan
from spectune.tuner.chat.composer import Composer
from spectune.tuner.chat.parts import Arguments, Call, Content, Thought
from spectune.tuner.config import Config
from spectune.tuner.loading import models
from spectune.tuner.policy.drafting.rules import FixedRule
from spectune.tuner.server.api.protocols.chat import ChatBody
from support import engines, reciter

THOUGHT, TEXT = "Let me see, é.", "It is mild."
ARGUMENTS = {"city": "Oslo", "days": 2}
_TYPES = {"city": "string", "days": "integer"}
_SCHEMA = {
    "type": "object",
    "properties": {name: {"type": kind, "description": "One."} for name, kind in _TYPES.items()},
    "required": [*_TYPES],
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "One.", "parameters": _SCHEMA},
    }
    for name in ("weather", "tides")
]
_MAX_TOKENS = 400


def calling(name, arguments=ARGUMENTS):
    function = {"name": name, "arguments": json.dumps(arguments)}
    call = {"id": "a1b2c3d4e", "type": "function", "function": function}
    return {"role": "assistant", "content": "", "reasoning_content": THOUGHT, "tool_calls": [call]}


ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Weather?"}]
_RESULT = {"role": "tool", "tool_call_id": "a1b2c3d4e", "name": "weather", "content": "Mild."}
_SAID = {"role": "assistant", "content": TEXT, "reasoning_content": THOUGHT}
_FORMAT = {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}
SCENES = {
    "call": ({"messages": ASKED, "tools": TOOLS}, calling("weather")),
    "unknown tool": ({"messages": ASKED, "tools": TOOLS}, calling("tidal")),
    "required": (
        {"messages": ASKED, "tools": TOOLS, "tool_choice": "required"},
        calling("tides"),
    ),
    "second turn": ({"messages": [*ASKED, calling("weather"), _RESULT], "tools": TOOLS}, _SAID),
    "budget": ({"messages": ASKED, "reasoning_budget_tokens": 4}, _SAID),
    "no tools": ({"messages": [*ASKED, _SAID, ASKED[1]]}, _SAID),
    "schema": (
        {"messages": ASKED, "response_format": _FORMAT},
        _SAID | {"content": json.dumps(ARGUMENTS)},
    ),
}
"""A request, and the message that the model wants to answer with."""


def body_of(request):
    return ChatBody.model_validate({"temperature": 0, "max_tokens": _MAX_TOKENS, **request})


def write_recital(path, template, scenes=SCENES):
    """Gives the requests, padded so that each reply has positions of its own."""
    weights = Weights(reciter.write_model(path.with_suffix(".draft"), template))
    composer, requests, replies, end = Composer(Config(), weights), {}, {}, 0

    def prompt(request):
        return composer.text(body_of(request).conversation())

    for name, (request, wanted) in scenes.items():
        request = requests[name] = {"temperature": 0, "max_tokens": _MAX_TOKENS, **request}
        with suppress(RequestError):
            *earlier, last = request["messages"]
            padding = "x" * (end - len(composer.template.tokenize(prompt(request))))
            request["messages"] = [*earlier, last | {"content": last["content"] + padding}]
            start = len(composer.template.tokenize(prompt(request)))
            reply = wanted if isinstance(wanted, str) else reply_of(composer, request, wanted)
            replies[start] = composer.vocabulary.tokenize(reply, add_special=False)
            end = max(end, start + len(replies[start]) + 40)
    weights.close()
    reciter.write_model(path, template, replies, context=max(end, 2048) + 2 * _MAX_TOKENS)
    return requests


def reply_of(composer, request, wanted):
    """The message as the template itself writes it."""

    def prompt(request):
        return composer.text(body_of(request).conversation())

    rest = {"add_generation_prompt": False, "continue_final_message": False}
    asked = prompt(request | {"messages": ASKED})
    whole = prompt(request | rest | {"messages": [*ASKED, wanted]})
    shared = os.path.commonprefix([asked, whole])  # noqa: RUF071
    reply = whole[len(shared.removesuffix("<t").removesuffix("<")) :]  # It may end inside a tag.
    if asked.rstrip().endswith("<think>") and "</think>" not in reply:
        reply = f"{THOUGHT}</think>{reply}"  # Its history leaves the thoughts out.
    before, content, _ = reply.rpartition(wanted["content"]) if wanted["content"] else ("", "", "")
    return before + content or reply


class Server:
    """The daemon's way from a body to a message, without its HTTP."""

    def __init__(self, loaded, config):
        self.config, weights = config, loaded.target.weights
        self.composer = Composer(config, weights)
        drafters = [GrammarDrafter()]
        self._engine = Engine(loaded.target, weights.vocabulary, drafters, time.perf_counter, 0)

    def prompt(self, request):
        return self.composer.text(body_of(request).conversation())

    def rounds(self, request, draft_tokens=8):
        body = body_of(request)
        prepared = body.prepare(self.composer, self.config, owner="", client="", limit=2**20)
        (choice,) = prepared.choices
        choice.parser.is_streamed = True
        plan = Plan("forced", FixedRule("grammar", draft_tokens, 0.0))
        return choice.parser, engines.run(self._engine, choice.compiled(self.composer), plan)

    def messages(self, request):
        """The answer as it is streamed, and whole."""
        streamed, rounds = self.rounds(request)
        if error := rounds[-1].error:
            raise RequestError(error)
        whole = streamed.another()
        whole.is_streamed = False
        return [asyncio.run(_read(each, rounds)) for each in (streamed, whole)]


@contextmanager
def serving(path, **settings):
    config = Config(model=path, state_dir=path.parent, threads=1, kernels="stock", **settings)
    loaded = models.load(config)
    yield Server(loaded, config)
    loaded.target.close()
    loaded.target.weights.close()


async def _read(parser, rounds):
    message = {"thought": "", "content": "", "calls": []}
    for each in rounds:
        for part in await parser.feed(each.text, each.tokens, is_last=bool(each.finish_reason)):
            match part:
                case Thought(text):
                    message["thought"] += text
                case Content(text):
                    message["content"] += text
                case Call(name):
                    message["calls"].append([name, ""])
                case Arguments(text):
                    message["calls"][-1][1] += text
    return message


def message_of(response):
    """From any server's reply, streamed or not. None if it failed."""
    if response.headers["content-type"].startswith("text/event-stream"):
        lines = [each[6:] for each in response.text.split("\n") if each.startswith("data: {")]
        documents = [*map(json.loads, lines)]
    else:
        documents = [response.json()]
    if any("error" in each for each in documents):
        return None
    message = {"thought": "", "content": "", "calls": []}
    for choice in (each for document in documents for each in document["choices"]):
        said = choice.get("message") or choice["delta"]
        message["thought"] += said.get("reasoning_content") or ""
        message["content"] += said.get("content") or ""
        for at, call in enumerate(said.get("tool_calls", [])):
            if (at := call.get("index", at)) == len(message["calls"]):
                message["calls"].append(["", ""])
            function = call.get("function", {})
            message["calls"][at][0] = function.get("name") or message["calls"][at][0]
            message["calls"][at][1] += function.get("arguments", "")
    return message
