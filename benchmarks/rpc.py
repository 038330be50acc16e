"""What the tuner makes of a slow link: two real workers on loopback, each behind a delay.

Run it with `.venv/bin/python benchmarks/rpc.py`, on an idle machine. A worker serves one daemon,
so that daemon answers each prompt twice, taking turns: once tuned, and once pinned to no draft.
"""

import asyncio
import socket
import statistics
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from spectune.tuner.tools.bench.contender import SERVE, Contender, Server, running
from spectune.tuner.tools.bench.prompts import Prompt, read_prompts

TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct:Q8_0"
DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"
TASKS = ("edit", "code")
LOOPBACK = "127.0.0.1"


class Link:
    """Holds bytes back for half of a round trip in each direction. It limits no bandwidth."""

    def __init__(self, worker_port: int) -> None:
        self.round_trip_seconds = 0.0
        self._worker_port = worker_port
        listener = socket.create_server((LOOPBACK, 0))
        self.endpoint = f"{LOOPBACK}:{listener.getsockname()[1]}"
        threading.Thread(target=asyncio.run, args=[self._serve(listener)], daemon=True).start()

    async def _serve(self, listener: socket.socket) -> None:
        await (await asyncio.start_server(self._join, sock=listener)).serve_forever()

    async def _join(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        far_reader, far_writer = await asyncio.open_connection(LOOPBACK, self._worker_port)
        await asyncio.gather(self._carry(reader, far_writer), self._carry(far_reader, writer))

    async def _carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        in_flight: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(1024)

        async def deliver() -> None:
            while (packet := await in_flight.get())[1]:
                if (early := packet[0] - time.monotonic()) > 0:
                    await asyncio.sleep(early)
                writer.write(packet[1])
                with suppress(ConnectionError):
                    await writer.drain()
            writer.close()

        delivery = asyncio.create_task(deliver())
        with suppress(ConnectionError):
            while data := await reader.read(2**20):
                await in_flight.put((time.monotonic() + self.round_trip_seconds / 2, data))
        await in_flight.put((0, b""))
        await delivery


@dataclass(frozen=True, slots=True)
class Answer:
    """From the first token to the last, so the prompt's reading is left out."""

    task: str
    text: str
    tokens: int
    seconds: float
    drafted: int
    steps: int


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


@contextmanager
def worker() -> Iterator[Link]:
    with socket.create_server((LOOPBACK, 0)) as vacant:
        port = vacant.getsockname()[1]
    command = [*SERVE[:-1], "worker", "--port", str(port)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            while not _is_listening(port):
                if process.poll() is not None:
                    raise click.ClickException(f"A worker did not start: {' '.join(command)}")
                time.sleep(0.1)
            yield Link(port)
        finally:
            process.kill()


@contextmanager
def daemon(links: list[Link], round_trip_ms: float) -> Iterator[Server]:
    """With nothing learned. It starts up before the delay is turned on."""
    with TemporaryDirectory() as folder:
        flags = ["-hf", TARGET, "-hfd", DRAFT, "-c", "2048", "-np", "1", "--state-dir", folder]
        flags += ["--rpc", ",".join(each.endpoint for each in links), "-ts", "1,1"]
        contender = Contender(name="spectune", command=[*SERVE, *flags], has_draft_model=True)
        with running(contender, Path(folder, "log")) as server:
            for link in links:
                link.round_trip_seconds = round_trip_ms / 1000
            yield server
            for link in links:
                link.round_trip_seconds = 0


def ask(server: Server, prompt: Prompt, max_tokens: int, *, tuned: bool) -> Answer:
    messages = [{"role": "user", "content": prompt.prompt}]
    body = {"messages": messages, "max_tokens": max_tokens, "temperature": 0}
    pinned = {} if tuned else {"speculative.n_max": 0}
    reply = server.client.post("/v1/chat/completions", json=body | pinned).raise_for_status().json()
    timings, text = reply["timings"], reply["choices"][0]["message"]["content"]
    tokens, drafted = timings["predicted_n"] - 1, timings["draft_n"]
    if drafted and not tuned:
        raise click.ClickException("A request that was pinned to no draft had one.")
    steps = tokens - timings["draft_n_accepted"]
    return Answer(prompt.task, text, tokens, timings["predicted_ms"] / 1000, drafted, steps)


def speed(answers: list[Answer]) -> float:
    return sum(each.tokens for each in answers) / sum(each.seconds for each in answers)


def drafting(answers: list[Answer]) -> str:
    steps = sum(each.steps for each in answers)
    drafted, tokens = (sum(getattr(a, name) for a in answers) for name in ("drafted", "tokens"))
    return f"{drafted / steps:.1f} drafted and {tokens / steps:.1f} gained a step"


@click.command()
@click.option("--prompts", type=click.Path(path_type=Path), help="By default the built-in ones.")
@click.option("--count", default=6, show_default=True, help="The most prompts for each task.")
@click.option("--max-tokens", default=96, show_default=True)
@click.option("--delay-ms", default=20.0, show_default=True, help="Added to a link's round trip.")
def main(prompts: Path | None, count: int, max_tokens: int, delay_ms: float) -> None:
    by_task = [[p for p in read_prompts(prompts) if p.task == task][:count] for task in TASKS]
    asked = [prompt for turn in zip(*by_task, strict=False) for prompt in turn]
    if not asked:
        raise click.ClickException(f"It needs prompts whose tasks are {' and '.join(TASKS)}.")
    answers: dict[bool, list[Answer]] = {True: [], False: []}
    with ExitStack() as stack:
        links = [stack.enter_context(worker()) for _ in range(2)]
        with daemon(links, 0) as server:
            near = [ask(server, prompt, max_tokens, tuned=True) for prompt in asked]
        print(f"no delay, tuned: {speed(near):.1f} tok/s, {drafting(near)}", flush=True)
        with daemon(links, delay_ms) as server:
            for number, prompt in enumerate(asked):
                for tuned in (True, False) if number // 2 % 2 else (False, True):
                    answers[tuned].append(ask(server, prompt, max_tokens, tuned=tuned))
    print(f"{delay_ms:g} ms, tuned: {speed(answers[True]):.1f} tok/s, {drafting(answers[True])}")
    print(f"{delay_ms:g} ms, target-only: {speed(answers[False]):.1f} tok/s")
    for task in TASKS:
        ours, plain = ([a for a in answers[tuned] if a.task == task] for tuned in (True, False))
        pairs = list(zip(ours, plain, strict=True))
        ratios = [speed([mine]) / speed([theirs]) for mine, theirs in pairs]
        print(
            f"{task}: {speed(ours) / speed(plain):.2f}× target-only; by prompt {min(ratios):.2f} "
            f"to {max(ratios):.2f}, median {statistics.median(ratios):.2f}; "
            f"{sum(mine.text == theirs.text for mine, theirs in pairs)} of {len(pairs)} texts equal"
        )


if __name__ == "__main__":
    main()
