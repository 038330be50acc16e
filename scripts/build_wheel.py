"""Builds dist/spectune-*.whl, which holds llama.cpp for every CPU of this architecture.

`make wheel` runs it, in an environment of its own. With `cuda` or `vulkan` as its argument, it also
builds that backend into a second wheel, which is installed beside the first.
"""

import argparse
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
from pathlib import Path

from install_llama import locked_requirement, pip

ROOT = Path(__file__).resolve().parents[1]
WORK = ROOT / "build" / "wheel"
DIST = ROOT / "dist"
PACKAGE = Path("spectune/runtime/_bundled/llama_cpp")
SOURCES = ["bandit", "native", "runtime", "tuner"]
PROJECT_FILES = ["pyproject.toml", "setup.py", "requirements.lock", "LICENSE", "README.md"]
IS_MAC = sys.platform == "darwin"
TOOLS = ["cmake", "ninja", "setuptools>=77", "wheel"]
REPAIR_TOOLS = ["delocate"] if IS_MAC else ["auditwheel", "patchelf"]
PORTABLE = [
    "-GNinja",
    "-DCMAKE_BUILD_TYPE=Release",
    "-DBUILD_SHARED_LIBS=ON",
    "-DGGML_NATIVE=OFF",
    "-DGGML_BACKEND_DL=ON",
    "-DGGML_CPU_ALL_VARIANTS=ON",
    "-DGGML_RPC=ON",
    "-DLLAMA_BUILD_COMMON=ON",
    "-DLLAMA_BUILD_MTMD=ON",
    *(f"-DLLAMA_BUILD_{part}=OFF" for part in ("TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP")),
    "-DLLAMA_OPENSSL=OFF",
    # A wheel has no links, so each library has one name, and finds the others beside it.
    "-DCMAKE_PLATFORM_NO_VERSIONED_SONAME=ON",
    "-DCMAKE_BUILD_WITH_INSTALL_RPATH=ON",
    f"-DCMAKE_INSTALL_RPATH={'@loader_path' if IS_MAC else '$ORIGIN'}",
]


def run(*command: str | Path) -> None:
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    if subprocess.run(command, env=os.environ | {"PATH": path}).returncode:
        sys.exit(f"{command[0]} failed: its message above says why.")


def fetch_bindings() -> Path:
    """Returns the source of the pinned llama-cpp-python, which holds llama.cpp's."""
    requirement = locked_requirement(ROOT / "requirements.lock")
    version = requirement.split()[0].partition("==")[2]
    source = WORK / f"llama_cpp_python-{version}"
    if not source.exists():
        with tempfile.TemporaryDirectory(dir=WORK) as scratch:
            listing = Path(scratch, "pin.txt")
            listing.write_text(requirement)
            source_only = "--no-deps", "--no-binary=llama-cpp-python"
            pip("download", "--quiet", *source_only, "--dest", scratch, "-r", listing)
            shutil.unpack_archive(Path(scratch, f"{source.name}.tar.gz"), scratch)
            Path(scratch, source.name).replace(source)
    return source


def compile_llama(bindings: Path, gpu: str | None = None) -> Path:
    """Returns the folder of the libraries. For a GPU, it builds only that one's backend."""
    build = bindings / f"build-{gpu or 'cpu'}"
    options = [*PORTABLE, *shlex.split(os.environ.get("CMAKE_ARGS", ""))]
    targets = [f"ggml-{gpu}"] if gpu else ["llama", "llama-common", "mtmd"]
    if gpu:
        options.append(f"-DGGML_{gpu.upper()}=ON")
    run("cmake", "-S", bindings / "vendor/llama.cpp", "-B", build, *options)
    run("cmake", "--build", build, "--target", *targets)
    return build / "bin"


def unpacked_spectune(bindings: Path, scratch: Path) -> Path:
    """Builds from a copy, so that nothing of an earlier build gets in."""
    copy = scratch / "source"
    for name in SOURCES:
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("*.so", "*.pyc"))
    for name in PROJECT_FILES:
        shutil.copy(ROOT / name, copy)
    headers = str(bindings / "vendor/llama.cpp")
    options = ["--quiet", "--no-deps", "--no-build-isolation", "--wheel-dir", str(scratch)]
    pip("wheel", *options, copy, SPECTUNE_LLAMA_SOURCE=headers)
    run("wheel", "unpack", "--dest", scratch / "unpacked", next(scratch.glob("spectune-*.whl")))
    tree = next(scratch.glob("unpacked/*"))
    if not (tree / "spectune/runtime/backends/llama/_native.so").exists():
        sys.exit("Our kernels did not compile. `python native/build.py` shows why.")
    return tree


