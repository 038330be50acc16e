"""Asks spectune and llama-server about the same pictures, and compares their answers and times.

Run it with `.venv/bin/python benchmarks/images.py MODEL PROJECTOR PICTURE... --llama-server PATH`,
on an idle machine. Each picture gets a question with nothing cached, and then a second turn.
"""

import base64
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click
import numpy as np
from passes import spread

from spectune.tuner.loading.hardware import usable_cores
from spectune.tuner.tools.bench.contender import SERVE, Contender, Result, Server, running

OWN = "spectune"
File = click.Path(exists=True, path_type=Path)


def two_turns(server: Server, picture: Path, fields: dict[str, Any]) -> list[Result]:
    address = f"data:image/png;base64,{base64.b64encode(picture.read_bytes()).decode()}"
    parts = [
        {"type": "image_url", "image_url": {"url": address}},
        {"type": "text", "text": "Describe this picture."},
    ]
    messages: list[dict[str, Any]] = [{"role": "user", "content": parts}]
    fields = fields | {"temperature": 0, "max_tokens": 48}
    server.resume()
    first = server.answer(0, "first", fields | {"messages": messages, "cache_prompt": False})
    messages.append({"role": "assistant", "content": first.text})
    messages.append({"role": "user", "content": "Which colours does it have?"})
    second = server.answer(0, "second", fields | {"messages": messages})
    server.suspend()
    return [first, second]


def report(results: dict[str, list[Result]]) -> None:
    own = results[OWN]
    print("\nserver | turn | median seconds | over spectune's, with quartiles | same texts")
    for name, theirs in results.items():
        for turn in "first", "second":
            pairs = [pair for pair in zip(theirs, own, strict=True) if pair[0].task == turn]
            seconds = np.array([[result.seconds for result in pair] for pair in pairs]).T
            same = sum(other.text == ours.text for other, ours in pairs)
            ratio = spread(seconds[0] / seconds[1])
            print(
                name,
                turn,
                f"{np.median(seconds[0]):.2f}",
                ratio,
                f"{same} of {len(pairs)}",
                sep=" | ",
            )


@click.command()
@click.argument("model", type=File)
@click.argument("projector", type=File)
@click.argument("pictures", type=File, nargs=-1, required=True)
@click.option("--llama-server", type=File, envvar="LLAMA_SERVER", required=True)
@click.option("--rounds", default=2)
def main(
    model: Path, projector: Path, pictures: tuple[Path, ...], llama_server: Path, rounds: int
) -> None:
    shared = ["-m", str(model), "--mmproj", str(projector), "-t", str(usable_cores()), "-c", "4096"]
    results: dict[str, list[Result]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:

        def start(*command: str) -> Server:
            contender = Contender(
                name=command[0], command=[*command, *shared], has_draft_model=False
            )
            server = stack.enter_context(running(contender, Path(scratch, "log")))
            server.suspend()
            return server

        own = start(*SERVE, "--state-dir", scratch)
        players: list[tuple[str, Server, dict[str, Any]]] = [
            (OWN, own, {}),
            ("target-only", own, {"speculative.n_max": 0}),
            ("llama-server -fa on", start(str(llama_server), "-fa", "on"), {}),
            ("llama-server -fa off", start(str(llama_server), "-fa", "off"), {}),
        ]
        for number, picture in enumerate(pictures * rounds):
            first = number % len(players)
            for name, server, fields in players[first:] + players[:first]:
                turns = two_turns(server, picture, fields | {"cache_salt": f"{name} {number}"})
                results[name] += turns
                if number < len(pictures):
                    print(
                        picture.name, name, turns[0].prompt_tokens, repr(turns[0].text), sep=" | "
                    )
    report(results)


if __name__ == "__main__":
    main()
