"""Several clients and long conversations, on a real daemon."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support import tiny
from support.daemon import eventually, spectune

ENDLESS = {"ignore_eos": True, "max_tokens": 200}


def words(count, start=0):
    return [259 + (start + number * number) % 61 for number in range(count)]


@pytest.mark.parametrize("flags", [[], ["-np", 1], ["--cache-ram", 0]], ids=str)
def test_the_second_turn_of_4000_tokens_prefills_only_its_new_ones_after_a_side_request(
    serve, tmp_path, flags
):
    model = tiny.write_llama(tmp_path / "long.gguf", context=8192)
    daemon = serve("-m", model, "-md", model, "-t", 1, *flags)
    messages = [{"role": "user", "content": "Read on. " * 370}]
    request = {"max_tokens": 5, "logit_bias": {"270": 100}}
    first = daemon.chat(messages, **request)
    daemon.chat("Give this conversation a title.", **request)
    messages += [first["choices"][0]["message"], {"role": "user", "content": "Go on."}]
    timings = daemon.chat(messages, **request)["timings"]
    assert timings["cache_n"] >= first["usage"]["prompt_tokens"] >= 4000
    assert timings["prompt_n"] < 150


def test_requests_that_outgrow_the_context_together_each_get_the_text_they_get_alone(
    serve, tiny_model
):
    def text(prompt):
        answer = daemon.complete(prompt, **ENDLESS)
        assert answer["usage"]["completion_tokens"] == 200
        return answer["choices"][0]["text"]

    daemon = serve(
        "-m", tiny_model, "-md", tiny_model, "-t", 1, "-c", 512, "-ctk", "f32", "-ctv", "f32"
    )
    prompts = [words(100, start) for start in range(6)]
    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(text, prompts))
    assert together == list(map(text, prompts))


def test_a_second_request_is_answered_while_the_first_still_streams(serve, small_model):
    daemon = serve("-m", small_model)
    body = {"prompt": "1, 2, 3,", "ignore_eos": True, "stream": True, "temperature": 0}
    with daemon.http.stream("POST", "/v1/completions", json=body):
        eventually(lambda: daemon.metric("generation_tokens_total"))
        assert daemon.complete("a, b, c, d,", max_tokens=3)["choices"][0]["text"] == " e, f"
        assert daemon.metric("requests_running") == 1


def test_a_datastore_drafts_and_one_from_another_vocabulary_is_refused(
    serve, small_model, tiny_model, tmp_path
):
    request = {"prompt": "The twelve months of the year are", "max_tokens": 24}
    text = serve("-m", small_model, "--no-tune").complete(**request)["choices"][0]["text"]
    (tmp_path / "notes.txt").write_text((request["prompt"] + text + "\n") * 20)
    store = tmp_path / "notes.store"
    spectune(
        "datastore", "build", "-m", small_model, "-o", store, tmp_path / "notes.txt", check=True
    )
    daemon = serve("-m", small_model, "--datastore", store)
    assert daemon.complete(**request)["choices"][0]["text"] == text
    assert daemon.metric("drafter_accepted_tokens_total", drafter="datastore") > 8
    refused = spectune("serve", "--port", 0, "-m", tiny_model, "--datastore", store)
    assert (refused.returncode, str(store) in refused.stderr) == (78, True)
