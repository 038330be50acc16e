"""Conversations come back from disk on every family, and whatever goes wrong costs a prefill."""

import errno
import random
import shutil
import sqlite3
import threading
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import pytest
from structlog.testing import capture_logs

from spectune.runtime.kvcache.blocks import blocks_of
from spectune.runtime.kvcache.conversation import Conversation, Origin
from spectune.runtime.request import Request
from spectune.tuner.config import Config
from spectune.tuner.conversations import block_file
from spectune.tuner.conversations.catalog import Catalog
from spectune.tuner.conversations.folder import Folder
from spectune.tuner.conversations.identity import Identity, identity_of
from spectune.tuner.conversations.store import ConversationStore
from spectune.tuner.loading import models
from support import families, heads, tiny
from support.engines import (
    UNENDING,
    fixed,
    letter_engine,
    letters,
    one_step,
    prefill_of,
    run,
    run_together,
    tokens_of,
)
from support.exact import ENDLESS, assert_is_the_targets_own, words

WRITERS = {"attention": tiny.write_llama} | families.WRITERS
RELEASED = Path(__file__).parents[2] / "data" / "conversations-v1"
MODEL = Identity("model", "")
TEXT = letters(0, 1000)

every_family = pytest.mark.parametrize("family", WRITERS)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "slots"


@pytest.fixture
def start(tmp_path, folder):
    """Returns an engine on a real model, and a function that stops it as the daemon does."""

    def start(write, **settings):
        path = tmp_path / "model.gguf"
        defaults = {"ctx_size": 2048, "ubatch_size": 128, "threads": 1, "state_dir": tmp_path}
        config = Config(model=path if path.exists() else write(path), **defaults | settings)
        loaded = models.load(config)
        store = ConversationStore(Folder(folder, 2**30), identity_of(loaded.setup))
        engine = loaded.engine(config, store)
        return engine, lambda: stop(engine, store)

    return start


def stop(engine, store):
    engine.cache.close()
    store.close()


def day(folder, *prompts, limit_bytes=2**30, identity=MODEL, owner="key"):
    """Runs a daemon's whole life on the letter model. Returns each prompt's prefill."""
    store = ConversationStore(Folder(folder, limit_bytes), identity)
    engine = letter_engine(disk=store)
    counts = []
    for prompt in prompts:
        request = Request(prompt, 5, UNENDING, owner=owner)
        rounds = run(engine, request, fixed())
        assert tokens_of(rounds) == tokens_of(run(letter_engine(), request, fixed()))
        counts.append(prefill_of(rounds))
    stop(engine, store)
    return counts


def files(folder, pattern="*"):
    return sorted(path for path in folder.rglob(pattern) if path.is_file())


@pytest.mark.device
@every_family
def test_after_a_restart_the_next_turn_prefills_only_its_end(start, family):
    engine, shut_down = start(WRITERS[family])
    first = Request(tuple(words(0, 700)), 20, ENDLESS)
    history = (*first.prompt, *tokens_of(run(engine, first, fixed())))
    shut_down()
    second = Request((*history, *words(1, 30)), 20, ENDLESS)
    rounds = run(start(WRITERS[family])[0], second, fixed())
    assert prefill_of(rounds) == 1 + 30

    with_no_restart = start(WRITERS[family])[0]
    run(with_no_restart, Request(first.prompt, 20, ENDLESS, reuses_cache=False), fixed())
    assert tokens_of(rounds) == tokens_of(run(with_no_restart, second, fixed()))


@pytest.mark.device
@every_family
@pytest.mark.parametrize("seed", range(2))
def test_any_mixture_of_chats_over_all_tiers_and_restarts_is_exact(start, family, seed):
    rng = random.Random(seed)
    settings = {"parallel": [1, 3][seed], "cache_ram": rng.choice([0, 1])}
    reference = start(WRITERS[family])[0].target
    engine, shut_down = start(WRITERS[family], **settings)
    system = (1, *words(seed, 400), 2)
    run(engine, Request((*system, *words(9, 50)), 1, ENDLESS), fixed())
    chats = [system] * 4
    for turn in range(6):
        asked = {}
        for number in rng.sample(range(4), 3):
            prompt = (*chats[number], 1, *words(rng.random(), rng.choice([20, 150])), 2)
            asked[Request(prompt, rng.randint(1, 12), ENDLESS)] = number
        rounds = run_together(engine, asked, lambda _: fixed(), every=rng.randint(1, 3))
        for request, number in asked.items():
            answer = tokens_of(rounds[request])
            assert_is_the_targets_own(reference, request, answer)
            assert prefill_of(rounds[request]) <= len(request.prompt) - len(chats[number]) + 40
            chats[number] = (*request.prompt, *answer)
        if turn % 3 == 1:
            shut_down()
            engine, shut_down = start(WRITERS[family], **settings)
    shut_down()


