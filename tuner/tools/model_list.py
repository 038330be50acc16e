"""Each fetched model, with what drafts for it and what the tuner has learned."""

from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel
from rich import box
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from spectune.tuner.config import StorageConfig
from spectune.tuner.loading.fingerprint import fingerprint
from spectune.tuner.loading.hub.inventory import Fetched, fetched_models
from spectune.tuner.loading.setup import learned_head_path
from spectune.tuner.policy.export.report import Report
from spectune.tuner.state.file import saved_states


class Listed(BaseModel):
    reference: str
    path: Path
    size_bytes: int
    draft: Path | None
    """The draft model or the head that it was last served with."""
    head: Path | None
    """Its repository's head, or else a learned one."""
    projector: Path | None
    speedup: float | None
    served_steps: int
    best_setting: str | None


def list_models(config: StorageConfig) -> list[Listed]:
    reports: dict[str, Report] = {}
    with suppress(PermissionError):  # A service's state is closed to others.
        for _, state in saved_states(config.state_dir):
            reports.setdefault(state.report.target_fingerprint or "", state.report)
    return [
        _listed(model, reports.get(fingerprint(model.path)), config.state_dir)
        for model in fetched_models(config.cache_dir)
    ]


def as_table(models: list[Listed]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for heading in "model", "size", "with", "learned":
        table.add_column(heading, justify="right" if heading == "size" else "left", overflow="fold")
    for model in models:
        cells = [model.reference, decimal(model.size_bytes), _companions(model), _learned(model)]
        table.add_row(*map(Text, cells))
    return table


def _listed(model: Fetched, report: Report | None, state_dir: Path) -> Listed:
    learned_head = learned_head_path(state_dir, model.path)
    winner = report and (report.own_winner or report.winner)
    return Listed(
        reference=model.reference,
        path=model.path,
        size_bytes=model.size_bytes,
        draft=Path(report.draft_model) if report and report.draft_model else None,
        head=model.head or (learned_head if learned_head.exists() else None),
        projector=model.projector,
        speedup=report.tuned_speedup if report else None,
        served_steps=report.served_steps if report else 0,
        best_setting=winner.name if winner else None,
    )


def _companions(model: Listed) -> str:
    names = []
    if model.draft and model.draft != model.head:
        names.append(f"the draft {model.draft.stem}")
    if model.head:
        names.append("a learned head" if model.head.suffix == ".npz" else "a head")
    if model.projector:
        names.append("a projector")
    return ", ".join(names)


def _learned(model: Listed) -> str:
    if model.speedup is None:
        return "nothing yet"
    return f"{model.speedup:.2f}× over {model.served_steps:,} steps"
