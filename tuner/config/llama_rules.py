"""llama-server's flags that set nothing here: why each is harmless, or why it is refused."""

import re
from dataclasses import dataclass

from spectune.tuner.config.llama_flags import Flag


@dataclass(frozen=True)
class Rule(Flag):
    reason: str
    is_refused: bool = False
    """Whether the user would get something else than they asked for."""

    def refuses(self, value: str) -> bool:
        """Returns whether the flag is refused with this value.

        The usage gives, after =, any value that asks for nothing.
        """
        if not self.is_refused:
            return False
        plain_value = re.sub(r"\.0*$", "", value)
        return f"={plain_value}" not in self.usage.split()


_NGRAM_SIZES = [f"mod-n-{size}" for size in ("min", "max", "match")] + [
    kind + size
    for kind in ("", "simple-", "map-k-", "map-k4v-")
    for size in ("size-n", "size-m", "min-hits")
    if kind != "simple-" or size == "min-hits"
]

_UNUSED = {
    "/metrics is always served": "--metrics $ENDPOINT_METRICS",
    "/props is always served, and has nothing to set": "--props $ENDPOINT_PROPS",
    "requests always share one context, which any of them may fill": (
        "-kvu --kv-unified $KV_UNIFIED, -no-kvu --no-kv-unified $NO_KV_UNIFIED"
    ),
    "batching is always continuous": (
        "-cb --cont-batching $CONT_BATCHING, -nocb --no-cont-batching $NO_CONT_BATCHING"
    ),
    "it does nothing here: all that follows a change in a prompt is prefilled again": (
        "--cache-reuse N $CACHE_REUSE"
    ),
    "the longest known start of a prompt is reused, from any slot or from --cache-ram": (
        "-sps --slot-prompt-similarity SHARE, "
        "--cache-idle-slots $CACHE_IDLE_SLOTS, --no-cache-idle-slots $NO_CACHE_IDLE_SLOTS"
    ),
    "the cache needs no defragmenting": "-dt --defrag-thold N $DEFRAG_THOLD",
    "an answer always ends when the context is full": (
        "--no-context-shift $NO_CONTEXT_SHIFT, --keep N"
    ),
    "the tuner chooses what to draft, and how much": (
        "--spec-default, --spec-draft-n-min N $SPEC_DRAFT_N_MIN, "
        "--draft-min --draft-n-min N $DRAFT_MIN, "
        "--spec-draft-p-split --draft-p-split P $SPEC_DRAFT_P_SPLIT $DRAFT_P_SPLIT, "
        + ", ".join(f"--spec-ngram-{size} N" for size in _NGRAM_SIZES)
    ),
    "a draft model draws with the target's own noise, and follows -bs and -ub": (
        "--spec-draft-sampling HOW $SPEC_DRAFT_SAMPLING, "
        "--spec-draft-backend-sampling $SPEC_DRAFT_BACKEND_SAMPLING, "
        "--no-spec-draft-backend-sampling $NO_SPEC_DRAFT_BACKEND_SAMPLING, "
        "--spec-draft-n-ubatch N $SPEC_DRAFT_N_UBATCH"
    ),
    "drafts come from earlier answers and from --datastore": (
        "-lcs --lookup-cache-static FILE, -lcd --lookup-cache-dynamic FILE"
    ),
    "threads run on the cores that the process is given: use taskset": (
        "-C --cpu-mask M, -Cr --cpu-range R, --cpu-strict N, "
        "-Cb --cpu-mask-batch M, -Crb --cpu-range-batch R, --cpu-strict-batch N, "
        "-Cd --cpu-mask-draft --spec-draft-cpu-mask M, "
        "-Crd --cpu-range-draft --spec-draft-cpu-range R, "
        "--cpu-strict-draft --spec-draft-cpu-strict N, "
        "-Cbd --cpu-mask-batch-draft --spec-draft-cpu-mask-batch M, "
        "--cpu-strict-batch-draft --spec-draft-cpu-strict-batch N"
    ),
    "threads run at the process's priority: use nice": (
        "--prio N, --prio-batch N, --prio-draft --spec-draft-prio N, "
        "--prio-batch-draft --spec-draft-prio-batch N"
    ),
    "threads wait as llama.cpp's do by default": (
        "--poll N, --poll-batch N, --poll-draft --spec-draft-poll N, "
        "--poll-batch-draft --spec-draft-poll-batch N"
    ),
    "one event loop serves every connection": "--threads-http N $THREADS_HTTP",
    "a first pass always runs at the start, to test rollback": "--warmup, --no-warmup",
    "passes are always timed": "--perf $PERF, --no-perf $NO_PERF",
    "direct I/O is off unless --load-mode is dio": "-ndio --no-direct-io $NO_DIO",
    "no prompt is read from the command line": "-e --escape, --no-escape",
    "--log-format sets the look of the log": (
        "--log-colors WHEN $LOG_COLORS, --log-prefix $LOG_PREFIX, "
        "--no-log-prefix $NO_LOG_PREFIX, --log-timestamps $LOG_TIMESTAMPS, "
        "--no-log-timestamps $NO_LOG_TIMESTAMPS"
    ),
    "there is no chat app, and the page at / is the tuner's": (
        "--ui-config --webui-config JSON $UI_CONFIG, "
        "--ui-config-file --webui-config-file FILE $UI_CONFIG_FILE, "
        "--no-ui-mcp-proxy --no-webui-mcp-proxy $NO_UI_MCP_PROXY, "
        "--ui-mcp-proxy-allow-private-urls $UI_MCP_PROXY_ALLOW_PRIVATE_URLS"
    ),
    "the server runs no tools itself": (
        "-no-ag --no-agent $NO_AGENT, --tools-runtime WHERE $TOOLS_RUNTIME, "
        "--allow-unauthenticated-tools $ALLOW_UNAUTHENTICATED_TOOLS"
    ),
    "a projector runs on the first GPU, and encodes one tile at a time": (
        "-mmdev --mmproj-device DEVICE, --mtmd-batch-max-tokens N $MTMD_BATCH_MAX_TOKENS"
    ),
    "there is no video and no speech": (
        "--video-fps N $VIDEO_FPS, --video-timestamp-interval N $VIDEO_TIMESTAMP_INTERVAL, "
        "--video-ffmpeg-dir DIR $VIDEO_FFMPEG_DIR, --tts-lang CODE, --tts-voice NAME"
    ),
    "one daemon serves one model": (
        "--models-max N $MODELS_MAX, "
        "--models-memory-margin N $MODELS_MEMORY_MARGIN, "
        "--models-autoload $MODELS_AUTOLOAD, --no-models-autoload $NO_MODELS_AUTOLOAD"
    ),
    "it only adjusts a feature that is off": (
        "--pooling TYPE $POOLING, --embd-normalize N, --lora-init-without-apply, "
        "--control-vector-layer-range FIRST LAST, --connect-code CODE $CONNECT_CODE"
    ),
}

