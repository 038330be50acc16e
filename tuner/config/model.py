"""Which models run, where, and how."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, SecretStr, model_validator

from spectune.runtime.draft import MAX_DRAFT_TOKENS
from spectune.tuner.config.cache import CacheConfig
from spectune.tuner.config.fields import (
    Also,
    ContextSize,
    Length,
    Section,
    Switch,
    Threads,
    UserPath,
)
from spectune.tuner.config.passed_on import PassedOnConfig
from spectune.tuner.config.placement import PlacementConfig
from spectune.tuner.config.reference import is_address
from spectune.tuner.util.files import default_cache_dir, default_state_dir

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct:Q8_0"
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"
MODEST_CONTEXT_TOKENS = 8192
DEFAULT_SNAPSHOTS = 4
_MAX_PASS_TOKENS = 65536


CacheType = Literal[
    "f32", "f16", "bf16", "f8_e4m3", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1"
]
LoadMode = Literal["auto", "none", "mmap", "mlock", "mmap+mlock", "dio"]
KernelsChoice = Literal["auto", "own", "stock"]
PassTokens = Annotated[int, Field(ge=1, lt=2**31)]


class StorageConfig(Section):
    state_dir: UserPath = Field(default_factory=default_state_dir)
    """Where learning and calibration are saved."""
    cache_dir: UserPath = Field(default_factory=default_cache_dir)
    """Where downloaded and converted models are kept."""


class HubConfig(Section):
    hf_file: Annotated[str | None, Also("-hff")] = None
    """The target's file in its repository, instead of the one that QUANT picks."""
    hf_token: Annotated[SecretStr | None, Also("-hft")] = None
    """A Hugging Face access token. By default HF_TOKEN, or the one from `hf auth login`."""
    offline: bool = False
    """Use only what is downloaded already."""