def bundle(bindings: Path, libraries: Path, tree: Path) -> None:
    """Puts llama-cpp-python in the wheel, and has the wheel require what that one does."""
    left_out = shutil.ignore_patterns("server", "lib", "__pycache__")
    shutil.copytree(bindings / "llama_cpp", tree / PACKAGE, ignore=left_out)
    (tree / PACKAGE / "lib").mkdir()
    for library in [*libraries.glob("lib*.so"), *libraries.glob("lib*.dylib")]:
        shutil.copy(library, tree / PACKAGE / "lib")
    info = next(tree.glob("*.dist-info"))
    shutil.copy(bindings / "LICENSE.md", info / "licenses/llama-cpp-python")
    shutil.copy(bindings / "vendor/llama.cpp/LICENSE", info / "licenses/llama.cpp")
    shutil.copytree(bindings / "vendor/llama.cpp/licenses", info / "licenses/llama.cpp-vendor")
    theirs = tomllib.loads((bindings / "pyproject.toml").read_text())["project"]["dependencies"]
    required = "".join(f"Requires-Dist: {requirement}\n" for requirement in theirs)
    metadata = (info / "METADATA").read_text()
    pinned = re.compile(r"^Requires-Dist: llama-cpp-python==.*\n", re.MULTILINE)
    (info / "METADATA").write_text(pinned.sub(required, metadata))


def pack(tree: Path, destination: Path) -> Path:
    """ctypes loads all that is native, so one wheel suits every Python."""
    machine = re.sub(r"[-.]", "_", sysconfig.get_platform()).replace(
        "universal2", platform.machine()
    )
    about = f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: py3-none-{machine}\n"
    (next(tree.glob("*.dist-info")) / "WHEEL").write_text(about)
    destination.mkdir(parents=True, exist_ok=True)
    run("wheel", "pack", "--dest-dir", destination, tree)
    return destination / f"{tree.name}-py3-none-{machine}.whl"


def build_main_wheel(bindings: Path, scratch: Path) -> None:
    libraries = compile_llama(bindings)
    tree = unpacked_spectune(bindings, scratch)
    bundle(bindings, libraries, tree)
    wheel = pack(tree, scratch / "packed")
    # These add OpenMP's library, and name the oldest system that the wheel runs on.
    if IS_MAC:
        run("delocate-wheel", "--wheel-dir", DIST, wheel)
    else:
        run("auditwheel", "repair", "--strip", "--wheel-dir", DIST, wheel)


def build_backend_wheel(name: str, library: Path, scratch: Path) -> None:
    """Its one file lands beside the CPU's backends. It uses the system's own GPU libraries."""
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    tree = scratch / f"spectune_{name}-{version}"
    (tree / PACKAGE / "lib").mkdir(parents=True)
    shutil.copy(library, tree / PACKAGE / "lib")
    info = tree / f"{tree.name}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: spectune-{name}\nVersion: {version}\n"
        f"Summary: llama.cpp's {name} backend, for spectune\nRequires-Dist: spectune=={version}\n"
    )
    pack(tree, DIST)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gpu", nargs="?", choices=["cuda", "vulkan"])
    parser.add_argument("--only-gpu", action="store_true", help="build only the second wheel")
    arguments = parser.parse_args()
    WORK.mkdir(parents=True, exist_ok=True)
    pip("install", "--quiet", *TOOLS, *REPAIR_TOOLS)
    bindings = fetch_bindings()
    with tempfile.TemporaryDirectory(dir=WORK) as scratch:
        if not arguments.only_gpu:
            build_main_wheel(bindings, Path(scratch))
        if gpu := arguments.gpu:
            library = compile_llama(bindings, gpu) / f"libggml-{gpu}.so"
            build_backend_wheel(gpu, library, Path(scratch))


if __name__ == "__main__":
    main()
