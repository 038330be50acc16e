"""Every setting, with its default and its reason. Flags, variables and TOML all come from here."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from spectune.runtime.engine import MAX_DRAFT_TOKENS
from spectune.tuner.files import default_cache_dir, default_state_dir

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct:Q8_0"
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"
DEFAULT_CONTEXT_TOKENS = 8192
DEFAULT_PORT = 9931


@dataclass(frozen=True)
class Also:
    """Other spellings of a flag, as llama-server has them."""

    flags: str


def _split(value: Any) -> Any:
    return value.split(",") if isinstance(value, str) else value


def _layers(value: Any) -> Any:
    return {"all": -1, "auto": None}.get(value, value) if isinstance(value, str) else value


def _threads(value: Any) -> Any:
    return None if value in (-1, 0, "-1", "0") else value


def _switch(value: Any) -> Any:
    spellings = {"true": "on", "1": "on", "false": "off", "0": "off"}
    return spellings.get(str(value).lower(), value)


UserPath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
Share = Annotated[float, Field(ge=0, le=1)]
Weight = Annotated[float, Field(gt=0, le=1)]
Count = Annotated[int, Field(ge=0)]
Positive = Annotated[int, Field(ge=1)]
Length = Annotated[int, Field(ge=0, le=MAX_DRAFT_TOKENS)]
ContextSize = Annotated[int, Field(ge=0, lt=2**31)]
Layers = Annotated[Annotated[int, Field(ge=-1, lt=2**31)] | None, BeforeValidator(_layers)]
Threads = Annotated[Annotated[int, Field(ge=1, le=512)] | None, BeforeValidator(_threads)]
Switch = Annotated[Literal["on", "off", "auto"], BeforeValidator(_switch)]


class _Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )


class StorageConfig(_Section):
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


class TunerConfig(_Section):
    tune: bool = True
    """With --no-tune, the length and threshold below are the only arm."""
    spec_draft_n_max: Length | None = None
    """A draft length that joins the grid. With --no-tune, 3 by default; 0 is target-only."""
    spec_draft_p_min: Share | None = None
    """A confidence threshold that joins the grid. With --no-tune, 0 by default."""
    arms: Literal["all", "fixed"] = "all"
    """With fixed, only target-only and the grid play: no adaptive arm, no suffix drafter."""
    draft_lengths: Annotated[
        tuple[Length, ...], Field(min_length=1, max_length=32), BeforeValidator(_split)
    ] = (1, 2, 3, 4, 5, 7, 11, 16)
    """The grid's lengths."""
    draft_thresholds: Annotated[
        tuple[Share, ...], Field(min_length=1, max_length=32), BeforeValidator(_split)
    ] = (0, 0.3, 0.5, 0.75, 0.9, 0.95)
    """The grid's thresholds."""
    adaptive_n_max: Annotated[Length, Field(ge=1)] = 31
    """The adaptive arm's longest draft. Only near-certain copies get this far."""
    memory_tokens: Count = 65536
    """Earlier output that the suffix drafter may copy from, for each API key; 0 turns it off."""
    epsilon: Share = 0.15
    """The share of steps that explore among the arms that are not quarantined."""
    optimism: Annotated[float, Field(ge=0, le=5)] = 0.75
    """Standard errors by which a batch width's cost is discounted, so doubtful ones get timed."""
    sample_tokens: Positive = 16
    """Tokens in one sample. A single step says too little to count as one."""
    half_life_tokens: Annotated[int, Field(ge=1, le=65536)] = 256
    """How soon a sample loses half its weight in choosing the leader."""
    min_samples: Positive = 3
    """Samples before an arm is judged."""
    quarantine_below: Share = 0.9
    """An arm is quarantined below this share of the leader's speed."""
    quarantine_errors: Annotated[float, Field(ge=0, le=10)] = 1.0
    """Standard errors by which it must be below, so that bad luck is not enough."""
    probe_steps: Positive = 128
    """Steps between recovery probes."""
    probe_share: Share = 0.02
    """The most time that probes may take. Waking an idle draft model is dear."""
    adaptive_probe_share: Share = 0.0025
    """The same beside the adaptive arm, which wakes the draft model itself when that pays."""
    probe_tokens: Annotated[Length, Field(ge=1)] = 32
    """Recent tokens that the draft model guesses at in hindsight as it catches up."""
    change_weight: Weight = 0.05
    """The weight of one step in the moving average that detects a task change."""
    change_margin: Annotated[float, Field(gt=0)] = 0.3
    """How far that average must stray from its reference."""
    change_steps: Positive = 30
    """For how many steps running."""
    change_tokens: Count = 176
    """And for how many tokens. Less is a passage of one answer, such as code after a quote."""
    change_cooldown_steps: Count = 50
    """Steps after a reset that only build the new reference."""
    tuner_seed: int | None = None
    """Seeds exploration. Random by default."""

    @property
    def is_adaptive(self) -> bool:
        return self.tune and self.arms == "all"


class ServerConfig(_Section):
    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """The address to listen on."""
    port: Annotated[int, Field(ge=0, le=65535)] = DEFAULT_PORT
    """The port to listen on; 0 takes a free one, which the log names."""
    max_body_bytes: Positive = 16 * 2**20
    """A larger request gets 413."""
    max_queue: Positive = 256
    """With this many requests waiting, the next gets 429."""
    drain_seconds: Annotated[float, Field(ge=0)] = 20.0
    """How long running requests may take to finish after SIGTERM."""
    save_seconds: Annotated[float, Field(gt=0)] = 30.0
    """How often new learning is saved."""
    request_speed_weight: Weight = 0.3
    """The weight of one request in the moving average of request speed."""
    summary_steps: Positive = 50
    """Steps between summaries in the log."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least severe messages to log."""
    log_format: Literal["auto", "console", "json"] = "auto"
    """With auto, readable on a terminal and JSON elsewhere."""


class Config(ServerConfig, TunerConfig, ModelConfig):
    """All of them. A TOML file may hold any, whichever command reads it."""
