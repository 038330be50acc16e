"""Drafters plug in: the tuner, the metrics and the state know them only by their traits."""

import ast
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from spectune.runtime.backends.recorded import RecordedContext
from spectune.runtime.drafters import Traits
from spectune.runtime.drafters.model import ModelDrafter
from spectune.tuner.config import TunerConfig
from spectune.tuner.loading.drafters import DRAFTERS
from spectune.tuner.policy.export.report import make_report
from spectune.tuner.state.file import saved_states
from spectune.tuner.state.snapshot import restore, snapshot
from spectune.tuner.tools.export import as_flags
from spectune.tuner.tools.replay import Replay
from support.counting import WITH_COUNTING
from support.daemon import ROOT
from support.traces import CHEAP_WIDTH, prose

COUNTED = range(1000, 1080)


def count(daemon, tokens):
    """Each token is far likelier than the next, until it has come."""
    bias = [[token, 4000 - 40 * at] for at, token in enumerate(tokens)]
    body = {"logit_bias": bias, "repeat_penalty": 100, "repeat_last_n": -1, "return_tokens": True}
    return daemon.post("/completion", prompt=[5, 9], n_predict=len(tokens), **body)


def test_a_drafter_in_one_file_and_one_line_drafts_is_tuned_and_is_shown_and_saved(
    serve, small_model
):
    daemon = serve("-m", small_model, "-c", 512, "-t", 1, "--no-recycle", command=WITH_COUNTING)

    def counts():
        names = "drafter_draft_tokens_total", "drafter_accepted_tokens_total"
        return [daemon.metric(name, drafter="counting") for name in names]

    assert counts() == [0, 0]
    assert count(daemon, COUNTED)["tokens"] == list(COUNTED)
    drafted, accepted = counts()
    assert accepted > len(COUNTED) / 2
    shown = {each["name"]: each for each in daemon.http.get("/status").json()["drafters"]}
    assert (shown["counting"]["drafted_tokens"], shown["counting"]["accepted_tokens"]) == (
        drafted,
        accepted,
    )
    assert daemon.stop() == 0
    bias, _ = (
        next(saved_states(daemon.state_dir))[1].learners["greedy"].calibrators["counting"].mean
    )
    assert bias > 1


class Oracle(RecordedContext):
    """A second model: right nine times in ten, and twice as slow as the first."""

    def __init__(self, parts):
        super().__init__(parts.clock, lambda *shape: 2 * CHEAP_WIDTH.draft_seconds(*shape), slots=4)
        self._source = parts.draft.recordings

    def run(self, feeds):
        for feed in feeds:
            source = self._source[feed.slot]
            choices = [[(token if token % 10 else 0, 0.9)] for token in source.output]
            self.recordings[feed.slot] = replace(source, draft_choices=choices)
        return super().run(feeds)


@pytest.fixture
def with_oracle(monkeypatch):
    def make(parts):
        drafter = ModelDrafter(Oracle(parts), parts.clock, 32)
        drafter.name, drafter.traits = "oracle", Traits(runs_model=True, spec_type="draft-mtp")
        return drafter

    monkeypatch.setitem(DRAFTERS, "oracle", make)


@pytest.mark.usefixtures("with_oracle")
@pytest.mark.parametrize("clients", [1, 4])
@pytest.mark.parametrize("arms", ["all", "fixed"])
def test_two_models_each_have_their_own_cost_and_acceptance_and_the_better_is_used(arms, clients):
    replay = Replay(CHEAP_WIDTH, TunerConfig(arms=arms), clients=clients)
    replay.run(prose(4 * clients, acceptance=0.4))
    steps = replay.steps(prose(4, seed=1, acceptance=0.4))
    drafted = Counter(e.drafter for step in steps for r in step.rounds for e in r.draft.nodes)
    assert drafted["oracle"] > 5 * drafted["model"]
    costs = replay.tuner.costs.expected
    assert costs.draft_pass("oracle", clients) * costs.pass_seconds == pytest.approx(0.005, rel=0.2)
    assert costs.draft_pass("model", 1) < 0.8 * costs.draft_pass("oracle", 1)

    report = make_report(replay.tuner, Path("target"), Path("draft"))
    assert report.winner.name.startswith("oracle:")
    assert "draft-mtp" in as_flags(report, report.winner)
    assert "-md" not in as_flags(report, report.winner)
    state, again = snapshot(replay.tuner, report), Replay(CHEAP_WIDTH, replay.tuner.config)
    restore(again.tuner, state)
    assert set(state.draft_costs) == set(state.learners["greedy"].outlook) == {"model", "oracle"}
    kept = snapshot(again.tuner, report)
    assert kept.draft_costs == state.draft_costs
    assert kept.learners["greedy"].calibrators == state.learners["greedy"].calibrators


def test_no_drafter_is_named_outside_its_own_file_and_the_loader():
    folders = ["bandit", "tuner/policy", "tuner/state", "tuner/telemetry"]
    folders += ["runtime/engine", "runtime/kvcache"]
    paths = [*ROOT.glob("runtime/*.py"), *(p for f in folders for p in (ROOT / f).rglob("*.py"))]
    # These spell out released JSON: format 1's keys, and the values of `draft` and `draft_kind`.
    released = {"migration.py", "report.py"}
    named = [
        f"{path.name}:{node.lineno}"
        for path in paths
        if path.name not in released
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and node.value in DRAFTERS
    ]
    assert len(paths) > 40
    assert named == []
