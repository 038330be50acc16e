import json
import subprocess
import sys

from fuzz.__main__ import holdings, leaks
from support.daemon import ROOT, environment
from support.faults import FAULTY


def test_a_quick_slice_finds_nothing_and_reaches_every_parser():
    command = [sys.executable, "-m", "fuzz", "--cases", "600"]
    ended = subprocess.run(
        command, cwd=ROOT / "tests", env=environment(), capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr
    counts = json.loads(next(e for e in ended.stdout.splitlines() if e.startswith("{")))
    kinds = ["request", "state", "datastore", "learned_head"]
    assert counts.keys() == {f"{e} {verdict}" for e in kinds for verdict in ("taken", "refused")}


def test_the_check_for_leaks_sees_memory_that_the_daemon_keeps(serve, tiny_model, tmp_path):
    daemon = serve("-m", tiny_model, "-t", 1, command=FAULTY)

    def holdings_after_chats():
        for _ in range(4):
            daemon.chat("w1", max_tokens=1, json_schema={"const": 1}, n=4)
        return holdings(daemon)

    before = holdings_after_chats()
    assert "a leak in the daemon" not in list(leaks(before, holdings_after_chats()))
    (tmp_path / "leaking").touch()
    assert "a leak in the daemon" in list(leaks(before, holdings_after_chats()))
