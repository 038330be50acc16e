"""Lists what users can rely on, by running whichever spectune is on the path.

It finds the few internals that it needs by name, so it runs against any release's tree:

    PYTHONPATH=TREE/.mypy:tests python -m support.surface > tests/released/COMMIT/surface.json
"""

import importlib
import json
import os
import pkgutil
import re
import tempfile
from collections import defaultdict
from functools import cache
from pathlib import Path
from unittest.mock import Mock, patch

import click
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from spectune import tuner
from support import chat
from support.daemon import Daemon, spectune

_PAGES_OF_VARIABLES = ("configuration", "hardware", "install", "kernels")
_NAMED_LABELS = ("drafter", "phase", "kind", "outcome")
_KEYED_BY_DATA = re.compile(r"(contenders|drafters|clocks\.\w+|logprobs\.top_logprobs\[\])$")
_UP_TO_CHANCE = re.compile(r"(^|winner\.)ngram\.")
"""Whether the winner has n-grams depends on timings. The `others` show those fields."""

_ASK = {"messages": [{"role": "user", "content": "w1 w2"}], "max_tokens": 8, "ignore_eos": True}
_THINK = _ASK | {"chat_template_kwargs": {"eager": True}}
_CALL = _ASK | {"max_tokens": 200, "ignore_eos": False, "logit_bias": {"<think>": False}}
_CHAT = [
    _THINK | {"logprobs": True, "stream_options": {"include_usage": True}},
    _CALL | {"tools": [chat.tool("weather", chat.WEATHER)], "tool_choice": "required"},
]
_TOOL = {"name": "weather", "input_schema": chat.WEATHER}
_TEXT = {"prompt": "w1 w2 " * 8, "max_tokens": 200, "ignore_eos": True, "n_probs": 2}
_GENERATING = {
    "/v1/chat/completions": _CHAT,
    "/v1/messages": [_ASK, _THINK, _CALL | {"tools": [_TOOL], "tool_choice": {"type": "any"}}],
    "/v1/completions": [_TEXT, _TEXT | {"temperature": 1}],
    "/completion": [_TEXT | {"logit_bias": {"5": 1}}],
}
_GENERATE = {"prompt": "w1", "max_new_tokens": 8, "detail": True}
_CALLS = [
    *(
        ("POST", route, {"temperature": 0, "seed": 0, "stream": stream} | body)
        for route, bodies in _GENERATING.items()
        for body in bodies
        for stream in (False, True)
    ),
    ("POST", "/generate", _GENERATE),
    ("POST", "/generate/stream", _GENERATE),
    ("POST", "/v1/completions", {"prompt": [5] * 5000}),  # Too long, for the fields of an error.
    ("POST", "/v1/messages", {}),
    ("POST", "/v1/messages/count_tokens", _ASK),
    ("POST", "/v1/chat/completions/input_tokens", _ASK),
    ("POST", "/apply-template", _ASK),
    ("POST", "/tokenize", {"content": "w1", "with_pieces": True}),
    ("POST", "/detokenize", {"tokens": [5]}),
    ("POST", "/freeze", None),
    ("POST", "/unfreeze", None),
    *(("GET", route, None) for route in ("/health", "/props", "/v1/models", "/status", "/best")),
]


def collect(folder):
    """Sorted names, under headings such as "flags of spectune serve"."""
    surface = defaultdict(set)
    for heading, names in [*_commands(), *_settings(), *_routes(), *_outputs(folder)]:
        surface[heading].update(names)
    return {heading: sorted(names) for heading, names in sorted(surface.items())}


def fields(value, path=""):
    """The dotted path of every field in a JSON value."""
    if isinstance(value, list):
        for each in value:
            yield from fields(each, f"{path}[]")
    elif isinstance(value, dict):
        for key, each in value.items():
            inner = f"{path}.{'*' if _KEYED_BY_DATA.search(path) else key}".lstrip(".")
            if not _UP_TO_CHANCE.search(inner):
                yield from (inner, *fields(each, inner))


@cache
def _internal(name):
    found = pkgutil.walk_packages(tuner.__path__, "spectune.tuner.")
    modules = (importlib.import_module(m.name) for m in found if not m.name.endswith("__main__"))
    values = (vars(module)[name] for module in modules if name in vars(module))
    return next(each for each in values if not isinstance(each, type(tuner)))


def _commands(command=None, words="spectune"):
    command = command or _internal("cli")
    flags = [flag for each in command.params for flag in (*each.opts, *each.secondary_opts)]
    flags += command.context_settings.get("help_option_names", [])
    flags += [
        f"{each.opts[0]}={choice}"
        for each in command.params
        if isinstance(each.type, click.Choice)
        for choice in each.type.choices
    ]
    # An argument's name is never typed, but its choices are.
    yield f"flags of {words}", [re.sub(r"^\w+=?", "", each) or "ARGUMENT" for each in flags]
    for name, inner in getattr(command, "commands", {}).items():
        yield from _commands(inner, f"{words} {name}")


