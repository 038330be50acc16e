"""A daemon's status, for a terminal."""

import time
from datetime import timedelta

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from spectune.tuner.telemetry.status import Event, HeadStatus, RegimeStatus, Speed, Status

_ARMS_SHOWN = 5
_EVENTS_SHOWN = 4
_NAMES_SHOWN = 3
_POSITIONS_SHOWN = 6


def render(status: Status) -> RenderableType:
    parts: list[RenderableType] = [_summary(status)]
    parts += [_arms(name, each) for name, each in status.regimes.items() if each.steps]
    if status.drafters:
        parts.append(_drafters(status))
    return Group(*parts, *map(_event, status.events[-_EVENTS_SHOWN:]))


def leaders(status: Status) -> str:
    return ", ".join(f"{each.leader} for {name} requests" for name, each in status.regimes.items())


def _summary(status: Status) -> Table:
    load, uptime = status.load, timedelta(seconds=int(status.uptime_seconds))
    reached = [each for each in status.positions[:_POSITIONS_SHOWN] if each.reached]
    rows = {
        "target": f"{status.target.name} on {status.target.device}",
        "draft": f"{status.draft.name} on {status.draft.device}" if status.draft else "no model",
        "kernels": str(status.kernels),
        "tuner": f"{'frozen' if status.is_frozen else 'learning'}; {leaders(status)}",
        "load": f"{load.running} of {load.slots} slots busy, {load.waiting} waiting, up {uptime}",
        "lately": _speed(status.recent_speed),
        "long run": _speed(status.speed),
    }
    if status.restored:
        rows["restored"] = f"what was learned from {status.restored.tokens:,} tokens"
    if status.head:
        rows["head"] = _head(status.head)
    if reached:
        shares = (f"{each.accepted / each.reached:.0%}" for each in reached)
        rows["accepted"] = f"{' '.join(shares)} by position, where it was reached"
    table = Table.grid(padding=(0, 2))
    for label, text in rows.items():
        # Text, and not markup, because a file name can hold brackets.
        table.add_row(Text(label, style="dim"), Text(text))
    return table


def _head(head: HeadStatus) -> str:
    shares = " ".join(f"{each:.0%}" for each in head.acceptance)
    return f"taught on {head.taught_tokens:,} tokens; {shares} accepted on held-out text"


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
        table.add_row(
            Text(arm.name),
            f"{arm.speedup:.2f}×" if arm.speedup else "",
            str(arm.pulls),
            "leads" if is_leader else "quarantined" if arm.is_quarantined else "",
            style="bold" if is_leader else None,
        )
    held = sum(arm.is_quarantined for arm in regime.arms)
    tally = f" {held} of {len(regime.arms)} quarantined; changes of task: {regime.resets}"
    return Group(Text(), table, Text(tally, style="dim"))


def _drafters(status: Status) -> Table:
    table = _table("drafter", "drafted", "accepted", "share of gain", "seconds", "saved")
    for each in status.drafters:
        share = f"{each.accepted_tokens / each.drafted_tokens:.0%}" if each.drafted_tokens else ""
        gain = "" if each.gain_share is None else f"{each.gain_share:.0%}"
        seconds = f"{each.seconds:.1f}", f"{each.saved_seconds:+.1f}"
        table.add_row(Text(each.name), str(each.drafted_tokens), share, gain, *seconds)
    return table


def _event(event: Event) -> Text:
    clock = time.strftime("%H:%M:%S", time.localtime(event.unix_seconds))
    kind = {"reset": "change of task", "forget": "reset"}.get(event.kind, event.kind)
    more = len(event.arms) - _NAMES_SHOWN
    arms = ", ".join(event.arms[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
    return Text.assemble((clock, "dim"), f"  {kind} {arms}".rstrip())
