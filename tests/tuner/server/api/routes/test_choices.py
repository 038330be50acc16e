"""Several answers to one request, scored prompts, and what editors and dashboards ask for."""

import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support import tiny
from support.daemon import Daemon, eventually
from support.scripted import ScriptedModel
from support.tiny import FIM

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
CODE = ["if a:", "\n  b", "\n\tc", "\n d", "\ne"]


def tokens(count, start=0):
    return [260 + (start + at * at) % 59 for at in range(count)]


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, tiny_model):
    daemon = Daemon(tmp_path_factory.mktemp("choices"), "-m", tiny_model, "-t", 1, "-np", 2)
    yield daemon
    daemon.kill()


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("infill")
    model = ScriptedModel(folder / "coder.gguf", {"code": CODE}, words=FIM)
    daemon = Daemon(folder, "-m", model.path, "-t", 1, "-b", 64, "-c", 512, "--no-slots")
    yield daemon
    daemon.kill()


def texts(answer):
    assert [each["index"] for each in answer["choices"]] == list(range(len(answer["choices"])))
    return [each["text"] for each in answer["choices"]]


def test_each_choice_is_the_answer_for_its_own_seed_and_the_prompt_is_read_once(daemon):
    body = {"temperature": 2, "max_tokens": 6, "ignore_eos": True}
    before = daemon.metric("prompt_tokens_total")
    answer = daemon.complete(tokens(300), n=5, seed=7, **body)
    assert daemon.metric("prompt_tokens_total") - before <= 300 + 4
    alone = [texts(daemon.complete(tokens(300), seed=7 + at, **body))[0] for at in range(5)]
    assert texts(answer) == alone
    assert len(set(alone)) > 1
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (300, 30)


def test_a_stream_of_several_answers_has_one_id_and_one_usage(daemon):
    body = {"prompt": ["w1", tokens(4), ["w2", 270]], "n": 2, "max_tokens": 5, "ignore_eos": True}
    *chunks, last = daemon.stream(TEXT, stream_options={"include_usage": True}, **body)
    whole, streamed = daemon.post(TEXT, **body), [""] * 6
    for chunk in chunks:
        (choice,) = chunk["choices"]
        streamed[choice["index"]] += choice["text"]
        assert (chunk["id"], "usage" in chunk) == (last["id"], False)
    assert (
        streamed == texts(whole) == [each["content"] for each in daemon.post("/completion", **body)]
    )
    assert last["usage"]["total_tokens"] == whole["usage"]["total_tokens"]


def test_each_choice_follows_the_grammar_by_itself(daemon):
    answer = daemon.chat("w1", n=3, temperature=1, json_schema={"enum": ["ab", "cd"]})
    assert [json.loads(c["message"]["content"]) in ("ab", "cd") for c in answer["choices"]] == [
        1
    ] * 3


def test_a_client_that_leaves_takes_all_its_answers_along(daemon):
    body = {"prompt": "w1", "n": 128, "stream": True, "ignore_eos": True}
    with daemon.http.stream("POST", TEXT, json=body) as response:
        lines = response.iter_lines()
        next(lines)
        busy = eventually(lambda: [s for s in daemon.http.get("/slots").json() if "params" in s])
        assert busy[0]["is_processing"]
        assert daemon.metric("requests_running") + daemon.metric("requests_waiting") <= 3
    eventually(lambda: not any(each["is_processing"] for each in daemon.http.get("/slots").json()))
    assert daemon.metric("requests_waiting") == 0


@pytest.mark.parametrize("family", ["llama", "mamba"])
def test_a_prompts_scores_are_those_that_generating_it_gave(daemon, serve, tmp_path, family):
    if family == "mamba":
        daemon = serve("-m", tiny.write_mamba(tmp_path / "mamba.gguf"), "-t", 1)
    body = {"max_tokens": 150, "ignore_eos": True, "temperature": 1, "seed": 1, "logprobs": 1}
    made = daemon.complete(tokens(3), **body)["choices"][0]["logprobs"]
    prompt = tokens(3) + [each["id"] for each in made["content"]]
    lengths = [153, 64, 65, 66, 2, 1]
    answer = daemon.complete([prompt[:n] for n in lengths], echo=True, logprobs=1, max_tokens=0)
    for length, choice in zip(lengths, answer["choices"], strict=True):
        scores = choice["logprobs"]["token_logprobs"]
        assert (len(scores), scores[0]) == (length, None)
        assert scores[3:] == pytest.approx(made["token_logprobs"][: max(0, length - 3)], abs=0.1)


