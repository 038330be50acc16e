"""Who races: target-only, fixed settings, the tuner and any llama-servers."""

import shlex
import sys
from pathlib import Path

from spectune.bandit.shadow import Setting
from spectune.runtime.errors import ConfigError
from spectune.tuner.bench.contender import Contender
from spectune.tuner.config import DEFAULT_CONTEXT_TOKENS, Config, TunerConfig
from spectune.tuner.settings import flag
from spectune.tuner.setup import ModelSetup, Setup

TARGET_ONLY = "target-only"
TUNED = "tuned"


def own_contenders(
    config: Config, setup: Setup, fixed: list[Setting], alone: bool, state_dir: Path
) -> list[Contender]:
    """Each starts cold, in a state folder of its own, on the kernels that `serve` would use."""
    if fixed and not setup.draft:
        raise ConfigError("--fixed needs a draft model: name one with -md or -hfd.")
    target = [sys.executable, "-m", "spectune.tuner", "serve", *_shared_flags(config, setup.target)]
    kernels = setup.target.kernels
    target += ["-fa", kernels.flash_attn, "--repack" if kernels.repack else "--no-repack"]
    draft = _draft_flags(config, setup.draft) if setup.draft else []
    entries = {TARGET_ONLY: ["--no-tune"]}
    for each in fixed:
        pinned = ["--spec-draft-n-max", str(each.n_max), "--spec-draft-p-min", str(each.p_min)]
        entries[each.name] = [*draft, "--no-tune", *pinned]
    if alone and setup.draft:
        entries["tuned-alone"] = _tuner_flags(config)
    entries[TUNED] = draft + _tuner_flags(config)
    return [
        Contender(
            name=name,
            command=[*target, *flags, "--state-dir", str(state_dir / name)],
            has_draft_model="-md" in flags,
        )
        for name, flags in entries.items()
    ]


def peers(config: Config, setup: Setup, program: Path, flag_sets: list[str]) -> list[Contender]:
    """Given the same target, context, threads and one slot. The user's flags come last, and win."""
    contenders = []
    for number, text in enumerate(flag_sets, start=1):
        try:
            flags = shlex.split(text)
        except ValueError as error:
            raise ConfigError(f"Cannot split --peer-flags {text!r}: {error}.") from error
        command = [str(program.absolute()), *_shared_flags(config, setup.target), "-np", "1"]
        drafts = any("draft-simple" in each for each in flags)
        if drafts and setup.draft:
            command += ["-md", str(setup.draft.path)]
        name = f"peer-{number}" if len(flag_sets) > 1 else "peer"
        contenders.append(Contender(name=name, command=command + flags, has_draft_model=drafts))
    return contenders


def _shared_flags(config: Config, target: ModelSetup) -> list[str]:
    size = DEFAULT_CONTEXT_TOKENS if config.ctx_size is None else config.ctx_size
    flags = ["-m", str(target.path), "-c", str(size), "-t", str(target.kernels.threads)]
    flags += ["-ub", str(config.ubatch_size)]
    return flags if target.gpu_layers is None else [*flags, "-ngl", _layers(target.gpu_layers)]


def _draft_flags(config: Config, draft: ModelSetup) -> list[str]:
    kernels = draft.kernels
    flags = ["-md", str(draft.path), "-td", str(kernels.threads), "-fad", kernels.flash_attn]
    flags += ["--repack-draft" if kernels.repack else "--no-repack-draft"]
    flags += [] if config.ctx_size_draft is None else ["-cd", str(config.ctx_size_draft)]
    return flags if draft.gpu_layers is None else [*flags, "-ngld", _layers(draft.gpu_layers)]


def _layers(count: int) -> str:
    return "all" if count < 0 else str(count)


def _tuner_flags(config: Config) -> list[str]:
    flags = []
    for name in sorted(config.model_fields_set & TunerConfig.model_fields.keys()):
        value = getattr(config, name)
        if isinstance(value, bool):
            flags.append(flag(name if value else f"no_{name}"))
        else:
            flags += [
                flag(name),
                ",".join(map(str, value if isinstance(value, tuple) else [value])),
            ]
    return flags
