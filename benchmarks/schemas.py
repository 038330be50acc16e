"""Runs the JSON Schema Test Suite's schemas through the compiler, and then its instances.

    python benchmarks/schemas.py PATH/TO/JSON-Schema-Test-Suite [--draft draft7] [--verbose]

An instance counts as accepted if the grammar takes its text, written as a model must write it, and
may then end. Nothing is fetched, so the schemas with a remote `$ref` are refused.
"""

import json
from collections import Counter
from collections.abc import Iterator
from itertools import islice, permutations, product
from pathlib import Path
from typing import Any

import click
from structlog.testing import capture_logs

from spectune.runtime.errors import RequestError
from spectune.runtime.grammar.compiler import Compiler
from spectune.runtime.grammar.source import Schema
from spectune.runtime.llama.weights import Weights
from spectune.tuner.loading.hub.pull import pull
from spectune.tuner.util.files import default_cache_dir

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"
DIALECTS = {
    "draft2020-12": "https://json-schema.org/draft/2020-12/schema",
    "draft2019-09": "https://json-schema.org/draft/2019-09/schema",
    "draft7": "http://json-schema.org/draft-07/schema#",
    "draft4": "http://json-schema.org/draft-04/schema#",
}
MAX_SPELLINGS = 24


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


def opened(schema: Any) -> Any:
    """Says outright what the standard assumes: that an object may have keys that are not listed."""
    if isinstance(schema, list):
        return [opened(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    inner = {k: v if k in ("const", "enum") else opened(v) for k, v in schema.items()}
    return {"additionalProperties": True} | inner if "properties" in schema else inner


def accepts(compiler: Compiler, end_token: int, schema: Any, instance: Any) -> bool:
    for value in islice(spellings(instance), MAX_SPELLINGS):
        try:
            constraint = compiler.compile(Schema(schema), json.dumps(value, ensure_ascii=False))
        except RequestError:
            continue
        if constraint.allows([end_token]):
            return True
    return False


def outcome_of(compiler: Compiler, schema: Any, seen: dict[str, str]) -> str:
    """The log is the only witness of a loosening, and it speaks once for each schema."""
    try:
        with capture_logs() as events:
            compiler.compile(Schema(schema))
    except RequestError as error:
        if "Unsatisfiable" in str(error):
            return "refused: no value matches"
        return "refused: remote $ref" if "nothing is fetched" in str(error) else "refused: other"
    return seen.setdefault(json.dumps(schema), "loosened" if events else "enforced")


@click.command(help=__doc__)
@click.argument("suite", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--draft", type=click.Choice(list(DIALECTS)), default="draft2020-12")
@click.option("--verbose", is_flag=True, help="Name each refusal and each wrong answer.")
def main(suite: Path, draft: str, verbose: bool) -> None:
    if not (files := sorted((suite / "tests" / draft).glob("*.json"))):
        raise click.UsageError(f"{suite} has no tests/{draft}/*.json.")
    weights = Weights(pull(MODEL, default_cache_dir()))
    compiler, end_token = Compiler(weights.vocabulary), min(weights.vocabulary.end_tokens)
    groups = [(path.stem, group) for path in files for group in json.loads(path.read_bytes())]
    for _, group in groups:
        if isinstance(group["schema"], dict):
            group["schema"].setdefault("$schema", DIALECTS[draft])
    seen: dict[str, str] = {}
    outcomes = [outcome_of(compiler, group["schema"], seen) for _, group in groups]
    counts = Counter[tuple[str, str]]()
    for (name, group), outcome in zip(groups, outcomes, strict=True):
        counts[outcome, "schemas"] += 1
        if verbose and outcome.startswith("refused"):
            print(f"{outcome}: {name}: {group['description']}")
        for test in group["tests"]:
            counts[outcome, "valid" if test["valid"] else "invalid"] += 1
            with capture_logs():
                if accepts(compiler, end_token, group["schema"], test["data"]) == test["valid"]:
                    continue
                fault = "rejected" if test["valid"] else "accepted"
                counts[outcome, fault] += 1
                if test["valid"] and accepts(
                    compiler, end_token, opened(group["schema"]), test["data"]
                ):
                    counts[outcome, "for unlisted keys"] += 1
                elif verbose and outcome in ("enforced", "loosened" * test["valid"]):
                    print(f"{fault}: {name}: {group['description']}: {test['description']}")
    columns = ["schemas", "valid", "rejected", "for unlisted keys", "invalid", "accepted"]
    print(f"{draft:<28}" + "".join(f"{each:>{len(each) + 2}}" for each in columns))
    for outcome in sorted(set(outcomes)):
        print(f"{outcome:<28}" + "".join(f"{counts[outcome, c]:>{len(c) + 2}}" for c in columns))
    weights.close()


if __name__ == "__main__":
    main()
