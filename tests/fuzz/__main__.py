"""A seeded fuzz of the parsers that we wrote, under caps on memory and time.

    make fuzz ARGS="--minutes 10"

Request bodies, GBNF and schemas go to a real daemon. State, datastore and head files are read here.
A case depends only on the seed and its number, so `--first N --cases 1` runs one again.
"""

import faulthandler
import itertools
import json
import math
import random
import resource
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

import click
import httpx
import psutil

from fuzz import bodies
from fuzz.files import Files
from support import chat, tiny
from support.daemon import Daemon, eventually

MEMORY_BYTES = 2**31
CASE_SECONDS = 30
WARM_UP_CASES = 200
LEAK_BYTES = 2**27


def post(daemon, chance):
    route, data = bodies.request(chance)
    headers = {"Content-Type": "application/json"}
    answer = daemon.http.post(route, content=data, headers=headers, timeout=CASE_SECONDS)
    is_fault = answer.status_code >= 500 or '"server_error"' in answer.text
    assert not is_fault, f"{answer.status_code} {answer.text[-300:]} from {route} {data[:1500]}"
    return "request", answer.is_success


def family(process):
    return {process, *process.children(recursive=True)}


def job_processes(hosts_parent):
    return [job for host in hosts_parent.children() for job in host.children()]


def holdings(daemon):
    """The daemon's, then the readers'. Threads come from fixed pools, so they are left out.

    A job's process ends a moment after its answer, and until then its host's memory would count
    again. So this waits for them all, and fails if one stays.
    """
    server, fuzzer = psutil.Process(daemon.process.pid), psutil.Process()
    eventually(lambda: not daemon.metric("requests_running") + daemon.metric("requests_waiting"))
    eventually(lambda: not job_processes(server))
    groups = [(server, family(server)), (fuzzer, family(fuzzer) - family(server))]
    return [(sum(e.memory_info().rss for e in group), head.num_fds()) for head, group in groups]


def leaks(before, after):
    pairs = zip(before, after, strict=True)
    for name, ((memory, files), (memory_now, files_now)) in zip(
        ("daemon", "readers"), pairs, strict=True
    ):
        print(f"{name}: {memory >> 20} to {memory_now >> 20} MiB, {files} to {files_now} files")
        if memory_now > memory + LEAK_BYTES or files_now > files + 16:
            yield f"a leak in the {name}"


@click.command(help=__doc__)
@click.option("--minutes", default=math.inf)
@click.option("--cases", default=sys.maxsize)
@click.option("--seed", default=0)
@click.option("--first", default=0)
def main(minutes, cases, seed, first):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))  # The daemon's too.
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = chat.write_model(folder / "model.gguf", chat.THINKING, tiny.FIM)
        files, daemon = (
            Files(folder, model),
            Daemon(folder, "-m", model, "-t", 1, "-c", 1024, "-n", 32),
        )
        try:
            faults = run(daemon, files, seed, range(first, first + min(cases, 2**40)), minutes)
        finally:
            daemon.kill()
    sys.exit("\n".join(faults) if faults else None)


def run(daemon, files, seed, numbers, minutes):
    deadline, counts, faults, before = time.monotonic() + 60 * minutes, Counter(), [], None
    for number in itertools.takewhile(lambda _: time.monotonic() < deadline, numbers):
        chance = random.Random(f"{seed} {number}")
        faulthandler.dump_traceback_later(2 * CASE_SECONDS, exit=True)
        try:
            kind, is_taken = post(daemon, chance) if number % 4 else files.try_one(chance)
            counts[f"{kind} {'taken' if is_taken else 'refused'}"] += 1
        except Exception as error:
            faults.append(f"case {number}: {traceback.format_exc(-2)}")
            if isinstance(error, httpx.TransportError) or len(faults) > 20:
                return [*faults, daemon.log[-3000:]]
        if number == numbers.start + WARM_UP_CASES:
            faulthandler.cancel_dump_traceback_later()
            before = holdings(daemon)
    faulthandler.cancel_dump_traceback_later()
    print(json.dumps(dict(sorted(counts.items()))))
    faults += leaks(before, holdings(daemon)) if before else []
    return faults + [line[-1500:] for line in daemon.log.splitlines() if "Traceback" in line][:5]


if __name__ == "__main__":
    main()
