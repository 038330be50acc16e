"""Settings that go to llama.cpp as they are. Unset, each is llama.cpp's or the GGUF's own."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from spectune.tuner.config.fields import Also, ContextSize, Mebibytes, Section, Share, split_commas

_KV_OVERRIDE = re.compile(
    r"[!-<>-~]{1,127}=(int:[-+]?[0-9]{1,18}|float:[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?"
    r"|bool:(true|false)|str:[^\0]*)"
)
_MAX_TEXT_BYTES = 127


def _kv_override(text: str) -> str:
    if not _KV_OVERRIDE.fullmatch(text):
        raise ValueError("an override is KEY=TYPE:VALUE, and its type int, float, bool or str")
    if len(text.partition("=str:")[2].encode()) > _MAX_TEXT_BYTES:
        raise ValueError(f"llama.cpp takes a text of {_MAX_TEXT_BYTES} bytes at most")
    return text


KvOverrides = Annotated[
    tuple[Annotated[str, AfterValidator(_kv_override)], ...], BeforeValidator(split_commas)
]
Frequency = Annotated[float, Field(ge=0, le=1e30)]
Factor = Annotated[float, Field(ge=-1, le=1e30)]


class PassedOnConfig(Section):
    rope_scaling: Literal["none", "linear", "yarn"] | None = None
    """How the target's RoPE is stretched: none, linear or yarn. By default as its GGUF says."""
    rope_freq_base: Frequency | None = None
    """RoPE's base frequency."""
    rope_freq_scale: Frequency | None = None
    """RoPE's frequency scale. --rope-scale N sets it to 1/N, for N times the context."""
    yarn_orig_ctx: ContextSize | None = None
    """The context that YaRN stretches from."""
    yarn_ext_factor: Factor | None = None
    """YaRN's share of extrapolation."""
    yarn_attn_factor: Factor | None = None
    """YaRN's scale on attention."""
    yarn_beta_fast: Factor | None = None
    """YaRN's low correction dimension."""
    yarn_beta_slow: Factor | None = None
    """YaRN's high correction dimension."""
    override_kv: KvOverrides = ()
    """Replacements for the target's metadata, as KEY=TYPE:VALUE with int, float, bool or str."""
    kv_offload: Annotated[bool, Also("-kvo")] = True
    """Keep each layer's cache on its device. With --no-kv-offload, all of it is in RAM."""
    op_offload: bool = True
    """Let a GPU compute wide passes over weights that are in RAM."""
    host_buffers: bool = True
    """Keep such weights in a GPU's pinned memory. Without, they can be repacked for the CPU."""
    moe_cache_mib: Mebibytes = 0
    """MiB on the GPUs that cache those of the target's experts which are kept on the CPU."""
    moe_cache_cpu_share: Share | None = None
    """The share of that cache's misses that the CPU computes."""
    lazy_mode: Annotated[Literal["off", "auto", "on"], Also("-lzm")] = "auto"
    """Whether large lookup tables are read from the file as they are needed: on, off or auto."""
    check_tensors: bool = False
    """Check the weights for invalid values as they are loaded."""
    numa: Literal["distribute", "isolate", "numactl"] | None = None
    """How threads are spread over NUMA nodes: distribute, isolate or numactl."""
