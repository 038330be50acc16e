"""Hybrid and sliding-window models start from checkpoints, where a cache alone cannot go back."""

import random
from functools import partial

import pytest

from spectune.runtime.request import Request
from spectune.tuner.config import Config
from spectune.tuner.loading import models
from support import families, peer, tiny
from support.engines import fixed, letter_engine, run, run_together, tokens_of
from support.exact import ENDLESS, assert_is_the_targets_own, words

pytestmark = pytest.mark.device

WRITERS = {
    "sliding-window": partial(families.write_sliding, window=48),
    "hybrid": families.write_jamba,
    "hybrid-with-snapshots": families.write_qwen,
    "recurrent": tiny.write_mamba,
}
TEMPLATE = (
    "{% for m in messages %}{{ '<s>' + m.role + '\n' + m.content + '</s>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<s>assistant\n' }}{% endif %}"
)
START, END = 1, 2
SYSTEM, USER, ASSISTANT, THINK = 3, 4, 5, 6
HEADING = (START, ASSISTANT, THINK)

every_family = pytest.mark.parametrize("family", WRITERS)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reuse")
    return {name: write(folder / f"{name}.gguf") for name, write in WRITERS.items()}


@pytest.fixture
def load(paths, tmp_path):
    def load(family, **settings):
        settings = {"ctx_size": 4096, "ubatch_size": 64, "threads": 1} | settings
        return models.load(Config(state_dir=tmp_path, model=paths[family], **settings))

    return load


def message(role, seed, count):
    return (START, role, *words(seed, count), END)


def read(engine, *messages, max_tokens=20):
    """How many tokens of that chat are prefilled."""
    prompt = (*(token for each in messages for token in each), *HEADING)
    rounds = run(engine, Request(prompt, max_tokens, ENDLESS), fixed())
    return sum(each.prefill_tokens for each in rounds)


def conversation(http):
    """Each answer of an agent's day: its text, its prompt's length and how much of that is read."""
    answers = {}

    def say(role, seed, count):
        return {"role": role, "content": "".join(random.Random(seed).choices("abcdefg", k=count))}

    def ask(name, *messages, **more):
        body = {"messages": messages, "max_tokens": 24, "temperature": 0, **more}
        # Letters alone, so that an answer is valid text.
        body["logit_bias"] = {str(3 + letter): 100 for letter in b"abcdefg"}
        reply = http.post("/v1/chat/completions", json=body).raise_for_status().json()
        text = reply["choices"][0]["message"]["content"]
        answers[name] = text, reply["usage"]["prompt_tokens"], reply["timings"]["prompt_n"]
        return {"role": "assistant", "content": text}

    system, question = say("system", 0, 2000), say("user", 1, 150)
    ask("first chat", system, say("user", 2, 700))
    history = [system, question, ask("new chat", system, question), say("user", 3, 90)]
    ask("side request", say("user", 4, 200))
    ask("follow-up", *history)
    ask("second side request", say("user", 5, 200))
    history += [say("assistant", 6, 10), say("user", 7, 300)]
    ask("rewritten answer", *history)
    ask("same prompt", *history)
    ask("edited question", *history[:-1], say("user", 8, 100))
    ask("short new chat", system, say("user", 9, 5))
    return answers


@pytest.mark.parametrize("family", ["sliding-window", "hybrid", "hybrid-with-snapshots"])
def test_it_reads_at_most_64_tokens_more_than_llama_server(
    llama_server, serve, paths, tmp_path, family
):
    (template := tmp_path / "chat.jinja").write_text(TEMPLATE)
    flags = ["-m", paths[family], "--chat-template-file", template, "-c", 4096, "-t", 1]
    with peer.running(llama_server, tmp_path / "peer.log", *flags) as http:
        theirs = conversation(http)
    ours = conversation(serve(*flags).http)
    afresh = conversation(serve(*flags, "-ctxcp", 0, "-cram", 0, "-np", 1, "--no-tune").http)
    print(*[(name, ours[name][1:], theirs[name][1:]) for name in ours], sep="\n")
    assert afresh["follow-up"][2] > 2000
    for name, (text, length, count) in ours.items():
        assert (text, length) == afresh[name][:2], name
        assert abs(length - theirs[name][1]) <= 1, name
        assert count <= theirs[name][2] + 64, name
    assert ours["new chat"][2] < 150 + 64
    assert ours["follow-up"][2] < 90 + 64