def test_a_draft_model_comes_back_with_its_conversation(folder):
    widths = []
    for _ in range(2):
        store = ConversationStore(Folder(folder, 2**30), MODEL)
        engine = letter_engine(disk=store)
        engine.add(Request(TEXT, 10, UNENDING))
        steps = []
        while engine.sequences:
            steps.append(one_step(engine, fixed(3)))
        widths.append(sum(run.width for step in steps for run in step.draft_passes))
        stop(engine, store)
    assert widths[0] > len(TEXT)
    assert widths[1] < 50


@pytest.mark.parametrize("name", heads.PAIRS)
def test_a_head_drafts_the_same_after_a_restart(start, tmp_path, name):
    write_target, write_head = heads.PAIRS[name]
    head_path = write_head and write_head(tmp_path / "head.gguf")
    request = Request((1, *words(0, 90)), 12, ENDLESS)
    drafts = []
    for _ in range(2):
        engine, shut_down = start(write_target, model_draft=head_path, parallel=1)
        rounds = run(engine, request, fixed(3, drafter=next(iter(engine.drafters))))
        drafted = [round_.draft.nodes for round_ in rounds if not round_.prefill_tokens]
        drafts.append([[node.token for node in nodes] for nodes in drafted])
        shut_down()
    assert rounds[0].depth > 0
    assert any(drafts[0])
    assert drafts[0] == drafts[1]


def test_the_first_format_still_opens(folder):
    shutil.copytree(RELEASED, folder)
    assert day(folder, (1, 2, 3) * 100) == [1]


def test_files_are_private_and_no_other_key_salt_or_model_finds_them(folder):
    day(folder, TEXT)
    assert all(not path.stat().st_mode & 0o077 for path in [folder, *folder.rglob("*")])
    assert day(folder, TEXT, owner="other") == [1000]
    assert day(folder, TEXT, owner="key salt") == [1000]
    assert day(folder, TEXT, identity=Identity("another", "")) == [1000]
    assert day(folder, TEXT) == [1]
    assert len({path.parent for path in files(folder, "*.block")}) == 2


