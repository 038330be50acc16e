"""The samplers beyond the usual five, through the daemon."""

from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import replace

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spectune.runtime.backends.llama.model.weights import Weights
from spectune.runtime.backends.llama.samplers import with_chain
from spectune.runtime.sampling.sampler import Sampler
from spectune.runtime.sampling_params import BANNED, STAGES, Sampling
from spectune.tuner.config.sampling import SamplingConfig
from support import peer, tiny
from support.daemon import Daemon

PROMPT = "The cat sat on the mat. The cat sat on the mat. The cat sat on the"
SETTINGS = [
    {"dry_multiplier": 3, "dry_allowed_length": 1},
    {"dry_multiplier": 3, "dry_sequence_breakers": ["cat", "on the"]},
    {"xtc_probability": 0.5, "xtc_threshold": 0.01, "min_p": 0, "top_p": 1},
    {"typical_p": 0.01},
    {"samplers": ["top-k", "xtc", "temp"], "xtc_probability": 1, "xtc_threshold": 0.01},
    {"mirostat": 2, "temperature": 1.5},
    {"mirostat": 1, "temperature": 1.5},
    {"samplers": "ka", "adaptive_target": 0.2},
]
"""Each either ends in a greedy choice or draws with llama.cpp's own generator."""


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, small_model):
    flags = "-m", small_model, "--kernels", "stock", "-fa", "off", "-np", 1, "-c", 512
    daemon = Daemon(tmp_path_factory.mktemp("samplers"), *flags)
    yield daemon
    daemon.kill()


@pytest.fixture(scope="module")
def vocabulary(small_model):
    weights = Weights(small_model)
    yield weights.vocabulary
    del weights


def text(http, **settings):
    body = {"prompt": PROMPT, "n_predict": 12, "temperature": 0, "seed": 5, "ignore_eos": True}
    return http.post("/completion", json=body | settings).raise_for_status().json()["content"]


def test_each_gives_llama_servers_text(daemon, llama_server, small_model, tmp_path):
    flags = "-m", small_model, "-fa", "off", "-np", 1, "-c", 512
    with peer.running(llama_server, tmp_path / "log", *flags) as http:
        theirs = [text(http, cache_prompt=False, **each) for each in SETTINGS]
    plain = {"speculative.n_max": 0, "cache_prompt": False}
    assert [text(daemon.http, **plain, **each) for each in SETTINGS] == theirs
    assert text(daemon.http) not in theirs


def test_no_draft_changes_the_text(serve, tiny_model):
    daemon = serve("-m", tiny_model, "-md", tiny_model)
    for settings in [*SETTINGS, {"top_n_sigma": 1}, {"dynatemp_range": 0.5}]:
        settings = {"temperature": 0.9, "n_predict": 30} | settings
        texts = {text(daemon.http, **settings, **{"speculative.n_max": n}) for n in (0, 2, 7)}
        assert len(texts) == 1, settings
    assert daemon.metric("drafter_accepted_tokens_total", drafter="model") > 0


def test_the_ggufs_own_defaults_and_bans_come_under_the_flags(serve, tmp_path):
    def recommend(writer):
        writer.add_float32("general.sampling.penalty_repeat", 1.25)
        writer.add_float32("general.sampling.xtc_probability", 0.5)
        writer.add_float32("general.sampling.top_p", 7)
        writer.add_string("general.sampling.sequence", "top_k;penalties;temperature")
        writer.add_key_value(
            "tokenizer.ggml.suppress_tokens",
            [70],
            gguf.GGUFValueType.ARRAY,
            gguf.GGUFValueType.INT32,
        )

    model = tiny.write_llama(tmp_path / "m.gguf", extra=recommend)
    breakers = "--dry-sequence-breaker", ",", "--dry-sequence-breaker", "\\n"
    daemon = serve("-m", model, "--xtc-probability", 0, "-l", "70+90", "-l", "71+50", *breakers)
    answer = daemon.post("/completion", prompt="a", n_predict=1, return_tokens=True)
    expected = {
        "repeat_penalty": 1.25,
        "xtc_probability": 0,
        "top_p": 0.95,
        "samplers": ["top_k", "penalties", "temperature"],
        "dry_sequence_breakers": [",", "\n"],
    }
    assert answer["generation_settings"] | expected == answer["generation_settings"]
    assert answer["tokens"] == [71]


