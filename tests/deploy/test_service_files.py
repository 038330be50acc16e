"""The unit, its installer, and their counterparts for launchd and containers."""

import os
import plistlib
import re
import subprocess
import tempfile
import tomllib
from pathlib import Path

import pytest
import yaml

from spectune.tuner.config import Config
from spectune.tuner.config.spellings import variable
from support.daemon import ROOT, SPECTUNE, environment, eventually

DEPLOY = ROOT / "deploy"
UNITS = "etc/systemd/system"

pytestmark = pytest.mark.skipif(os.uname().sysname != "Linux", reason="they are checked on Linux")


def run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True)


def install(root, *flags):
    return run(DEPLOY / "install.sh", "--root", root, "--no-program", *flags)


def installed_unit(root, *flags):
    """With a program that exists on this machine, which systemd-analyze insists on."""
    assert install(root, *flags).returncode == 0
    unit = root / UNITS / "spectune.service"
    unit.write_text(unit.read_text().replace("/opt/spectune/bin/spectune", "/bin/true"))
    return unit


def directives(name):
    return re.findall(rf"^{name}=(.*)", (DEPLOY / "spectune.service").read_text(), re.M)


@pytest.fixture
def models():
    with tempfile.TemporaryDirectory(prefix="my models ", dir="/tmp") as name:
        Path(name).chmod(0o755)
        yield Path(name)


@pytest.mark.parametrize("flags", [[], ["--gpu"]], ids=["CPU", "GPU"])
def test_the_installed_unit_is_valid_and_hardened(program, tmp_path, models, flags):
    analyze, unit = program("systemd-analyze"), installed_unit(tmp_path, "--models", models, *flags)
    verified = run(analyze, "verify", unit)
    assert (verified.returncode, verified.stdout + verified.stderr) == (0, "")
    security = run(analyze, "security", "--offline=true", unit).stdout
    assert float(re.search(r"exposure level for \S+ ([\d.]+)", security)[1]) <= 2.0
    assert ("potentially has access to hardware devices" in security) == bool(flags)
    drop_in = tmp_path / UNITS / "spectune.service.d" / "models.conf"
    assert f'BindReadOnlyPaths="{models}"' in drop_in.read_text()


def test_the_key_file_is_private_and_asks_for_no_key_until_it_holds_one(tmp_path, monkeypatch):
    install(tmp_path)
    (name, source), settings = directives("LoadCredential")[0].split(":"), tmp_path / "etc/spectune"
    assert settings / name == tmp_path / source.lstrip("/")
    assert (settings / name).stat().st_mode & 0o777 == 0o600
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(settings))
    assert Config(**tomllib.loads((settings / "config.toml").read_text())).api_keys() == []


def test_installing_again_keeps_settings_keys_and_drop_ins(tmp_path, models):
    install(tmp_path, "--gpu", "--models", models)
    kept = [*tmp_path.glob("etc/spectune/*"), *tmp_path.glob(f"{UNITS}/*.d/*")]
    for path in kept:
        path.write_text("mine")
    assert install(tmp_path).returncode == 0
    assert [path.read_text() for path in kept] == ["mine"] * 6


def test_models_that_the_service_could_not_read_are_named_before_anything_is_installed(
    tmp_path, models
):
    (inner := models / "inner").mkdir()
    inner.chmod(0o755)
    (inner / "a.gguf").touch(0o600)
    assert f"could not read {inner}/a.gguf" in install(tmp_path, "--models", inner).stderr
    (inner / "a.gguf").chmod(0o644)
    models.chmod(0o700)
    assert f"could not enter {models}" in install(tmp_path, "--models", inner).stderr
    assert "would misread" in install(tmp_path, "--models", inner.rename(models / "50%")).stderr
    assert "is not one" in install(tmp_path, "--models", inner).stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may give a file to another group")
