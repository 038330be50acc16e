"""Adds the native libraries to what pyproject.toml describes."""

import runpy
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

native = runpy.run_path("native/build.py")
native["require_compiler"]()


class BuildNative(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        """ctypes loads it, so it is the same file for every Python."""
        return f"{Path(*fullname.split('.'))}.so"

    def build_extension(self, ext: Extension) -> None:
        output = Path(self.get_ext_fullpath(ext.name))
        if not ext.optional:
            native["build_shims"](output)
            return
        if self.editable_mode:
            native["LIBRARY"].unlink(missing_ok=True)
        try:
            native["build_library"](output)
        except (native["BuildError"], OSError) as error:
            print(f"spectune will run on llama.cpp's stock kernels: {error}", file=sys.stderr)


setup(
    ext_modules=[
        Extension("spectune.runtime.backends.llama._common", sources=[]),
        Extension("spectune.runtime.backends.llama._native", sources=[], optional=True),
    ],
    cmdclass={"build_ext": BuildNative},
)
