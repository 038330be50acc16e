"""A report's winner, in the forms that `spectune best` prints."""

import json
import shlex
from pathlib import Path

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from spectune.tuner.report import Entry, Report

_OTHERS_SHOWN = 8


def llama_server_flags(entry: Entry, draft_model: str | None) -> list[str]:
    types: list[str] = []
    flags: list[str] = []
    if entry.ngram:
        types.append(entry.ngram.type)
        flags += ["--spec-ngram-simple-size-n", str(entry.ngram.size_n)]
        flags += ["--spec-ngram-simple-size-m", str(entry.ngram.size_m)]
    if entry.draft == "model" and draft_model:
        types.append("draft-simple")
        flags += ["-md", draft_model, "--spec-draft-n-max", str(entry.n_max)]
        flags += ["--spec-draft-n-min", "0", "--spec-draft-p-min", f"{entry.p_min:g}"]
    # llama-server never drafts without --spec-type, whatever else it is given.
    return ["--spec-type", ",".join(types) or "none", *flags]


def as_flags(report: Report, winner: Entry) -> str:
    return shlex.join(llama_server_flags(winner, report.draft_model))


def as_json(report: Report, winner: Entry) -> str:
    flags = {"flags": llama_server_flags(winner, report.draft_model)}
    return json.dumps(winner.model_dump() | flags | report.model_dump(exclude={"winner"}), indent=2)


def as_table(report: Report, winner: Entry) -> RenderableType:
    table = Table(box=box.SIMPLE_HEAD)
    for heading in "length", "threshold", "ngram", "tokens/s", "speed-up", "95% range", "steps":
        table.add_column(heading, justify="right")
    others = report.others
    # Each length and threshold once, with whichever ngram setting suits it best.
    distinct = {(each.n_max, each.p_min): each for each in reversed(others) if each.name != "off"}
    shown = sorted(distinct.values(), key=lambda each: -each.speedup)[:_OTHERS_SHOWN]
    shown += [each for each in others if each.name == "off"]
    for entry in winner, *shown:
        table.add_row(
            str(entry.n_max or "off"),
            f"{entry.p_min:g}" if entry.n_max else "",
            f"{entry.ngram.size_n}×{entry.ngram.size_m}" if entry.ngram else "",
            f"{entry.tokens_per_second:.1f}",
            f"{entry.speedup:.2f}×",
            f"{entry.speedup_low:.2f} to {entry.speedup_high:.2f}",
            str(entry.steps),
            style="bold" if entry is winner else None,
        )
    if len(others) > len(shown):
        table.caption = f"{len(others) - len(shown)} more settings are in --format json."
    # Text, and not markup, because a file name can hold brackets.
    return Group(
        Text(f"{Path(report.target_model).name}, {report.regime} requests", style="dim"),
        Text(f"Best fixed setting: {_describe(winner)}", style="bold"),
        Text(_verdict(winner)),
        Text(f"spectune itself ran at {report.tuned_speedup or 1:.2f}× target-only."),
        table,
    )


def _describe(entry: Entry) -> str:
    parts = [f"length {entry.n_max}, threshold {entry.p_min:g}"] if entry.draft == "model" else []
    if entry.ngram:
        parts.append(f"ngram {entry.ngram.size_n}×{entry.ngram.size_m}")
    return " + ".join(parts if entry.draft == "model" else ["off", *parts])


def _verdict(winner: Entry) -> str:
    if winner.name == "off":
        return "No fixed way of drafting clearly beats target-only on this text."
    sure = "surely faster" if winner.speedup_low > 1 else "but not yet surely faster"
    return f"{winner.speedup:.2f}× target-only, {sure}."
