import io
import itertools
import json
import random
import shutil
import stat
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st

from spectune.runtime.backends.llama.ggml.matrix import TokenRows
from spectune.runtime.backends.llama.hidden import FINAL
from spectune.runtime.drafters.learned.file import HeadFile, read_head, write_head
from spectune.runtime.drafters.learned.mentions import mentions
from spectune.runtime.errors import ConfigError
from spectune.runtime.plan import Plan
from spectune.runtime.request import Request
from spectune.runtime.sampling_params import GREEDY, Sampling
from spectune.tuner.config import Config
from spectune.tuner.loading import models
from spectune.tuner.loading.learned import origin_of
from spectune.tuner.loading.setup import learned_head_path
from spectune.tuner.policy.drafting.rules import FixedRule, NoDraft
from spectune.tuner.policy.tuner import Tuner
from spectune.tuner.training.batches import Positions
from spectune.tuner.training.batches import run as run_network
from spectune.tuner.training.dataset import Dataset
from spectune.tuner.training.ensemble import members_of, merged
from spectune.tuner.training.gradients import loss_and_gradients
from spectune.tuner.training.run import train
from support import families
from support.daemon import spectune
from support.engines import run, run_together, run_tuned, tokens_of

ENDLESS = replace(GREEDY, logit_bias={2: -100})
OFF, DRAFTING = Plan("off", NoDraft()), Plan("n3", FixedRule("learned", 3, 0.0))


def taught(folder, writer, seconds=2000):
    """Its clock ticks a second each time that it is read, so the machine's pace does not matter."""
    config = Config(
        model=writer(folder / "model.gguf"),
        state_dir=folder,
        cache_dir=folder,
        threads=1,
        tuner_seed=0,
    )
    path, clock = learned_head_path(folder, config.model), partial(next, itertools.count())
    return (
        config,
        path,
        train(config, models.settle(config).target, path, seconds, None, clock=clock).head,
    )


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return taught(tmp_path_factory.mktemp("head"), families.write_qwen)


def request(step=7, max_tokens=60, sampling=ENDLESS):
    return Request((1, *(3 + step * at % 311 for at in range(40))), max_tokens, sampling)


def test_it_learns_to_foretell_its_target_and_serve_finds_it(trained):
    config, path, head = trained
    assert head.header.acceptance[0] > 0.5
    assert len(head.header.taps) == 2
    loaded = models.load(config)
    assert loaded.setup.learned_head == path
    assert loaded.setup.key() != models.settle(config.model_copy(update={"mtp": False})).key()
    engine = loaded.engine(config)
    requests = [request(3), request(5), request(11, sampling=Sampling(seed=1))]
    for each, rounds in run_together(engine, requests, lambda _: DRAFTING).items():
        assert tokens_of(rounds) == tokens_of(run(engine, each, OFF))
        assert sum(one.accepted for one in rounds) > 12
        outcomes = [outcome for one in rounds for outcome in one.outcomes]
        positions = [e.position for e in outcomes if e.proposal.drafter == "learned"]
        assert positions == sorted(set(positions))
        # Another request's prefill leaves no states, and so neither drafts nor outcomes.
        undrafted = {one.index for one in rounds if not one.draft.nodes}
        assert set(range(positions[0], positions[-1])) <= set(positions) | undrafted


@pytest.mark.parametrize("on_device", [False, True])
def test_a_model_that_hides_its_layers_gets_one_from_its_final_state(tmp_path, on_device):
    config, _, head = taught(tmp_path, families.write_sliding, 300)
    assert head.header.taps == (FINAL,)
    engine = models.load(config.model_copy(update={"backend_sampling": on_device})).engine(config)
    tuner = Tuner(Config(tuner_seed=0), engine.traits)
    for each in request(3, 150), request(5, 150):
        assert tokens_of(run_tuned(engine, each, tuner)) == tokens_of(run(engine, each, OFF))
    assert sum(len(each.draft.nodes) for each in run(engine, request(), DRAFTING)) > 30


