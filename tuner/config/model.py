"""Which models run, where, and how."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from spectune.runtime.draft import MAX_DRAFT_TOKENS
from spectune.tuner.config.cache import CacheConfig
from spectune.tuner.config.fields import (
    Also,
    ContextSize,
    Layers,
    Length,
    Section,
    Switch,
    Threads,
    UserPath,
    split_commas,
)
from spectune.tuner.util.files import default_cache_dir, default_state_dir

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct:Q8_0"
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"
DEFAULT_CONTEXT_TOKENS = 8192
DEFAULT_SNAPSHOTS = 4


def _endpoint(text: str) -> str:
    found = re.fullmatch(r"[A-Za-z0-9_.-]+:([0-9]{1,5})", text.strip())
    if not found or not 0 < int(found[1]) < 2**16:
        raise ValueError("a worker is HOST:PORT, where HOST is a name or an IPv4 address")
    return found[0]


def _distinct(names: tuple[str, ...]) -> tuple[str, ...]:
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"{repeated[0]} is named twice")
    return names


def _shares(value: Any) -> Any:
    return re.split("[,/]", value) if isinstance(value, str) else value


Endpoints = Annotated[
    tuple[Annotated[str, AfterValidator(_endpoint)], ...],
    BeforeValidator(split_commas),
    AfterValidator(_distinct),
]
Devices = Annotated[tuple[str, ...], BeforeValidator(split_commas), AfterValidator(_distinct)]
Shares = Annotated[tuple[Annotated[float, Field(ge=0, le=1e15)], ...], BeforeValidator(_shares)]
CacheType = Literal[
    "f32", "f16", "bf16", "f8_e4m3", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1"
]
LoadMode = Literal["auto", "none", "mmap", "mlock", "mmap+mlock", "dio"]
KernelsChoice = Literal["auto", "own", "stock"]
PassTokens = Annotated[int, Field(ge=MAX_DRAFT_TOKENS + 1, le=65536)]


class StorageConfig(Section):
    state_dir: UserPath = Field(default_factory=default_state_dir)
    """Where learning and calibration are saved."""
    cache_dir: UserPath = Field(default_factory=default_cache_dir)
    """Where downloaded and converted models are kept."""


class ModelConfig(CacheConfig, StorageConfig):
    model: Annotated[UserPath | None, Also("-m")] = None
    """The target's GGUF file. With no target named, the default pair is served."""
    model_draft: Annotated[UserPath | None, Also("-md --spec-draft-model")] = None
    """The GGUF file of a draft model, or of an MTP, EAGLE-3 or DFlash head."""
    hf_repo: Annotated[str | None, Also("-hf")] = None
    """The target as REPO[:QUANT] on Hugging Face."""
    hf_repo_draft: Annotated[str | None, Also("-hfd --spec-draft-hf")] = None
    """The draft model as REPO[:QUANT]."""
    mtp: bool = True
    """Draft with a head that you have not named: in the target or its repository, or learned."""
    head: UserPath | None = None
    """A file from `spectune head train`. By default, the target's in --state-dir."""
    ctx_size: Annotated[ContextSize | None, Also("-c")] = None
    """Context in tokens; 0 is the trained length. By default that, up to 8192."""
    ctx_size_draft: Annotated[ContextSize | None, Also("-cd")] = None
    """The draft model's context. By default the target's, up to its own trained length."""
    parallel: Annotated[int, Field(ge=1, le=32), Also("-np")] = 4
    """Requests that run at once. They share one context, which any of them may fill."""
    cache_ram: Annotated[int, Field(ge=-1), Also("-cram")] = 2048
    """MiB of RAM for idle conversations; -1 is no limit. With 0, as under --rpc, none is moved."""
    ubatch_size: Annotated[PassTokens, Also("-ub")] = 512
    """Prompt tokens in one prefill pass. A cancelled request ends between two of them."""
    batch_size: Annotated[PassTokens | None, Also("-b")] = None
    """An upper limit on -ub, as in llama-server. A batch here is always one pass."""
    cache_type_k: Annotated[CacheType, Also("-ctk")] = "f16"
    """The type of the keys in the target's cache, such as f16, q8_0 or q4_0."""
    cache_type_v: Annotated[CacheType, Also("-ctv")] = "f16"
    """The same for its values. A quantised type turns flash attention on."""
    state_snapshots: Length = DEFAULT_SNAPSHOTS
    """The longest draft that a hybrid target rolls back for free. Each costs a state per slot."""
    load_mode: Annotated[LoadMode, Also("-lm")] = "auto"
    """How model files are read: auto, none, mmap, mlock, mmap+mlock or dio."""
    n_gpu_layers: Annotated[Layers, Also("-ngl --gpu-layers")] = None
    """Target layers on the GPU: a number, all or auto. By default all, where there is one."""
    n_gpu_layers_draft: Annotated[Layers, Also("-ngld --gpu-layers-draft --spec-draft-ngl")] = None
    """The same for the draft model."""
    device: Annotated[Devices, Also("-dev")] = ()
    """Devices for the target, as `spectune doctor` names them, or none. By default all."""
    device_draft: Annotated[Devices, Also("-devd --spec-draft-device")] = ()
    """The same for the draft model, which otherwise takes the target's on this machine."""
    tensor_split: Annotated[Shares, Also("-ts")] = ()
    """Each device's share of the target's layers, such as 3,1. By default by free memory."""
    cpu_moe: Annotated[bool, Also("-cmoe")] = False
    """Keep the experts of a mixture-of-experts target on the CPU."""
    rpc: Endpoints = ()
    """Workers that hold the target's layers, as HOST:PORT,HOST:PORT. See `spectune worker`."""
    backend_sampling: Annotated[bool | None, Also("-bs")] = None
    """Copy only each row's likeliest tokens from the device. By default on for a model on a GPU."""
    threads: Annotated[Threads, Also("-t")] = None
    """CPU threads. By default as calibrated, or else the cores that this process may use."""
    threads_draft: Annotated[Threads, Also("-td --spec-draft-threads")] = None
    """The same for the draft model, which otherwise follows -t."""
    kernels: KernelsChoice = "auto"
    """The CPU's kernels: own, llama.cpp's stock ones, or auto, which is own wherever they suit."""
    flash_attn: Annotated[Switch, Also("-fa")] = "auto"
    """Flash attention: on, off or auto. Auto is on with own kernels or -np, else as calibrated."""
    flash_attn_draft: Annotated[Switch, Also("-fad")] = "auto"
    """The same for the draft model, which otherwise follows -fa."""
    repack: bool | None = None
    """Rearrange weights for the CPU, which own kernels need. By default on, or as calibrated."""
    repack_draft: bool | None = None
    """The same for the draft model, which otherwise follows --repack."""

    @property
    def pass_tokens(self) -> int:
        return min(self.ubatch_size, self.batch_size or self.ubatch_size)

    @property
    def expects_concurrency(self) -> bool:
        """Whether the user asked for several slots. The default of four is for side requests."""
        return "parallel" in self.model_fields_set and self.parallel > 1

    @property
    def head_kinds(self) -> tuple[str, ...]:
        """Those that the user asks for, as llama-server names them after "draft-"."""
        return ()

    @property
    def names_draft_model(self) -> bool:
        """Whether the user says that -md is a whole model."""
        return False

    def wants_head(self, *, has_draft: bool) -> bool:
        return self.mtp and not has_draft

    @model_validator(mode="before")
    @classmethod
    def _moves_no_cache_over_a_network(cls, values: Any) -> Any:
        return (
            {"cache_ram": 0} | values if isinstance(values, dict) and values.get("rpc") else values
        )

    @model_validator(mode="after")
    def _names_each_model_once(self) -> Self:
        for local, remote in ("model", "hf_repo"), ("model_draft", "hf_repo_draft"):
            if getattr(self, local) and getattr(self, remote):
                raise ValueError(f"{local} and {remote} are both set: keep one")
        return self
