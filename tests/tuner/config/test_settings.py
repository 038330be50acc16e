import os
import subprocess
import sys
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from spectune.runtime.backends.llama.model.fitting import performance_cores
from spectune.runtime.errors import ConfigError
from spectune.tuner.config import Config
from spectune.tuner.config.settings import as_flags, with_config
from spectune.tuner.loading.hardware import usable_cores
from support.daemon import ROOT, spectune


def gather(*arguments, **variables):
    seen = []
    command = click.command()(with_config(Config)(lambda config: seen.append(config)))
    CliRunner().invoke(command, list(map(str, arguments)), env=variables, catch_exceptions=False)
    return seen[0]


@pytest.fixture
def toml(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "config.toml").write_text(text, encoding)
        return "--config", tmp_path / "config.toml"

    return write


def test_flags_beat_variables_which_beat_the_file(toml):
    file = toml("port = 1\nepsilon = 0.1\nctx-size = 100")
    config = gather(*file, "--port", 3, SPECTUNE_PORT="2", SPECTUNE_EPSILON="0.2")
    assert (config.port, config.epsilon, config.ctx_size) == (3, 0.2, 100)


def test_llama_servers_spellings_work():
    config = gather(
        "-m", "/a", "-md", "/b", "-ngl", "all", "-ngld", 0, "-fa", "on", "-t", -1, "-c", 9
    )
    assert (config.model, config.model_draft) == (Path("/a"), Path("/b"))
    assert (config.n_gpu_layers, config.n_gpu_layers_draft, config.threads) == (-2, 0, None)
    assert (config.flash_attn, config.ctx_size) == ("on", 9)


def test_switches_and_lists_come_from_any_source(toml):
    assert not gather("--no-tune").tune
    assert not gather(SPECTUNE_TUNE="false").tune
    assert gather(*toml("tune = false"), "--tune").tune
    assert gather(SPECTUNE_DRAFT_LENGTHS="2, 9").draft_lengths == (2, 9)
    assert gather(*toml("draft_lengths = [2, 9]")).draft_lengths == (2, 9)


def test_a_model_on_the_command_line_replaces_the_files_however_each_is_named(toml):
    config = gather(*toml('hf_repo = "a/b"'), "-m", "/local.gguf")
    assert (config.model, config.hf_repo) == (Path("/local.gguf"), None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_path_in_the_file_is_relative_to_the_file(toml, tmp_path, encoding):
    assert gather(*toml('model = "é.gguf"\r\n', encoding)).model == tmp_path / "é.gguf"


PATH_SETTINGS = [
    name for name, each in Config.model_fields.items() if "Path" in str(each.annotation)
]


@pytest.mark.parametrize("name", PATH_SETTINGS)
def test_so_is_every_other_path(toml, tmp_path, name):
    assert getattr(gather(*toml(f'{name} = "here"')), name) in (
        tmp_path / "here",
        (tmp_path / "here",),
    )


def test_what_the_user_set_is_passed_on_unchanged():
    flags = "--no-tune --draft-lengths 2,9 -ngl all -ts 3/1 -cmoe -dev A --chat-template-kwargs"
    config = gather(*flags.split(), '{"a": [true]}', "-m", "/a b.gguf")
    assert gather(*as_flags(config, Config.model_fields)) == config


def test_systemds_folders_are_the_defaults():
    config = gather(STATE_DIRECTORY="/state:/other", CACHE_DIRECTORY="/cache")
    assert (config.state_dir, config.cache_dir) == (Path("/state"), Path("/cache"))


def test_the_example_file_is_valid():
    assert gather("--config", ROOT / "deploy" / "config.toml").port == Config().port


@pytest.mark.parametrize(
    ("arguments", "variables", "text", "message"),
    [
        (["--epsilon", "2"], {}, "", r"--epsilon: epsilon: .* less than or equal to 1 \(got '2'\)"),
        (["--epsilon", "nan"], {}, "", "--epsilon"),
        ([], {"SPECTUNE_PORT": "many"}, "", "SPECTUNE_PORT: port: .*integer"),
        ([], {}, "spec_draft_n_max = -1", "config.toml: spec_draft_n_max"),
        ([], {}, "epsilom = 1", "unknown setting 'epsilom'. Did you mean epsilon"),
        ([], {}, "port =", "not valid TOML.*line 1|not valid TOML.*end of document"),
        ([], {}, "[server]\nport = 1", "unknown setting 'server'. Settings stand at the top level"),
        ([], {}, 'model = ""', "model: that is not a path"),
        ([], {}, 'model = "a\\u0000"', "model: that is not a path"),
        (["-m", "a", "-hf", "b/c"], {}, "", "model and hf_repo are both set"),
    ],
)
def test_a_bad_setting_is_named_with_its_source(toml, arguments, variables, text, message):
    with pytest.raises(ConfigError, match=message):
        gather(*toml(text), *arguments, **variables)


@pytest.mark.parametrize("setting", [{"SPECTUNE_PORT": "70000"}, {"SPECTUNE_TUNE": "perhaps"}])
def test_a_bad_setting_exits_with_the_code_that_systemd_does_not_retry(setting):
    ended = spectune("serve", env=setting)
    assert (ended.returncode, len(ended.stderr.splitlines())) == (78, 1)


def test_a_cgroup_quota_limits_the_threads(tmp_path):
    (tmp_path / "cpu.max").write_text("150000 100000\n")
    assert usable_cores(tmp_path) == 1


def test_threads_default_to_the_cores_that_llama_cpp_counts(monkeypatch):
    assert 1 <= usable_cores() <= performance_cores() <= os.cpu_count()
    monkeypatch.setattr("spectune.tuner.loading.hardware.performance_cores", lambda: 1)
    assert usable_cores() == 1


def test_the_command_line_does_not_load_llama_cpp_until_it_is_needed():
    light = "cli", "state.file", "tools.export", "tools.replay"
    modules = ", ".join(f"spectune.tuner.{each}" for each in light)
    script = f"import sys, {modules}; sys.exit('llama_cpp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize(
    ("line", "flags"),
    [
        ("temp = 0.5", ["--temperature", 0.5]),
        ("gpu_layers = 3", ["-ngl", 3]),
        ("ngl = 3", ["-ngl", 3]),
        ("Ctx-Size = 512", ["-c", 512]),
        ('"--ctx-size" = 512', ["-c", 512]),
        ("no_webui = true", ["--no-ui"]),
        ("no_tune = false", ["--tune"]),
        ("draft_max = 5", ["--spec-draft-n-max", 5]),
        ("verbose = true", ["--log-level", "debug"]),
        ("metrics = true\nembeddings = false", []),
    ],
)
def test_every_spelling_of_a_flag_is_a_key(toml, line, flags):
    assert gather(*toml(line)) == gather(*flags)


def test_every_bad_key_is_named_at_once(toml):
    with pytest.raises(ConfigError, match="5 things") as refusal:
        gather(*toml("tempo = 1\nzzz = 1\nc = 1\nctx_size = 2\nport = -1\nlora = 'a'"))
    for words in "Did you mean temp?", "'zzz'. See", "ctx_size twice", "port", "no LoRA":
        assert words in str(refusal.value)
