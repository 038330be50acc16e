import json
import subprocess
import sys

from support.daemon import ROOT, environment


def test_a_quick_slice_finds_nothing_and_reaches_every_parser():
    command = [sys.executable, "-m", "fuzz", "--cases", "600"]
    ended = subprocess.run(
        command, cwd=ROOT / "tests", env=environment(), capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr
    counts = json.loads(next(e for e in ended.stdout.splitlines() if e.startswith("{")))
    kinds = ["request", "state", "datastore", "learned_head"]
    assert counts.keys() == {f"{e} {verdict}" for e in kinds for verdict in ("taken", "refused")}