def test_a_private_file_is_shared_with_the_service_alone(program, tmp_path, models):
    program("systemd-sysusers")
    (store := models / "code.store").touch(0o600)
    assert install(tmp_path, "--models", models, "--share", store).returncode == 0
    assert store.stat().st_mode & 0o777 == 0o640
    assert f"spectune-files:x:{store.stat().st_gid}:" in (tmp_path / "etc/group").read_text()
    drop_in = tmp_path / UNITS / "spectune.service.d" / "files.conf"
    assert "SupplementaryGroups=spectune-files" in drop_in.read_text()


def test_a_worker_gets_the_daemons_drop_in_for_a_gpu(tmp_path):
    install(tmp_path, "--gpu")
    assert (tmp_path / UNITS / "spectune-worker.service").exists()
    drop_in = tmp_path / UNITS / "spectune-worker.service.d" / "gpu.conf"
    assert drop_in.read_text() == (DEPLOY / "gpu.conf").read_text()


def test_the_unit_lets_the_weights_be_locked():
    assert directives("LimitMEMLOCK") == ["infinity"]


def test_the_daemons_system_calls_fit_the_units_filter(program, serve, tiny_model, tmp_path):
    def calls(group):
        listed = run(program("systemd-analyze"), "syscall-filter", group).stdout.split("\n")[1:]
        names = [name for line in listed if (name := line.strip()) and name[0] != "#"]
        return {call for name in names for call in (calls(name) if name[0] == "@" else [name])}

    allowed, denied = directives("SystemCallFilter")
    trace = tmp_path / "trace"
    # With -D the daemon is our child, and gets the signal.
    command = [program("strace"), "-D", "-f", "-qq", "-c", "-U", "name", "-o", trace, *SPECTUNE]
    daemon = serve("-m", tiny_model, "-md", tiny_model, "-t", 2, command=command)
    daemon.chat("hello", max_tokens=20, ignore_eos=True)
    daemon.metric("requests_total")
    assert daemon.stop() == 0
    eventually(lambda: "total" in trace.read_text())
    made = set(re.findall(r"^(\w+)$", trace.read_text(), re.M)) - {"syscall", "total"}
    assert {"fsync", "listen"} <= made <= calls(allowed) - calls(denied.removeprefix("~"))


def test_the_service_keeps_its_files_where_systemd_says(tmp_path):
    folders = {"STATE_DIRECTORY": f"{tmp_path}/a:{tmp_path}/b", "CACHE_DIRECTORY": tmp_path / "c"}
    code = "from spectune.tuner.config import Config as C; print(C().state_dir, C().cache_dir)"
    shown = subprocess.check_output([SPECTUNE[0], "-c", code], env=environment(folders), text=True)
    assert shown.split() == [f"{tmp_path}/a", f"{tmp_path}/c"]


def test_launchd_runs_the_same_command_unthrottled_and_waits_as_long():
    agent = plistlib.loads((DEPLOY / "spectune.plist").read_bytes())
    assert agent["ProgramArguments"][-1].startswith(f"exec {directives('ExecStart')[0]} ")
    assert agent["ProcessType"] == "Interactive"
    assert agent["ExitTimeOut"] == int(directives("TimeoutStopSec")[0]) > Config().drain_seconds


def test_the_compose_file_joins_things_that_exist():
    text = (ROOT / "compose.yaml").read_text()
    services = yaml.safe_load(text)["services"]
    assert all((ROOT / path).exists() for path in re.findall(r"- \./([^:]+):", text))
    assert all(port.startswith("127.0.0.1:") for one in services.values() for port in one["ports"])
    named = set(re.findall(r"SPECTUNE_\w+", text + (ROOT / "Containerfile").read_text()))
    assert named <= set(map(variable, Config.model_fields))
    on_host = (DEPLOY / "prometheus.yml").read_text().replace("127.0.0.1", "spectune")
    in_compose = (DEPLOY / "compose" / "prometheus.yml").read_text()
    assert yaml.safe_load(in_compose) == yaml.safe_load(on_host)
