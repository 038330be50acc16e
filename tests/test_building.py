"""Choosing llama.cpp's backend, and what our libraries and helpers need of its build."""

import os
import platform
import runpy
import subprocess
import sys

import pytest

from spectune.runtime.backends.llama import common, library
from spectune.tuner.loading.hardware import installed_gpu
from support.daemon import ROOT

on_linux = pytest.mark.skipif(platform.system() != "Linux", reason="it uses Linux's tools")


@on_linux
@pytest.mark.parametrize(
    ("kind", "header_version", "backend"),
    [("DISCRETE_GPU", 272, "vulkan"), ("DISCRETE_GPU", 239, "cpu"), ("INTEGRATED_GPU", 272, "cpu")],
)
def test_a_discrete_gpu_gets_vulkan_if_that_can_be_built(
    tmp_path, monkeypatch, kind, header_version, backend
):
    for folder in "bin", "include/vulkan", "include/spirv":
        (tmp_path / folder).mkdir(parents=True)
    header = f"#define VK_HEADER_VERSION {header_version}"
    (tmp_path / "include/vulkan/vulkan_core.h").write_text(header)
    (tmp_path / "bin/glslc").touch()
    (tmp_path / "bin/vulkaninfo").write_text(f"#!/bin/sh\necho PHYSICAL_DEVICE_TYPE_{kind}")
    (tmp_path / "bin/vulkaninfo").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("VULKAN_SDK", str(tmp_path))
    monkeypatch.delenv("SPECTUNE_BACKEND", raising=False)
    assert runpy.run_path(ROOT / "scripts/install_llama.py")["choose_backend"]() == backend


@on_linux
def test_a_graphics_card_is_known_by_its_maker(tmp_path):
    def plug(name, kind, vendor):
        (tmp_path / name).mkdir()
        (tmp_path / name / "class").write_text(kind)
        (tmp_path / name / "vendor").write_text(vendor)
        return installed_gpu(tmp_path)

    assert plug("network", "0x020000", "0x8086") is None
    assert plug("integrated", "0x030000", "0x8086") == "an Intel GPU"
    assert plug("discrete", "0x030000", "0x1002") == "an AMD GPU"


def symbols(nm, path, which):
    listed = subprocess.check_output([nm, "-D", which, "--format=posix", path], text=True)
    return {line.split()[0] for line in listed.splitlines()}


@on_linux
@pytest.mark.parametrize("name", ["_native.so", "_common.so"])
def test_each_symbol_of_llama_cpps_that_we_use_is_in_a_library_that_we_export(program, name):
    """macOS does not also export the libraries that an exported one needs."""
    nm, exported = program("nm"), common.libraries()[:-1]
    defined = {each for path in exported for each in symbols(nm, path, "--defined-only")}
    needed = symbols(nm, ROOT / "runtime/backends/llama" / name, "--undefined-only")
    needed = {each for each in needed if "ggml" in each or "llama" in each or "common_" in each}
    assert needed
    assert needed <= defined
    assert set(library.loaded_paths()) <= set(exported)


@on_linux
def test_a_helper_may_map_a_gpus_libraries_but_not_fill_as_much_memory():
    script = """
import mmap
from spectune.runtime.sandbox.child import _limit_growth
_limit_growth(2**28)
mmap.mmap(-1, 2**33, mmap.MAP_PRIVATE, mmap.PROT_READ)
print("mapped")
bytearray(2**29)
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (ended.stdout, ended.stderr.splitlines()[-1]) == ("mapped\n", "MemoryError")


@pytest.mark.parametrize("command", [["make", "llama"], [sys.executable, "setup.py", "--version"]])
def test_with_no_compiler_a_build_says_what_to_install(command):
    variables = os.environ | {"CXX": "no-such-compiler"}
    ended = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert ended.returncode
    assert "apt install build-essential" in ended.stderr
    assert "Traceback" not in ended.stderr
