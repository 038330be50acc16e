"""What one client sends, or fails to send, is bounded and holds up nobody else."""

import json
import socket
from contextlib import ExitStack, suppress

import psutil
import pytest

from support import chat
from support.daemon import SPECTUNE, Daemon, eventually

CHAT, TEXT, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/messages"
HELLO = [{"role": "user", "content": "Hello"}]
SHORT = {"prompt": "a", "max_tokens": 2, "ignore_eos": True}
CONTEXT, QUEUE = 2**15, 4
SPINNING = (
    "{% for _ in range(turns | default(0)) %}{% for _ in range(turns) %}{% endfor %}{% endfor %}"
    + chat.HERMES
)
ENDLESS = {"messages": HELLO, "chat_template_kwargs": {"turns": 100_000}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return chat.write_model(tmp_path_factory.mktemp("spinning") / "chat.gguf", SPINNING)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, model):
    flags = ["-np", 1, "--max-queue", QUEUE, "-t", 1, "-c", CONTEXT, "-n", 3]
    daemon = Daemon(tmp_path_factory.mktemp("isolation"), "-m", model, *flags)
    yield daemon
    daemon.kill()


def connect(daemon, data=b""):
    connection = socket.create_connection(("127.0.0.1", daemon.http.base_url.port), timeout=120)
    connection.sendall(data)
    return connection


def head(route, size):
    return f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size}\r\n\r\n".encode()


def post(daemon, route, body):
    data = json.dumps(body).encode()
    return connect(daemon, head(route, len(data)) + data)


def rest_of(connection):
    """All that comes until the daemon closes it."""
    data = b""
    with suppress(ConnectionResetError):
        while more := connection.recv(2**16):
            data += more
    return data


def threads(daemon):
    return {each.id for each in psutil.Process(daemon.process.pid).threads()}


