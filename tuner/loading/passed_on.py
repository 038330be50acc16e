"""Settings as the fields of llama.cpp's own parameters. Only those that are set appear."""

from spectune.runtime.backends.llama.devices.device import MIB
from spectune.tuner.config import ModelConfig

_ROPE_SCALINGS = ("none", "linear", "yarn")
_LAZY_MODES = {"off": 0, "on": 2}
_NAMED_ALIKE = {
    "rope_freq_base",
    "rope_freq_scale",
    "moe_cache_cpu_share",
    "yarn_orig_ctx",
    "yarn_ext_factor",
    "yarn_attn_factor",
    "yarn_beta_fast",
    "yarn_beta_slow",
}


def model_params(config: ModelConfig) -> dict[str, int]:
    params = {
        "lazy_mode": _LAZY_MODES.get(config.lazy_mode),
        "check_tensors": config.check_tensors or None,
        "no_host": None if config.host_buffers else True,
    }
    return {name: value for name, value in params.items() if value is not None}


def context_params(config: ModelConfig, *, for_draft: bool) -> dict[str, int | float]:
    """Returns the context parameters that are set. A head takes the target's."""
    params: dict[str, float | None] = {
        "offload_kqv": None if config.kv_offload else False,
        "op_offload": None if config.op_offload else False,
        "n_threads_batch": config.threads_batch_draft if for_draft else config.threads_batch,
    }
    if not for_draft:
        params |= config.model_dump(include=_NAMED_ALIKE)
        params["moe_cache_size"] = config.moe_cache_mib * MIB or None
        if config.rope_scaling:
            params["rope_scaling_type"] = _ROPE_SCALINGS.index(config.rope_scaling)
    return {name: value for name, value in sorted(params.items()) if value is not None}
