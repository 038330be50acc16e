"""Checks spectune on this machine's GPU, and writes one report that can be pasted into an issue."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import click
from build_server import build_server

ROOT = Path(__file__).resolve().parents[1]
SPECTUNE = [sys.executable, "-m", "spectune.tuner"]
NGRAM = "--spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 7"
PEER_FLAGS = [
    "-bs",
    f"-bs --spec-type ngram-simple {NGRAM}",
    "-bs --spec-type draft-simple --spec-draft-n-max 4 --spec-draft-p-min 0",
    f"-bs --spec-type ngram-simple,draft-simple {NGRAM} --spec-draft-n-max 8 --draft-p-min 0.5",
]
SHOWN_WIDTHS = ["1", "2", "4", "8", "16", "32"]
KEPT_LINES = 80
FILE = click.Path(exists=True, dir_okay=False, resolve_path=True)


class CheckFailedError(Exception):
    pass


def run(*command: str | Path, **variables: str) -> str:
    """What it prints."""
    ended = subprocess.run(
        command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True
    )
    if ended.returncode:
        lines = (ended.stdout + ended.stderr).splitlines()
        raise CheckFailedError("\n".join(lines[-KEPT_LINES:]))
    return ended.stdout


def exactness(target: str, draft: str) -> str:
    pytest = sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "device"
    return run(*pytest, TEST_TARGET=target, TEST_DRAFT=draft).splitlines()[-1]


def passes(flags: Sequence[str], scratch: Path) -> str:
    run(*SPECTUNE, "record", *flags, "--costs", scratch / "costs.json")
    table = json.loads((scratch / "costs.json").read_text())
    rows = [["ms at width", *SHOWN_WIDTHS, "new shape", "its repeat"]]
    for model, key in ("target", "verify"), ("draft", "draft"):
        by_width = (f"{table[f'{key}_ms'][width]:.2f}" for width in SHOWN_WIDTHS)
        rows.append([model, *by_width, *(f"+{each:.2f}" for each in table[f"{key}_change_ms"])])
    lines = ["".join(cell.rjust(12) for cell in row) for row in rows]
    return "\n".join([*lines, "", json.dumps(table)])


def race(flags: Sequence[str], server: str | None, scratch: Path) -> str:
    peers = [word for each in PEER_FLAGS for word in ("--peer-flags", each)]
    bench = "bench", *flags, "--peer", server or str(build_server()), *peers
    legend = [f"peer-{number}: {each}" for number, each in enumerate(PEER_FLAGS, start=1)]
    return "\n".join([*legend, run(*SPECTUNE, *bench, "-o", scratch / "race", COLUMNS="120")])


def section(title: str, check: Callable[[], str]) -> tuple[bool, str]:
    click.echo(f"{title}...", err=True)
    try:
        has_passed, text = True, check()
    except (CheckFailedError, OSError, subprocess.CalledProcessError) as error:
        has_passed, text = False, str(error)
    heading = title if has_passed else f"{title}: FAILED"
    text = text.replace(str(Path.home()), "~").strip("\n")
    return has_passed, f"### {heading}\n\n````\n{text}\n````\n"


def smollm2(size: str) -> str:
    return run(*SPECTUNE, "pull", f"HuggingFaceTB/SmolLM2-{size}-Instruct:Q8_0").strip()


@click.command(context_settings={"ignore_unknown_options": True})
@click.option("--target", type=FILE, help="SmolLM2-360M-Instruct, which is otherwise fetched.")
@click.option("--draft", type=FILE, help="The same for SmolLM2-135M-Instruct.")
@click.option("--timed-target", type=FILE, help="Another model to time and race.")
@click.option("--timed-draft", type=FILE, help="Its draft model.")
@click.option(
    "--llama-server", type=FILE, default=shutil.which("llama-server"), help="Or it is built."
)
@click.option(
    "--report", type=click.Path(path_type=Path), default="gpu-report.md", show_default=True
)
@click.option("--cpu", is_flag=True, help="Run it all without a GPU.")
@click.argument("bench_flags", nargs=-1, type=click.UNPROCESSED)
def main(
    target: str | None,
    draft: str | None,
    timed_target: str | None,
    timed_draft: str | None,
    llama_server: str | None,
    report: Path,
    cpu: bool,
    bench_flags: tuple[str, ...],
) -> None:
    """Tests, times and races spectune on the GPU. Any other flags go to `spectune bench`."""
    if bool(timed_target) != bool(timed_draft):
        raise click.UsageError("Name both --timed-target and --timed-draft, or neither.")
    placement = [] if cpu else ["-ngl", "all", "-ngld", "all"]
    has_gpu, machine = section("Machine", partial(run, *SPECTUNE, "doctor", *placement))
    if not has_gpu:
        raise click.ClickException(f"llama.cpp cannot use a GPU here.\n{machine}")
    try:
        target, draft = target or smollm2("360M"), draft or smollm2("135M")
    except CheckFailedError as error:
        raise click.ClickException(f"{error}\nName the files with --target and --draft.") from error
    with tempfile.TemporaryDirectory() as folder:
        models = "-m", timed_target or target, "-md", timed_draft or draft
        flags, scratch = [*models, *placement, "-c", "2048", "--state-dir", folder], Path(folder)
        sections = [
            section("The target's own text", partial(exactness, target, draft)),
            section("Passes", partial(passes, flags, scratch)),
            section("Race", partial(race, [*flags, *bench_flags], llama_server, scratch)),
        ]
    report.write_text("\n".join([machine, *(text for _, text in sections)]))
    click.echo(f"Wrote {report}.")
    sys.exit(not all(has_passed for has_passed, _ in sections))


if __name__ == "__main__":
    main()
