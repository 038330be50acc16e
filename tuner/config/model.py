"""Which models run, where, and how."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from spectune.runtime.engine import MAX_DRAFT_TOKENS
from spectune.tuner.config.fields import (
    Also,
    ContextSize,
    Layers,
    Section,
    Switch,
    Threads,
    UserPath,
)
from spectune.tuner.files import default_cache_dir, default_state_dir

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct:Q8_0"
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"
DEFAULT_CONTEXT_TOKENS = 8192


class StorageConfig(Section):
    state_dir: UserPath = Field(default_factory=default_state_dir)
    """Where learning and calibration are saved."""
    cache_dir: UserPath = Field(default_factory=default_cache_dir)
    """Where downloaded and converted models are kept."""


class ModelConfig(StorageConfig):
    model: Annotated[UserPath | None, Also("-m")] = None
    """The target's GGUF file. With no target named, the default pair is served."""
    model_draft: Annotated[UserPath | None, Also("-md --spec-draft-model")] = None
    """The draft model's GGUF file."""
    hf_repo: Annotated[str | None, Also("-hf")] = None
    """The target as REPO[:QUANT] on Hugging Face."""
    hf_repo_draft: Annotated[str | None, Also("-hfd --spec-draft-hf")] = None
    """The draft model as REPO[:QUANT]."""
    ctx_size: Annotated[ContextSize | None, Also("-c")] = None
    """Context in tokens; 0 is the trained length. By default that, up to 8192."""
    ctx_size_draft: Annotated[ContextSize | None, Also("-cd")] = None
    """The draft model's context. By default the target's, up to its own trained length."""
    parallel: Annotated[int, Field(ge=1, le=32), Also("-np")] = 4
    """Requests that run at once. They share one context, which any of them may fill."""
    cache_ram: Annotated[int, Field(ge=-1), Also("-cram")] = 2048
    """MiB of RAM for idle conversations. With 0 they stay in the context; -1 is no limit."""
    ubatch_size: Annotated[int, Field(ge=MAX_DRAFT_TOKENS + 1, le=65536), Also("-ub")] = 512
    """Prompt tokens read in one pass. A cancelled request ends between two of them."""
    n_gpu_layers: Annotated[Layers, Also("-ngl --gpu-layers")] = None
    """Target layers on the GPU: a number, all or auto. By default all, where there is one."""
    n_gpu_layers_draft: Annotated[Layers, Also("-ngld --gpu-layers-draft --spec-draft-ngl")] = None
    """The same for the draft model."""
    threads: Annotated[Threads, Also("-t")] = None
    """CPU threads. By default as calibrated, or else the cores that this process may use."""
    threads_draft: Annotated[Threads, Also("-td --spec-draft-threads")] = None
    """The same for the draft model, which otherwise follows -t."""
    flash_attn: Annotated[Switch, Also("-fa")] = "auto"
    """Flash attention: on, off or auto, which is as calibrated."""
    flash_attn_draft: Annotated[Switch, Also("-fad")] = "auto"
    """The same for the draft model, which otherwise follows -fa."""
    repack: bool | None = None
    """Rearrange weights for the CPU's vector units. By default as calibrated, or else on."""
    repack_draft: bool | None = None
    """The same for the draft model, which otherwise follows --repack."""

    @model_validator(mode="after")
    def _names_each_model_once(self) -> Self:
        for local, remote in ("model", "hf_repo"), ("model_draft", "hf_repo_draft"):
            if getattr(self, local) and getattr(self, remote):
                raise ValueError(f"{local} and {remote} are both set: keep one")
        return self
