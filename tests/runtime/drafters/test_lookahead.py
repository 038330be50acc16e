import zlib
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from spectune.runtime.backends.recorded import VirtualClock
from spectune.runtime.draft import WindowSizes
from spectune.runtime.drafters.lookahead import LookaheadDrafter
from spectune.runtime.engine.engine import Engine
from spectune.runtime.errors import ConfigError
from spectune.runtime.plan import Plan
from spectune.runtime.request import Request
from spectune.runtime.sampling_params import GREEDY, Sampling
from spectune.tuner.chat.composer import Composer
from spectune.tuner.config import Config
from spectune.tuner.loading import models
from spectune.tuner.policy.drafting.rules import LookaheadRule, NoDraft
from spectune.tuner.policy.tuner import Tuner
from support import families
from support.engines import FixedLogits, Letters, run, run_together, run_tuned, tokens_of

pytestmark = pytest.mark.device

OFF, PINNED = Plan("off", NoDraft()), Plan("lookahead", LookaheadRule())
ENDLESS = replace(GREEDY, logit_bias={0: -100})


def engine_with(drafter, slots=1):
    clock = VirtualClock()
    return Engine(FixedLogits(clock, 0.1, slots=slots, branches=40), Letters(), [drafter], clock)


@given(
    st.builds(WindowSizes, st.integers(1, 6), st.integers(2, 5), st.integers(1, 6)),
    st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=6), min_size=1, max_size=3),
    st.booleans(),
)
def test_the_text_is_the_targets_own_at_any_size_and_load(sizes, prompts, is_sampled):
    sampling = replace(ENDLESS, temperature=float(is_sampled), seed=zlib.crc32(bytes(prompts[0])))
    requests = [Request(tuple(each), 25, sampling) for each in prompts]
    engine = engine_with(LookaheadDrafter(sizes), slots=3)
    for each, rounds in run_together(engine, requests, lambda _: PINNED).items():
        assert tokens_of(rounds) == tokens_of(run(engine, each, OFF))
        assert max(len(one.draft.nodes) for one in rounds) <= sizes.rows


def test_each_column_sees_the_oldest_level_up_to_itself_and_then_only_itself():
    engine = engine_with(drafter := LookaheadDrafter(WindowSizes(3, 4, 3)))
    engine.add(Request((1, 2, 3), 9, GREEDY))
    draft = drafter.whole_draft(*engine.sequences.values(), room=63, max_depth=63, forks=63)
    assert draft.parents == (-1, 0, -1, 2, 3, 2, 5, 6)


@pytest.mark.parametrize("sampling", [GREEDY, Sampling(seed=3)])
def test_pinned_on_a_real_model_it_gains_tokens_and_changes_none(small_model, tmp_path, sampling):
    config = Config(model=small_model, state_dir=tmp_path, lookahead="4,3,4", ctx_size=512)
    loaded = models.load(config)
    if not loaded.setup.target.kernel_set.instructions:
        pytest.skip("on stock kernels, width can tip a near-tie")
    engine, question = loaded.engine(config), "Write a Python class for a stack."
    prompt = Composer(config, loaded.target.weights).prompt([{"role": "user", "content": question}])
    request, tuner = Request(tuple(prompt), 80, sampling), Tuner(config, engine.traits)
    rounds = run_tuned(engine, request, tuner)
    assert tuner.arms.names == ["off", "lookahead"]
    assert tokens_of(rounds) == tokens_of(run(engine, request, OFF))
    assert any(each.draft.nodes[n].drafter == "lookahead" for each in rounds for n in each.path)


@pytest.mark.parametrize(
    ("text", "message"), [("15,5,15", "120 rows"), ("5,1,5", "W,N,G"), ("5", "W,N,G")]
)
def test_sizes_that_cannot_work_are_refused(text, message):
    with pytest.raises(ValidationError, match=message):
        Config(lookahead=text)


def test_a_target_that_cannot_fork_is_refused_by_name(tmp_path):
    config = Config(
        model=families.write_jamba(tmp_path / "j.gguf"), state_dir=tmp_path, lookahead="3,3,3"
    )
    with pytest.raises(ConfigError, match=r"j\.gguf cannot verify"):
        models.load(config).engine(config)


def test_the_daemon_serves_with_it_and_counts_its_window(serve, tiny_model):
    daemon = serve("-m", tiny_model, "-t", 1, "--lookahead", "3,3,3")
    answer = daemon.complete(prompt="a", ignore_eos=True, max_tokens=40)
    assert answer["usage"]["completion_tokens"] == 40
    assert daemon.metric("drafter_draft_tokens_total", drafter="window") > 0
