"""Offers the JSON Schema Test Suite's instances as answers, under its schemas as strict ones.

    python benchmarks/schemas.py PATH/TO/JSON-Schema-Test-Suite --template FILE [--draft draft7]

Each schema is tried as a response format, and as the one parameter of a tool. The template must
write calls as Qwen2.5's does. An instance is a success if the grammar takes its text and the check
after it finds nothing. The exit code is 1 if an invalid instance is one.
"""

import asyncio
import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice, permutations, product
from pathlib import Path
from typing import Any

import click

from spectune.runtime.backends.llama.model.weights import Weights
from spectune.runtime.errors import RequestError
from spectune.runtime.request import Constraint
from spectune.runtime.structured.grammar.source import Schema
from spectune.tuner.chat.checks import SchemaCheck, SchemaViolationError
from spectune.tuner.chat.composer import Composer, Composition
from spectune.tuner.chat.conversation import Conversation, Tool
from spectune.tuner.config import Config
from spectune.tuner.loading.hub.pull import pull
from spectune.tuner.util.files import default_cache_dir

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"
DIALECTS = {
    "draft2020-12": "https://json-schema.org/draft/2020-12/schema",
    "draft2019-09": "https://json-schema.org/draft/2019-09/schema",
    "draft7": "http://json-schema.org/draft-07/schema#",
}
MAX_SPELLINGS = 24
MESSAGES = [{"role": "user", "content": "Answer."}]
REFUSED, MASKED, CAUGHT, SUCCESS = "schema refused", "by the grammar", "by the check", "success"


@dataclass(frozen=True)
class Form:
    """A way to ask for a value, and the text that answers with one."""

    conversation: Callable[[Any], Conversation]
    text: Callable[[Any], str]


def as_format(schema: Any) -> Conversation:
    return Conversation(MESSAGES, grammar=Schema(schema, is_strict=True))


def as_tool(schema: Any) -> Conversation:
    """With an `$id`, the schema's references to `#` still mean that schema."""
    parameters = {
        "$schema": schema["$schema"],
        "type": "object",
        "properties": {"value": {"$id": "https://example.com/value"} | schema},
        "required": ["value"],
    }
    return Conversation(MESSAGES, [Tool("give", "Gives.", parameters, is_strict=True)], "required")


def call_text(value: Any) -> str:
    call = {"name": "give", "arguments": {"value": value}}
    return f"<tool_call>\n{json_text(call)}\n</tool_call>"


def json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


FORMS = {"response format": Form(as_format, json_text), "strict tool": Form(as_tool, call_text)}


def spellings(value: Any) -> Iterator[Any]:
    """The same value with its keys in each order, and with 1.0 as 1."""
    if isinstance(value, dict):
        for keys in permutations(value):
            for inner in spellings([value[key] for key in keys]):
                yield dict(zip(keys, inner, strict=True))
    elif isinstance(value, list):
        yield from map(list, product(*(islice(spellings(each), MAX_SPELLINGS) for each in value)))
    else:
        yield int(value) if isinstance(value, float) and value.is_integer() else value


async def outcome_of(
    composer: Composer, composed: Composition, constraint: Constraint, texts: Iterator[str]
) -> str:
    """The best that any of the texts gets, on the way that the daemon takes."""
    outcome = MASKED
    for text in texts:
        tokens = composer.vocabulary.tokenize(text, add_special=False)
        tokens.append(composer.vocabulary.eos)
        if not constraint.allows(tokens):
            continue
        parser = composed.parser.another()
        await parser.feed(text, tokens, is_last=True)
        check = SchemaCheck(composer.compiler, composed.strict)
        try:
            await check.follow(parser.message, has_stopped=True, is_cut=False)
        except SchemaViolationError:
            outcome = CAUGHT
        else:
            return SUCCESS
    return outcome


def outcomes_of(composer: Composer, form: Form, group: dict[str, Any]) -> list[str]:
    try:
        composed = composer.compose(form.conversation(group["schema"]))
        assert composed.grammar
        constraint = composer.compiler.compile(composed.grammar)
        composer.compiler.check_schemas(composed.strict.by_subject())
    except RequestError:
        return [REFUSED] * len(group["tests"])
    outcomes = []
    for test in group["tests"]:
        texts = map(form.text, islice(spellings(test["data"]), MAX_SPELLINGS))
        outcomes.append(asyncio.run(outcome_of(composer, composed, constraint, texts)))
    return outcomes


def read_groups(suite: Path, draft: str) -> list[dict[str, Any]]:
    if not (files := sorted((suite / "tests" / draft).glob("*.json"))):
        raise click.UsageError(f"{suite} has no tests/{draft}/*.json.")
    groups = [group for path in files for group in json.loads(path.read_bytes())]
    for group in groups:
        if isinstance(group["schema"], bool):  # A request's schema is an object.
            group["schema"] = {"allOf": [group["schema"]]}
        group["schema"].setdefault("$schema", DIALECTS[draft])
    return groups


@click.command(help=__doc__)
@click.argument("suite", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--template", type=click.Path(exists=True, dir_okay=False), required=True)
@click.option("--draft", type=click.Choice(list(DIALECTS)), default="draft2020-12")
@click.option("--verbose", is_flag=True, help="Name each instance that gets the wrong outcome.")
def main(suite: Path, template: str, draft: str, verbose: bool) -> None:
    groups = read_groups(suite, draft)
    counts = Counter[tuple[str, bool, str]]()
    with closing(Weights(pull(MODEL, default_cache_dir()))) as weights:
        composer = Composer(Config(chat_template_file=template), weights)
        for (name, form), group in product(FORMS.items(), groups):
            outcomes = outcomes_of(composer, form, group)
            for test, outcome in zip(group["tests"], outcomes, strict=True):
                counts[name, test["valid"], outcome] += 1
                if verbose and test["valid"] != (outcome == SUCCESS):
                    print(f"{name}: {outcome}: {group['description']}: {test['description']}")

    columns = REFUSED, MASKED, CAUGHT, SUCCESS
    print(f"{draft:<26}", *(f"{each:>15}" for each in columns))
    for name, is_valid in product(FORMS, (True, False)):
        label = f"{name}, {'valid' if is_valid else 'invalid'}"
        print(f"{label:<26}", *(f"{counts[name, is_valid, each]:>15}" for each in columns))
    if any(counts[name, False, SUCCESS] for name in FORMS):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