def test_the_gradients_are_the_slopes_of_the_loss(trained):
    config, _, head = trained
    weights = models.settle(config).target.load()
    dataset = Dataset(next((config.cache_dir / "lessons").iterdir()), origin_of(weights))
    examples = Positions(dataset.examples(head.header.sources)[:3], TokenRows.of(weights))
    network = replace(
        head.network, parameters={n: e.astype(float) for n, e in head.network.parameters.items()}
    )
    at = (examples.earlier > 1).nonzero()[0][:40]
    batch, tokens = examples.batch(network, at, 1 + at % 2), np.arange(320, dtype=np.int32)
    measure = partial(loss_and_gradients, network, examples, at, batch, tokens)
    loss, gradients = measure()
    for name, values in network.parameters.items():
        direction = np.random.default_rng(0).normal(0, 1e-7, values.shape)
        values += direction
        assert measure()[0] - loss == pytest.approx((gradients[name] * direction).sum(), rel=0.01)
        values -= direction


def test_an_ensemble_comes_apart_as_it_was_merged(trained):
    _, path, _ = trained
    head = read_head(path)
    members = members_of(head.network, head.header.members)
    assert len(members) == 4
    assert not np.allclose(members[0].parameters["up"], members[1].parameters["up"])
    for name, values in merged(members).parameters.items():
        assert np.allclose(values, head.network.parameters[name])


def test_a_merged_network_predicts_what_its_like_members_do(trained):
    config, _, head = trained
    weights = models.settle(config).target.load()
    dataset = Dataset(next((config.cache_dir / "lessons").iterdir()), origin_of(weights))
    examples = Positions(dataset.examples(head.header.sources)[:3], TokenRows.of(weights))
    at = (examples.earlier > 2).nonzero()[0][:40]
    member = members_of(head.network, 4)[1]

    def forecast(network):
        return run_network(network, examples.batch(network, at, 1 + at % 3)).forecast

    assert np.allclose(forecast(merged([member] * 3)), forecast(member), atol=1e-3)


def test_going_on_keeps_the_members_and_what_they_knew(trained, tmp_path):
    config, path, head = trained
    copy, clock = shutil.copy(path, tmp_path / "head.npz"), partial(next, itertools.count())
    config = config.model_copy(update={"cache_dir": tmp_path})
    later = train(config, models.settle(config).target, copy, 400, None, clock=clock).head
    assert later.header.members == 4
    for name in "entry", "up":
        before, after = head.network.parameters[name], later.network.parameters[name]
        assert np.corrcoef(before.ravel(), after.ravel())[0, 1] > 0.8


@given(st.lists(st.integers(0, 4), min_size=1, max_size=30))
def test_a_mention_is_ranked_by_the_longest_ending_that_it_followed(text):
    found = mentions(np.array(text, np.int32))
    assert sorted(found.tokens) == sorted(set(text))
    for token, kind in zip(*found, strict=True):
        places = [at for at, each in enumerate(text) if each == token]
        matches = [
            n for at in places for n in range(1, min(at, 5) + 1) if text[at - n : at] == text[-n:]
        ]
        rank = 1 + max(matches) if matches else places[-1] >= len(text) - 8
        assert kind == (14 if token == text[-1] else 2 * rank + (len(places) > 1))


