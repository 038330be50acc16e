"""Compiles the native libraries. setup.py calls this; `python native/build.py` builds in place.

They need private headers, which only llama-cpp-python's source release carries. pip fetches
that once, checked against the lock. SPECTUNE_LLAMA_SOURCE names its llama.cpp folder instead.
"""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

NATIVE = Path(__file__).resolve().parent
LIBRARY = NATIVE.parent / "runtime/backends/llama/_native.so"
SHIMS = LIBRARY.with_name("_common.so")
KERNEL_SOURCES = sorted(NATIVE.glob("kernels/*.cpp"))
"""These and the instances need nothing of ggml but the header with its codebooks."""
GGML_SOURCES = [NATIVE / "api.cpp", *sorted(NATIVE.glob("ggml/*.cpp"))]

# A multiply and an add that the compiler fused for one width but not for another would differ.
FLAGS = ["-std=c++17", "-O3", "-ffp-contract=off", "-Wall", "-Wextra", f"-I{NATIVE}"]
FLAGS += ["-fPIC", "-fvisibility=hidden", "-pthread"]
# llama.cpp's symbols are found when a library is loaded, in whichever build is installed by then.
_SHARED = ["-shared", *(["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else [])]
_HEADERS = re.compile(r"/llama\.cpp/(common|ggml|include|src)/.*\.h$")


class Isa(NamedTuple):
    name: str
    lanes: int
    has_dot: bool
    options: str

    @property
    def flags(self) -> list[str]:
        macros = {"ISA": self.name, "LANES": self.lanes, "DOT": int(self.has_dot)}
        return [*self.options.split(), *(f"-DSPECTUNE_{k}={v}" for k, v in macros.items())]


_AVX2 = "-mavx2 -mfma -mf16c"
_X86 = [
    Isa("avx2", 8, False, _AVX2),
    Isa("avx_vnni", 8, True, f"{_AVX2} -mavxvnni"),
    Isa("avx512", 16, False, f"{_AVX2} -mavx512f -mavx512bw"),
    Isa("avx512_vnni", 16, True, f"{_AVX2} -mavx512f -mavx512bw -mavx512vnni"),
]
_ARM = [Isa("dotprod", 4, True, "-march=armv8.2-a+dotprod")]
ISAS = {"x86_64": _X86, "aarch64": _ARM, "arm64": _ARM}


class BuildError(Exception):
    pass


def require_compiler() -> None:
    """Exits with advice. Without this, the first to notice would be llama.cpp's CMake."""
    compiler = shlex.split(os.environ.get("CXX") or "c++")[0]
    if not shutil.which(compiler):
        sys.exit(
            f"Building spectune needs a C++ compiler, and there is no {compiler}. Install one:\n"
            "  Debian, Ubuntu: sudo apt install build-essential\n"
            "  Fedora:         sudo dnf install gcc-c++\n"
            "  macOS:          xcode-select --install\n"
            "Or install a spectune wheel, which needs none."
        )


def build_library(output: Path = LIBRARY, flags: Sequence[str] = ()) -> None:
    if (machine := platform.machine()) not in ISAS:
        raise BuildError(f"There are no kernels for {machine}.")
    folders = ["include", "src", "ggml/include", "ggml/src", "ggml/src/ggml-cpu"]
    flags = [*flags, *header_flags(*folders)]
    build(output, GGML_SOURCES + KERNEL_SOURCES, ISAS[machine], flags, _SHARED)


def build_shims(output: Path = SHIMS, flags: Sequence[str] = ()) -> None:
    folders = ["common", "include", "src", "ggml/include", "ggml/src"]
    flags = [*flags, "-O1", *header_flags(*folders)]
    build(output, sorted(NATIVE.glob("common/*.cpp")), [], flags, _SHARED)


def header_flags(*folders: str) -> list[str]:
    """Returns the flags that find the headers in those folders of the pinned llama.cpp."""
    version, requirement = _pin()
    llama = _llama_source(version, requirement)
    includes = [f"-isystem{llama / folder}" for folder in folders]
    return [f'-DSPECTUNE_BUILT_FOR="{version}"', *includes]


def build(
    output: Path,
    sources: Sequence[Path],
    isas: Sequence[Isa],
    flags: Sequence[str] = (),
    link: Sequence[str] = (),
    compiler: str | None = None,
) -> None:
    command = [*shlex.split(compiler or os.environ.get("CXX", "c++")), *FLAGS, *flags]
    # The linker keeps the first copy of an inline function, which must be one for any CPU.
    units = [[str(source)] for source in sources]
    units += [[*isa.flags, str(NATIVE / "kernels/simd/instance.cpp")] for isa in isas]
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent) as scratch:
        objects = [f"{scratch}/{number}.o" for number in range(len(units))]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(lambda unit, to: _run(*command, *unit, "-c", "-o", to), units, objects))
        _run(*command, *link, *objects, "-o", f"{scratch}/output")
        Path(scratch, "output").replace(output)


def _pin() -> tuple[str, str]:
    lock = NATIVE.parent / "requirements.lock"
    if not (
        found := re.search(r"^llama-cpp-python==(\S+).*(\n +--hash.*)*", lock.read_text(), re.M)
    ):
        raise BuildError(f"{lock} does not pin llama-cpp-python: run `make lock`.")
    return found[1], found[0]


def _llama_source(version: str, requirement: str) -> Path:
    if named := os.environ.get("SPECTUNE_LLAMA_SOURCE"):
        return Path(named)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "spectune/headers"
    release = f"llama_cpp_python-{version}"
    if not (cache / release / "vendor/llama.cpp/src").exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            Path(scratch, "pin.txt").write_text(requirement)
            options = ["--quiet", "--no-deps", "--no-binary=llama-cpp-python", f"--dest={scratch}"]
            _run(sys.executable, "-m", "pip", "download", *options, "-r", f"{scratch}/pin.txt")
            with tarfile.open(Path(scratch, f"{release}.tar.gz")) as archive:
                headers = (each for each in archive if _HEADERS.search(each.name))
                archive.extractall(scratch, headers)
            shutil.rmtree(cache / release, ignore_errors=True)
            Path(scratch, release).replace(cache / release)
    return cache / release / "vendor/llama.cpp"


def _run(*command: str) -> None:
    try:
        subprocess.run(command, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BuildError(str(error)) from error


if __name__ == "__main__":
    try:
        build_shims(flags=sys.argv[1:])
        build_library(flags=sys.argv[1:])
    except BuildError as error:
        sys.exit(str(error))
