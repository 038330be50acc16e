"""The advice to train a head, in the status, in a terminal and in the log."""

import os
import shlex
import shutil

import platformdirs
import pytest
from rich.console import Console
from structlog.testing import capture_logs

from spectune.runtime.request import Request
from spectune.runtime.sampling_params import GREEDY
from spectune.tuner.cli.status_display import render
from spectune.tuner.config import Config
from spectune.tuner.loading.models import load
from spectune.tuner.policy.tuner import Tuner
from spectune.tuner.server.collect_status import collect_status
from spectune.tuner.server.service import Service
from spectune.tuner.telemetry.head_advice import advised_gain, train_command
from spectune.tuner.telemetry.journal import HeadAdviceLog
from spectune.tuner.telemetry.metrics import Metrics
from support.engines import fixed, letter_engine, one_step

ALL_DRAFTERS = letter_engine().traits
LOOKUPS = {name: traits for name, traits in ALL_DRAFTERS.items() if not traits.runs_model}


def teach_costs(tuner, pass_seconds=0.05, row_cost=0.05):
    for _ in range(30):
        for rows in range(8):
            tuner.costs.model.verify.observe(1 + rows, 0, pass_seconds * (1 + row_cost * rows))
    tuner.costs.refresh(0)


def last_step_of_a_request():
    engine = letter_engine()
    engine.add(Request((1, 2, 3), 1, GREEDY))
    return one_step(engine, fixed())


def service_of(model, state_dir):
    config = Config(model=model, state_dir=state_dir, cache_dir=model.parent, threads=1)
    service = Service(config, load(config), Metrics(0.1))
    service.tuner.reset()
    teach_costs(service.tuner)
    return service, config


@pytest.mark.parametrize(
    ("curve", "gain"),
    [({}, 1.3), ({"row_cost": 0.6}, None), ({"pass_seconds": 0.003}, None)],
    ids=["cheap width", "costly width", "a quick device"],
)
def test_the_advice_follows_the_cost_curve(curve, gain):
    tuner = Tuner(Config(), LOOKUPS)
    assert advised_gain(tuner, Config()) is None, "nothing is timed"
    teach_costs(tuner, **curve)
    assert advised_gain(tuner, Config()) == pytest.approx(gain, abs=0.03)


@pytest.mark.parametrize(
    ("settings", "drafters"),
    [
        pytest.param({}, ALL_DRAFTERS, id="a draft model"),
        pytest.param({}, {}, id="no rollback"),
        pytest.param({"mtp": False}, LOOKUPS, id="--no-mtp"),
        pytest.param({"tune": False}, LOOKUPS, id="--no-tune"),
        pytest.param({"arms": "fixed"}, LOOKUPS, id="--arms fixed"),
        pytest.param({"lookahead": "5,4,5"}, LOOKUPS, id="--lookahead"),
    ],
)
def test_no_head_is_advised_where_it_would_not_be_used(settings, drafters):
    config = Config(**settings)
    tuner = Tuner(config, drafters)
    teach_costs(tuner)
    assert advised_gain(tuner, config) is None


def test_the_command_names_any_folder_that_a_shell_would_not_default_to(tmp_path, monkeypatch):
    model = tmp_path / "it's $(a) model.gguf"
    plain = ["spectune", "head", "train", "-m", str(model)]
    assert shlex.split(train_command(model, platformdirs.user_state_path("spectune"))) == plain
    monkeypatch.setenv("STATE_DIRECTORY", "/var/lib/spectune")
    command = train_command(model, Config().state_dir)
    assert shlex.split(command) == [*plain, "--state-dir", "/var/lib/spectune"]


@pytest.mark.parametrize("is_timed_at_start", [True, False])
def test_the_log_advises_once_with_the_whole_command(tmp_path, is_timed_at_start):
    config = Config(state_dir=tmp_path)
    tuner = Tuner(config, LOOKUPS)
    if is_timed_at_start:
        teach_costs(tuner)
    step = last_step_of_a_request()
    with capture_logs() as lines:
        log = HeadAdviceLog(tuner, config, tmp_path / "a.gguf")
        assert len(lines) == is_timed_at_start
        teach_costs(tuner)
        log.observe(step)
        log.observe(step)
    (line,) = lines
    assert line["command"] == f"spectune head train -m {tmp_path}/a.gguf --state-dir {tmp_path}"
    assert line["estimated_gain_on_prose"] > 1.1


def test_the_status_and_a_terminal_advise_without_naming_the_states_folder(tiny_model, tmp_path):
    service, config = service_of(tiny_model, tmp_path / "private")
    status = collect_status(service, config)
    assert status.head_advice.command == f"spectune head train -m {tiny_model} --state-dir <DIR>"
    assert str(config.state_dir) not in status.model_dump_json()
    assert any(isinstance(each, HeadAdviceLog) for each in service.loop.observers)
    console = Console(width=300)
    with console.capture() as printed:
        console.print(render(status))
    assert f"an estimated {status.head_advice.gain:.2f}× on prose" in printed.get()
    assert status.head_advice.command in printed.get()
    assert "log has the command" in printed.get()


def test_a_folder_whose_name_is_not_utf8_does_not_break_the_status(tiny_model, tmp_path):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    folder.mkdir()
    model = folder / "tiny.gguf"
    shutil.copy(tiny_model, model)
    service, config = service_of(model, tmp_path / "state")
    assert "caf\ufffd/tiny.gguf" in collect_status(service, config).model_dump_json()
