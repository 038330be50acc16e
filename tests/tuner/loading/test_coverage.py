"""What is said of a model's coverage is what llama.cpp did with its tensors."""

import json
from contextlib import closing

import gguf
import pytest

from spectune.runtime.backends.llama import library, native
from spectune.runtime.errors import ConfigError
from spectune.tuner.config import Config
from spectune.tuner.config.coverage import Coverage
from spectune.tuner.loading import models
from spectune.tuner.loading.coverage import coverage_of
from support import families
from support.daemon import spectune

ALL_OURS = "100% of the weights run on own kernels; the text is the same at any width"


@pytest.fixture
def coverage(tmp_path):
    def measure(model, **settings):
        """Checks on the way that a dry run says what a real load does."""
        config = Config(model=model, state_dir=tmp_path, ctx_size=256, device="none", **settings)
        loaded = models.load(config)
        target = loaded.setup.target
        with closing(target.load(dry_run=True)) as weights:
            assert coverage_of(weights, target.kernels.flash_attn) == loaded.coverage
        return loaded.coverage

    return measure


def test_a_tied_embedding_counts_once_and_norms_do_not(coverage, small_model):
    tensors = gguf.GGUFReader(small_model).tensors
    matrix_bytes = sum(tensor.n_bytes for tensor in tensors if len(tensor.shape) == 2)
    found = coverage(small_model)
    assert (found.weight_bytes, found.own_bytes) == (matrix_bytes, matrix_bytes)
    assert str(found) == ALL_OURS
    assert coverage(small_model, kernels="stock").weight_bytes == matrix_bytes


def test_an_embedding_that_is_only_looked_up_does_not_count(coverage, tmp_path):
    found = coverage(families.write_deep(tmp_path / "model.gguf", layers=2))
    assert found.own_bytes == 4 * families.WIDTH * (2 * 7 * families.WIDTH + families.VOCABULARY)
    assert found.own_share == 1


@pytest.mark.parametrize(
    ("settings", "share", "reason"),
    [
        ({"kernels": "stock"}, 0, "it runs on stock kernels"),
        ({"flash_attn": "off"}, 1, "flash attention is off"),
    ],
)
def test_a_setting_that_ends_the_promise_is_named(coverage, tiny_model, settings, share, reason):
    found = coverage(tiny_model, **settings)
    assert (found.own_share, found.is_same_text, found.reason) == (share, False, reason)


def test_a_buffer_that_is_left_to_stock_is_named(tmp_path, small_model):
    setup = models.arrange(Config(model=small_model, state_dir=tmp_path, device="none")).target
    with closing(setup.with_kernels({"repack": False}).load(dry_run=True)) as weights:
        assert native.BUFFER_NAME not in weights.buffers
        found = coverage_of(weights, "on")
    assert found.own_bytes == 0
    assert found.reason == "stock kernels multiply its q8_0 matrices in the buffer CPU"


def test_nearly_all_is_not_shown_as_all():
    nearly = Coverage(weight_bytes=10**6, own_bytes=999_999, own_share=0.999999, is_same_text=False)
    assert nearly.percentage == "99.9%"


def test_the_log_the_status_and_the_doctor_agree(serve, small_model):
    flags = ("-m", small_model, "-c", 256, "-dev", "none")
    daemon = serve(*flags)
    lines = [json.loads(line) for line in daemon.log.splitlines()]
    loaded = next(line for line in lines if line["event"] == "target loaded")
    assert (loaded["coverage"], loaded["same_text"]) == ("100%", "yes")
    assert str(Coverage(**daemon.http.get("/status").json()["coverage"])) == ALL_OURS
    for command in ["doctor", *flags], ["status", "--url", daemon.url]:
        assert ALL_OURS in " ".join(spectune(*command).stdout.split())


@pytest.mark.parametrize("quantisation", [None, "F16", "BF16", "IQ4_NL", "Q5_1"])
def test_experts_of_any_type_are_ours(coverage, tmp_path, quantisation):
    model = families.write_experts(tmp_path / "floats.gguf")
    if quantisation:
        library.quantise(model, model := tmp_path / "quantised.gguf", quantisation)
    assert str(coverage(model)) == ALL_OURS


def test_attention_with_alibi_ends_the_promise(coverage, tmp_path):
    found = coverage(families.write_alibi(tmp_path / "model.gguf"))
    assert found.own_share == 1
    assert found.reason == "stock kernels run its attention, which has ALiBi"


def test_the_stacks_of_latent_attention_are_ours(coverage, tmp_path):
    floats = families.write_latent(tmp_path / "floats.gguf")
    library.quantise(floats, tmp_path / "quantised.gguf", "IQ4_NL")
    assert str(coverage(tmp_path / "quantised.gguf")) == ALL_OURS


@pytest.mark.parametrize(
    ("number", "cause"),
    [
        (200, "invalid ggml type 200"),
        (gguf.GGMLQuantizationType.IQ4_XS, "not a multiple of block size"),
    ],
)
def test_a_damaged_type_is_refused_with_its_cause(coverage, tmp_path, number, cause):
    model = families.write_deep(tmp_path / "model.gguf", layers=1)
    *_, stored_type, _ = gguf.GGUFReader(model, "r+").tensors[-2].field.parts
    stored_type[0] = number
    stored_type.flush()
    with pytest.raises(ConfigError, match=cause):
        coverage(model)