@pytest.mark.parametrize(
    "written", ["kpt", "top_k;top_p;temperature", "Top-K, nucleus; tfs_z;temp"]
)
def test_an_order_may_be_written_in_each_of_llama_servers_ways(written):
    assert SamplingConfig(samplers=written).samplers == ("top_k", "top_p", "temperature")


def test_the_chain_draws_what_our_own_samplers_draw(vocabulary):
    logits = np.random.default_rng(0).normal(0, 2.5, vocabulary.size).astype(np.float32)
    usual = Sampling(seed=3, repeat_penalty=1.3, logit_bias={int(logits.argmax()): BANNED})
    chained = with_chain(replace(usual, samplers=(*usual.samplers, "top_k")), vocabulary)
    ours, theirs, history = Sampler(usual), Sampler(chained), [1]
    for _ in range(50):
        token = ours.sample(logits, history)
        assert theirs.sample(logits, history) == token
        history.append(token)


extremes = st.sampled_from([0, 1e-30, 0.5, 1])
any_sampling = st.builds(
    Sampling,
    temperature=st.sampled_from([0, 1e-30, 1, 1000]),
    top_k=st.sampled_from([-5, 0, 1, 300, 2**70]),
    top_p=extremes,
    min_p=extremes,
    typical_p=extremes,
    xtc_probability=extremes,
    xtc_threshold=extremes,
    top_n_sigma=extremes,
    min_keep=st.sampled_from([0, 2, 2**31 - 1]),
    repeat_last_n=st.sampled_from([-1, 0, 2**70]),
    repeat_penalty=st.sampled_from([0.001, 1000]),
    dry_multiplier=st.sampled_from([0, 0, 0, 100]),
    dry_base=st.sampled_from([0, 1, 100]),
    dry_penalty_last_n=st.sampled_from([-1, 1, 2**70]),
    dry_sequence_breakers=st.lists(st.text() | st.just("a" + "語" * 20), max_size=2).map(tuple),
    dynatemp_range=extremes,
    mirostat=st.sampled_from([0, 0, 0, 1, 2]),
    adaptive_target=extremes,
    samplers=st.lists(st.sampled_from(list(STAGES.values())), max_size=8).map(tuple),
    seed=st.integers(-(2**70), 2**70),
)


@given(any_sampling, st.sampled_from([0, 1, 2, 3000]), st.sampled_from([-np.inf, np.nan]))
def test_any_settings_and_any_row_give_a_token(vocabulary, sampling, allowed, rest):
    logits = np.full(vocabulary.size, rest, np.float32)
    logits[100 : 100 + allowed] = np.random.default_rng(0).normal(0, 9, allowed)
    sampler, history = Sampler(with_chain(sampling, vocabulary)), [100] * 50
    for _ in range(3):
        with np.errstate(invalid="ignore"):
            history.append(sampler.sample(logits, history))
        assert 0 <= history[-1] < vocabulary.size


def test_requests_with_many_breakers_hold_up_no_others(daemon):
    """Each of those takes a hundred times as long to prepare as the usual breakers do."""
    many = [f"s{number}{'é' * 18}" for number in range(64)]
    with ThreadPoolExecutor(4) as pool:
        settings = {"dry_multiplier": 1, "dry_sequence_breakers": many, "n_predict": 1}
        slow = [pool.submit(text, daemon.http, **settings) for _ in range(4)]
        wait(slow, return_when=FIRST_COMPLETED)
        assert text(daemon.http, n_predict=1) == text(daemon.http, n_predict=1, dry_multiplier=0.01)
        assert not all(each.done() for each in slow)


def test_dry_is_one_stage(daemon):
    response = daemon.http.post("/completion", json={"prompt": "a", "samplers": ["dry"] * 2})
    assert response.status_code == 400
    assert "name dry at most once" in response.text
