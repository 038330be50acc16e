import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spectune.tuner.server.api.routes.generation_stats import classic_speedup
from support.daemon import Daemon, eventually

PROMPT = "Repeat exactly: 日本語 🙂 one two three, one two three, one two three."
STORY = "Begin a story about a lighthouse."
COMMON = {"mode", "text", "total_time_ms", "target_calls", "tokens_generated", "rounds"}
SPECULATIVE = COMMON | {
    *("round_texts", "gamma", "alpha_hat", "c_hat", "predicted_speedup"),
    *("draft_time_ms", "target_time_ms"),
}


@pytest.fixture(scope="module")
def pair(tmp_path_factory, medium_model, small_model):
    flags = ["-m", medium_model, "-md", small_model, "-c", 512, "-t", 1]
    daemon = Daemon(tmp_path_factory.mktemp("pair"), *flags)
    yield daemon
    daemon.kill()


@pytest.fixture(scope="module")
def twins(tmp_path_factory, tiny_model):
    """The target drafts for itself, so every draft token is accepted."""
    flags = ["-m", tiny_model, "-md", tiny_model, "-t", 1]
    daemon = Daemon(tmp_path_factory.mktemp("twins"), *flags)
    yield daemon
    daemon.kill()


def generate(daemon, mode, prompt=PROMPT, **body):
    return daemon.post("/generate", prompt=prompt, mode=mode, **{"max_new_tokens": 20} | body)


def stream(daemon, mode, prompt=PROMPT, **body):
    body = {"prompt": prompt, "mode": mode, "max_new_tokens": 20} | body
    response = daemon.http.post("/generate/stream", json=body)
    assert response.headers["content-type"].startswith("text/event-stream")
    return events_of(response.iter_lines())


def events_of(lines):
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]


def of_type(events, kind):
    return [each for each in events if each["type"] == kind]


def test_baseline_has_no_rounds_and_one_call_a_token(twins):
    result = generate(twins, "baseline")
    assert result.keys() == COMMON
    assert (result["mode"], result["rounds"]) == ("baseline", [])
    assert result["target_calls"] == result["tokens_generated"] == 20
    assert result["total_time_ms"] > 0


@pytest.mark.parametrize("mode", ["baseline", "speculative", "auto"])
def test_every_mode_gives_the_greedy_chat_answer(twins, mode):
    chat = twins.chat(PROMPT, max_tokens=20)["choices"][0]["message"]["content"]
    assert generate(twins, mode)["text"] == chat


@pytest.mark.parametrize("mode", ["speculative", "auto"])
def test_rounds_account_for_every_token_and_every_call(pair, mode):
    result = generate(pair, mode, K=3)
    rounds = result["rounds"]
    assert result.keys() == SPECULATIVE
    assert rounds[0] == {"proposed": 0, "accepted": 0}
    assert "".join(result["round_texts"]) == result["text"]
    assert len(rounds) == len(result["round_texts"]) == result["target_calls"]
    assert sum(each["accepted"] + 1 for each in rounds) == result["tokens_generated"]
    assert result["draft_time_ms"] + result["target_time_ms"] < result["total_time_ms"]


def test_the_prediction_follows_from_the_other_fields(pair):
    result = generate(pair, "speculative", STORY, K=3)
    proposed = sum(each["proposed"] for each in result["rounds"])
    alpha = sum(each["accepted"] for each in result["rounds"]) / proposed
    pass_ms = result["target_time_ms"] / (result["target_calls"] - 1)
    cost = result["draft_time_ms"] / proposed / pass_ms
    assert 0 < alpha < 1
    assert (result["gamma"], result["alpha_hat"]) == (3, alpha)
    assert result["c_hat"] == pytest.approx(cost)
    expected = (1 - alpha**4) / ((1 - alpha) * (3 * cost + 1))
    assert result["predicted_speedup"] == pytest.approx(expected)


def test_a_draft_that_is_always_right_gets_the_formulas_limit(twins):
    result = generate(twins, "speculative", K=5, max_new_tokens=19)
    assert result["rounds"][1:] == [{"proposed": 5, "accepted": 5}] * 3
    assert result["alpha_hat"] == 1
    assert result["predicted_speedup"] == pytest.approx(6 / (5 * result["c_hat"] + 1))


@given(st.floats(0, 0.999), st.integers(0, 63), st.floats(0, 10))
def test_the_sum_equals_the_closed_form(alpha, gamma, cost):
    closed = (1 - alpha ** (gamma + 1)) / ((1 - alpha) * (gamma * cost + 1))
    assert classic_speedup(alpha, gamma, cost) == pytest.approx(closed)


