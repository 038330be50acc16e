"""ik_llama.cpp's server as contenders: with no draft, and each drafter with and without tuning."""

from pathlib import Path

from spectune.tuner.config import Config
from spectune.tuner.config.settings import as_flags
from spectune.tuner.loading.setup import ModelSetup, Setup
from spectune.tuner.policy.scoring.shadow import Setting
from spectune.tuner.tools.bench.contender import Contender
from spectune.tuner.tools.bench.contenders import common_flags

_SUFFIX = "suffix:n_max=16,n_min=2,suffix_min_match_len=5"
_DRAFT = Setting(4, 0)
_ALL_LAYERS = 999
_SPELLED_ALIKE = {"batch_size", "cache_ram", "cache_type_k", "cache_type_v"}
_SPELLED_ALIKE |= {"device", "tensor_split", "n_cpu_moe", "override_tensor", "main_gpu"}
_SPELLED_ALIKE |= {"threads_batch", "rope_scaling", "rope_freq_base", "rope_freq_scale"}


def contenders(
    config: Config, setup: Setup, *, program: Path, fixed: list[Setting] | None
) -> list[Contender]:
    """Returns ik_llama.cpp's contenders. Their draft model runs the user's first fixed setting."""
    shared = [str(program.absolute()), *_target_flags(config, setup.target)]
    drafters = {"suffix": ["--spec-type", _SUFFIX]}
    if setup.draft and not setup.draft.head_kind:
        setting = next((setting for setting in fixed or () if setting.n_max), _DRAFT)
        drafters["draft"] = _draft_flags(config, setup.draft, setting)
    flags_by_name = {"ik": ["-np", str(config.parallel)]}
    for name, flags in drafters.items():
        # It refuses to draft with more than one slot, so further clients queue.
        flags_by_name[f"ik-{name}"] = ["-np", "1", *flags]
        flags_by_name[f"ik-{name}-tuned"] = ["-np", "1", *flags, "--spec-autotune"]
    return [
        Contender(name=name, command=shared + flags, has_draft_model="-md" in flags, is_ik=True)
        for name, flags in flags_by_name.items()
    ]


def _target_flags(config: Config, target: ModelSetup) -> list[str]:
    flags = [*common_flags(config, target), *_layers("-ngl", target)]
    flags += as_flags(config, _SPELLED_ALIKE)
    if config.cpu_moe:
        flags.append("--cpu-moe")
    # Without these it applies a template of its own, and cuts a long prompt short in silence.
    flags += ["--jinja", "--no-context-shift", "-fa", "on"]
    # What it has repacked, only its CPU kernels can read.
    if not target.placement.is_offloaded:
        flags.append("-rtr")
    return flags


def _draft_flags(config: Config, draft: ModelSetup, setting: Setting) -> list[str]:
    flags = ["-md", str(draft.path), "-td", str(draft.kernels.threads), *_layers("-ngld", draft)]
    flags += as_flags(config, {"ctx_size_draft", "device_draft"})
    flags += as_flags(config, {"cache_type_k_draft", "cache_type_v_draft"})
    return [*flags, "--spec-type", f"draft:n_max={setting.n_max},p_min={setting.p_min:f}"]


def _layers(flag: str, model: ModelSetup) -> list[str]:
    """Returns the flag with a number of GPU layers, since ik_llama.cpp has no "all" or "auto"."""
    if not model.placement.is_offloaded:
        return [flag, "0"]
    count = model.gpu_layers
    return [flag, str(_ALL_LAYERS if count is None or count < 0 else count)]
