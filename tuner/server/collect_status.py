"""Collects the daemon's `Status` from the tuner, the engine and the models."""

import os
import time
from collections.abc import Collection
from itertools import zip_longest

from spectune.bandit.bandit import Bandit
from spectune.runtime.backends.llama.context import LlamaContext
from spectune.runtime.backends.llama.devices.device import HOST
from spectune.tuner.config import Config
from spectune.tuner.loading.models import Models
from spectune.tuner.policy.costs.table import DRAFT_WIDTHS
from spectune.tuner.policy.scoring.arms import Arms
from spectune.tuner.policy.scoring.regime_stats import Regime, Served
from spectune.tuner.policy.tuner import Tuner
from spectune.tuner.server.service import Service
from spectune.tuner.telemetry import head_advice, status
from spectune.tuner.telemetry.history import Counts, Recent


def collect_status(service: Service, config: Config) -> status.Status:
    """Returns the present status. It waits for the tuner's lock, which is free while models run."""
    tuner = service.tuner
    loop = service.loop
    models = service.models
    engine = loop.engine
    history = loop.history
    with tuner.lock:
        history.look()
        counts = history.counts
        return status.Status(
            target=_model(models.target),
            draft=_draft(models),
            kernels=models.setup.target.kernel_set,
            coverage=models.coverage,
            head=_head(service),
            head_advice=_head_advice(service, config),
            is_frozen=tuner.is_frozen,
            uptime_seconds=time.monotonic() - history.started_at,
            started_unix_seconds=history.started_unix_seconds,
            restored=history.restored,
            load=status.Load(
                running=len(engine.sequences),
                waiting=loop.waiting.qsize(),
                slots=engine.parallel,
                step_seconds=loop.busy_seconds,
                prefills=loop.prefills(),
            ),
            speed=_speed(*(stats.served for stats in tuner.regimes.values())),
            recent_speed=_speed(counts.recent),
            regimes={regime: _regime(tuner, regime, counts) for regime in tuner.regimes},
            costs=_costs(tuner),
            positions=_positions(counts),
            drafters=_drafters(engine.drafters, counts),
            events=list(history.events),
        )


def _model(context: LlamaContext) -> status.ModelStatus:
    return status.ModelStatus(name=context.weights.path.name, device=context.weights.device)


def _draft(models: Models) -> status.ModelStatus | None:
    if models.draft:
        return _model(models.draft)
    if head := models.head:
        is_in_target_file = head.weights is models.target.weights
        name = "MTP head" if is_in_target_file else head.weights.path.name
        return status.ModelStatus(name=name, device=head.weights.device)
    if models.learned:
        return status.ModelStatus(name="learned head", device=HOST)
    return None


def _positions(counts: Counts) -> list[status.PositionStatus]:
    return [
        status.PositionStatus(reached=counts.reached[position], accepted=counts.accepted[position])
        for position in range(len(counts.reached))
    ]


def _drafters(names: Collection[str], counts: Counts) -> list[status.DrafterStatus]:
    total_accepted = sum(counts.accepted_by[name] for name in names)
    return [
        status.DrafterStatus(
            name=name,
            drafted_tokens=counts.drafted_by[name],
            accepted_tokens=counts.accepted_by[name],
            seconds=counts.seconds_by[name],
            gain_share=counts.accepted_by[name] / total_accepted if total_accepted else None,
            saved_seconds=counts.saved_seconds(name),
        )
        for name in names
    ]


def _head(service: Service) -> status.HeadStatus | None:
    head = service.models.learned
    if not head:
        return None
    header = head.file.header
    return status.HeadStatus(taught_tokens=header.taught_tokens, acceptance=header.acceptance)


def _head_advice(service: Service, config: Config) -> status.HeadAdvice | None:
    """Names the target's file, as `/props` does, but not the state's folder."""
    gain = head_advice.advised_gain(service.tuner, config)
    if gain is None:
        return None
    command = head_advice.train_command(service.models.target.weights.path)
    command = os.fsencode(command).decode(errors="replace")  # A path need not be UTF-8.
    needs_state_dir = head_advice.needs_state_dir(config.state_dir)
    if needs_state_dir:
        command += " --state-dir <DIR>"  # A shell refuses this, so it cannot be run unfilled.
    return status.HeadAdvice(gain=gain, command=command, needs_state_dir=needs_state_dir)


def _speed(*totals: Served | Recent) -> status.Speed | None:
    seconds = sum(total.seconds for total in totals)
    if not seconds:
        return None
    return status.Speed(
        speedup=sum(total.target_only_seconds for total in totals) / seconds,
        tokens_per_second=sum(total.tokens for total in totals) / seconds,
    )


def _regime(tuner: Tuner, regime: Regime, counts: Counts) -> status.RegimeStatus:
    stats = tuner.regimes[regime]
    loads = {}
    for load, load_stats in sorted(stats.loads.items()):
        # The pulls that are shown with a single request's scores cover every load.
        counted_loads = stats.loads if load == 1 else [load]
        pulls = [
            sum(counts.pulls[regime, counted_load, arm] for counted_load in counted_loads)
            for arm in tuner.arms.names
        ]
        loads[load] = _bandit(tuner.arms, load_stats.bandit, pulls)
    single_request = loads.pop(1)
    return status.RegimeStatus(
        leader=single_request.leader,
        arms=single_request.arms,
        steps=stats.served.steps,
        tokens=stats.served.tokens,
        speed=_speed(stats.served),
        quarantines=sum(bandit.quarantine.quarantines for bandit in stats.bandits),
        recoveries=sum(bandit.quarantine.recoveries for bandit in stats.bandits),
        resets=sum(bandit.resets for bandit in stats.bandits),
        loads=loads,
    )


def _bandit(arms: Arms, bandit: Bandit, pulls: list[int]) -> status.BanditStatus:
    return status.BanditStatus(
        leader=arms.names[bandit.leader],
        arms=[
            status.ArmStatus(
                name=name,
                n_max=setting.n_max if setting else None,
                p_min=setting.p_min if setting else None,
                drafter=arms.drafter_of(arm),
                speedup=bandit.speedups.item(arm) if bandit.is_scored[arm] else None,
                pulls=pulls[arm],
                is_quarantined=bandit.quarantine.held.item(arm),
            )
            for arm, (name, setting) in enumerate(zip_longest(arms.names, arms.fixed))
        ],
    )


def _costs(tuner: Tuner) -> status.CostStatus | None:
    model = tuner.costs.model
    costs = tuner.costs.expected
    if not model.verify.is_timed:
        return None
    timed = [name for name, curve in model.draft.items() if curve.is_timed]
    drafters = {name: costs.draft[name][:DRAFT_WIDTHS].tolist() for name in timed}
    first_drafter_curve = next((drafters.get(name) for name in model.draft), None)
    return status.CostStatus(
        pass_seconds=costs.pass_seconds,
        verify=costs.verify.tolist(),
        draft=first_drafter_curve,
        drafters=drafters,
    )