@pytest.mark.parametrize("body", [{"max_new_tokens": 1}, {"max_new_tokens": 2}, {"K": 0}])
def test_what_needs_a_draft_is_null_without_one(twins, body):
    result = generate(twins, "speculative", **body)
    assert [result[name] for name in ("alpha_hat", "c_hat", "predicted_speedup")] == [None] * 3
    assert "".join(result["round_texts"]) == result["text"]


def test_auto_has_no_length_and_so_no_prediction(twins):
    result = generate(twins, "auto")
    assert (result["gamma"], result["predicted_speedup"]) == (None, None)


@pytest.mark.parametrize("mode", ["baseline", "speculative", "auto"])
def test_a_stream_has_exactly_the_agreed_events(twins, mode):
    start, *middle, done = stream(twins, mode, K=2)
    tokens, rounds = of_type(middle, "tokens"), of_type(middle, "round")
    assert start == {"type": "start", "mode": mode, "K": 2, "max_new_tokens": 20}
    assert done.pop("type") == "done"
    assert done.keys() == (COMMON if mode == "baseline" else SPECULATIVE)
    assert len(tokens) + len(rounds) == len(middle)
    assert all(each.keys() == {"type", "text", "count"} for each in tokens)
    assert "".join(each["text"] for each in tokens) == done["text"]
    assert sum(each["count"] for each in tokens) == done["tokens_generated"]
    assert rounds == [{"type": "round", **each} for each in done["rounds"]]


@pytest.mark.parametrize("prompt", [PROMPT, STORY, "Say hello."])
def test_detail_splits_each_round_into_its_tokens(pair, prompt):
    events = stream(pair, "speculative", prompt, K=3, detail=True)
    for tokens, round_ in zip(of_type(events, "tokens"), of_type(events, "round"), strict=True):
        pieces = tokens["pieces"]
        assert "".join(each["text"] for each in pieces) == tokens["text"]
        assert [each["drafter"] for each in pieces] == ["model"] * round_["accepted"] + [None]
        assert bool(tokens["rejected"]) == (round_["accepted"] < round_["proposed"])


@pytest.mark.parametrize("mode", ["baseline", "speculative", "auto"])
def test_detail_splits_the_time_after_the_first_token_with_nothing_left_out(twins, mode):
    *events, done = stream(twins, mode, f"{mode} {PROMPT}", detail=True)
    split, decode_ms = done["time_split_ms"], of_type(events, "tokens")[-1]["decode_time_ms"]
    assert split["draft"] + split["verify"] + split["rest"] == pytest.approx(decode_ms)
    assert min(split["verify"], split["rest"]) > 0
    assert split["draft"] >= split["draft_prefill"]
    assert (split["draft"] == 0) == (mode == "baseline")
    if mode == "speculative":
        assert split["draft_prefill"] > 0
        assert split["draft"] <= done["draft_time_ms"]
        assert split["verify"] < done["target_time_ms"]
    assert done["disturbed_steps"] == 0
    assert done["started_unix_seconds"] == twins.http.get("/status").json()["started_unix_seconds"]


def test_the_tuner_cannot_copy_the_answer_of_an_earlier_run(serve, small_model):
    daemon = serve("-m", small_model, "-c", 512, "-t", 1)
    runs = [generate(daemon, "auto", STORY, max_new_tokens=48) for _ in range(4)]
    assert all(each["target_calls"] > 0.7 * each["tokens_generated"] for each in runs)


@pytest.mark.parametrize("route", ["/generate", "/generate/stream"])
@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": ["a"]}, "prompt"),
        ({"prompt": "a" * 9000}, "context"),
        ({"K": -1}, "K"),
        ({"K": 64}, "K"),
        ({"K": 1.5}, "K"),
        ({"mode": "fast"}, "baseline"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
    ],
)
def test_a_bad_body_is_refused_by_name(twins, route, body, named):
    response = twins.http.post(route, json={"prompt": "a"} | body)
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]


def test_without_a_draft_model_only_speculative_is_refused(serve, tiny_model):
    daemon = serve("-m", tiny_model, "-t", 1)
    response = daemon.http.post("/generate", json={"prompt": "a", "mode": "speculative"})
    assert response.status_code == 400
    assert "--model-draft" in response.json()["error"]["message"]
    assert generate(daemon, "auto")["text"] == generate(daemon, "baseline")["text"]


def test_a_stream_that_is_cut_short_ends_in_an_error_event(serve, medium_model):
    daemon = serve("-m", medium_model, "-t", 1, "--drain-seconds", 0)
    body = {"prompt": "word " * 3000, "mode": "baseline"}
    with daemon.http.stream("POST", "/generate/stream", json=body) as response:
        eventually(lambda: daemon.metric("requests_running"))
        daemon.process.terminate()
        events = events_of(response.iter_lines())
    assert events[-1] == {"type": "error", "message": "The daemon is shutting down."}
    assert not of_type(events, "done")