def test_echo_repeats_the_prompt_and_shows_which_tokens_were_the_likeliest(daemon):
    (plain,) = texts(daemon.complete("w1 w2", max_tokens=1))
    (choice,) = daemon.complete("w1 w2", max_tokens=1, echo=True, logprobs=1)["choices"]
    chunks = daemon.stream(TEXT, prompt="w1 w2", max_tokens=1, echo=True)
    assert choice["text"] == "".join(texts(each)[0] for each in chunks) == f"w1 w2{plain}"
    scores = choice["logprobs"]
    assert scores["token_logprobs"][-1] == max(scores["top_logprobs"][-1].values())


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"n": 129}, "less than or equal to 128"),
        ({"prompt": ["a"] * 1025}, "at most 1024 prompts"),
        ({"prompt": ["a"] * 9, "n": 128}, "limit of 1024"),
        ({"prompt": ["w1", tokens(5000)]}, "exceeds the available context size"),
        ({"prompt": ["a" * 4000] * 130}, "tokens together"),
        ({"prompt": [tokens(3000)] * 2, "echo": True, "logprobs": 100}, "500000 log prob"),
        ({"echo": True, "logprobs": 1, "stream": True}, "not supported in a stream"),
    ],
)
def test_a_request_past_a_limit_is_refused_before_any_of_it_runs(daemon, fields, words):
    before = daemon.metric("requests_total")
    response = daemon.http.post(TEXT, json={"prompt": "w1"} | fields)
    assert (response.status_code, words in response.text) == (400, True), response.text
    assert daemon.metric("requests_total") == before


def test_progress_runs_from_what_was_cached_to_the_whole_prompt(daemon):
    fields = {"max_tokens": 1, "return_progress": True, "timings_per_token": True}
    chunks = daemon.stream(TEXT, prompt=tokens(1200, 5), **fields)
    assert "predicted_per_second" in chunks[0]["timings"]
    marks = [each["prompt_progress"] for each in chunks if "prompt_progress" in each]
    processed = [each["processed"] for each in marks]
    assert (processed[0], processed[-1]) == (marks[0]["cache"], 1200)
    assert sorted(set(processed)) == processed != processed[:2]


def test_lm_eval_can_tokenize_here(daemon):
    eos = daemon.http.get("/tokenizer_info").json()["eos_token"]
    found = daemon.post("/tokenize", prompt=eos, add_special_tokens=False)["tokens"]
    assert (found, daemon.post("/detokenize", tokens=found)["prompt"]) == ([2], "</s>")


def test_llama_servers_series_agree_with_ours(daemon):
    daemon.complete(tokens(8) * 4, max_tokens=30, ignore_eos=True)
    families = text_string_to_metric_families(daemon.http.get("/metrics").text)
    series = {each.name: each.value for family in families for each in family.samples}
    names = ["prompt_tokens", "prompt_tokens_cached", "spec_decode_num_accepted_tokens"]
    for theirs, ours in [
        *zip(names, names, strict=True),
        ("tokens_predicted", "generation_tokens"),
    ]:
        assert series[f"llamacpp:{theirs}_total"] == series[f"spectune_{ours}_total"]
    assert series["llamacpp:predicted_tokens_seconds"] > 0


def test_infill_keeps_the_text_nearest_the_cursor(coder):
    body = {"input_prefix": "a" * 10**6 + "b", "input_suffix": "c" + "d" * 10**6, "prompt": "x"}
    answer = coder.post("/infill", input_extra=[{"text": "y" * 10**6 + "z"}], **body)
    extra, _, around = answer["prompt"].partition("<s>")
    assert around.replace("▁", "") == f"{FIM[0]}{'a' * 47}bx{FIM[1]}c{'d' * 6}{FIM[2]}"
    assert (extra[-2:], answer["content"]) == ("yz", "".join(CODE))


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"n_indent": 1}, "if a:\n  b\n\tc\n d\n"),
        ({"n_indent": 2}, "if a:\n  b\n\t"),
        ({"t_max_predict_ms": 1e-9}, "if a:\n"),
    ],
)
def test_an_editor_can_end_an_answer_at_a_line(coder, fields, text):
    body = {"input_prefix": "a", "input_suffix": "", "response_fields": ["content", "stop_type"]}
    assert coder.post("/infill", **body, **fields) == {"content": text, "stop_type": "limit"}


def test_infill_and_slots_say_why_they_are_not_there(daemon, coder):
    infill = daemon.http.post("/infill", json={"input_prefix": "a", "input_suffix": "b"})
    assert (infill.status_code, "by this model" in infill.text) == (501, True)
    assert "--no-slots" in coder.http.get("/slots").text


@pytest.mark.parametrize(
    ("origin", "is_allowed"),
    [
        ("http://localhost:3000", True),
        ("https://127.0.0.1", True),
        ("http://[::1]:5173", True),
        ("http://localhost.other.example", False),
        ("http://localhost:3000@other.example", False),
    ],
)
def test_a_page_on_another_port_of_this_machine_may_call(daemon, origin, is_allowed):
    headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    for answer in (
        daemon.http.options(TEXT, headers=headers),
        daemon.http.get("/models", headers=headers),
    ):
        allowed = answer.headers.get("access-control-allow-origin")
        assert (answer.status_code, allowed) == ((200, origin) if is_allowed else (403, None))
