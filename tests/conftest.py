import os
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import settings

from spectune.runtime.backends.llama import native
from spectune.runtime.backends.llama.model.weights import Weights
from spectune.tuner.loading.hub.pull import pull
from spectune.tuner.util.files import default_cache_dir
from support import tiny
from support.daemon import Daemon
from support.exact import HAS_GPU

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

with suppress(native.KernelsError):
    native.instruction_sets()  # Before any test loads a model on stock kernels.


def model_from(variable, name):
    path = os.environ.get(variable)
    return Path(path) if path else pull(name, default_cache_dir())


@pytest.fixture(scope="session")
def small_model():
    return model_from("TEST_DRAFT", "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0")


@pytest.fixture(scope="session")
def small_q4_model():
    return pull("HuggingFaceTB/SmolLM2-135M-Instruct:Q4_K_M", default_cache_dir())


@pytest.fixture(scope="session")
def medium_model():
    return model_from("TEST_TARGET", "HuggingFaceTB/SmolLM2-360M-Instruct:Q8_0")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny.write_llama(tmp_path_factory.mktemp("models") / "tiny.gguf")


@pytest.fixture(autouse=HAS_GPU)
def free_models(monkeypatch):
    """Frees what a test has loaded. On CUDA even a tiny model's context holds hundreds of MiB."""
    closers = []
    make_closer = Weights.closer

    def noted_closer(weights, free):
        close = make_closer(weights, free)
        if not weights.placement.workers:
            closers.append(close)
        return close

    monkeypatch.setattr(Weights, "closer", noted_closer)
    yield
    for close in reversed(closers):
        close()


@pytest.fixture
def serve(tmp_path):
    """Starts real daemons, all on one state folder, and stops them afterwards."""
    daemons = []

    def start(*flags, **options):
        daemons.append(Daemon(tmp_path, *flags, **options))
        return daemons[-1]

    yield start
    for daemon in daemons:
        daemon.kill()


@pytest.fixture(scope="session")
def program():
    def find(name):
        path = shutil.which(name)
        if not path and not os.environ.get("REQUIRE_PROGRAMS"):
            pytest.skip(f"{name} is not installed")
        assert path, f"{name} is not installed"
        return path

    return find


@pytest.fixture(scope="session")
def llama_server():
    return os.environ.get("LLAMA_SERVER") or pytest.skip("LLAMA_SERVER is not set")


@pytest.fixture(scope="session")
def llama_source():
    """The pinned llama.cpp's source folder, for its templates and vocabularies."""
    return Path(os.environ.get("LLAMA_SOURCE") or pytest.skip("LLAMA_SOURCE is not set"))
