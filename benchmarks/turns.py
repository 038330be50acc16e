"""What a short request waits while another key keeps 32 chats waiting, and what that batch loses.

Run it with `.venv/bin/python benchmarks/turns.py MODEL [FLAGS]`, on an idle machine. Rounds with
and without the short requests take turns, each on the same chats with nothing cached.
"""

import random
import tempfile
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from pydoc_data.topics import topics

import click
import httpx
import numpy as np
from passes import spread

from spectune.tuner.tools.bench.contender import SERVE, Contender, Result, Server, running

WAITING = 32
SLOTS = 4
CHUNK_TOKENS = 128
"""A prefill beside other requests has at least so many, and at most a quarter of a second's."""
CHUNK_SECONDS = 0.25


def as_key(server: Server, key: str) -> Server:
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    client = httpx.Client(
        base_url=server.client.base_url,
        headers={"X-Api-Key": key},
        timeout=None,
        trust_env=False,
        limits=limits,
    )
    return Server(server.name, server.process, client, server.log, server.load_seconds)


def ask(server: Server, text: str, max_tokens: int, salt: str) -> Result:
    messages = [{"role": "user", "content": text}]
    body = {"messages": messages, "max_tokens": max_tokens, "temperature": 0, "cache_salt": salt}
    return server.answer(0, "", body | {"ignore_eos": True})


def ask_briefly(editor: Server, rng: random.Random) -> float:
    """As an editor does, it changes only the end of what it last sent."""
    text = f"Finish this line of Python: total_{rng.randrange(10**6)} = sum("
    return ask(editor, text, 4, "editor").first_token_seconds


def start_batch(pool: ThreadPoolExecutor, batch: Server, salt: str) -> list[Future[Result]]:
    pages = [text for _, text in sorted(topics.items()) if len(text) > 1000][: WAITING + SLOTS]
    return [pool.submit(ask, batch, f"{page[:800]}\n\nExplain that.", 64, salt) for page in pages]


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("model", type=click.Path(exists=True, path_type=Path))
@click.argument("flags", nargs=-1)
@click.option("--rounds", default=4)
@click.option("--pause", default=2.0, help="The mean seconds between short requests.")
def main(model: Path, flags: tuple[str, ...], rounds: int, pause: float) -> None:
    rng = random.Random(0)
    seconds: dict[bool, list[float]] = {False: [], True: []}
    waits = []
    texts = set()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(WAITING + SLOTS) as pool:
        command = [*SERVE, "-m", str(model), "--state-dir", scratch, "--api-key", "a,b", *flags]
        contender = Contender(name="spectune", command=command, has_draft_model=False)
        with running(contender, Path(scratch, "log")) as server:
            batch = as_key(server, "a")
            editor = as_key(server, "b")
            idle_seconds = np.median([ask_briefly(editor, rng) for _ in range(15)])
            prefill = ask(batch, topics["assignment"][:1600], 1, "chunk")
            token_seconds = prefill.first_token_seconds / (prefill.prompt_tokens or 1)
            wait(start_batch(pool, batch, "warm-up"))
            for number in range(2 * rounds):
                is_shared = number % 4 in (1, 2)
                started = time.perf_counter()
                chats = start_batch(pool, batch, str(number))
                while is_shared and wait(chats, rng.uniform(0, 2 * pause)).not_done:
                    waits.append(ask_briefly(editor, rng))
                texts.add(tuple(chat.result().text for chat in chats))
                seconds[is_shared].append(time.perf_counter() - started)
    chunk_seconds = max(CHUNK_SECONDS, CHUNK_TOKENS * token_seconds)
    median, high = np.quantile(waits, [0.5, 0.95])
    print(f"First token: {idle_seconds:.3f} s idle. A chunk takes {chunk_seconds:.3f} s.")
    print(f"Beside the batch, of {len(waits)}: median {median:.3f} s, 95th percentile {high:.3f} s")
    print(f"That may be {3 * idle_seconds + chunk_seconds:.3f} s.")
    print(f"The batch alone takes {np.median(seconds[False]):.1f} s.")
    print(
        "Its speed beside them, with quartiles:", spread(np.divide(seconds[False], seconds[True]))
    )
    print("Its texts are", "always the same." if len(texts) == 1 else "not always the same.")


if __name__ == "__main__":
    main()
