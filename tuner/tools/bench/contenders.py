"""Who races: target-only, fixed settings, the tuner and any llama-servers."""

import re
import shlex
from fnmatch import fnmatchcase
from pathlib import Path

from spectune.runtime.errors import ConfigError
from spectune.tuner.config import (
    DEFAULT_CONTEXT_TOKENS,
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
    config: Config, setup: Setup, fixed: list[Setting] | None, alone: bool, state_dir: Path
) -> list[Contender]:
    """Each starts cold, in a state folder of its own, on the kernels that `serve` would use."""
    has_draft = bool(setup.draft or setup.target.with_head or setup.learned_head)
    if fixed is None:
        fixed = [_LLAMA_SERVER_DEFAULT] if has_draft else []
    if fixed and not has_draft:
        raise ConfigError("--fixed needs a draft model: name one with -md or -hfd.")
    target = [*SERVE, *_shared_flags(config, setup.target), *as_flags(config, _FOR_TARGET)]
    kernels = setup.target.kernels
    target += ["-fa", kernels.flash_attn, "--repack" if kernels.repack else "--no-repack"]
    draft = _draft_flags(config, setup.draft) if setup.draft else []
    draft += ["--head", str(setup.learned_head)] if setup.learned_head else []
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


def on_stock(config: Config) -> Config:
    return config.model_copy(update={"kernels": STOCK})


def stock_contenders(config: Config, state_dir: Path) -> list[Contender]:
    """Target-only and the tuner, resolved afresh: other settings suit llama.cpp's kernels."""
    config = on_stock(config)
    contenders = own_contenders(config, settle(config), [], False, state_dir / STOCK)
    return [each.model_copy(update={"name": f"{each.name}-{STOCK}"}) for each in contenders]


def peers(config: Config, setup: Setup, program: Path, flag_sets: list[str]) -> list[Contender]:
    """Given each model setting that llama-server has too. The user's flags come last, and win."""
    shared = [str(program.absolute()), *_shared_flags(config, setup.target)]
    # Otherwise it splits the context evenly among its slots.
    shared += ["--kv-unified"] if config.parallel > 1 else []
    shared += _peer_flags(config, _FOR_TARGET)
    contenders = []
    for number, text in enumerate(flag_sets, start=1):
        flags = _split(text, "--peer-flags")
        kinds = set(re.findall(r"(?<!spec-)\bdraft-(\w+)", text))
        drafts = bool(kinds)
        if setup.draft and ("simple" in kinds or (drafts and setup.draft.head_kind)):
            placed = _layers("-ngld", setup.draft) + _peer_flags(config, _FOR_DRAFT)
            flags = ["-md", str(setup.draft.path), *placed, *flags]
        name = f"peer-{number}" if len(flag_sets) > 1 else "peer"
        contenders.append(Contender(name=name, command=shared + flags, has_draft_model=drafts))
    return contenders


def with_extra_flags(contenders: list[Contender], additions: list[str]) -> list[Contender]:
    """Each addition is PATTERN=FLAGS. The flags come last, and win."""
    commands = {each.name: list(each.command) for each in contenders}
    for addition in additions:
        pattern, equals, text = addition.partition("=")
        if not equals:
            raise ConfigError(f"--extra-flags takes NAME=FLAGS, and {addition!r} has no '='.")
        for name in _matching(contenders, pattern, "--extra-flags"):
            commands[name] += _split(text, "--extra-flags")
    return [each.model_copy(update={"command": commands[each.name]}) for each in contenders]


def picked(contenders: list[Contender], patterns: list[str]) -> list[Contender]:
    """In their own order. With no patterns, all."""
    names = {name for each in patterns for name in _matching(contenders, each, "--only")}
    return [each for each in contenders if each.name in names or not patterns]


def baseline(contenders: list[Contender], name: str | None) -> str:
    """By default the first, which is target-only unless that was left out."""
    names = [each.name for each in contenders]
    if name is not None and name not in names:
        raise _no_such_contender(contenders, name, "--baseline")
    return name or names[0]


def _matching(contenders: list[Contender], pattern: str, option: str) -> list[str]:
    if names := [each.name for each in contenders if fnmatchcase(each.name, pattern)]:
        return names
    raise _no_such_contender(contenders, pattern, option)


def _no_such_contender(contenders: list[Contender], name: str, option: str) -> ConfigError:
    names = ", ".join(each.name for each in contenders)
    return ConfigError(f"{option} {name!r} names no contender. This race has {names}.")


def _split(text: str, option: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise ConfigError(f"Cannot split {option} {text!r}: {error}.") from error


def _peer_flags(config: Config, names: set[str]) -> list[str]:
    """llama-server has no way to turn off a switch that is off by default."""
    off = {name for name in names - _ON_BY_DEFAULT if getattr(config, name) is False}
    flags = as_flags(config, (names & SHARED) - off - {"mmap", "mlock"})
    if "load_mode" in names and config.reading_mode != config.load_mode:
        flags += ["--load-mode", config.reading_mode]
    return flags + ["--no-host"] * ("host_buffers" in names and not config.host_buffers)


def common_flags(config: Config, target: ModelSetup) -> list[str]:
    """Those that every kind of server spells alike."""
    size = DEFAULT_CONTEXT_TOKENS if config.ctx_size is None else config.ctx_size
    flags = ["-m", str(target.path), "-c", str(size), "-t", str(target.kernels.threads)]
    return [*flags, "-ub", str(config.ubatch_size)]


def _shared_flags(config: Config, target: ModelSetup) -> list[str]:
    return [*common_flags(config, target), *_layers("-ngl", target), "-np", str(config.parallel)]


def _draft_flags(config: Config, draft: ModelSetup) -> list[str]:
    kernels = draft.kernels
    flags = ["-md", str(draft.path), "-td", str(kernels.threads), "-fad", kernels.flash_attn]
    flags += ["--repack-draft" if kernels.repack else "--no-repack-draft"]
    flags += [] if config.ctx_size_draft is None else ["-cd", str(config.ctx_size_draft)]
    return flags + _layers("-ngld", draft) + as_flags(config, _FOR_DRAFT)


def _layers(flag: str, model: ModelSetup) -> list[str]:
    count = model.gpu_layers
    return [] if count is None else [flag, {-1: "auto", -2: "all"}.get(count, str(count))]
