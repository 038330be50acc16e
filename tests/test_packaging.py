import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile

from support.daemon import ROOT

PACKAGES = ["bandit", "runtime", "tuner"]
BUILT = shutil.ignore_patterns("__pycache__", "*.so")


def test_the_wheel_holds_every_file_and_serves_outside_the_checkout(tmp_path, serve, tiny_model):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in PACKAGES:
        shutil.copytree(ROOT / name, source / name, ignore=BUILT)
    files = {f"spectune/{each.relative_to(source)}" for each in source.rglob("*") if each.is_file()}
    files |= {f"spectune/runtime/backends/llama/{name}.so" for name in ("_native", "_common")}
    shutil.copytree(ROOT / "native", source / "native", ignore=BUILT)
    for name in "pyproject.toml", "setup.py", "requirements.lock", "LICENSE", "README.md":
        shutil.copy(ROOT / name, source)
    build = ["pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation", "-w", tmp_path, source]
    subprocess.run([sys.executable, "-m", *build], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if name.startswith("spectune/")} == files
        wheel.extractall(site)
    (metadata,) = site.glob("*.dist-info")
    assert "License-Expression: MIT" in (metadata / "METADATA").read_text()
    assert (metadata / "licenses" / "LICENSE").read_text() == (ROOT / "LICENSE").read_text()

    # With -S, the editable install that points at the checkout is out of sight.
    path = os.pathsep.join([str(site), sysconfig.get_path("purelib")])
    command = [sys.executable, "-S", "-m", "spectune.tuner"]
    daemon = serve("-m", tiny_model, command=command, env={"PYTHONPATH": path})
    assert daemon.http.get("/status").json()["kernels"]["name"] == "own"
    assert daemon.chat("hello", max_tokens=3, ignore_eos=True)["usage"]["completion_tokens"] == 3
