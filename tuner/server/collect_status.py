"""Takes the daemon's `Status`."""

import time

from spectune.runtime.llama.context import LlamaContext
from spectune.tuner.loading.models import Models
from spectune.tuner.policy.learner import Served
from spectune.tuner.policy.tuner import Regime, Tuner
from spectune.tuner.server.service import Service
from spectune.tuner.telemetry import status
from spectune.tuner.telemetry.history import Counts, Recent


def collect_status(service: Service) -> status.Status:
    """Waits for the tuner's lock, which is free while the models run."""
    tuner, loop, models = service.tuner, service.loop, service.models
    engine, history = loop.engine, loop.journal.history
    with tuner.lock:
        history.look(tuner)
        counts = history.counts
        return status.Status(
            target=_model(models.target),
            draft=_draft(models),
            kernels=service.models.setup.target.kernel_set,
            is_frozen=tuner.is_frozen,
            uptime_seconds=time.monotonic() - history.started_at,
            load=status.Load(
                running=len(engine.sequences),
                waiting=loop.waiting.qsize(),
                slots=len(engine.target.cached),
            ),
            speed=_speed(*(learner.served for learner in tuner.learners.values())),
            recent_speed=_speed(counts.recent),
            regimes={regime: _regime(tuner, regime, counts) for regime in tuner.learners},
            costs=_costs(tuner, has_draft=models.draft_kind is not None),
            positions=[
                status.PositionStatus(reached=counts.reached[at], accepted=counts.accepted[at])
                for at in range(len(counts.reached))
            ],
            drafters=[
                status.DrafterStatus(
                    name=name,
                    drafted_tokens=counts.drafted_by[name],
                    accepted_tokens=counts.accepted_by[name],
                    seconds=counts.seconds_by[name],
                )
                for name in engine.drafters
            ],
            events=list(history.events),
        )


def _model(context: LlamaContext) -> status.ModelStatus:
    return status.ModelStatus(name=context.weights.path.name, device=context.weights.device)


def _draft(models: Models) -> status.ModelStatus | None:
    if models.draft_kind == "mtp":
        return status.ModelStatus(name="MTP head", device=models.target.weights.device)
    return _model(models.draft) if models.draft else None


def _speed(*sums: Served | Recent) -> status.Speed | None:
    if not (seconds := sum(each.seconds for each in sums)):
        return None
    return status.Speed(
        speedup=sum(each.target_only_seconds for each in sums) / seconds,
        tokens_per_second=sum(each.tokens for each in sums) / seconds,
    )


def _regime(tuner: Tuner, regime: Regime, counts: Counts) -> status.RegimeStatus:
    learner, names = tuner.learners[regime], tuner.roster.names
    bandit, settings = learner.bandit, {each.name: each for each in tuner.roster.fixed}
    return status.RegimeStatus(
        leader=names[bandit.leader],
        steps=learner.served.steps,
        tokens=learner.served.tokens,
        speed=_speed(learner.served),
        quarantines=bandit.quarantine.quarantines,
        recoveries=bandit.quarantine.recoveries,
        resets=bandit.resets,
        arms=[
            status.ArmStatus(
                name=name,
                n_max=settings[name].n_max if name in settings else None,
                p_min=settings[name].p_min if name in settings else None,
                speedup=bandit.speedups.item(arm) if bandit.is_scored[arm] else None,
                pulls=counts.pulls[regime, name],
                is_quarantined=bandit.quarantine.held.item(arm),
            )
            for arm, name in enumerate(names)
        ],
    )


def _costs(tuner: Tuner, *, has_draft: bool) -> status.CostStatus | None:
    if not tuner.costs.verify.is_timed:
        return None
    prices = tuner.prices
    return status.CostStatus(
        pass_seconds=prices.pass_seconds,
        verify=prices.verify.tolist(),
        draft=prices.draft.tolist() if has_draft and tuner.costs.draft.is_timed else None,
    )