class ModelConfig(PassedOnConfig, PlacementConfig, CacheConfig, HubConfig, StorageConfig):
    model: Annotated[UserPath | None, Also("-m")] = None
    """The target's GGUF file. With no target named, the default pair is served."""
    model_draft: Annotated[UserPath | None, Also("-md --spec-draft-model")] = None
    """The GGUF file of a draft model, or of an MTP, EAGLE-3 or DFlash head."""
    hf_repo: Annotated[str | None, Also("-hf")] = None
    """The target on Hugging Face, as REPO[:QUANT] or the address of its page or its file."""
    hf_repo_draft: Annotated[str | None, Also("-hfd --spec-draft-hf")] = None
    """The draft model as REPO[:QUANT]."""
    mtp: bool = True
    """Draft with a head that you have not named: in the target or its repository, or learned."""
    head: UserPath | None = None
    """A file from `spectune head train`. By default, the target's in --state-dir."""
    ctx_size: Annotated[ContextSize | None, Also("-c")] = None
    """Context in tokens; 0 is the trained length. By default that, as fitted on a GPU. On a CPU it
    is up to 65536, halved down to 8192 until it would fit in memory."""
    ctx_size_draft: Annotated[ContextSize | None, Also("-cd")] = None
    """The draft model's context. By default the target's, up to what it needs or was trained on."""
    parallel: Annotated[int, Field(ge=1, le=32), Also("-np")] = 4
    """Requests that run at once. They share one context, which any of them may fill."""
    cache_ram: Annotated[int, Field(ge=-1), Also("-cram")] = 2048
    """MiB of RAM for idle conversations; -1 is no limit. With 0, as under --rpc, none is moved."""
    slot_save_path: UserPath | None = None
    """A folder for conversations that leave RAM, or outlive the daemon. By default, none."""
    cache_disk: Annotated[int, Field(ge=-1)] = 16384
    """MiB that --slot-save-path may take; -1 is no limit. The oldest conversations go first."""
    ubatch_size: Annotated[PassTokens, Also("-ub")] = 512
    """Prompt tokens in one prefill pass, kept within 64 and 65536. A cancelled request ends between
    two of them."""
    batch_size: Annotated[PassTokens | None, Also("-b")] = None
    """An upper limit on -ub, as in llama-server. A batch here is always one pass."""
    cache_type_k: Annotated[CacheType, Also("-ctk")] = "f16"
    """The type of the keys in the target's cache, such as f16, q8_0 or q4_0."""
    cache_type_v: Annotated[CacheType, Also("-ctv")] = "f16"
    """The same for its values. A quantised type turns flash attention on."""
    cache_type_k_draft: Annotated[CacheType, Also("-ctkd --spec-draft-type-k")] = "f16"
    """The type of the keys in the draft model's cache."""
    cache_type_v_draft: Annotated[CacheType, Also("-ctvd --spec-draft-type-v")] = "f16"
    """The same for its values."""
    state_snapshots: Length = DEFAULT_SNAPSHOTS
    """The longest draft that a hybrid with no journal rolls back for free. Each costs one state."""
    load_mode: Annotated[LoadMode, Also("-lm")] = "auto"
    """How model files are read: auto, none, mmap, mlock, mmap+mlock or dio."""
    mmap: bool | None = None
    """The older way to say --load-mode mmap. --no-mmap is none."""
    mlock: bool | None = None
    """The older way to say --load-mode mmap+mlock, or mlock when beside --no-mmap."""
    backend_sampling: Annotated[bool | None, Also("-bs")] = None
    """Copy only each row's likeliest tokens from the device. By default on for a model on a GPU."""
    threads: Annotated[Threads, Also("-t")] = None
    """CPU threads. By default as calibrated, or else the cores that this process may use."""
    threads_draft: Annotated[Threads, Also("-td --spec-draft-threads")] = None
    """The same for the draft model, which otherwise follows -t."""
    threads_batch: Annotated[Threads, Also("-tb")] = None
    """CPU threads for a pass of several tokens, as in prefill and verify. By default -t."""
    threads_batch_draft: Annotated[Threads, Also("-tbd --spec-draft-threads-batch")] = None
    """The same for the draft model, which otherwise follows -td."""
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
        """The most tokens in one pass, which must have room for the longest draft."""
        asked = min(self.ubatch_size, self.batch_size or self.ubatch_size)
        return min(max(asked, MAX_DRAFT_TOKENS + 1), _MAX_PASS_TOKENS)

    @property
    def reading_mode(self) -> str:
        """The value of --load-mode, or else the mode that --mmap and --mlock come to."""
        if self.load_mode != "auto" or (self.mmap is None and not self.mlock):
            return self.load_mode
        if self.mmap is False:
            return "mlock" if self.mlock else "none"
        return "mmap+mlock" if self.mlock else "mmap"

    @property
    def expects_concurrency(self) -> bool:
        """Whether the user asked for several slots. The default of four is for side requests."""
        return "parallel" in self.model_fields_set and self.parallel > 1

    @property
    def head_kinds(self) -> tuple[str, ...]:
        """The kinds of head that the user asks for, as llama-server names them after "draft-"."""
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
        if isinstance(values, dict) and values.get("rpc"):
            return {"cache_ram": 0} | values
        return values

    @model_validator(mode="before")
    @classmethod
    def _fetches_an_address(cls, values: Any) -> Any:
        """A page's address is meant for -hf, also where it is given to -m."""
        for local, remote in ("model", "hf_repo"), ("model_draft", "hf_repo_draft"):
            named = values.get(local) if isinstance(values, dict) else None
            if isinstance(named, str) and is_address(named) and not values.get(remote):
                values = values | {local: None, remote: named}
        return values

    @model_validator(mode="after")
    def _names_each_model_once(self) -> Self:
        for local, remote in ("model", "hf_repo"), ("model_draft", "hf_repo_draft"):
            if getattr(self, local) and getattr(self, remote):
                raise ValueError(f"{local} and {remote} are both set: keep one")
        if self.hf_file and not (self.hf_repo or self.model):
            raise ValueError("hf_file needs its repository: name that with -hf")
        return self
