"""Who races: target-only, fixed settings, the tuner and any llama-servers."""

import re
import shlex
from fnmatch import fnmatchcase
from pathlib import Path

from spectune.runtime.errors import ConfigError
from spectune.tuner.config import (
    MODEST_CONTEXT_TOKENS,
    Config,
    HubConfig,
    ModelConfig,
    StorageConfig,
    TunerConfig,
)
from spectune.tuner.config.llama_flags import SHARED
from spectune.tuner.config.settings import as_flags
from spectune.tuner.loading.models import settle
from spectune.tuner.loading.setup import ModelSetup, Setup
from spectune.tuner.policy.scoring.shadow import Setting
from spectune.tuner.tools.bench.contender import SERVE, Contender
from spectune.tuner.tools.bench.probe import STOCK

TARGET_ONLY = "target-only"
TUNED = "tuned"

_LLAMA_SERVER_DEFAULT = Setting(3, 0)
DEFAULT_WITH_LOOKUP = Setting(3, 0, ngram_n=3, ngram_m=7)
_RESOLVED = {"model", "hf_repo", "ctx_size", "ubatch_size", "parallel", "n_gpu_layers"}
_RESOLVED |= {"threads", "flash_attn", "repack", "head"}
"""These, and their twins for the draft model, are passed as resolved rather than as set."""
_PASSED_ON = (
    ModelConfig.model_fields.keys()
    - HubConfig.model_fields.keys()
    - StorageConfig.model_fields.keys()
    - _RESOLVED
    - {f"{name}_draft" for name in _RESOLVED}
)
_ON_BY_DEFAULT = {"kv_offload", "op_offload"}
_FOR_DRAFT = {name for name in _PASSED_ON if "draft" in name}
_FOR_TARGET = _PASSED_ON - _FOR_DRAFT


def own_contenders(
    config: Config, setup: Setup, *, fixed: list[Setting] | None, alone: bool, state_dir: Path
) -> list[Contender]:
    """Returns spectune's contenders: target-only, the fixed settings and the tuner.

    Each starts cold, in a state folder of its own, on the kernels that `serve` would use.
    """
    has_draft = bool(setup.draft or setup.target.with_head or setup.learned_head)
    if fixed is None:
        fixed = [_LLAMA_SERVER_DEFAULT, DEFAULT_WITH_LOOKUP] if has_draft else []
    if any(setting.n_max for setting in fixed) and not has_draft:
        raise ConfigError("--fixed needs a draft model: name one with -md or -hfd.")

    target_flags = _target_flags(config, setup.target)
    draft_flags = _draft_flags(config, setup.draft) if setup.draft else []
    if setup.learned_head:
        draft_flags += ["--head", str(setup.learned_head)]
    tuner_flags = as_flags(config, TunerConfig.model_fields)

    flags_by_name = {TARGET_ONLY: ["--no-tune", "--no-mtp"]}
    for setting in fixed:
        model_flags = draft_flags if setting.n_max else ["--no-mtp"]
        flags_by_name[setting.name] = [*model_flags, "--no-tune", *_setting_flags(setting)]
    if alone and has_draft:
        flags_by_name["tuned-alone"] = [*tuner_flags, "--no-mtp"]
    flags_by_name[TUNED] = draft_flags + tuner_flags
    return [
        Contender(
            name=name,
            command=[*SERVE, *target_flags, *flags, "--state-dir", str(state_dir / name)],
            has_draft_model=has_draft and "--no-mtp" not in flags,
        )
        for name, flags in flags_by_name.items()
    ]


def _setting_flags(setting: Setting) -> list[str]:
    flags = ["--spec-draft-n-max", str(setting.n_max), "--spec-draft-p-min", str(setting.p_min)]
    if setting.ngram_n:
        flags += ["--spec-type", "ngram-simple"]
        flags += ["--spec-ngram-simple-size-n", str(setting.ngram_n)]
        flags += ["--spec-ngram-simple-size-m", str(setting.ngram_m)]
    return flags


def on_stock(config: Config) -> Config:
    return config.model_copy(update={"kernels": STOCK})


def stock_contenders(config: Config, state_dir: Path) -> list[Contender]:
    """Returns target-only and the tuner on llama.cpp's kernels.

    Their settings are resolved afresh, because other values suit those kernels.
    """
    config = on_stock(config)
    setup = settle(config)
    contenders = own_contenders(config, setup, fixed=[], alone=False, state_dir=state_dir / STOCK)
    return [
        contender.model_copy(update={"name": f"{contender.name}-{STOCK}"})
        for contender in contenders
    ]