@every_family
@pytest.mark.parametrize("seed", range(3))
def test_any_mixture_of_chats_is_exact_and_reads_little_but_what_is_new(load, family, seed):
    rng, system = random.Random(seed), message(SYSTEM, seed, 300)
    config = Config(parallel=rng.choice([1, 2, 4]))
    engine, reference = load(family, parallel=config.parallel).engine(config), load(family).target
    read(engine, system, message(USER, 0, 50))
    chats = [[system] for _ in range(3)]
    for _ in range(8):
        asked = {}
        for chat in rng.sample(chats, rng.randint(1, 3)):
            chat += [message(USER, rng.random(), rng.choice([2, 20, 90]))]
            prompt = (*(token for each in chat for token in each), *HEADING)
            asked[Request(prompt, rng.randint(1, 30), ENDLESS)] = chat
        side = Request(tuple(words(rng.random(), 70)), 3, ENDLESS)
        rounds = run_together(engine, [*asked, side], lambda _: fixed(), every=rng.randint(1, 4))
        for request, chat in asked.items():
            new = sum(map(len, chat[1:][-2:])) + len(HEADING)
            assert sum(each.prefill_tokens for each in rounds[request]) <= new + 64
            assert_is_the_targets_own(reference, request, answer := tokens_of(rounds[request]))
            with_thinking, without = (*HEADING, *answer), (*HEADING[:-1], *answer[5:])
            chat += [(*rng.choice([with_thinking, without]), END)]


@every_family
def test_a_second_request_with_the_same_prompt_starts_near_its_end(load, family):
    engine, prompt = load(family).engine(Config(cache_ram=0)), tuple(words(1, 600))
    requests = [Request(prompt, 100, ENDLESS) for _ in range(3)]
    rounds = run_together(engine, requests, lambda _: fixed(), every=15)
    assert all(sum(e.prefill_tokens for e in rounds[each]) <= 8 for each in requests[1:])
    for request in requests:
        assert_is_the_targets_own(load(family).target, request, tokens_of(rounds[request]))


@every_family
def test_an_opening_with_no_marker_is_learned_from_where_two_prompts_part(load, family):
    engine, opening = load(family).engine(Config()), words(1, 500)
    counts = [read(engine, opening, words(seed, 400)) for seed in (2, 3, 4)]
    assert counts == [903, 903, 403]


@pytest.mark.parametrize(("spacing", "most"), [(8192, 1200), (300, 600), (0, 310)])
def test_the_spacing_bounds_what_an_edit_in_the_middle_reads_again(load, spacing, most):
    engine = load("hybrid", checkpoint_min_step=spacing).engine(Config())
    chat = [message(USER, seed, 97) for seed in range(20)]
    read(engine, *chat)
    assert most - 300 < read(engine, *chat[:12], message(USER, 99, 297)) <= most + 8


@pytest.mark.parametrize("family", ["sliding-window", "hybrid"])
@pytest.mark.parametrize(("cache_ram", "count"), [(0, 32), (1, 32), (2048, 5)])
def test_checkpoints_stay_within_their_limits_and_the_opening_stays(load, family, cache_ram, count):
    loaded = load(family, ctx_checkpoints=count, checkpoint_min_step=0)
    engine, system = loaded.engine(Config(cache_ram=cache_ram)), message(SYSTEM, 0, 300)
    host_cache, slots, chat = engine.cache.host_cache, loaded.target.checkpoints, []
    for turn in range(40):
        chat = [*chat[: turn % 8 * 6], *(message(USER, 6 * turn + n, 40) for n in range(6))]
        assert read(engine, system, *chat, max_tokens=2) <= 6 * 43 + 64 or not turn
        kept = sum(len(each.state) for own in slots for each in own[:2])
        assert host_cache.held_bytes <= cache_ram * 2**20 + kept
        in_ram = [conversation.checkpoints for conversation in host_cache.conversations]
        assert max(map(len, slots + in_ram)) <= count
    assert bool(host_cache.conversations) == bool(cache_ram)
    assert cache_ram != 1 or host_cache.held_bytes > 2**19


@pytest.mark.parametrize("slots", [1, 4])
def test_side_requests_do_not_evict_a_long_conversation_until_it_is_stale(slots):
    engine, chat = letter_engine(slots=slots, ram_bytes=1100), (1, 2) * 500  # A byte a token.

    def prefilled(prompt):
        return sum(e.prefill_tokens for e in run(engine, Request(prompt, 1, ENDLESS), fixed()))

    prefilled(chat)
    for count, expected in (6, 1), (40, 1000):
        for number in range(count):
            prefilled(tuple(random.Random(number).choices(range(3, 9), k=80)))
        assert prefilled(chat) == expected


def test_a_turn_that_rewrites_the_last_answer_leaves_no_old_copy_in_ram(load):
    engine, chat = load("hybrid").engine(Config()), [message(SYSTEM, 0, 300)]
    for turn in range(4):
        chat.append(message(USER, turn, 40))
        read(engine, *chat, max_tokens=60)
        chat.append(message(ASSISTANT, turn, 10))
    assert not engine.cache.host_cache.conversations
