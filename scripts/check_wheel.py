"""Installs a wheel as a user with no compiler would, and has it answer on our own kernels.

Run it with `python scripts/check_wheel.py dist/spectune-*.whl`, under any supported Python. Where
there is qemu, `doctor` also rehearses a start on a CPU that has AVX2 and no more.
"""

import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"
QUESTION = "What is the capital of France?"


def check(wheel: Path, home: Path) -> None:
    programs = home / "venv" / "bin"
    venv.create(programs.parent, with_pip=True)

    def output(*command: str | Path, text: str = "") -> str:
        variables = os.environ | {"PATH": str(programs), "SPECTUNE_STATE_DIR": str(home)}
        return subprocess.check_output(command, input=text, text=True, cwd=home, env=variables)

    started = time.perf_counter()
    output("pip", "install", "--quiet", "--no-cache-dir", wheel)
    print(f"Installed in {time.perf_counter() - started:.0f} s.")

    launchers: dict[str, list[str | Path]] = {"This CPU": ["spectune"]}
    if (qemu := shutil.which("qemu-x86_64")) and platform.machine() == "x86_64":
        launchers["AVX2"] = [qemu, "-cpu", "Haswell-v4", programs / "python", programs / "spectune"]
    for name, launcher in launchers.items():
        report = json.loads(output(*launcher, "doctor", "--json", "-hf", MODEL, "-ngl", "0"))
        findings = {finding["topic"]: finding["text"] for finding in report["findings"]}
        print(f"{name}: {findings['kernels']}. {findings['cpu']}.")
        if not findings["kernels"].startswith("own"):
            sys.exit("Our kernels do not run.")

    answer = output("spectune", "chat", "-hf", MODEL, "--temp", "0", "-n", "20", text=QUESTION)
    print(answer, end="")
    if "Paris" not in answer:
        sys.exit("The answer is wrong.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        check(Path(sys.argv[1]).resolve(), Path(scratch))
