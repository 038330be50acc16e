"""What llguidance does to its own process harms neither the daemon nor another grammar."""

import socket
import threading

import psutil
import pytest
from structlog.testing import capture_logs

from spectune.runtime.backends.llama.model.weights import Weights
from spectune.runtime.errors import RequestError
from spectune.runtime.sandbox import parent
from spectune.runtime.structured.grammar import compiler as compiling
from spectune.runtime.structured.grammar.compiler import Compiler
from spectune.runtime.structured.grammar.gbnf import from_gbnf
from spectune.runtime.structured.grammar.source import Schema
from support.grammars import matches

LETTERS = from_gbnf("root ::= [ab]+")
A = 3 + ord("a")
DOUBLING = "\n".join([*(f"r{at} ::= r{at + 1} r{at + 1}" for at in range(60)), 'r60 ::= "a"?'])


@pytest.fixture(scope="module")
def weights(tiny_model):
    weights = Weights(tiny_model)
    yield weights
    weights.close()


@pytest.fixture
def started(weights):
    """A compiler, a grammar of its own, and the process that it forks from."""
    before = set(psutil.Process().children())
    compiler = Compiler(weights)
    constraint = compiler.compile(LETTERS)
    (fork_server,) = set(psutil.Process().children()) - before
    return [compiler, constraint, fork_server]


def have_ended(processes):
    return not psutil.wait_procs(processes, timeout=20)[1]


def test_a_fork_server_that_has_hung_up_but_is_not_yet_dead_is_replaced(started):
    compiler, _, fork_server = started
    fork_server.suspend()
    _, control_socket = compiler.fork_server._running
    control_socket.shutdown(socket.SHUT_WR)
    assert compiler.compile(LETTERS).allows([A, A])
    assert have_ended([fork_server])


def test_a_grammar_that_outruns_its_time_is_refused_and_the_others_go_on(started, monkeypatch):
    compiler, other, _ = started
    monkeypatch.setattr(compiling, "COMPILE_SECONDS", 0.2)
    with pytest.raises(RequestError, match=r"too costly. The limits are 0.2 s and 256 MiB"):
        compiler.compile(from_gbnf(f"root ::= r0\n{DOUBLING}"))
    assert other.allows([A, A])


def test_a_grammar_that_turns_costly_in_mid_answer_fails_alone(started, monkeypatch):
    compiler, other, _ = started
    monkeypatch.setattr(compiling, "_TEXT_STEP_SECONDS", 0.02)  # A quick CPU takes 0.25.
    endless = compiler.compile(from_gbnf('root ::= [ab] [ab] ("c"{1000000}){1000000}'))
    for _ in range(2):
        with pytest.raises(RequestError, match=r"too costly. The limits are 0.02 s at once"):
            endless.forced([A, A])
    assert other.allows([A, A])


def test_a_schema_whose_patterns_are_too_costly_keeps_its_structure(started, monkeypatch):
    monkeypatch.setattr(compiling, "COMPILE_SECONDS", 0.3)
    monkeypatch.setattr(compiling, "COMPILE_SECONDS_PER_MIB", 0)
    strings = {f"k{n}": {"type": "string", "pattern": f"^{n}{'a?b?' * 900}$"} for n in range(200)}
    schema = Schema({"properties": strings})
    with capture_logs() as events:
        assert matches(started[0], schema, '{"k7": "z"}')
    assert "pattern" in events[0]["keywords"]
    assert not matches(started[0], schema, '{"k7": 1}')


def test_a_cancelled_compilation_ends_at_once(started, monkeypatch):
    compiler, _, fork_server = started
    monkeypatch.setattr(compiling, "COMPILE_SECONDS", 100)
    before, cancelled = set(fork_server.children()), threading.Event()
    cancelled.set()
    with pytest.raises(RequestError, match="cancelled"):
        compiler.compile(from_gbnf(f"root ::= r0\n{DOUBLING}"), cancelled=cancelled)
    assert have_ended(set(fork_server.children()) - before)


def test_a_paused_process_is_given_up(started, monkeypatch):
    _, constraint, fork_server = started
    monkeypatch.setattr(parent, "_STEP_PATIENCE_SECONDS", 1)
    (child,) = fork_server.children()
    child.suspend()
    with pytest.raises(RequestError, match="silent for 1 s"):
        constraint.mask()
    assert have_ended([child])


def test_a_host_that_has_died_is_started_again(started):
    compiler, constraint, fork_server = started
    fork_server.kill()
    assert have_ended([fork_server])
    assert constraint.allows([A])
    assert matches(compiler, LETTERS, "ab")


def test_the_signals_that_stop_the_daemon_leave_its_answers_their_grammars(started):
    compiler, constraint, fork_server = started
    for each in fork_server, *fork_server.children():
        each.terminate()
    assert constraint.allows([A])
    assert matches(compiler, LETTERS, "ab")
    assert fork_server.status() != psutil.STATUS_ZOMBIE


def test_each_process_ends_with_its_object(started):
    fork_server = started[2]
    children = fork_server.children()
    del started[1]
    assert have_ended(children)
    del started[0]
    assert have_ended([fork_server])
