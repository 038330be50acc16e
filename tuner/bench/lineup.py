"""Who races: target-only, fixed settings, the tuner and any llama-servers."""

import shlex
from pathlib import Path

from spectune.bandit.shadow import Setting
from spectune.runtime.errors import ConfigError
from spectune.tuner.bench.contender import SERVE, Contender
from spectune.tuner.config import (
    DEFAULT_CONTEXT_TOKENS,
    Config,
    ModelConfig,
    StorageConfig,
    TunerConfig,
)
from spectune.tuner.llama_flags import SHARED
from spectune.tuner.settings import as_flags
from spectune.tuner.setup import ModelSetup, Setup

TARGET_ONLY = "target-only"
TUNED = "tuned"

_LLAMA_SERVER_DEFAULT = Setting(3, 0)
_SETTLED = {"model", "hf_repo", "ctx_size", "ubatch_size", "parallel", "n_gpu_layers"}
_SETTLED |= {"threads", "flash_attn", "repack"}
"""These, and their twins for the draft model, are passed as settled rather than as set."""
_PASSED_ON = (
    ModelConfig.model_fields.keys()
    - StorageConfig.model_fields.keys()
    - _SETTLED
    - {f"{name}_draft" for name in _SETTLED}
)
_FOR_DRAFT = {name for name in _PASSED_ON if "draft" in name}
_FOR_TARGET = _PASSED_ON - _FOR_DRAFT


def own_contenders(
    config: Config, setup: Setup, fixed: list[Setting] | None, alone: bool, state_dir: Path
) -> list[Contender]:
    """Each starts cold, in a state folder of its own, on the kernels that `serve` would use."""
    has_draft = bool(setup.draft) or setup.target.with_head
    if fixed is None:
        fixed = [_LLAMA_SERVER_DEFAULT] if has_draft else []
    if fixed and not has_draft:
        raise ConfigError("--fixed needs a draft model: name one with -md or -hfd.")
    target = [*SERVE, *_shared_flags(config, setup.target), *as_flags(config, _FOR_TARGET)]
    kernels = setup.target.kernels
    target += ["-fa", kernels.flash_attn, "--repack" if kernels.repack else "--no-repack"]
    draft = _draft_flags(config, setup.draft) if setup.draft else []
    tuner = as_flags(config, TunerConfig.model_fields)
    entries = {TARGET_ONLY: ["--no-tune", "--no-mtp"]}
    for each in fixed:
        pinned = ["--spec-draft-n-max", str(each.n_max), "--spec-draft-p-min", str(each.p_min)]
        entries[each.name] = [*draft, "--no-tune", *pinned]
    if alone and has_draft:
        entries["tuned-alone"] = [*tuner, "--no-mtp"]
    entries[TUNED] = draft + tuner
    return [
        Contender(
            name=name,
            command=[*target, *flags, "--state-dir", str(state_dir / name)],
            has_draft_model=has_draft and "--no-mtp" not in flags,
        )
        for name, flags in entries.items()
    ]


def peers(config: Config, setup: Setup, program: Path, flag_sets: list[str]) -> list[Contender]:
    """Given each model setting that llama-server has too. The user's flags come last, and win."""
    shared = [str(program.absolute()), *_shared_flags(config, setup.target)]
    # Otherwise it splits the context evenly among its slots.
    shared += ["--kv-unified"] if config.parallel > 1 else []
    shared += _peer_flags(config, _FOR_TARGET)
    contenders = []
    for number, text in enumerate(flag_sets, start=1):
        try:
            flags = shlex.split(text)
        except ValueError as error:
            raise ConfigError(f"Cannot split --peer-flags {text!r}: {error}.") from error
        drafts = any(kind in each for each in flags for kind in ("draft-simple", "draft-mtp"))
        if setup.draft and any("draft-simple" in each for each in flags):
            placed = _layers("-ngld", setup.draft) + _peer_flags(config, _FOR_DRAFT)
            flags = ["-md", str(setup.draft.path), *placed, *flags]
        name = f"peer-{number}" if len(flag_sets) > 1 else "peer"
        contenders.append(Contender(name=name, command=shared + flags, has_draft_model=drafts))
    return contenders


def _peer_flags(config: Config, names: set[str]) -> list[str]:
    """llama-server has no way to spell that such a switch is off, as it is by default."""
    return as_flags(config, {name for name in names & SHARED if getattr(config, name) is not False})


def _shared_flags(config: Config, target: ModelSetup) -> list[str]:
    size = DEFAULT_CONTEXT_TOKENS if config.ctx_size is None else config.ctx_size
    flags = ["-m", str(target.path), "-c", str(size), "-t", str(target.kernels.threads)]
    flags += ["-ub", str(config.ubatch_size), *_layers("-ngl", target)]
    return [*flags, "-np", str(config.parallel)]


def _draft_flags(config: Config, draft: ModelSetup) -> list[str]:
    kernels = draft.kernels
    flags = ["-md", str(draft.path), "-td", str(kernels.threads), "-fad", kernels.flash_attn]
    flags += ["--repack-draft" if kernels.repack else "--no-repack-draft"]
    flags += [] if config.ctx_size_draft is None else ["-cd", str(config.ctx_size_draft)]
    return flags + _layers("-ngld", draft) + as_flags(config, _FOR_DRAFT)


def _layers(flag: str, model: ModelSetup) -> list[str]:
    count = model.gpu_layers
    return [] if count is None else [flag, "all" if count < 0 else str(count)]
