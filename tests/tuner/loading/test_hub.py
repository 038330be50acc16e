import json
import re
from pathlib import Path

import gguf
import numpy as np
import pytest

from spectune.runtime.backends.llama.model.weights import Weights
from spectune.runtime.errors import ConfigError
from spectune.tuner.chat.sampling import default_sampling
from spectune.tuner.config.sampling import SamplingConfig
from spectune.tuner.loading.hub import pull as hub_pull
from spectune.tuner.loading.hub.choose import choose_model
from spectune.tuner.loading.hub.convert import _FAMILIES
from support import heads, peer, tiny
from support.daemon import eventually, free_port, spectune

FILES = ["m-F16.gguf", "m-BF16.gguf", "m-Q4_K_M.gguf", "m-Q4_K_S.gguf", "m-UD-Q4_K_M.gguf"]
PARTS = [f"Q8_0/m-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]


def checkpoint(**changes):
    """A one-layer model of SmolLM's shape, as the files of a repository."""
    config = {
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": 32,
        "intermediate_size": 32,
        "max_position_embeddings": 64,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
        "num_key_value_heads": 2,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "vocab_size": 32,
    }
    splitters = [{"type": "Digits", "individual_digits": True}, {"type": "ByteLevel"}]
    tokenizer = {
        "pre_tokenizer": {"pretokenizers": splitters},
        "model": {"vocab": {"a": 0, "b": 1, "ab": 2, "Ċ": 3}, "merges": ["a b"]},
    }
    matrices = [f"self_attn.{x}_proj" for x in "qkvo"] + [
        f"mlp.{x}_proj" for x in ("gate", "up", "down")
    ]
    shapes = {f"layers.0.{name}": (32, 32) for name in matrices} | {"embed_tokens": (32, 32)}
    shapes |= dict.fromkeys(
        ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"], (32,)
    )
    header, data = {}, b""
    for name, shape in shapes.items():
        values = np.random.default_rng(0).normal(size=shape).astype(np.float16).tobytes()
        offsets = [len(data), len(data) + len(values)]
        header[f"model.{name}.weight"] = {"dtype": "F16", "shape": shape, "data_offsets": offsets}
        data += values
    encoded = json.dumps(header).encode()
    return {
        "config.json": json.dumps(config | changes).encode(),
        "tokenizer.json": json.dumps(tokenizer).encode(),
        "model.safetensors": len(encoded).to_bytes(8, "little") + encoded + data,
    }


@pytest.mark.parametrize(
    ("quantisation", "chosen"),
    [
        ("", "m-Q4_K_M.gguf"),
        ("F16", "m-F16.gguf"),
        ("Q4_K_S", "m-Q4_K_S.gguf"),
        ("Q8_0", PARTS[0]),
        ("Q2_K", "m_q2_k.gguf"),
    ],
)
def test_the_file_is_chosen_by_its_whole_quantisation_name(quantisation, chosen):
    assert choose_model([*PARTS[::-1], *FILES, "m_q2_k.gguf"], quantisation, "a/b") == chosen


@pytest.mark.parametrize(
    ("names", "tag"),
    [
        ("imatrix m-BF16 m-Q8_0 mmproj-Q4_K_M", ""),
        ("a-imatrix dflash-m-Q4_K_M long-name-IQ4_XS m-Q5_0", ""),
        ("BF16/m-BF16 m-UD-Q4_K_M m.Q4_K_M mtp-m-Q4_K_M", ""),
        ("m-BF16 m-f16", ":F16"),
    ],
)
def test_llama_server_picks_the_same_file_and_it_is_downloaded_once(
    hub, variables, llama_server, tiny_model, tmp_path, names, tag
):
    model = tiny_model.read_bytes()
    hub.repos["a/b"] = {f"{name}.gguf": model + name.encode() for name in names.split()}
    variables["MODEL_ENDPOINT"] = hub.url
    flags = "-hf", f"a/b{tag}", "--no-mmproj", "-t", 1
    with peer.running(llama_server, tmp_path / "log", *flags, env=variables) as theirs:
        path = theirs.get("/props").json()["model_path"]
    offline = spectune("pull", f"a/b{tag}", env=variables | {"HF_HUB_OFFLINE": 1})
    assert [offline.stdout, spectune("pull", f"a/b{tag}", env=variables).stdout] == [
        f"{path}\n"
    ] * 2
    assert hub.downloads.count(Path(path).name) == 1


def test_pull_fetches_the_head_too_from_the_endpoint_that_llama_server_would(
    hub, variables, tiny_model
):
    model = tiny_model.read_bytes()
    hub.repos["a/b"] = {"m-Q8_0.gguf": model, "eagle3-m-Q8_0.gguf": model + b"head"}
    variables |= {"MODEL_ENDPOINT": f"{hub.url}/", "HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    assert spectune("pull", "a/b", env=variables).stdout.endswith("/m-Q8_0.gguf\n")
    assert hub.downloads == ["m-Q8_0.gguf", "eagle3-m-Q8_0.gguf"]


@pytest.mark.parametrize("is_own_folder", [False, True])
def test_a_models_parts_are_of_one_revision_and_a_killed_pull_leaves_none_behind(
    hub, variables, tmp_path, is_own_folder
):
    hub.repos["a/b"] = {name: f"old {name}".encode() for name in PARTS}
    hub.next_repos["a/b"] = {name: f"new {name}".encode() for name in PARTS}
    folder = tmp_path / "hf/hub/models--a--b/blobs"
    if is_own_folder:
        folder = tmp_path / "own/models/a--b/.cache/huggingface/download/Q8_0"
    folder.mkdir(parents=True)
    (folder / "abc.12345678.incomplete").write_bytes(b"half")
    flags = ["--cache-dir", tmp_path / "own"] * is_own_folder
    first = Path(spectune("pull", "a/b:Q8_0", *flags, env=variables).stdout.strip())
    assert [(first.parents[1] / name).read_bytes()[:3] for name in PARTS] == [b"old", b"old"]
    assert not list(tmp_path.rglob("*.incomplete"))


def test_a_download_goes_to_the_hugging_face_cache_unless_another_is_named(
    hub, variables, tmp_path
):
    hub.repos["a/b"] = {"b-Q8_0.gguf": b"8", "b-F16.gguf": b"16"}

    def pulled(*words):
        return Path(spectune("pull", *words, env=variables).stdout.strip())

    assert (shared := pulled("a/b")).is_relative_to(variables["HF_HOME"])
    assert pulled("a/b", "--cache-dir", tmp_path / "big") == shared
    assert pulled("a/b:F16", "--cache-dir", tmp_path / "big").is_relative_to(tmp_path / "big")
    assert hub.downloads == ["b-Q8_0.gguf", "b-F16.gguf"]


def test_a_model_that_an_earlier_release_downloaded_is_used_where_it_lies(tmp_path):
    (folder := tmp_path / "models/a--b").mkdir(parents=True)
    (folder / "b-F16.gguf").touch()
    (folder / "default.ref").write_text("b-F16.gguf")
    assert hub_pull.pull("a/b", tmp_path, offline=True) == folder / "b-F16.gguf"
    assert hub_pull.pull("a/b", tmp_path, file="b-F16.gguf", offline=True) == folder / "b-F16.gguf"
    with pytest.raises(ConfigError, match="not cached, and this is offline"):
        hub_pull.pull("a/b:Q8_0", tmp_path, offline=True)


def test_a_quantisation_that_is_missing_is_answered_with_those_there_are():
    with pytest.raises(ConfigError, match=r"no Q4_K file. It has: .*m-Q4_K_M.gguf"):
        choose_model(FILES, "Q4_K", "a/b")


@pytest.mark.parametrize("reference", ["model", "../..", "a/b/c", "a/b:", "a/b:../c"])
def test_a_malformed_reference_is_refused(reference, tmp_path):
    with pytest.raises(ConfigError, match="OWNER/NAME"):
        hub_pull.pull(reference, tmp_path)


def test_a_gated_gguf_needs_the_token_once_and_then_no_network(hub, variables, tiny_model):
    hub.repos["a/b"], hub.token = {"b-q8_0.gguf": tiny_model.read_bytes()}, "hf_test"
    refused = spectune("pull", "a/b:Q8_0", env=variables)
    assert (refused.returncode, refused.stdout, "HF_TOKEN" in refused.stderr) == (78, "", True)
    pulled = spectune("pull", "a/b:Q8_0", env=variables | {"HF_TOKEN": "hf_test"})
    assert Path(pulled.stdout.removesuffix("\n")).read_bytes() == tiny_model.read_bytes()
    hub.requests = 0
    assert (spectune("pull", "a/b:q8_0", env=variables).stdout, hub.requests) == (pulled.stdout, 0)


def test_the_flags_name_a_file_and_a_token_and_forbid_a_download(hub, variables, tiny_model, serve):
    hub.repos["a/b"] = {"b-Q8_0.gguf": b"", "other.gguf": tiny_model.read_bytes()}
    flags, hub.token = ["-hf", "a/b", "-hff", "other.gguf", "-hft", "hf_test"], "hf_test"
    refused = spectune("serve", "--port", 0, *flags, "--offline", env=variables)
    assert (refused.returncode, "offline" in refused.stderr, hub.requests) == (78, True, 0)
    assert serve(*flags, env=variables).http.get("/health").json()["target_model"] == "other.gguf"


def test_a_split_model_counts_as_cached_only_once_every_part_is_there(
    hub, variables, tmp_path, serve
):
    tiny.write_llama(tmp_path / "b-Q8_0.gguf", split=7)
    hub.repos["a/b"] = {path.name: path.read_bytes() for path in tmp_path.glob("*.gguf")}
    hub.missing = {"b-Q8_0-00002-of-00002.gguf"}
    for _ in range(2):
        failed = spectune("pull", "a/b", env=variables)
        assert (failed.returncode, failed.stdout, "Traceback" in failed.stderr) == (1, "", False)
    hub.missing = set()
    daemon = serve("-hf", "a/b", "-hfd", "a/b", env=variables)
    assert daemon.complete("a", max_tokens=4, ignore_eos=True)["usage"]["completion_tokens"] == 4


def test_health_says_loading_during_a_download_and_sigterm_still_exits_0(hub, variables, serve):
    hub.open.clear()
    daemon = serve("-hf", "a/b", env=variables, wait=False)
    eventually(lambda: hub.requests)
    health = daemon.http.get("/health")
    assert (health.status_code, health.json()["status"]) == (503, "loading")
    assert daemon.http.post("/v1/completions", json={"prompt": "a"}).status_code == 503
    assert daemon.metric("generation_tokens_total") == 0
    assert daemon.stop() == 0


@pytest.mark.parametrize(("suffix", "stored"), [("", "Q8_0"), (":f16", "F16"), (":Q4_0", "Q4_0")])
def test_a_checkpoint_is_converted_and_only_the_gguf_is_kept(hub, variables, suffix, stored):
    hub.repos["a/b"] = checkpoint()
    path = Path(spectune("pull", f"a/b{suffix}", env=variables).stdout.strip())
    types = {each.name: each.tensor_type.name for each in gguf.GGUFReader(path).tensors}
    assert (types["blk.0.attn_q.weight"], types["output_norm.weight"]) == (stored, "F32")
    assert Weights(path).vocabulary.tokenize("abb", add_special=True) == [2, 1]
    assert not list(path.parent.rglob("*.safetensors"))


def test_a_smollm3_checkpoint_keeps_its_architecture_and_its_way_of_splitting(hub, variables):
    files = hub.repos["a/b"] = checkpoint(architectures=["SmolLM3ForCausalLM"], no_rope_layers=[1])
    assert "tokenizer is not" in spectune("pull", "a/b", env=variables).stderr
    tokenizer = json.loads(files["tokenizer.json"])
    tokenizer["pre_tokenizer"]["pretokenizers"][0] = _FAMILIES["SmolLM3ForCausalLM"].splitter
    files["tokenizer.json"] = json.dumps(tokenizer).encode()
    weights = Weights(Path(spectune("pull", "a/b", env=variables).stdout.strip()))
    named = map(weights.metadata, ["general.architecture", "tokenizer.ggml.pre"])
    assert list(named) == ["smollm3", "smaug-bpe"]


@pytest.mark.parametrize(
    ("recommended", "served"),
    [({"temperature": 0.5, "top_p": 0.75}, (0.5, 0.75)), ({"eos_token_id": 2}, (0.8, 0.95))],
)
def test_a_converted_model_samples_as_its_checkpoint_recommends(
    hub, variables, recommended, served
):
    hub.repos["a/b"] = checkpoint() | {"generation_config.json": json.dumps(recommended).encode()}
    weights = Weights(Path(spectune("pull", "a/b", env=variables).stdout.strip()))
    sampling = default_sampling(SamplingConfig(), weights)
    assert (sampling.temperature, sampling.top_p) == served
    assert weights.metadata("general.name") == "b"


def test_an_untested_architecture_is_refused_before_its_weights_are_fetched(hub, variables):
    hub.repos["a/b"] = checkpoint(architectures=["OtherForCausalLM"])
    hub.missing = {"model.safetensors"}
    refused = spectune("pull", "a/b", env=variables)
    assert (refused.returncode, "OtherForCausalLM" in refused.stderr) == (78, True)


def test_a_conversion_that_breaks_off_leaves_no_model_behind(hub, variables):
    files = hub.repos["a/b"] = checkpoint()
    files["model.safetensors"] = files["model.safetensors"][:-40]
    assert spectune("pull", "a/b", env=variables).returncode == 1
    left = [path.name for path in variables["XDG_CACHE_HOME"].rglob("*")]
    assert not [name for name in left if ".gguf" in name or name.endswith(".ref")]


def test_a_repositorys_head_is_found_and_never_taken_for_its_model(hub, variables, tmp_path):
    target = heads.write_target(tmp_path / "t.gguf").read_bytes()
    hub.repos["o/m"] = {
        "a-long-name-Q4_K_M.gguf": target,
        "eagle3-Q4_K_M.gguf": heads.write_eagle(tmp_path / "e.gguf").read_bytes(),
        "dflash-m-Q8_0.gguf": heads.write_dflash(tmp_path / "d.gguf").read_bytes(),
        "dflash-m-F16.gguf": b"",
    }

    def drafts(*flags):
        found = json.loads(spectune("doctor", "-hf", "o/m", "--json", *flags, env=variables).stdout)
        return " ".join(
            each["text"] for each in found["findings"] if each["topic"] in ("target", "draft")
        )

    assert re.search(r"a-long-name.*dflash-m-Q8_0", drafts())
    asked = hub.requests
    assert "dflash-m-Q8_0" in drafts()
    assert "dflash" not in drafts("--no-mtp")
    assert hub.requests == asked
    variables["SPECTUNE_SPEC_TYPE"] = "draft-eagle3"
    assert "eagle3-Q4_K_M" in drafts()
