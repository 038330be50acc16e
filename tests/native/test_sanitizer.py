import subprocess
import sys

import pytest

from support.daemon import ROOT, environment
from support.kernels import BUILD


@pytest.mark.skipif(sys.platform != "linux", reason="it preloads GCC's runtime")
def test_the_kernels_compile_without_warnings_and_pass_under_the_address_sanitizer(tmp_path):
    library = tmp_path / "sanitized.so"
    # Tracking the scopes of the unrolled loops' variables would make the build take many minutes.
    sanitizer = ["-fsanitize=address", "-fno-sanitize-address-use-after-scope"]
    BUILD["build_library"](library, ["-O1", "-Werror", *sanitizer])
    runtimes = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    variables = {
        "SPECTUNE_NATIVE_LIBRARY": library,
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python leaks on purpose.
    }
    tests = ["tests/native/test_products.py", "tests/native/test_attention.py"]
    command = [sys.executable, "-m", "pytest", "-q", "-s", "-m", "not emulated", *tests]
    ended = subprocess.run(command, cwd=ROOT, env=environment(variables), capture_output=True)
    assert ended.returncode == 0, (ended.stdout + ended.stderr).decode()[-6000:]