def called(arguments):
    call = {"function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        (TEXT, {"prompt": [1.5] * 400_000}, "at most 1024 prompts"),
        (TEXT, {"prompt": [1, *[1.5] * 400_000]}, "prompt.0.1"),
        (TEXT, {"prompt": [1.5] * 1_500_000}, f"over {500_000 + CONTEXT} values"),
        (TEXT, {"prompt": "a", "unknown": [[]] * 100_001}, "over 100000 objects and lists"),
        (CHAT, {"messages": [called(str([1] * 300_000))] * 2 + HELLO}, "values"),
        ("/tokenize", {"content": "a b " * 200_000}, f"over the limit of {500_000 + CONTEXT}"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_past_a_limit_a_body_is_refused_and_told_which(daemon, route, body, words):
    response = daemon.http.post(route, json=body)
    assert (response.status_code, words in response.json()["error"]["message"]) == (400, True)


@pytest.mark.parametrize(
    ("route", "body", "tokens"),
    [
        (TEXT, {"prompt": "abc" * 5_000_000}, 15_000_000),
        (TEXT, {"prompt": [5] * 400_000}, 400_000),
        (CHAT, {"messages": [{"role": "user", "content": "abc" * 1_000_000}]}, 3_000_000),
        ("/generate", {"prompt": "abc" * 1_000_000, "mode": "auto"}, 3_000_000),
    ],
    ids=["text", "ids", "chat", "generate"],
)
def test_a_prompt_far_past_the_context_is_refused_with_an_estimate(daemon, route, body, tokens):
    error = daemon.http.post(route, json=body).json()["error"]
    assert (error["type"], error["n_ctx"]) == ("exceed_context_size_error", CONTEXT)
    assert error["n_prompt_tokens"] == pytest.approx(tokens, rel=0.01)


def test_a_prompt_a_little_past_the_context_is_counted_exactly(daemon):
    text = "abc" * (CONTEXT // 2)
    count = len(daemon.post("/tokenize", content=text, add_special=True)["tokens"])
    error = daemon.http.post(TEXT, json={"prompt": text}).json()["error"]
    assert error["n_prompt_tokens"] == count


def test_long_work_holds_up_no_usual_request_and_is_dropped_with_its_client(daemon):
    idle = threads(daemon)
    with ExitStack() as clients:
        for _ in range(6):
            clients.enter_context(post(daemon, CHAT, ENDLESS | {"unknown": "a" * 10**5}))
        eventually(lambda: len(threads(daemon) - idle) == 2)
        working = threads(daemon) - idle
        assert daemon.complete(**SHORT)["usage"]["completion_tokens"] == 2
        assert working <= threads(daemon)
    assert daemon.chat(HELLO, unknown="a" * 10**5, ignore_eos=True)["usage"]["completion_tokens"]
    eventually(lambda: not working & threads(daemon))


def test_clients_that_queue_and_hang_up_leave_the_queue_at_once(daemon):
    endless = SHORT | {"max_tokens": -2, "stream": True, "speculative.n_max": 0, "n_probs": 100}
    cancelled = daemon.metric("requests_total", outcome="cancelled")
    with post(daemon, TEXT, endless):
        eventually(lambda: daemon.metric("requests_running") == 1)
        for _ in range(2 * QUEUE):
            with post(daemon, TEXT, endless) as connection:
                assert connection.recv(12) == b"HTTP/1.1 200"
            eventually(lambda: daemon.metric("requests_waiting") == 0)
        assert daemon.metric("requests_running") == 1
    ended = cancelled + 2 * QUEUE + 1
    eventually(lambda: daemon.metric("requests_total", outcome="cancelled") == ended)


def test_large_bodies_that_wait_are_bounded_together_and_small_ones_still_get_in(daemon):
    size, large = 2**24, SHORT | {"unknown": "a" * 10**5}
    with ExitStack() as clients:

        def is_full():
            """Asking may get one of those that are still arriving refused, so each try adds one."""
            with suppress(OSError):
                clients.enter_context(connect(daemon, head(TEXT, size) + bytes(size - 1)))
            return any(daemon.http.post(TEXT, json=large).status_code == 429 for _ in range(5))

        assert any(is_full() for _ in range(40))
        assert daemon.complete(**SHORT)["usage"]["completion_tokens"] == 2
    eventually(lambda: daemon.http.post(TEXT, json=large).status_code == 200)


@pytest.mark.parametrize("prompt", ["", [], [[]]])
def test_an_empty_prompt_is_the_start_of_a_text(daemon, prompt):
    empty, begun = (daemon.complete(each, ignore_eos=True) for each in (prompt, [1]))
    assert (empty["usage"]["prompt_tokens"], empty["choices"]) == (1, begun["choices"])


@pytest.mark.parametrize(("n_predict", "tokens"), [(-1, 3), (-2, 8)])
def test_minus_two_fills_the_context_whatever_the_default(small, n_predict, tokens):
    answer = small.post("/completion", prompt=[5] * 248, n_predict=n_predict, ignore_eos=True)
    assert answer["tokens_predicted"] == tokens


@pytest.mark.parametrize(("stop", "count"), [("<think>", 1), ("<think><think>", 2)])
def test_a_stop_string_may_spell_a_control_token(daemon, stop, count):
    request = {"prompt": "a", "logit_bias": {chat.MARKER_IDS["<think>"]: 1e6}, "n_predict": 5}
    answer = daemon.post("/completion", **request, stop=[stop])
    assert (answer["stopping_word"], answer["tokens_predicted"]) == (stop, count)
    unmet = daemon.post("/completion", **request, stop=[stop + "x"])
    assert (answer["content"], unmet["content"], unmet["stop_type"]) == ("", "", "limit")


def test_a_continued_message_begins_a_whole_answer_and_a_stream_that_asks_for_it(daemon):
    request = {"messages": [*HELLO, {"role": "assistant", "content": "It is"}], "ignore_eos": True}

    def streamed(**fields):
        chunks = daemon.stream(CHAT, **request, **fields)
        return "".join(each["choices"][0]["delta"].get("content", "") for each in chunks)

    whole = daemon.post(CHAT, **request)["choices"][0]["message"]["content"]
    assert "It is" + streamed() == streamed(echo=True) == whole != "It is"
    assert daemon.post(MESSAGES, **request)["content"][0]["text"] == whole


@pytest.fixture(scope="module")
def small(tmp_path_factory, model):
    """It has little patience, and every chunk has its long name, which soon fills a socket."""
    flags = ["-m", model, "-t", 1, "-c", 256, "-n", 3, "--idle-seconds", 1, "-a", "a" * 10**5]
    daemon = Daemon(tmp_path_factory.mktemp("small"), *flags)
    daemon.http.headers["Connection"] = "close"
    yield daemon
    daemon.kill()


def test_a_connection_that_stops_short_of_a_request_is_closed(small):
    starts = [b"", b"POST / HT", b"GET /health HTTP/1.1\r\nHost: a\r\n\r\nG", head(TEXT, 9) + b"{"]
    with ExitStack() as clients:
        connections = [clients.enter_context(connect(small, each)) for each in starts]
        assert [rest_of(each)[9:12] for each in connections] == [b"", b"", b"200", b"408"]


def test_a_connection_that_stops_reading_is_closed(small):
    request = SHORT | {"max_tokens": 250, "stream": True, "speculative.n_max": 0}
    with post(small, TEXT, request) as connection:
        port = connection.getsockname()[1]
        connection.recv(1)
        process = psutil.Process(small.process.pid)
        eventually(lambda: port not in [e.raddr.port for e in process.net_connections() if e.raddr])
        assert b"[DONE]" not in rest_of(connection)


def test_sigterm_does_not_wait_for_a_template_and_silent_clients_crowd_out_nobody(serve, model):
    command = ["sh", "-c", 'ulimit -n 400; exec "$@"', "sh", *SPECTUNE]
    daemon = serve("-m", model, "-t", 1, "--idle-seconds", 3600, command=command)
    idle = threads(daemon)
    with ExitStack() as clients:
        silent = [clients.enter_context(connect(daemon)) for _ in range(220)]
        assert rest_of(silent[0]) == b""
        working = clients.enter_context(post(daemon, CHAT, ENDLESS))
        eventually(lambda: threads(daemon) - idle)
        assert connect(daemon, b"GET /health HTTP/1.0\r\n\r\n").recv(12) == b"HTTP/1.1 200"
        assert daemon.stop() == 0
        assert b"shutting down" in rest_of(working)
