"""The default context holds an agent where it can, and takes memory only as it fills."""

import psutil
import pytest

from spectune.runtime.model import Feed
from spectune.tuner.config import Config
from spectune.tuner.loading import contexts, models
from support import tiny
from support.exact import HAS_GPU, words

pytestmark = pytest.mark.skipif(HAS_GPU, reason="a GPU's context is fitted")


@pytest.fixture
def load(tmp_path):
    def load(trained, **settings):
        path = tiny.write_llama(tmp_path / f"{trained}.gguf", context=trained)
        return models.load(Config(model=path, state_dir=tmp_path, threads=1, **settings)).target

    return load


@pytest.mark.parametrize(
    ("trained", "size"), [(2048, 2048), (20000, 20000), (32768, 32768), (2**20, 65536)]
)
def test_the_default_is_the_trained_length_up_to_65536(load, trained, size):
    assert load(trained).size == size


def test_the_default_is_halved_until_it_fits_in_memory_but_a_chosen_size_is_kept(load, monkeypatch):
    sizes = set()
    for mebibytes in 0, *(2**power for power in range(4, 11)):
        monkeypatch.setattr(contexts, "usable_memory_bytes", lambda count=mebibytes: count * 2**20)
        sizes.add(load(2**20).size)
        assert load(2**20, ctx_size=50000).size == 50000
    assert sizes == {8192, 16384, 32768, 65536}


@pytest.mark.parametrize("kernels", ["own", "stock"])
def test_an_empty_cache_is_not_resident(load, kernels):
    wide = {"cache_type_k": "f32", "cache_type_v": "f32"}
    process = psutil.Process()
    before = process.memory_info().rss
    target = load(2**20, ctx_size=2**20, kernels=kernels, flash_attn="on", ubatch_size=64, **wide)
    target.decode([Feed(0, words(0, 64), 1)])
    full_bytes = target.state_bytes(0) // 64 * target.size
    assert process.memory_info().rss - before < full_bytes / 2


@pytest.mark.parametrize(("flash_attn", "is_slowed"), [("on", False), ("off", True)])
def test_idle_conversations_are_free_only_with_flash_attention(load, flash_attn, is_slowed):
    assert load(2048, flash_attn=flash_attn).prefers_empty_slots == is_slowed
