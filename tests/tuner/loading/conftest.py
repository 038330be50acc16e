import pytest

from support.hub import Hub


@pytest.fixture
def hub():
    hub = Hub()
    yield hub
    hub.open.set()
    hub.shutdown()
    hub.server_close()


@pytest.fixture
def variables(hub, tmp_path):
    return {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": tmp_path / "hf",
        "HF_HUB_OFFLINE": 0,
        "HF_HUB_DISABLE_TELEMETRY": 1,
        "HF_TOKEN": "",
        "XDG_CACHE_HOME": tmp_path / "cache",
    }