def test_a_change_to_any_one_matrix_or_to_the_cache_is_another_model(tmp_path):
    path = tiny.write_llama(tmp_path / "model.gguf")

    def identity(**settings):
        return identity_of(models.settle(Config(model=path, state_dir=tmp_path, **settings)))

    first = identity()
    assert identity(threads=1, ctx_size=100, parallel=2) == first
    assert identity(cache_type_k="q8_0") != first
    assert identity(rope_freq_base=5000) != first
    data = bytearray(path.read_bytes())
    data[len(data) * 2 // 3] ^= 1
    path.write_bytes(data)
    assert identity() != first


def test_conversations_share_their_first_blocks_and_a_later_turn_replaces_an_earlier(folder):
    day(folder, TEXT + letters(1, 100), TEXT + letters(2, 100))
    assert len(files(folder, "*.block")) == 3 + 2 + 2
    day(folder, TEXT + letters(1, 130))
    assert len(files(folder, "*.block")) == 3 + 2 + 2
    assert len(files(folder, "*.conversation")) == 2


@pytest.mark.parametrize("pattern", ["*.block", "*.conversation", "*.sqlite"])
@pytest.mark.parametrize("seed", range(8))
def test_a_damaged_file_costs_only_a_prefill(folder, pattern, seed):
    rng = random.Random(seed)
    day(folder, TEXT)
    path = rng.choice(files(folder, pattern))
    data = path.read_bytes()
    place = rng.randrange(len(data))
    flipped = data[:place] + bytes([data[place] ^ 16]) + data[place + 1 :]
    path.write_bytes([b"", data[:place], flipped, rng.randbytes(len(data))][seed % 4])
    with capture_logs() as log:
        (prefilled,) = day(folder, TEXT)
    assert prefilled == 1 or any(line["log_level"] == "warning" for line in log)
    assert day(folder, TEXT) == [1]


def test_a_folder_that_is_emptied_while_the_daemon_runs_fills_again(folder):
    store = ConversationStore(Folder(folder, 2**30), MODEL)
    engine = letter_engine(disk=store)
    shutil.rmtree(folder)
    run(engine, Request(TEXT, 5, UNENDING, owner="key"), fixed())
    stop(engine, store)
    assert day(folder, TEXT) == [1]


def test_a_full_disk_is_logged_once_and_leaves_the_earlier_turn_whole(folder, monkeypatch):
    def fill(path, name, data):
        path.write_bytes(data[:10])
        raise OSError(errno.ENOSPC, "No space left on device")

    day(folder, TEXT)
    before = files(folder)
    with monkeypatch.context() as patch, capture_logs() as log:
        patch.setattr(block_file, "write", fill)
        day(folder, TEXT + letters(1, 900))
    assert ["No space" in line["reason"] for line in log] == [True]
    assert files(folder) == before
    assert day(folder, TEXT) == [1]


def test_a_kill_between_any_two_steps_of_a_write_loses_nothing(folder, tmp_path, monkeypatch):
    transaction = Catalog._transaction
    snapshots = []

    def take_snapshot():
        snapshots.append(shutil.copytree(folder, tmp_path / f"killed-{len(snapshots)}"))

    @contextmanager
    def between_snapshots(catalog):
        take_snapshot()
        with transaction(catalog) as database:
            yield database
        take_snapshot()

    day(folder, TEXT)
    history = (*TEXT, *tokens_of(run(letter_engine(), Request(TEXT, 5, UNENDING), fixed())))
    store = ConversationStore(Folder(folder, 2**30), MODEL)
    engine = letter_engine(disk=store)
    run(engine, Request(history + letters(1, 900), 5, UNENDING, owner="key"), fixed())
    with monkeypatch.context() as patch:
        store.writer.submit(patch.setattr, Catalog, "_transaction", between_snapshots)
        stop(engine, store)

    assert max(len(files(snapshot, "*.conversation")) for snapshot in snapshots) == 2
    assert len(files(folder, "*.conversation")) == 1
    for snapshot in snapshots:
        with capture_logs() as log:
            assert day(snapshot, history) == [1]
        assert log == []


def test_the_folder_stays_within_its_limit_and_the_oldest_goes_first(folder):
    limit_bytes = 100_000
    texts = [letters(seed, 1000) for seed in range(12)]
    for text in texts:
        day(folder, text, texts[0], limit_bytes=limit_bytes)
        held = [*files(folder, "*.block"), *files(folder, "*.conversation")]
        assert sum(path.stat().st_size for path in held) <= limit_bytes
    assert day(folder, texts[0], texts[-1], texts[1]) == [1, 1, 1000]


def test_a_lookup_takes_the_same_work_and_memory_among_many_conversations(folder, monkeypatch):
    store = ConversationStore(Folder(folder, 2**30), MODEL)
    operations = []
    connect = sqlite3.connect

    def counting(*arguments, **options):
        database = connect(*arguments, **options)
        database.set_progress_handler(lambda: operations.append(1), 1)
        return database

    def work_to_find_among(count):
        for seed in range(count):
            tokens = [*TEXT, *letters(seed, 50)]
            blocks = blocks_of("key", tokens)
            origin = Origin("key", len(tokens))
            store.write_conversation(Conversation(origin, tokens, blocks, bytearray(), 0, [], {}))
        store.writer.submit(int).result()
        wanted = [*TEXT, *letters(3, 50)]
        operations.clear()
        with monkeypatch.context() as patch:
            patch.setattr(sqlite3, "connect", counting)
            assert store.find("key", wanted, 1).result().tokens == wanted
            store.writer.submit(int).result()
        return len(operations), tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        few = work_to_find_among(10)
        many = work_to_find_among(200)
    finally:
        tracemalloc.stop()
    assert many[0] <= 1.1 * few[0]
    assert many[1] - few[1] < 190 * len(TEXT)


def test_an_answer_goes_on_while_the_disk_says_nothing(folder):
    day(folder, TEXT)
    store = ConversationStore(Folder(folder, 2**30), MODEL)
    engine = letter_engine(slots=2, disk=store)
    engine.add(Request((1, 2), 30, UNENDING))
    gate = threading.Event()
    for pool in store.writer, store.readers, store.readers:
        pool.submit(gate.wait)
    waiting = Request(TEXT, 5, UNENDING, owner="key")
    engine.add(waiting)
    assert sum(one_step(engine, fixed()).tokens for _ in range(30)) == 30
    gate.set()
    assert one_step(engine, fixed()).rounds[0].depth == len(TEXT) - 1