def _settings():
    taken = [*_internal("SYNONYMS"), *(each for each in _internal("RULES") if not each.is_refused)]
    yield "flags of spectune serve", [name for each in taken for name in each.spellings]
    yield "TOML keys", _internal("Config").model_fields
    kind = type(os.environ)
    with (
        patch.object(kind, "__getitem__", autospec=True, side_effect=kind.__getitem__) as lookup,
        patch("structlog.configure"),
        patch("logging.basicConfig"),
    ):
        CliRunner().invoke(_internal("cli"), ["serve", "--port", "none"])  # Stops once all is read.
    # Some are never looked up by name, or are for the build. The docs promise those.
    docs = Path(tuner.__file__).resolve().parents[1] / "docs"
    words = [call.args[1] for call in lookup.call_args_list]
    words += [page.read_text() for page in docs.iterdir() if page.stem in _PAGES_OF_VARIABLES]
    yield "variables", re.findall(r"\b(?:SPECTUNE|LLAMA)_\w*[A-Z]\b", " ".join(words))


def _routes():
    config = _internal("Config")()
    app = _internal("create_app")(Mock(config=config), _internal("Keyring")(config))
    while not hasattr(app, "routes"):
        app = app.app
    for route in (each for each in app.routes if not each.path.startswith("/page/")):
        path = re.sub(r"\{.*\}", "*", route.path)
        yield "routes", [f"{method} {path}" for method in route.methods]
        bound = getattr(route.endpoint, "args", ())  # A handler is bound to its body's class.
        shapes = [_internal("GenerateBody")] if path.startswith("/generate") else bound
        for shape in (each for each in shapes if isinstance(each, type)):
            schema = shape.model_json_schema()
            yield f"body of POST {path}", _schema_fields(schema, schema.get("$defs"))


def _schema_fields(schema, definitions, path=""):
    if path.count("tools[]") > 1:  # A namespace is a tool that holds tools.
        return
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    for each in schema.get("anyOf", []):
        yield from _schema_fields(each, definitions, path)
    if "items" in schema:
        yield from _schema_fields(schema["items"], definitions, f"{path}[]")
    for key, each in schema.get("properties", {}).items():
        inner = f"{path}.{key}".lstrip(".")
        yield from (inner, *_schema_fields(each, definitions, inner))


def _outputs(folder):
    model = chat.write_model(folder / "model.gguf", chat.THINKING)
    text, store, traces, costs = (folder / name for name in ("text", "store", "traces", "costs"))
    text.write_text("w1 w2 w3 w1 w2 w4\n")
    pair = ["-m", model, "-md", model, "-t", 1]
    brief = [*pair, "--state-dir", folder, "--prompts", text, "--max-tokens", 8]
    _run("datastore build", "-m", model, "-o", store, text)
    _run("record", *brief, "--rounds", 1, "--depth", 8, "--traces", traces, "--costs", costs)
    daemon = Daemon(folder, *pair, "--datastore", store)
    try:
        for method, route, body in _CALLS:
            yield _response(daemon, method, route, body)
        yield from _metrics(daemon.http.get("/metrics").text)
        yield _printed("status", "--url", daemon.url, "--json")
        yield _printed("best", "--url", daemon.url, "--format", "json")
        yield _response(daemon, "POST", "/reset", None)
    finally:
        daemon.kill()
    yield _printed("doctor", *pair, "--state-dir", folder, "--json")
    yield _printed("datastore info", store, "--json")
    yield _printed("datastore search", "-m", model, store, "w1", "--json")
    yield _printed("replay", traces, "--costs", costs, "--json")
    yield _printed("bench", *brief, "-o", folder / "race", "--json")


def _response(daemon, method, route, body):
    response = daemon.http.request(method, route, json=body)
    events = re.findall(r"^data: (\{.*)", response.text, re.M)
    heading = f"{'events' if events else 'fields'} of {method} {route} {response.status_code}"
    return heading, [
        path for each in events or [response.text] for path in fields(json.loads(each))
    ]


def _metrics(text):
    for family in text_string_to_metric_families(text):
        for name, labels, *_ in family.samples if family.name.startswith("spectune_") else ():
            named = [f"{key}={labels[key]}" for key in _NAMED_LABELS if key in labels]
            yield "metrics", [name, *(f"{name}{{{each}}}" for each in (*labels, *named))]


def _printed(command, *words):
    return f"fields of spectune {command}", list(fields(json.loads(_run(command, *words))))


def _run(command, *words):
    ended = spectune(*command.split(), *words)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(collect(Path(scratch)), indent=1))
