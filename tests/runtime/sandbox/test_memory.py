"""What the process may still allocate, and a cache that stays within it."""

import subprocess
import sys

import pytest

from spectune.runtime.kvcache import host_cache
from spectune.runtime.request import Request
from spectune.runtime.sampling_params import GREEDY
from spectune.runtime.sandbox.memory import usable_memory_bytes
from support.engines import fixed, letter_engine, letters, one_step, run, tokens_of

CGROUPS = {
    "a hard limit": {"memory.max": 9000, "memory.high": "max", "memory.current": 5000},
    "MemoryHigh": {"memory.max": 10**6, "memory.high": 9000, "memory.current": 5000},
    "cached files": {
        "memory.max": 9000,
        "memory.current": 8000,
        "memory.stat": "anon 5000\nactive_file 1000\ninactive_file 2000",
    },
    "version 1": {
        "memory/memory.limit_in_bytes": 9000,
        "memory/memory.usage_in_bytes": 6000,
        "memory/memory.stat": "total_inactive_file 1000",
    },
}


@pytest.mark.parametrize("files", CGROUPS.values(), ids=CGROUPS)
def test_a_cgroup_leaves_its_lowest_limit_less_what_is_in_use(tmp_path, files):
    assert usable_memory_bytes(tmp_path) > 4000
    (tmp_path / "memory").mkdir()
    for name, value in files.items():
        (tmp_path / name).write_text(f"{value}\n")
    assert usable_memory_bytes(tmp_path) == 4000


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces it")
def test_so_does_a_limit_on_address_space():
    script = "from spectune.runtime.sandbox.memory import *; print(usable_memory_bytes())"
    command = ["sh", "-c", 'ulimit -v 500000 && exec "$@"', "sh", sys.executable, "-c", script]
    assert 200e6 < int(subprocess.check_output(command)) < 510e6


def conversation(number):
    return Request(tuple(1 + (number + at * (number + 1)) % 9 for at in range(60)), 4, GREEDY)


def test_a_conversation_that_cannot_be_copied_is_dropped_and_the_next_is_served(monkeypatch):
    engine = letter_engine(ram_bytes=2**20)
    run(engine, conversation(0), fixed())

    def fail(slot, start, end):
        raise MemoryError

    monkeypatch.setattr(engine.target, "save_block", fail)
    expected = tokens_of(run(letter_engine(), conversation(1), fixed()))
    assert tokens_of(run(engine, conversation(1), fixed())) == expected
    monkeypatch.undo()
    assert run(engine, conversation(0), fixed())[0].depth == 0
    assert run(engine, conversation(1), fixed())[0].depth == 59


def test_the_cache_takes_no_memory_that_the_process_lacks(monkeypatch):
    engine = letter_engine(ram_bytes=2**40)
    monkeypatch.setattr(host_cache, "usable_memory_bytes", lambda: 2**20)
    depths = [run(engine, conversation(each), fixed())[0].depth for each in (0, 1, 0)]
    assert depths == [0, 0, 0]


def test_the_cache_gives_way_while_a_long_prompt_fills_the_context(monkeypatch):
    engine = letter_engine(ram_bytes=2**40)
    run(engine, conversation(0), fixed())
    engine.add(Request(letters(1, 1000), 1))
    one_step(engine, fixed())
    assert engine.cache.host_cache.held_bytes
    monkeypatch.setattr(host_cache, "usable_memory_bytes", lambda: 2**20)
    while engine.sequences:
        one_step(engine, fixed())
    assert not engine.cache.host_cache.held_bytes
