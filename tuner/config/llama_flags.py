"""What llama-server's flags and variables mean here. Whatever is not listed is refused by name."""

from dataclasses import dataclass

PREFIX = "LLAMA_ARG_"

_NAMED_ALIKE = (
    "alias api_key_file backend_sampling cache_ram cache_type_k cache_type_v chat_template_file "
    "chat_template_kwargs cors_origins cpu_moe ctx_size device flash_attn frequency_penalty "
    "hf_repo host load_mode min_p model n_gpu_layers n_gpu_layers_draft n_predict port "
    "presence_penalty repack repeat_penalty rpc spec_draft_n_max spec_draft_p_min spec_type "
    "temperature tensor_split threads top_k top_p "
    "chat_template jinja prefill_assistant skip_chat_parsing reasoning reasoning_effort "
    "reasoning_preserve"
)
VARIABLES = {name: PREFIX + name.upper() for name in _NAMED_ALIKE.split()} | {
    "api_key": "LLAMA_API_KEY",
    "batch_size": "LLAMA_ARG_BATCH",
    "hf_repo_draft": "LLAMA_ARG_SPEC_DRAFT_HF_REPO",
    "model_draft": "LLAMA_ARG_SPEC_DRAFT_MODEL",
    "parallel": "LLAMA_ARG_N_PARALLEL",
    "reasoning_budget": "LLAMA_ARG_THINK_BUDGET",
    "reasoning_budget_message": "LLAMA_ARG_THINK_BUDGET_MESSAGE",
    "reasoning_format": "LLAMA_ARG_THINK",
    "ubatch_size": "LLAMA_ARG_UBATCH",
}
"""By setting."""

SHARED = {*VARIABLES, "device_draft"}
"""The settings that llama-server has under the same long flag."""

SHORTHANDS = {
    "-hfr": "--hf-repo",
    "-hfrd": "--hf-repo-draft",
    "-nr": "--no-repack",
    "--draft-p-min": "--spec-draft-p-min",
    "-v": "--log-level=debug",
    "--verbose": "--log-level=debug",
    "--log-verbose": "--log-level=debug",
    "--log-jsonl": "--log-format=json",
}
"""Rarer spellings, which --help leaves out."""


@dataclass(frozen=True, slots=True)
class ImpliedFlag:
    """A flag that asks for what spectune does anyway."""

    flags: str
    variable: str
    """After the prefix."""
    fact: str
    value: str | None = None
    """The one value that a flag which takes a value may have."""

    @property
    def is_negative(self) -> bool:
        return "--no-" in self.flags


IMPLIED_FLAGS = [
    ImpliedFlag("--metrics", "ENDPOINT_METRICS", "/metrics is always served"),
    ImpliedFlag("--kv-unified -kvu", "KV_UNIFIED", "requests always share one context"),
    ImpliedFlag("--cont-batching -cb", "CONT_BATCHING", "batching is always continuous"),
    ImpliedFlag("--cache-prompt", "CACHE_PROMPT", "a cached prefix is always reused"),
    ImpliedFlag(
        "--kv-offload -kvo", "KV_OFFLOAD", "a layer's cache is always on the layer's device"
    ),
    ImpliedFlag("--ui --webui", "UI", "the page at / is always served"),
    ImpliedFlag(
        "--no-context-shift", "CONTEXT_SHIFT", "an answer always ends when the context is full"
    ),
    ImpliedFlag("--no-mmproj --no-mmproj-auto", "MMPROJ_AUTO", "images are not supported"),
    ImpliedFlag("--no-agent -no-ag", "AGENT", "the server runs no tools itself"),
    ImpliedFlag(
        "--spec-draft-n-min", "SPEC_DRAFT_N_MIN", "no draft is too short to verify", value="0"
    ),
]

SELF_TUNED = [
    f"--spec-ngram-{kind}-{size}"
    for kinds, sizes in [
        (("simple", "map-k", "map-k4v"), ("size-n", "size-m", "min-hits")),
        (("mod",), ("n-min", "n-max", "n-match")),
    ]
    for kind in kinds
    for size in sizes
]
"""Sizes that the suffix drafter chooses afresh for each draft. The log says so."""

_INSTEAD = {
    "--draft --draft-n --draft-max DRAFT_MAX": "Use --spec-draft-n-max.",
    "-hff --hf-file HF_FILE": "Name the quantisation instead, as in -hf REPO:Q8_0.",
    "-hft --hf-token": "Set HF_TOKEN.",
    "--offline OFFLINE": "Set HF_HUB_OFFLINE=1.",
    "-tb --threads-batch": "-t sets the threads for prompts too.",
    "--mlock --no-mmap --mmap MLOCK MMAP": "Use --load-mode.",
    "--embedding --embeddings --rerank --reranking --pooling EMBEDDINGS RERANKING POOLING": (
        "Embeddings are not supported."
    ),
    "-mm --mmproj -mmu --mmproj-url MMPROJ MMPROJ_URL": "Images are not supported.",
    "--lora --lora-scaled": "LoRA is not supported.",
    "--models-dir --models-preset MODELS_DIR MODELS_PRESET": "One daemon serves one model.",
    "--ssl-key-file --ssl-cert-file SSL_KEY_FILE SSL_CERT_FILE": "Put a TLS proxy in front.",
}


def advice(name: str) -> str | None:
    """For a flag or a variable that is refused."""
    name = name.removeprefix(PREFIX)
    for implied in IMPLIED_FLAGS:
        if _positive(name) in map(_positive, [*implied.flags.split(), implied.variable]):
            return f"Here {implied.fact}."
    return next((text for names, text in _INSTEAD.items() if name in names.split()), None)


def _positive(name: str) -> str:
    return name.replace("-no-", "-").removeprefix("NO_")