_REFUSED = {
    "a projector comes from --mmproj, or with the model that -hf names": (
        "-mmu --mmproj-url URL $MMPROJ_URL, --vision-gemma-4b-default, --vision-gemma-12b-default"
    ),
    "there are no embeddings and no reranking": (
        "--embedding --embeddings $EMBEDDINGS, --rerank --reranking $RERANKING, "
        "--embd-gemma-default"
    ),
    "no LoRA adapter or control vector is applied; merge an adapter with llama-export-lora": (
        "--lora FILE, --lora-scaled FILE, --control-vector FILE, --control-vector-scaled FILE"
    ),
    "an answer ends when the context is full": "--context-shift $CONTEXT_SHIFT",
    "a request may fill the whole context; set its size with -c": (
        "--kv-unified-per-slot N =0 $KV_UNIFIED_PER_SLOT"
    ),
    "each request sends its own grammar, schema and stop strings": (
        "--grammar TEXT, --grammar-file FILE, -j --json-schema JSON, -jf --json-schema-file FILE, "
        "-r --reverse-prompt TEXT ="
    ),
    "control tokens are left out of answers": "-sp --special",
    "/infill puts the prefix first": "--spm-infill",
    "one daemon serves one model, and keeps it loaded": (
        "--models-dir DIR $MODELS_DIR, --models-preset FILE $MODELS_PRESET, "
        "--sleep-idle-seconds N =-1"
    ),
    "a model comes from -m or -hf, with its parts in one folder": (
        "-mu --model-url URL $MODEL_URL, -dr --docker-repo REPO $DOCKER_REPO, "
        "--shard --ple FILE $SHARD"
    ),
    "that is the job of a proxy in front": (
        "--ssl-key-file FILE $SSL_KEY_FILE, --ssl-cert-file FILE $SSL_CERT_FILE, "
        "--api-prefix PATH $API_PREFIX, --path DIR $STATIC_PATH, --reuse-port $REUSE_PORT, "
        "--connect $CONNECT"
    ),
    "the server runs no tools itself, and reaches no MCP server": (
        "-ag --agent $AGENT, --tools NAMES $TOOLS, --mcp-servers-config FILE $MCP_SERVERS_CONFIG, "
        "--mcp-servers-json JSON $MCP_SERVERS_JSON, --ui-mcp-proxy --webui-mcp-proxy $UI_MCP_PROXY"
    ),
    "prompts are never logged": "--log-prompts-dir DIR",
    "only the target's own tokens are accepted": (
        "--spec-synth-len N $SPEC_SYNTH_LEN, --spec-synth-rates RATES $SPEC_SYNTH_RATES"
    ),
    "a draft model must have the target's vocabulary": "--spec-replace TARGET DRAFT",
    "`spectune models` lists what is downloaded": "-cl --cache-list",
    "`spectune completion bash` prints that script": "--completion-bash",
}

RULES = [
    Rule(usage, reason, is_refused=table is _REFUSED)
    for table in (_UNUSED, _REFUSED)
    for reason, usages in table.items()
    for usage in usages.split(", ")
]