def peers(config: Config, setup: Setup, *, program: Path, flag_sets: list[str]) -> list[Contender]:
    """Returns a llama-server contender for each set of the user's flags.

    Each gets every model setting that llama-server has too. The user's flags come last, and win.
    """
    shared = [str(program.absolute()), *_shared_flags(config, setup.target)]
    if config.parallel > 1:
        shared.append("--kv-unified")  # Otherwise it splits the context evenly among its slots.
    shared += _peer_flags(config, _FOR_TARGET)
    contenders = []
    for number, text in enumerate(flag_sets, start=1):
        flags = _split(text, "--peer-flags")
        draft_kinds = set(re.findall(r"(?<!spec-)\bdraft-(\w+)", text))
        has_draft = bool(draft_kinds)
        if setup.draft and ("simple" in draft_kinds or (has_draft and setup.draft.head_kind)):
            draft_flags = _layers("-ngld", setup.draft) + _peer_flags(config, _FOR_DRAFT)
            flags = ["-md", str(setup.draft.path), *draft_flags, *flags]
        name = f"peer-{number}" if len(flag_sets) > 1 else "peer"
        contenders.append(Contender(name=name, command=shared + flags, has_draft_model=has_draft))
    return contenders


def with_extra_flags(contenders: list[Contender], additions: list[str]) -> list[Contender]:
    """Returns the contenders with each PATTERN=FLAGS applied. The flags come last, and win."""
    commands = {contender.name: list(contender.command) for contender in contenders}
    for addition in additions:
        pattern, equals, text = addition.partition("=")
        if not equals:
            raise ConfigError(f"--extra-flags takes NAME=FLAGS, and {addition!r} has no '='.")
        for name in _matching(contenders, pattern, "--extra-flags"):
            commands[name] += _split(text, "--extra-flags")
    return [
        contender.model_copy(update={"command": commands[contender.name]})
        for contender in contenders
    ]


def picked(contenders: list[Contender], patterns: list[str]) -> list[Contender]:
    """Returns the contenders that match a pattern, in their own order. No patterns means all."""
    if not patterns:
        return list(contenders)
    names: set[str] = set()
    for pattern in patterns:
        names.update(_matching(contenders, pattern, "--only"))
    return [contender for contender in contenders if contender.name in names]


def baseline(contenders: list[Contender], name: str | None) -> str:
    """Returns `name`, or else the first contender's: target-only, unless that was left out."""
    names = [contender.name for contender in contenders]
    if name is not None and name not in names:
        raise _no_such_contender(contenders, name, "--baseline")
    return name or names[0]


def _matching(contenders: list[Contender], pattern: str, option: str) -> list[str]:
    names = [contender.name for contender in contenders if fnmatchcase(contender.name, pattern)]
    if not names:
        raise _no_such_contender(contenders, pattern, option)
    return names


def _no_such_contender(contenders: list[Contender], name: str, option: str) -> ConfigError:
    names = ", ".join(contender.name for contender in contenders)
    return ConfigError(f"{option} {name!r} names no contender. This race has {names}.")


def _split(text: str, option: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise ConfigError(f"Cannot split {option} {text!r}: {error}.") from error


def _peer_flags(config: Config, names: set[str]) -> list[str]:
    """Returns llama-server's flags for those of the named settings that the user has set."""
    # llama-server has no way to turn off a switch that is off by default.
    off = {name for name in names - _ON_BY_DEFAULT if getattr(config, name) is False}
    flags = as_flags(config, (names & SHARED) - off - {"mmap", "mlock"})
    if "load_mode" in names and config.reading_mode != config.load_mode:
        flags += ["--load-mode", config.reading_mode]
    if "host_buffers" in names and not config.host_buffers:
        flags.append("--no-host")
    return flags


def common_flags(config: Config, target: ModelSetup) -> list[str]:
    """Returns the target's flags that every kind of server spells alike."""
    size = MODEST_CONTEXT_TOKENS if config.ctx_size is None else config.ctx_size
    flags = ["-m", str(target.path), "-c", str(size), "-t", str(target.kernels.threads)]
    return [*flags, "-ub", str(config.ubatch_size)]


def _shared_flags(config: Config, target: ModelSetup) -> list[str]:
    return [*common_flags(config, target), *_layers("-ngl", target), "-np", str(config.parallel)]


def _target_flags(config: Config, target: ModelSetup) -> list[str]:
    flags = _shared_flags(config, target) + as_flags(config, _FOR_TARGET)
    flags += ["-fa", target.kernels.flash_attn]
    flags.append("--repack" if target.kernels.repack else "--no-repack")
    return flags


def _draft_flags(config: Config, draft: ModelSetup) -> list[str]:
    kernels = draft.kernels
    flags = ["-md", str(draft.path), "-td", str(kernels.threads), "-fad", kernels.flash_attn]
    flags.append("--repack-draft" if kernels.repack else "--no-repack-draft")
    if config.ctx_size_draft is not None:
        flags += ["-cd", str(config.ctx_size_draft)]
    return flags + _layers("-ngld", draft) + as_flags(config, _FOR_DRAFT)


def _layers(flag: str, model: ModelSetup) -> list[str]:
    count = model.gpu_layers
    if count is None:
        return []
    return [flag, {-1: "auto", -2: "all"}.get(count, str(count))]
