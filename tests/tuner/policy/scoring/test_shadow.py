from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spectune.tuner.config import TunerConfig
from spectune.tuner.policy.costs.table import DRAFT_CHANGES, VERIFY_CHANGES, VERIFY_WIDTHS
from spectune.tuner.policy.scoring.shadow import Setting, SettingGrid, Shadow, TokenRecord
from spectune.tuner.tools.replay import Replay
from support.traces import JAGGED, prose

SETTINGS = [Setting(), Setting(1), Setting(3, 0.5), Setting(16, 0.75), Setting(4, 0.3, 2, 3)]
records = st.builds(TokenRecord, st.floats(0, 1), st.booleans(), st.integers(0, 4), st.booleans())


@pytest.mark.parametrize("setting", SETTINGS[:4], ids=lambda each: each.name)
def test_a_shadow_takes_the_steps_that_the_real_engine_takes(setting):
    (trace,) = prose(1, answer=600, acceptance=0.7)
    steps = list(Replay(JAGGED, TunerConfig(), fixed=setting).steps([trace]))[1:]
    proposals = zip(trace.draft_confidence, trace.draft_tokens, trace.output_tokens, strict=True)
    tape = [
        TokenRecord(confidence, proposal == actual, 0, False)
        for confidence, proposal, actual in proposals
    ]
    tally = Shadow(SettingGrid([setting])).play(tape[1:])

    # They may differ in the last steps, where the engine runs out of room.
    widths = Counter(step.width - 1 for step in steps)
    expected = [widths[length] for length in range(VERIFY_WIDTHS)]
    assert np.abs(tally.usage[0, :VERIFY_WIDTHS] - expected).sum() <= 4
    draft_passes = sum(len(step.draft_passes) for step in steps)
    assert tally.usage[0, VERIFY_WIDTHS:VERIFY_CHANGES].sum() == pytest.approx(
        draft_passes, rel=0.02
    )
    repeats = Counter(step.repeats for step in steps)
    changes = tally.usage[0, VERIFY_CHANGES:DRAFT_CHANGES]
    assert changes.tolist() == pytest.approx([repeats[0], repeats[1]], abs=4)


@given(st.lists(st.lists(records, min_size=1, max_size=20), min_size=1, max_size=6))
def test_tokens_and_steps_do_not_depend_on_how_the_records_are_split(batches):
    whole = Shadow(SettingGrid(SETTINGS)).play([record for batch in batches for record in batch])
    shadow = Shadow(SettingGrid(SETTINGS))
    parts = [shadow.play(batch) for batch in batches]
    assert sum(each.tokens for each in parts).tolist() == whole.tokens.tolist()
    assert sum(each.steps for each in parts).tolist() == whole.steps.tolist()


def test_positions_that_are_not_known_yet_are_not_counted_as_failures():
    shadow = Shadow(SettingGrid([Setting(7)]))
    assert shadow.play([TokenRecord(1, True, 0, False)] * 5).steps.tolist() == [0]
    assert shadow.play([TokenRecord(1, True, 0, False)] * 3).tokens.tolist() == [8]
