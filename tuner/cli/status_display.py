"""A daemon's status, for a terminal."""

import time
from datetime import timedelta

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from spectune.tuner.telemetry.status import (
    Event,
    HeadAdvice,
    HeadStatus,
    Prefill,
    RegimeStatus,
    Speed,
    Status,
)

_HELPING = 1.05
_HURTING = 0.95
_ARMS_SHOWN = 5
_EVENTS_SHOWN = 4
_NAMES_SHOWN = 3
_POSITIONS_SHOWN = 6


def render(status: Status) -> RenderableType:
    parts: list[RenderableType] = [Text(verdict(status), "bold"), Text(), _summary(status)]
    if status.head_advice:
        parts.append(_head_advice(status.head_advice))
    parts += [_arms(name, regime) for name, regime in status.regimes.items() if regime.steps]
    if status.drafters:
        parts.append(_drafters(status))
    return Group(*parts, *map(_event, status.events[-_EVENTS_SHOWN:]))


def verdict(status: Status) -> str:
    """Says whether speculation is helping, and what to do next."""
    speed = status.recent_speed or status.speed
    if speed is None:
        return "Nothing has been served yet. Try `spectune chat`, and then look here again."
    figure = f"{speed.speedup:.2f}× the speed with no draft"
    if speed.speedup >= _HELPING:
        finding = f"Speculation is helping: {figure}."
    elif speed.speedup >= _HURTING:
        finding = f"Speculation makes little difference on this text: {figure}."
    else:
        finding = f"Speculation is slowing this text down: {figure}."
    return f"{finding} {_next_step(status, speed.speedup)}"


def _next_step(status: Status, speedup: float) -> str:
    if status.is_frozen:
        return "The tuner is frozen: `spectune unfreeze` lets it adapt."
    if status.head_advice:
        return "A learned head should give more: see below."
    if speedup >= _HELPING:
        return "There is nothing to do."
    if speedup < _HURTING:
        return "If that lasts, drop any --no-tune, or run `spectune reset`."
    if not status.draft:
        return "It gains on edits and quotes. For the rest, name a draft model with -md."
    return "The tuner drafts only where that pays, so there is nothing to do."


def leaders(status: Status) -> str:
    return ", ".join(
        f"{regime.leader} for {name} requests" for name, regime in status.regimes.items()
    )


def _summary(status: Status) -> Table:
    load = status.load
    uptime = timedelta(seconds=int(status.uptime_seconds))
    positions = [position for position in status.positions[:_POSITIONS_SHOWN] if position.reached]
    rows = {
        "target": f"{status.target.name} on {status.target.device}",
        "draft": f"{status.draft.name} on {status.draft.device}" if status.draft else "no model",
        "kernels": str(status.kernels),
        "coverage": str(status.coverage or "not reported"),
        "tuner": f"{'frozen' if status.is_frozen else 'learning'}; {leaders(status)}",
        "load": f"{load.running} of {load.slots} slots busy, {load.waiting} waiting, up {uptime}",
        "lately": _speed(status.recent_speed),
        "long run": _speed(status.speed),
    }
    if load.prefills:
        rows["prefill"] = "\n".join(map(_prefill, load.prefills))
    if status.restored:
        rows["restored"] = f"what was learned from {status.restored.tokens:,} tokens"
    if status.head:
        rows["head"] = _head(status.head)
    if positions:
        shares = (f"{position.accepted / position.reached:.0%}" for position in positions)
        rows["accepted"] = f"{' '.join(shares)} by position, where it was reached"
    table = Table.grid(padding=(0, 2))
    for label, text in rows.items():
        # Text, and not markup, because a file name can hold brackets.
        table.add_row(Text(label, style="dim"), Text(text))
    return table


def _prefill(prefill: Prefill) -> str:
    share = prefill.ready_tokens / prefill.prompt_tokens
    speed = prefill.prefilled_tokens / prefill.seconds
    counts = f"{prefill.ready_tokens:,} of {prefill.prompt_tokens:,} tokens ({share:.0%})"
    return f"{counts}, {prefill.cached_tokens:,} of them cached, at {speed:,.0f} tokens/s"


def _head(head: HeadStatus) -> str:
    shares = " ".join(f"{share:.0%}" for share in head.acceptance)
    return f"taught on {head.taught_tokens:,} tokens; {shares} accepted on held-out text"


def _head_advice(advice: HeadAdvice) -> RenderableType:
    """It stands outside the summary's table, which would cut a long path short."""
    lines = [
        Text(),
        Text(f"A learned head should pay here: an estimated {advice.gain:.2f}× on prose."),
        Text("Train one, then restart the daemon:"),
        Text(advice.command, style="bold", no_wrap=True, overflow="ignore"),
    ]
    if advice.needs_state_dir:
        lines.append(Text("The daemon's log has the command with its folder filled in."))
    return Group(*lines)


def _speed(speed: Speed | None) -> str:
    if speed is None:
        return "nothing served yet"
    return f"{speed.speedup:.2f}× target-only, {speed.tokens_per_second:.1f} tokens/s"


def _table(first: str, *numbers: str) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD)
    for heading in numbers:
        table.add_column(heading, justify="right")
    return table


def _arms(name: str, regime: RegimeStatus) -> RenderableType:
    known = [arm for arm in regime.arms if arm.speedup or arm.pulls or arm.name == regime.leader]
    ranked = sorted(known, key=lambda arm: (arm.name != regime.leader, -(arm.speedup or 0)))
    table = _table(f"{name} arms", "speed-up", "steps", "")
    table.show_edge = False
    for arm in ranked[:_ARMS_SHOWN]:
        is_leader = arm.name == regime.leader
        if is_leader:
            state = "leads"
        elif arm.is_quarantined:
            state = "quarantined"
        else:
            state = ""
        table.add_row(
            Text(arm.name),
            f"{arm.speedup:.2f}×" if arm.speedup else "",
            str(arm.pulls),
            state,
            style="bold" if is_leader else None,
        )
    quarantined = sum(arm.is_quarantined for arm in regime.arms)
    tally = f" {quarantined} of {len(regime.arms)} quarantined; changes of task: {regime.resets}"
    return Group(Text(), table, Text(tally, style="dim"))


def _drafters(status: Status) -> Table:
    table = _table("drafter", "drafted", "accepted", "share of accepted", "seconds", "saved")
    for drafter in status.drafters:
        drafted = drafter.drafted_tokens
        table.add_row(
            Text(drafter.name),
            str(drafted),
            f"{drafter.accepted_tokens / drafted:.0%}" if drafted else "",
            "" if drafter.gain_share is None else f"{drafter.gain_share:.0%}",
            f"{drafter.seconds:.1f}",
            _signed(drafter.saved_seconds),
        )
    return table


def _signed(seconds: float) -> str:
    return f"{seconds:+.1f}" if round(seconds, 1) else "0.0"


def _event(event: Event) -> Text:
    clock = time.strftime("%H:%M:%S", time.localtime(event.unix_seconds))
    kind = {"reset": "change of task", "forget": "reset"}.get(event.kind, event.kind)
    arms = ", ".join(event.arms[:_NAMES_SHOWN])
    if len(event.arms) > _NAMES_SHOWN:
        arms += f" and {len(event.arms) - _NAMES_SHOWN} more"
    return Text.assemble((clock, "dim"), f"  {kind} {arms}".rstrip())