def test_any_damage_to_its_file_is_an_error_that_names_it(trained, tmp_path):
    _, path, head = trained
    data, damaged, chance = path.read_bytes(), tmp_path / "damaged.npz", random.Random(0)
    cases = [b"", b"GGUF", data[:-30], data[: len(data) // 2]]
    first = data.index(head.network.parameters["entry"].astype("f2").tobytes())
    for at in (first + chance.randrange(4096) for _ in range(20)):
        cases.append(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
    for changes in {"spread": -head.network.spread}, {"mean": head.network.mean[1:]}:
        write_head(file := io.BytesIO(), HeadFile(head.header, replace(head.network, **changes)))
        cases.append(file.getvalue())
    for case in cases:
        damaged.write_bytes(case)
        with pytest.raises(ConfigError, match=r"damaged\.npz: it is damaged"):
            read_head(damaged)
    with damaged.open("wb") as file:
        write_head(file, HeadFile(head.header.model_copy(update={"version": 2}), head.network))
    with pytest.raises(ConfigError, match="a later spectune wrote it"):
        read_head(damaged)


def test_another_models_head_is_refused_if_named_and_passed_over_if_found(
    trained, tiny_model, tmp_path
):
    config = Config(model=tiny_model, state_dir=tmp_path)
    with pytest.raises(
        ConfigError, match=r"learned for 'model\.gguf', and .*tiny\.gguf is another"
    ):
        models.load(config.model_copy(update={"head": trained[1]}))
    shutil.copy(trained[1], learned_head_path(tmp_path, tiny_model))
    assert not models.load(config).learned


def write_corpus(path, seed):
    chance = random.Random(seed)
    path.write_text(" ".join(f"w{chance.randrange(60)}" for _ in range(1000)))
    return path


@pytest.fixture
def head_train(tiny_model, tmp_path):
    flags = ["-m", tiny_model, "-t", 1, "--state-dir", tmp_path / "state", "--cache-dir", tmp_path]
    return partial(spectune, "head", "train", *flags)


def test_the_command_reads_a_corpus_resumes_and_the_daemon_serves_the_result(
    head_train, serve, tiny_model, tmp_path
):
    (tmp_path / "short.txt").write_text("w1")
    assert "too little text" in head_train("--corpus", tmp_path / "short.txt").stderr
    corpus, counts = write_corpus(tmp_path / "corpus.txt", 0), []
    for _ in range(2):
        result = head_train("--corpus", corpus)
        assert "token 1" in result.stdout
        assert "Fitting" in result.stderr
        counts.append(len(list(tmp_path.glob("lessons/**/*.npz"))))
    assert counts[1] == counts[0] + 1
    (path,) = tmp_path.glob("state/head-*.npz")
    for each in path, *tmp_path.glob("lessons/**/*.npz"):
        assert stat.S_IMODE(each.stat().st_mode) == 0o600
    header = json.loads(spectune("head", "info", path, "--json").stdout)
    assert (header["version"], header["model"]) == (1, "tiny.gguf")
    daemon = serve("-m", tiny_model, "-t", 1, "--no-tune")
    assert daemon.complete("w1 w2", max_tokens=40, ignore_eos=True)["timings"]["draft_n"]
    assert daemon.http.get("/status").json()["head"]["taught_tokens"] == header["taught_tokens"]
    assert daemon.stop() == 0


def test_a_head_is_taught_only_what_its_command_names(head_train, tmp_path):
    private = write_corpus(tmp_path / "private.txt", 0)
    public = write_corpus(tmp_path / "public.txt", 1)
    first, second = tmp_path / "first.npz", tmp_path / "second.npz"
    head_train("--corpus", private, "--head", first)
    before = first.read_bytes()

    refused = head_train("--corpus", public, "--head", first)
    assert (refused.returncode, "--continue" in refused.stderr) == (78, True)
    assert first.read_bytes() == before

    head_train("--corpus", public, "--head", second)
    alone, other = read_head(second).header, read_head(first).header
    assert set(alone.sources).isdisjoint(other.sources)
    assert alone.taught_tokens < 1.5 * other.taught_tokens

    assert head_train("--corpus", public, "--head", first, "--continue").returncode == 0
    both = read_head(first).header
    assert both == other or set(both.sources) == {*alone.sources, *other.sources}


def test_a_head_that_cannot_be_written_fails_before_the_training(head_train, tmp_path):
    (tmp_path / "file").touch()
    refused = head_train("--head", tmp_path / "file" / "head.npz")
    assert (refused.returncode, "Cannot write the head" in refused.stderr) == (78, True)
    with FileLock(tmp_path / ".head.npz.lock"):
        busy = head_train("--head", tmp_path / "head.npz")
    assert (busy.returncode, "Another `spectune head train`" in busy.stderr) == (1, True)
    assert not list(tmp_path.glob("lessons/**/*.npz"))


def test_a_bad_file_in_a_corpus_folder_is_named_and_left_out(head_train, tmp_path):
    (folder := tmp_path / "corpus").mkdir()
    write_corpus(folder / "good.txt", 0)
    (folder / "latin.txt").write_bytes("café au lait".encode("latin-1"))
    result = head_train("--corpus", folder)
    assert result.returncode == 0
    assert "latin.txt is not UTF-8" in result.stderr
