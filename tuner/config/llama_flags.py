"""llama-server's names for our settings. `llama_rules.py` has its flags that set nothing."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

PREFIX = "LLAMA_ARG_"
OFF = ("off", "disabled", "false", "0")

_NAMED_ALIKE = (
    "alias api_key_file backend_sampling cache_prompt cache_ram cache_type_k cache_type_v "
    "chat_template "
    "chat_template_file chat_template_kwargs cors_credentials cors_headers cors_methods "
    "cors_origins cpu_moe ctx_checkpoints ctx_size device fit fit_ctx fit_target flash_attn "
    "frequency_penalty hf_file hf_repo host jinja kv_offload lazy_mode load_mode log_file "
    "image_max_tokens image_min_tokens mmproj mmproj_auto mmproj_offload "
    "main_gpu min_p mlock mmap model moe_cache_cpu_share moe_cache_mib n_cpu_ffn n_cpu_moe "
    "n_gpu_layers n_gpu_layers_draft n_predict numa offline override_tensor port "
    "prefill_assistant presence_penalty reasoning reasoning_effort reasoning_preserve repack "
    "repeat_penalty rope_freq_base rope_freq_scale rpc skip_chat_parsing spec_draft_n_max "
    "slot_save_path spec_draft_p_min spec_type split_mode swa_full tags temperature tensor_split "
    "threads top_k top_p sse_ping_interval ui "
    "yarn_attn_factor yarn_beta_fast yarn_beta_slow yarn_ext_factor yarn_orig_ctx "
)
VARIABLES = {name: PREFIX + name.upper() for name in _NAMED_ALIKE.split()} | {
    "api_key": "LLAMA_API_KEY",
    "batch_size": "LLAMA_ARG_BATCH",
    "cache_type_k_draft": "LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_K",
    "cache_type_v_draft": "LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_V",
    "checkpoint_min_step": "LLAMA_ARG_CHECKPOINT_MIN_SPACING_NT",
    "cpu_moe_draft": "LLAMA_ARG_SPEC_DRAFT_CPU_MOE",
    "hf_repo_draft": "LLAMA_ARG_SPEC_DRAFT_HF_REPO",
    "model_draft": "LLAMA_ARG_SPEC_DRAFT_MODEL",
    "n_cpu_moe_draft": "LLAMA_ARG_SPEC_DRAFT_N_CPU_MOE",
    "parallel": "LLAMA_ARG_N_PARALLEL",
    "reasoning_budget": "LLAMA_ARG_THINK_BUDGET",
    "reasoning_budget_message": "LLAMA_ARG_THINK_BUDGET_MESSAGE",
    "reasoning_format": "LLAMA_ARG_THINK",
    "rope_scaling": "LLAMA_ARG_ROPE_SCALING_TYPE",
    "slots": "LLAMA_ARG_ENDPOINT_SLOTS",
    "ubatch_size": "LLAMA_ARG_UBATCH",
}
"""llama-server's variable for each of our settings that has one."""

SHARED = {*VARIABLES, "check_tensors", "device_draft", "op_offload", "override_kv"}
SHARED |= {"override_tensor_draft", "threads_batch", "threads_batch_draft"}
SHARED |= {"spec_ngram_simple_size_n", "spec_ngram_simple_size_m", "media_path"}
"""The settings that llama-server has under the same long flag."""


@dataclass(frozen=True)
class Flag:
    usage: str
    """Its spellings, a word in capitals for each value, and $NAME for LLAMA_ARG_NAME."""

    @property
    def spellings(self) -> list[str]:
        return [word for word in self.usage.split() if word.startswith("-")]

    @property
    def arity(self) -> int:
        return sum(word.isalpha() for word in self.usage.split())

    @property
    def variables(self) -> list[str]:
        return [PREFIX + word[1:] for word in self.usage.split() if word.startswith("$")]

    def variable_in(self, environment: Mapping[str, str]) -> str | None:
        """Returns the variable that stands for this flag in the environment, if one does.

        For a switch, X=0 says what NO_X=1 does.
        """
        for name in self.variables:
            value = environment.get(name)
            positive_name = name.replace(f"{PREFIX}NO_", PREFIX)
            is_negation = positive_name != name
            if value and (self.arity or is_negation or value.lower() not in OFF):
                return name
            if is_negation and environment.get(positive_name, "").lower() in OFF:
                return positive_name
        return None


