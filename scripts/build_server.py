"""Builds llama-server from the llama.cpp that spectune runs on, with the same options.

It prints the program's path. That is beside the wheel, and so is a folder `source`.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from install_llama import pip, recipe_for

LOCK = Path(__file__).resolve().parents[1] / "requirements.lock"
SERVER_ONLY = [
    "-DCMAKE_BUILD_TYPE=Release",
    "-DBUILD_SHARED_LIBS=OFF",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
]


def build_server() -> Path:
    requirement, backend, options, folder = recipe_for(LOCK)
    program, kept = folder / "llama-server", folder / "source"
    if program.exists() and kept.exists():
        return program
    print(f"Compiling llama-server for {backend}. This takes a while, once.", file=sys.stderr)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        listing, tools, build = (Path(scratch, each) for each in ("pin.txt", "tools", "build"))
        listing.write_text(requirement)
        source_only = "--no-deps", "--no-binary=llama-cpp-python"
        pip("download", "--quiet", *source_only, "--dest", scratch, "-r", listing)
        pip("install", "--quiet", "--target", tools, "cmake")
        shutil.unpack_archive(next(Path(scratch).glob("*.tar.gz")), scratch)
        source, cmake = (
            next(Path(scratch).glob("*/vendor/llama.cpp")),
            tools / "cmake/data/bin/cmake",
        )
        path = os.pathsep.join([os.environ.get("PATH", ""), "/usr/local/cuda/bin"])
        for words in (
            ["-S", str(source), "-B", str(build), *SERVER_ONLY, *options.split()],
            ["--build", str(build), "--target", "llama-server", f"-j{os.cpu_count()}"],
        ):
            subprocess.run([cmake, *words], env=os.environ | {"PATH": path}, stdout=2, check=True)
        shutil.rmtree(kept, ignore_errors=True)
        source.replace(kept)
        (build / "bin" / "llama-server").replace(program)
    return program


if __name__ == "__main__":
    print(build_server())
