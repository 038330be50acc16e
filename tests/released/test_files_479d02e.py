"""Every kind of file that release 479d02e added opens whole."""

import json
import shutil
from pathlib import Path

from spectune.runtime.drafters.learned.file import UNKNOWN_SOURCE, read_head
from spectune.tuner.config import Config
from spectune.tuner.policy.tuner import Tuner
from spectune.tuner.state.file import read_state
from spectune.tuner.state.snapshot import restore
from spectune.tuner.training.dataset import Dataset
from support.daemon import spectune
from support.engines import letter_engine

RELEASE = Path(__file__).with_name("479d02e")


def assert_prints(released, *words):
    ended = spectune(*words)
    assert ended.returncode == 0, ended.stderr
    assert json.loads(ended.stdout).items() >= json.loads((RELEASE / released).read_text()).items()


def test_a_state_has_the_verdict_and_the_steps_that_it_had(tmp_path):
    shutil.copy(RELEASE / "state.json", tmp_path / "tuner-released.json")
    assert_prints("best.json", "best", "--state-dir", tmp_path, "--format", "json")
    tuner = Tuner(Config(draft_lengths=(2, 4), draft_thresholds=(0, 0.5)), letter_engine().traits)
    restore(tuner, state := read_state(RELEASE / "state.json"))
    for regime, stats in tuner.regimes.items():
        assert stats.served.steps == state.learners[regime].served.steps > 0


def test_a_head_and_its_lessons_open_as_those_of_an_unknown_text(tmp_path):
    assert_prints("head-info.json", "head", "info", RELEASE / "head.npz", "--json")
    header = read_head(RELEASE / "head.npz").header
    assert header.sources == (UNKNOWN_SOURCE,)
    shutil.copy(RELEASE / "lessons.npz", tmp_path)
    assert len(Dataset(tmp_path, header).examples(header.sources)) == 4
    assert Dataset(tmp_path, header).examples(["answers"]) == []
