"""Whatever the cache has done with a prompt's images, the answer is that of a fresh prefill."""

import random
from itertools import combinations

import pytest

from spectune.runtime.request import Request
from spectune.tuner.chat.composer import Composer
from spectune.tuner.config import Config
from spectune.tuner.conversations.folder import Folder
from spectune.tuner.conversations.identity import identity_of
from spectune.tuner.conversations.store import ConversationStore
from spectune.tuner.loading import models
from support import vision
from support.engines import BUSHY, fixed, one_step, prefill_of, run, run_together
from support.exact import ENDLESS

pytestmark = pytest.mark.parametrize("family", vision.FAMILIES)

PICTURES = [vision.base64_of(vision.picture(seed, 160, 112)) for seed in range(3)]
"""With M-RoPE each takes 280 cells, which is more than a batch and more than a block."""


class Seeing:
    def __init__(self, folder, family, *, saves=False, **settings):
        model, projector = folder / "model.gguf", folder / "mmproj.gguf"
        if not model.exists():
            vision.write_pair(folder, family)
        defaults = {"ctx_size": 2048, "ubatch_size": 128, "threads": 1, "n_gpu_layers": 0}
        config = Config(model=model, mmproj=projector, state_dir=folder, **defaults | settings)
        self.models = models.load_to_serve(config)
        self.store = None
        if saves:
            identity = identity_of(self.models.setup)
            self.store = ConversationStore(Folder(folder / "slots", 2**30), identity)
        self.engine = self.models.engine(config, self.store)
        self._composer = Composer(config, self.models.target.weights, self.models.projector)

    def request(self, texts, pictures, **fields):
        tokens, tiles = self._composer.tokenize(texts, pictures, 9999)
        return Request(tuple(tokens), 12, ENDLESS, tiles=tuple(tiles), logprobs=0, **fields)

    def fresh_answer(self, texts, pictures):
        request = self.request(texts, pictures, reuses_cache=False, owner="fresh")
        return pytest.approx(logprobs_of(run(self.engine, request, fixed())), abs=1e-4)

    def stop(self):
        self.engine.cache.close()
        self.store.close()


def logprobs_of(rounds):
    """A random model's tokens hardly depend on a picture, but their probabilities do."""
    return [sampled.logprob for round_ in rounds for sampled in round_.logprobs]


def conversations(seed, count):
    """They often begin alike, and part before, within or after a picture's place."""
    choose = random.Random(seed).choice
    for _ in range(count):
        pictures = [choose(PICTURES[:2]), choose(PICTURES)][: choose([1, 1, 2])]
        texts = [choose(["w1 w2", "w1 " * 90]), *(choose(["w3 w4 w3", "w5"]) for _ in pictures)]
        yield texts, pictures


@pytest.mark.parametrize("seed", range(3))
def test_drafts_shared_prefixes_and_swaps_leave_each_answer_as_it_is(tmp_path, family, seed):
    busy = Seeing(tmp_path, family, parallel=2, ctx_size=1280, model_draft=tmp_path / "model.gguf")
    plain = Seeing(tmp_path, family)
    asked = list(conversations(seed, 10))
    requests = [busy.request(*conversation) for conversation in asked]
    plan = BUSHY if busy.engine.target.branches else fixed(3)
    rounds = run_together(busy.engine, requests, lambda _: plan, every=2)
    for request, conversation in zip(requests, asked, strict=True):
        assert logprobs_of(rounds[request]) == plain.fresh_answer(*conversation)
    assert sum(round_.accepted for answer in rounds.values() for round_ in answer)
    assert busy.models.projector.encoded_tiles < sum(len(pictures) for _, pictures in asked)


def test_pictures_of_one_size_get_answers_of_their_own(tmp_path, family):
    seeing = Seeing(tmp_path, family)
    requests = [seeing.request(["w1", "w2"], [picture]) for picture in PICTURES]
    answers = [logprobs_of(run(seeing.engine, request, fixed())) for request in requests]
    for one, other in combinations(answers, 2):
        assert one != pytest.approx(other, abs=1e-3)
    assert seeing.models.projector.encoded_tiles == len(PICTURES)


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_a_prefill_that_was_cut_short_within_a_picture_does_no_harm(tmp_path, family, steps):
    seeing = Seeing(tmp_path, family, parallel=1)
    conversation = ["w1 " * 20, "w2"], PICTURES[:1]
    for other in [], [(["w9 " * 40, "w2"], PICTURES[1:2])]:
        cut = seeing.request(*conversation, owner=str(len(other)))
        seeing.engine.add(cut)
        for _ in range(steps):
            one_step(seeing.engine, fixed())
        seeing.engine.remove(cut)
        for swapping_it_out in other:
            run(seeing.engine, seeing.request(*swapping_it_out), fixed())
        again = run(seeing.engine, seeing.request(*conversation, owner=cut.owner), fixed())
        assert logprobs_of(again) == seeing.fresh_answer(*conversation)


def test_after_a_restart_no_picture_is_encoded_again(tmp_path, family):
    conversation = ["w1 " * 90, "w2", "w3 " * 40], PICTURES[:2]
    before = Seeing(tmp_path, family, saves=True)
    answer = logprobs_of(run(before.engine, before.request(*conversation), fixed()))
    before.stop()
    after = Seeing(tmp_path, family, saves=True)
    rounds = run(after.engine, after.request(*conversation), fixed())
    assert (logprobs_of(rounds), after.models.projector.encoded_tiles) == (answer, 0)
    assert prefill_of(rounds) < 50


def test_another_projector_shares_no_picture_with_the_first(tmp_path, family):
    conversation = ["w1", "w2"], PICTURES[:1]
    before = Seeing(tmp_path, family, saves=True)
    run(before.engine, before.request(*conversation), fixed())
    before.stop()
    vision.FAMILIES[family][1](tmp_path / "mmproj.gguf", seed=1)
    after = Seeing(tmp_path, family, saves=True)
    run(after.engine, after.request(*conversation), fixed())
    assert after.models.projector.encoded_tiles == 1
