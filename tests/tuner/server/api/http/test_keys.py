"""Two keys share nothing but the machine. On a real daemon."""

import pytest

from support import chat
from support.daemon import Daemon, eventually

FIRST, SECOND = "first key", "second key"
"""They end alike, which must not make them one."""
OPENING = [1, *range(20, 60)]


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    model = chat.write_model(folder / "model.gguf", chat.HERMES)
    daemon = Daemon(folder, "-m", model, "-md", model, "-t", 1, "--api-key", f"{FIRST},{SECOND}")
    yield daemon
    daemon.kill()


def post(daemon, key, route, **body):
    headers = {"Authorization": f"Bearer {key}"}
    return daemon.http.post(route, json={"temperature": 0, **body}, headers=headers)


def cached(daemon, key, prompt, **body):
    answer = post(daemon, key, "/completion", prompt=prompt, n_predict=2, **body).json()
    return answer["timings"]["cache_n"]


def test_a_guess_at_another_keys_prompt_gives_nothing_away(daemon):
    secret = [*OPENING, 70, 71, 72, 5]
    cached(daemon, FIRST, secret)
    assert cached(daemon, SECOND, [*OPENING, 80, 81, 82, 5]) == 0
    wrong = cached(daemon, SECOND, [*OPENING, 90, 91, 92, 5])
    assert cached(daemon, SECOND, secret) == wrong == len(OPENING)
    assert cached(daemon, FIRST, secret) == len(secret) - 1


def test_a_salt_divides_one_keys_cache(daemon):
    prompt = [1, *range(100, 140)]
    counts = [cached(daemon, FIRST, prompt, cache_salt=salt) for salt in "abab"]
    assert counts == [0, 0, 40, 40]
    assert cached(daemon, SECOND, prompt, cache_salt="a") == 0


def test_cache_prompt_turns_reuse_off_for_a_request_or_by_default(daemon, serve, tiny_model):
    prompt = [*range(149, 190)]
    assert [cached(daemon, FIRST, prompt, cache_prompt=each) for each in (True, False)] == [0, 0]
    plain = serve("-m", tiny_model, "-t", 1, "--no-cache-prompt")
    counts = [cached(plain, FIRST, prompt, cache_prompt=each) for each in (None, None, True)]
    assert counts == [0, 0, 40]


def test_the_pages_route_shares_no_prompt_between_keys(daemon):
    def prefilled(key):
        before = daemon.metric("prompt_tokens_total")
        post(daemon, key, "/generate", prompt="w5 w6 w7 " * 9, mode="auto", max_new_tokens=2)
        return daemon.metric("prompt_tokens_total") - before

    first, second, again = prefilled(FIRST), prefilled(SECOND), prefilled(SECOND)
    assert min(first, second) > 100 > again


def test_a_slot_shows_its_work_only_to_the_key_whose_work_it_is(daemon):
    def busy_slots(key):
        slots = daemon.http.get("/slots", headers={"X-Api-Key": key}).json()
        return [each for each in slots if each["is_processing"]]

    endless = {"prompt": ["w1"] * 1000, "ignore_eos": True, "n_predict": 500, "stream": True}
    with daemon.http.stream("POST", "/completion", json=endless, headers={"X-Api-Key": FIRST}):
        assert "n_prompt_tokens" in eventually(lambda: busy_slots(FIRST))[0]
        assert "n_prompt_tokens" not in eventually(lambda: busy_slots(SECOND))[0]


def test_an_item_can_be_referred_to_by_the_key_that_it_was_written_for(daemon):
    def respond(key, items, **more):
        return post(daemon, key, "/v1/responses", input=items, max_output_tokens=6, **more)

    question = {"role": "user", "content": "w1"}
    (item,) = respond(FIRST, [question]).json()["output"]
    whole = respond(FIRST, [question, item, question]).json()["usage"]["input_tokens"]
    for reference in {"type": "item_reference", "id": item["id"]}, {"id": item["id"]}:
        items = [question, reference, question]
        assert respond(FIRST, items).json()["usage"]["input_tokens"] == whole
        counted = post(daemon, FIRST, "/v1/responses/input_tokens", input=items)
        assert counted.json()["input_tokens"] == whole
        assert "is not known" in respond(SECOND, items).json()["error"]["message"]

    (unstored,) = respond(FIRST, [question], store=False).json()["output"]
    assert respond(FIRST, [{"id": unstored["id"]}]).status_code == 400
