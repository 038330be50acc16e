"""A report's winner, in the forms that `spectune best` prints."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import tomli_w
from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from spectune.tuner.policy.export.report import Entry, Report

NO_NGRAM_VARIABLES = (
    "llama-server has no variables for n-gram sizes, so put $NGRAM_FLAGS on its command line."
)

_OTHERS_SHOWN = 8
_HEADS: dict[str | None, str] = {
    "draft-mtp": "MTP",
    "draft-eagle3": "EAGLE-3",
    "draft-dflash": "DFlash",
}
_VARIABLES = {
    "--spec-type": "LLAMA_ARG_SPEC_TYPE",
    "-md": "LLAMA_ARG_SPEC_DRAFT_MODEL",
    "--spec-draft-n-max": "LLAMA_ARG_SPEC_DRAFT_N_MAX",
    "--spec-draft-n-min": "LLAMA_ARG_SPEC_DRAFT_N_MIN",
    "--spec-draft-p-min": "LLAMA_ARG_SPEC_DRAFT_P_MIN",
}


def as_flags(report: Report, winner: Entry) -> str:
    return shlex.join(_flags(report, winner))


def as_json(report: Report, winner: Entry) -> str:
    fields = winner.model_dump()
    fields["flags"] = _flags(report, winner)
    fields |= report.model_dump(exclude={"winner"})
    return json.dumps(fields, indent=2)


def as_environment(report: Report, winner: Entry) -> str:
    lines = []
    ngram_flags = []
    for flag, value in _llama_server_settings(report, winner).items():
        if flag in _VARIABLES:
            lines.append(f"{_VARIABLES[flag]}={_quoted(value)}")
        else:
            ngram_flags.append(f"{flag} {value}")
    if ngram_flags:
        lines += [f"# {NO_NGRAM_VARIABLES}", f"NGRAM_FLAGS={_quoted(' '.join(ngram_flags))}"]
    return "\n".join(lines)


def as_ik_flags(report: Report, winner: Entry) -> str:
    """Returns flags for ik_llama.cpp, which takes a --spec-type for each stage, tried in order.

    If the winner needs a head from a file of its own, the best setting that needs none stands in.
    """
    flags: list[str] = []
    if _draft_file(report, winner) and winner.spec_type != "draft-simple":  # A head's file.
        winner = next(entry for entry in report.others if not _draft_file(report, entry))
    if ngram := winner.ngram:
        sizes = f"n_max={ngram.size_m},ngram_size_n={ngram.size_n},ngram_size_m={ngram.size_m}"
        flags += ["--spec-type", f"{ngram.type}:{sizes}"]
    if winner.draft == "model":
        kind = "mtp" if winner.spec_type == "draft-mtp" else "draft"
        p_min = np.format_float_positional(winner.p_min, min_digits=2)
        flags += ["--spec-type", f"{kind}:n_max={winner.n_max},p_min={p_min},n_min=0"]
    if path := _draft_file(report, winner):
        flags += ["-md", path]
    return shlex.join(flags or ["--spec-type", "none"])


def as_toml(report: Report, winner: Entry) -> str:
    """Returns the set-up that was served, as a TOML file.

    The best fixed setting is only a comment there, because it is slower than the tuner.
    """
    winner = report.own_winner or winner
    settings: dict[str, object] = {"model": report.target_model}
    if report.draft_model:
        settings["model_draft"] = report.draft_model
    notes = [
        f"# This set-up ran at {report.tuned_speedup or 1:.2f}x target-only.",
        f"# Best fixed setting: {_describe(winner)}, at {winner.speedup:.2f}x.",
    ]
    return "\n".join([*notes, tomli_w.dumps(settings | report.settings).rstrip()])


TEXT_FORMS = {
    "flags": as_flags,
    "env": as_environment,
    "ik": as_ik_flags,
    "toml": as_toml,
    "json": as_json,
}


def as_table(report: Report, winner: Entry) -> RenderableType:
    table = _settings_table(winner, report.others)
    # Text, and not markup, because a file name can hold brackets.
    return Group(
        Text(f"{Path(report.target_model).name}, {describe_traffic(report)}", style="dim"),
        Text(f"Best fixed setting: {_describe(winner)}", style="bold"),
        Text(_verdict(winner)),
        *_on_own_kernels(report),
        Text(f"spectune itself ran at {report.tuned_speedup or 1:.2f}× target-only."),
        table,
    )


def _settings_table(winner: Entry, others: list[Entry]) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    for heading in "length", "threshold", "ngram", "tokens/s", "speed-up", "95% range", "steps":
        table.add_column(heading, justify="right")
    shown = _shown_settings(others)
    for entry in winner, *shown:
        table.add_row(
            f"{_HEADS.get(entry.spec_type, '')} {entry.n_max or 'off'}".strip(),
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
    return table


def _shown_settings(others: list[Entry]) -> list[Entry]:
    """Returns the fastest few settings, and then target-only.

    Each length and threshold appears once, with whichever ngram setting suits it best.
    """
    distinct = {
        (entry.spec_type, entry.n_max, entry.p_min): entry
        for entry in reversed(others)
        if entry.name != "off"
    }
    fastest = sorted(distinct.values(), key=lambda entry: -entry.speedup)[:_OTHERS_SHOWN]
    return fastest + [entry for entry in others if entry.name == "off"]


def describe_traffic(report: Report) -> str:
    return " and ".join(report.steps_by_regime or [report.regime]) + " requests"


def _on_own_kernels(report: Report) -> list[Text]:
    winner = report.own_winner
    if not winner:
        return []
    return [
        Text(
            "That is for llama.cpp's stock kernels, where width costs more than on spectune's own."
        ),
        Text(f"Best on spectune's own: {_describe(winner)}, at {winner.speedup:.2f}× target-only."),
    ]


def _describe(entry: Entry) -> str:
    parts = [f"length {entry.n_max}, threshold {entry.p_min:g}"] if entry.draft == "model" else []
    if head := _HEADS.get(entry.spec_type):
        parts[0] = f"{head} at {parts[0]}"
    if entry.ngram:
        parts.append(f"ngram {entry.ngram.size_n}×{entry.ngram.size_m}")
    return " + ".join(parts if entry.draft == "model" else ["off", *parts])


def _verdict(winner: Entry) -> str:
    if winner.name == "off":
        return "No fixed way of drafting clearly beats target-only on this text."
    sure = "surely faster" if winner.speedup_low > 1 else "but not yet surely faster"
    return f"{winner.speedup:.2f}× target-only, {sure}."


def _draft_file(report: Report, entry: Entry) -> str | None:
    return report.draft_model if entry.spec_type == report.draft_type else None


def _llama_server_settings(report: Report, entry: Entry) -> dict[str, str]:
    types: list[str] = []
    settings: dict[str, str] = {}
    if entry.ngram:
        types.append(entry.ngram.type)
        settings["--spec-ngram-simple-size-n"] = str(entry.ngram.size_n)
        settings["--spec-ngram-simple-size-m"] = str(entry.ngram.size_m)
    if path := _draft_file(report, entry):
        settings["-md"] = path
    if entry.spec_type:
        types.append(entry.spec_type)
        settings |= {"--spec-draft-n-max": str(entry.n_max), "--spec-draft-n-min": "0"}
        settings["--spec-draft-p-min"] = f"{entry.p_min:g}"
    # llama-server never drafts without --spec-type, whatever else it is given.
    return {"--spec-type": ",".join(types) or "none", **settings}


def _flags(report: Report, entry: Entry) -> list[str]:
    return [word for pair in _llama_server_settings(report, entry).items() for word in pair]


def _quoted(value: str) -> str:
    """Puts a value in double quotes if it needs any: a shell and every systemd read them alike."""
    if shlex.quote(value) == value:
        return value
    return '"' + re.sub(r'[\\"$`]', r"\\\g<0>", value) + '"'
