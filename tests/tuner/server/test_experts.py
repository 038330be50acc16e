"""Before any width is timed, the tuner expects it to cost what the experts that it wakes do."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from spectune.runtime.backends.llama.model.weights import Weights
from spectune.runtime.draft import NO_DRAFT
from spectune.tuner.config import Config
from spectune.tuner.policy.costs.experts import Experts
from spectune.tuner.policy.drafting.rules import padded
from spectune.tuner.policy.tuner import Tuner
from spectune.tuner.server.experts import experts_of
from support import families
from support.tiny import VOCABULARY, WIDTH


def test_a_files_experts_are_counted_and_weighed(tmp_path, tiny_model):
    model = families.write_experts(tmp_path / "model.gguf", experts=8, used=2)
    with closing(Weights(model)) as weights:
        assert experts_of(weights) == Experts(
            count=8,
            used=2,
            expert_bytes=4 * 2 * 3 * 8 * WIDTH**2,
            other_bytes=4 * WIDTH * (2 * (4 * WIDTH + 8) + VOCABULARY),
        )
    with closing(Weights(tiny_model)) as dense:
        assert experts_of(dense) is None


def test_a_second_token_is_expected_to_wake_its_own_experts_also_after_a_reset():
    sparse = Tuner(Config(), {}, Experts(count=128, used=8, expert_bytes=1600, other_bytes=100))
    sparse.reset()
    assert sparse.costs.expected.verify[1] == pytest.approx(1 + 0.5 * 120 / 128)
    assert Tuner(Config(), {}).costs.expected.verify[1] == pytest.approx(1.3)


@pytest.mark.parametrize(("text", "filler"), [([5, 6, 7, 8], [6, 7, 8]), ([5, 6], [5, 6, 5])])
def test_filler_is_varied_so_that_it_wakes_experts_as_a_draft_would(text, filler):
    draft = padded(NO_DRAFT, 3, SimpleNamespace(tokens=text, room=9))
    assert [node.token for node in draft.nodes] == filler
