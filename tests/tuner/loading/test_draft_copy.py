"""The smaller copy that a draft model drafts from, on real models."""

import pytest
from structlog.testing import capture_logs

from spectune.runtime.backends.llama.model.tensors import type_bytes
from spectune.runtime.request import Request
from spectune.runtime.sampling_params import GREEDY
from spectune.tuner.config import Config
from spectune.tuner.loading import models
from spectune.tuner.server.stock_costs import stock_costs
from support.engines import fixed, run, tokens_of


@pytest.fixture
def load(small_model, tmp_path):
    def loaded(**settings):
        defaults = {"model": small_model, "model_draft": small_model, "cache_dir": tmp_path}
        on_cpu = {"n_gpu_layers": 0, "n_gpu_layers_draft": 0}
        config = Config(state_dir=tmp_path, ctx_size=256, **on_cpu, **defaults | settings)
        return config, models.load(config)

    return loaded


def test_the_copy_is_made_once_drafts_well_and_leaves_the_text_alone(load, small_model, tmp_path):
    config, loaded = load()
    (copy,) = tmp_path.glob("drafts/*")
    assert (loaded.draft.weights.copy, loaded.draft.weights.path) == (copy, small_model)
    assert type_bytes(copy).most_common(1)[0][0] == "q5_0"
    assert loaded.target.weights.copy is None
    assert stock_costs(loaded, tmp_path).draft_sizes["model"] == pytest.approx(8.5 / 5.5, rel=0.02)

    engine = loaded.engine(config)
    prompt = loaded.target.weights.vocabulary.tokenize("The river runs", add_special=False)
    drafted = run(engine, Request(tuple(prompt), 48, GREEDY), fixed(1))
    assert tokens_of(drafted) == tokens_of(run(engine, Request(tuple(prompt), 48, GREEDY), fixed()))
    assert sum(round_.accepted for round_ in drafted) > 0.6 * len(drafted)

    written_at = copy.stat().st_mtime_ns
    assert load()[1].draft.weights.copy.stat().st_mtime_ns == written_at


def test_a_damaged_copy_costs_one_start_its_gain(load, tmp_path):
    copy = load()[1].draft.weights.copy
    copy.write_bytes(copy.read_bytes()[: 2**22])
    with capture_logs() as logs:
        assert load()[1].draft.weights.copy is None
    assert "drafting without a smaller copy" in [line["event"] for line in logs]
    assert load()[1].draft.weights.copy == copy


def test_with_nowhere_to_write_the_file_itself_drafts(load, tmp_path):
    (tmp_path / "drafts").touch()
    assert load()[1].draft.weights.copy is None


def test_there_is_no_copy_where_it_would_not_gain(load, small_q4_model, tiny_model, tmp_path):
    load(model_draft=small_q4_model)
    load(model=tiny_model, model_draft=tiny_model)
    load(kernels="stock")
    assert not (tmp_path / "drafts").exists()