@dataclass(frozen=True)
class Synonym(Flag):
    """Another way to say what our own flags do."""

    settings: Mapping[str, str | bool | Callable[[str], str]] = field(default_factory=dict)
    """A function makes the setting from the flag's value."""

    def meaning(self, value: str) -> dict[str, str | bool]:
        try:
            return {
                name: setting(value) if callable(setting) else setting
                for name, setting in self.settings.items()
            }
        except ValueError:  # The setting refuses it, along with any other bad value.
            return dict.fromkeys(self.settings, value)


def _log_level(verbosity: str) -> str:
    level = min(max(int(verbosity), 1), 4)
    return ("error", "warning", "info", "debug")[level - 1]


def _reciprocal(factor: str) -> str:
    return str(1 / float(factor) if float(factor) else 0)


def _timeout(seconds: str) -> str:
    day_seconds = 86400
    return seconds if 0 < int(seconds) < day_seconds else str(day_seconds)


def _editor_preset(flag: str, model: str, *, drafts: bool = False) -> Synonym:
    settings = {"hf_repo": f"ggml-org/{model}-Q8_0-GGUF:Q8_0", "port": "8012", "ctx_size": "0"}
    if drafts:
        settings["hf_repo_draft"] = "ggml-org/Qwen2.5-Coder-0.5B-Q8_0-GGUF:Q8_0"
    return Synonym(f"--fim-qwen-{flag}", settings | {"ubatch_size": "1024"})


def _gpt_oss_preset(size: str) -> Synonym:
    settings = {"hf_repo": f"ggml-org/gpt-oss-{size}-GGUF", "port": "8013", "ubatch_size": "2048"}
    settings |= {"parallel": "2", "ctx_size": str(2 * 131072)}
    sampling = {"temperature": "1", "top_p": "1", "top_k": "0", "min_p": "0.01"}
    return Synonym(f"--gpt-oss-{size}-default", settings | sampling)


SYNONYMS = [
    Synonym("-hfr REPO", {"hf_repo": str}),
    Synonym("-hfrd REPO $HFD_REPO", {"hf_repo_draft": str}),
    Synonym("FILE $MODEL_DRAFT", {"model_draft": str}),
    Synonym("N $CTX_SIZE_DRAFT", {"ctx_size_draft": str}),
    Synonym("--draft-max --draft --draft-n N $DRAFT_MAX", {"spec_draft_n_max": str}),
    Synonym("--draft-p-min P $DRAFT_P_MIN", {"spec_draft_p_min": str}),
    Synonym("$NO_WEBUI", {"ui": False}),
    Synonym("--no-mmproj $NO_MMPROJ", {"mmproj_auto": False}),
    Synonym("--media-allow-private-urls $MEDIA_ALLOW_PRIVATE_URLS", {"media_hosts": "*"}),
    Synonym("-nr", {"repack": False}),
    Synonym("-nkvo", {"kv_offload": False}),
    Synonym("--no-host $NO_HOST", {"host_buffers": False}),
    Synonym("-dio --direct-io $DIO", {"load_mode": "dio"}),
    Synonym("--rope-scale N $ROPE_SCALE", {"rope_freq_scale": _reciprocal}),
    Synonym("-to --timeout N $TIMEOUT", {"idle_seconds": _timeout}),
    Synonym("-v --verbose --log-verbose", {"log_level": "debug"}),
    Synonym("-lv --verbosity --log-verbosity N $LOG_VERBOSITY", {"log_level": _log_level}),
    Synonym("--log-disable", {"log_level": "error"}),
    Synonym("--log-jsonl $LOG_JSONL", {"log_format": "json"}),
    Synonym("--no-log-jsonl $NO_LOG_JSONL", {"log_format": "console"}),
    *(_editor_preset(f"{n}b-default", f"Qwen2.5-Coder-{n}B") for n in ("1.5", "3", "7")),
    *(_editor_preset(f"{n}b-spec", f"Qwen2.5-Coder-{n}B", drafts=True) for n in ("7", "14")),
    _editor_preset("30b-default", "Qwen3-Coder-30B-A3B-Instruct"),
    *map(_gpt_oss_preset, ("20b", "120b")),
]
"""Rarer and older spellings, and presets. --help leaves them out."""
