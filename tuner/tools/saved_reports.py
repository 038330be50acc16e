"""Which saved report `spectune best` shows, when it asks no daemon."""

from pathlib import Path

from spectune.tuner.loading.fingerprint import fingerprint
from spectune.tuner.policy.export.report import Report
from spectune.tuner.state.file import saved_states


def current_reports(state_dir: Path, model: Path | None) -> list[Report]:
    """Returns the newest report for each model, newest first.

    With `model`, only a report for that file's contents counts. A report whose model has since been
    replaced by another at the same path is left out.
    """
    by_model: dict[str, Report] = {}
    for path, state in saved_states(state_dir):
        report = state.report
        if _is_about(report, model or Path(report.target_model), path):
            by_model.setdefault(report.target_model, report)
    return list(by_model.values())


def _is_about(report: Report, model: Path, state_path: Path) -> bool:
    is_same_path = str(model) == report.target_model
    try:
        if report.target_fingerprint:
            return report.target_fingerprint == fingerprint(model)
        return is_same_path and model.stat().st_mtime <= state_path.stat().st_mtime
    except OSError:  # The file is gone or is closed to this user, so nothing speaks against it.
        return is_same_path
