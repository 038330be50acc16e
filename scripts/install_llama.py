"""Installs llama-cpp-python, compiled for this machine, into the running interpreter.

pip's own wheel cache ignores the CPU and the CMake options, so it would hand an AVX-512 build to
an AVX2 machine, or a CPU build to someone who has since asked for CUDA. This cache is keyed on
both.
"""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

BACKEND_OPTIONS = {
    "cpu": "-DGGML_CUDA=OFF -DGGML_METAL=OFF",
    "cuda": "-DGGML_CUDA=ON -DGGML_METAL=OFF",
    "metal": "-DGGML_CUDA=OFF -DGGML_METAL=ON",
    "vulkan": "-DGGML_CUDA=OFF -DGGML_METAL=OFF -DGGML_VULKAN=ON",
}
OLDEST_VULKAN_HEADERS = 272
"""The patch number of 1.3.272, which added the layer settings that llama.cpp uses."""
VULKAN_NEEDS = (
    f"glslc, the SPIR-V headers, and Vulkan's headers from 1.3.{OLDEST_VULKAN_HEADERS} on. "
    "Install those, or set VULKAN_SDK to a folder that has them"
)


def output_of(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""


def has_nvidia_gpu() -> bool:
    return "GPU" in output_of("nvidia-smi", "-L")


def has_discrete_vulkan_gpu() -> bool:
    """An integrated one shares the CPU's memory, so it is used only when asked for."""
    return "PHYSICAL_DEVICE_TYPE_DISCRETE_GPU" in output_of("vulkaninfo", "--summary")


def can_build_vulkan() -> bool:
    sdk = Path(os.environ.get("VULKAN_SDK") or "/usr")
    header = sdk / "include/vulkan/vulkan_core.h"
    if not (header.exists() and (sdk / "bin/glslc").exists() and (sdk / "include/spirv").exists()):
        return False
    version = re.search(r"#define VK_HEADER_VERSION (\d+)", header.read_text())
    return version is not None and int(version[1]) >= OLDEST_VULKAN_HEADERS


def choose_backend() -> str:
    if chosen := os.environ.get("SPECTUNE_BACKEND", "").lower():
        if chosen not in BACKEND_OPTIONS:
            sys.exit(f"SPECTUNE_BACKEND is {chosen!r}: use one of {', '.join(BACKEND_OPTIONS)}.")
        return chosen
    if platform.system() == "Darwin" and platform.machine() == "arm64":
        return "metal"
    if has_nvidia_gpu():
        if shutil.which("nvcc") or Path("/usr/local/cuda/bin/nvcc").exists():
            return "cuda"
        print("Found an NVIDIA GPU, but no CUDA toolkit (nvcc).", file=sys.stderr)
    if has_discrete_vulkan_gpu():
        if can_build_vulkan():
            return "vulkan"
        print(f"Found a GPU, but building for Vulkan needs {VULKAN_NEEDS}.", file=sys.stderr)
    return "cpu"


def cmake_options(backend: str) -> str:
    options = f"-DGGML_RPC=ON {BACKEND_OPTIONS[backend]}"
    # llama.cpp compiles for the GPUs that are present, and fails where an image is built with none.
    if backend == "cuda" and not has_nvidia_gpu():
        options += " -DCMAKE_CUDA_ARCHITECTURES=75-virtual;80-virtual;86-real"
    return options


def cpu_features() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists() and (flags := re.search(r"^(flags|Features).*", cpuinfo.read_text(), re.M)):
        return flags[0]
    return output_of("sysctl", "-n", "machdep.cpu.brand_string")


def locked_requirement(lock: Path) -> str:
    found = re.search(r"^llama-cpp-python==.*(\n +--hash.*)*", lock.read_text(), re.M)
    if not found:
        sys.exit(f"{lock} does not pin llama-cpp-python: run `make lock`.")
    return found[0]


def pip(*arguments: str | Path, **variables: str) -> None:
    command = [sys.executable, "-m", "pip", *map(str, arguments)]
    if subprocess.run(command, env=os.environ | variables).returncode:
        sys.exit("Could not install llama-cpp-python: pip's message above says why.")


def build(requirement: str, options: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        listing = Path(scratch, "requirement.txt")
        listing.write_text(requirement)
        arguments = ["wheel", "--no-deps", "--no-cache-dir", "--wheel-dir", scratch]
        cuda_path = os.pathsep.join([os.environ.get("PATH", ""), "/usr/local/cuda/bin"])
        pip(*arguments, "-r", listing, CMAKE_ARGS=options, PATH=cuda_path)
        wheel = next(Path(scratch).glob("*.whl"))
        wheel.replace(folder / wheel.name)


class Recipe(NamedTuple):
    requirement: str
    backend: str
    options: str
    folder: Path
    """Where what is built this way is kept."""


def recipe_for(lock: Path) -> Recipe:
    requirement, backend = locked_requirement(lock), choose_backend()
    extra = os.environ.get("CMAKE_ARGS", "")
    options = f"{cmake_options(backend)} {extra}".strip()
    gpus = output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv")
    recipe = "\n".join([requirement, options, platform.machine(), cpu_features(), gpus])
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    key = hashlib.sha256(recipe.encode()).hexdigest()[:16]
    return Recipe(requirement, backend, options, cache / "spectune" / "wheels" / f"{backend}-{key}")


def main(lock: Path) -> None:
    requirement, backend, options, folder = recipe_for(lock)
    stamp = Path(sys.prefix, ".llama-wheels")
    if stamp.exists() and stamp.read_text() == str(folder):
        return
    if not any(folder.glob("*.whl")):
        if backend == "vulkan" and not can_build_vulkan():
            sys.exit(f"Building for Vulkan needs {VULKAN_NEEDS}.")
        print(f"Compiling llama.cpp for {backend}. This takes several minutes, once.", flush=True)
        build(requirement, options, folder)
    pip("install", "--quiet", "--no-deps", "--force-reinstall", next(folder.glob("*.whl")))
    stamp.write_text(str(folder))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
