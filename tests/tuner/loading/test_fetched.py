"""Pasted addresses, projectors, fetches that fail, and `spectune models`."""

import json
from pathlib import Path

import pytest

from spectune.runtime.errors import ConfigError
from spectune.tuner.config.reference import Reference, parse_reference
from support import vision
from support.commands import served_config
from support.daemon import spectune

PAGE = "https://huggingface.co/ann/m-GGUF"


@pytest.fixture
def run(variables):
    return lambda *words, **more: spectune(*words, env=variables | more)


@pytest.fixture
def repo(hub, tmp_path):
    model, projector = vision.write_pair(tmp_path)
    hub.repos["ann/m-GGUF"] = {
        "m-Q4_K_M.gguf": model.read_bytes(),
        "Q8_0/m-Q8_0-00001-of-00002.gguf": b"GGUF one",
        "Q8_0/m-Q8_0-00002-of-00002.gguf": b"GGUF two",
        "odd.gguf": b"GGUF odd",
        "mmproj-F32.gguf": b"GGUF wide",
        "mmproj-F16.gguf": projector.read_bytes(),
    }
    return "ann/m-GGUF"


@pytest.mark.parametrize(
    ("text", "quantisation", "file"),
    [
        (PAGE, "", None),
        (f" {PAGE}/ ", "", None),
        (f"{PAGE}?library=llama-cpp-python#usage", "", None),
        (f"{PAGE}/tree/main", "", None),
        (f"{PAGE}/blob/main/README.md", "", None),
        (f"{PAGE}/tree/main/UD-Q4_K_XL", "UD-Q4_K_XL", None),
        ("HF.co/ann/m-GGUF:q8_0", "Q8_0", None),
        (f"{PAGE}?show_file_info=a%2Fb.gguf", "", "a/b.gguf"),
        (f"{PAGE}/blob/main/a/b.gguf", "", "a/b.gguf"),
    ],
)
def test_an_address_from_the_browser_names_its_model(text, quantisation, file):
    assert parse_reference(text) == Reference("ann/m-GGUF", quantisation, file)


@pytest.mark.parametrize(
    "text",
    ["https://example.org/ann/m", f"{PAGE}/blob/v2/m.gguf", f"{PAGE}/blob/main/%2E%2E/m.gguf"],
)
def test_another_site_or_revision_is_refused(text):
    with pytest.raises(ConfigError):
        parse_reference(text)


def test_an_address_given_to_m_is_fetched_too():
    config = served_config("-m", PAGE, "-md", f"{PAGE}:Q8_0")
    assert (config.model, config.hf_repo, config.hf_repo_draft) == (None, PAGE, f"{PAGE}:Q8_0")


def test_hf_serves_with_the_repositorys_projector_unless_told_not_to(hub, repo, serve, variables):
    plain = serve("-hf", f"{PAGE}/blob/main/m-Q4_K_M.gguf", "--no-mmproj", env=variables)
    assert hub.downloads == ["m-Q4_K_M.gguf"]
    assert not plain.http.get("/props").json()["modalities"]["vision"]
    seeing = serve("-hf", repo, env=variables)
    assert hub.downloads == ["m-Q4_K_M.gguf", "mmproj-F16.gguf"]
    assert seeing.chat([vision.showing(vision.picture(0))], max_tokens=1)["choices"]


def test_a_projector_that_nobody_named_does_not_stop_the_start(hub, repo, serve, variables):
    hub.repos[repo]["mmproj-F16.gguf"] = b"GGUF damaged"
    assert "so images are refused" in serve("-hf", repo, env=variables).log


@pytest.mark.parametrize("own_folder", [False, True])
def test_models_are_listed_and_removed_one_by_one(
    hub, repo, run, serve, variables, tmp_path, own_folder
):
    flags = ["--cache-dir", tmp_path / "mine"] if own_folder else []

    def listed():
        answer = run("models", "--json", "--state-dir", tmp_path / "state", *flags)
        return {model["reference"]: model for model in json.loads(answer.stdout)["models"]}

    odd = f"hf.co/{repo}/blob/main/odd.gguf"
    for reference in repo, f"{repo}:Q8_0", odd:
        assert run("pull", reference, *flags).returncode == 0
    daemon = serve("-hf", repo, *flags, env=variables)
    daemon.complete("w1 w2", max_tokens=30, ignore_eos=True)
    daemon.stop()
    models = listed()
    assert models.keys() == {f"{repo}:Q4_K_M", f"{repo}:Q8_0", odd}
    assert models[f"{repo}:Q8_0"]["size_bytes"] == 16
    assert models[f"{repo}:Q4_K_M"]["speedup"] > 0
    assert "a projector" in run("models", *flags, COLUMNS=200).stdout

    assert "Name one of" in run("models", "rm", repo, *flags).stderr
    for reference in list(models):
        assert all(Path(model["projector"]).exists() for model in models.values())
        assert run("models", "rm", reference, *flags).returncode == 0
        del models[reference]
        assert listed() == models
    held = [*tmp_path.glob("hf/hub/models--*/blobs/*"), *tmp_path.glob("mine/**/*.gguf")]
    assert held == []
    assert run("pull", repo, *flags).returncode == 0


def test_a_hub_that_stalls_is_given_up_for_the_cached_files(hub, repo, run, tmp_path):
    cached = run("pull", repo).stdout
    hub.open.clear()
    hurried = {"HF_HUB_DOWNLOAD_TIMEOUT": 1, "XDG_CACHE_HOME": tmp_path / "new"}
    assert run("pull", repo, **hurried).stdout == cached
    missing = run("pull", f"{repo}:Q8_0", **hurried)
    assert (missing.returncode, "timed out" in missing.stderr) == (1, True)


def test_a_model_too_large_for_the_disk_is_not_begun(hub, repo, run):
    hub.listed_bytes = 10**18
    ended = run("pull", repo)
    assert (ended.returncode, hub.downloads) == (78, [])
    assert "GB free" in ended.stderr


@pytest.mark.parametrize(
    "refusal", [(403, "You are not in the authorized list."), (401, "The token hf_x is revoked.")]
)
def test_a_refusal_has_the_hubs_reason_and_is_not_retried(hub, repo, run, refusal):
    hub.refusal = refusal
    ended = run("pull", repo, HF_TOKEN="hf_x")
    assert ended.returncode == 78
    assert refusal[1].replace("hf_x", "the token") in ended.stderr
