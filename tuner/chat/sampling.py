"""Default sampling: llama-server's, under what the GGUF recommends, under the settings."""

from typing import Any

from spectune.runtime.llama.weights import Weights
from spectune.runtime.request import Sampling
from spectune.tuner.config import RequestConfig

_SAMPLING_METADATA = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


def default_sampling(config: RequestConfig, weights: Weights) -> Sampling:
    chosen: dict[str, Any] = {}
    for name, key in _SAMPLING_METADATA.items():
        if value := weights.metadata(f"general.sampling.{key}"):
            chosen[name] = int(float(value)) if name == "top_k" else float(value)
    chosen |= config.model_dump(include=set(Sampling.__dataclass_fields__), exclude_none=True)
    chosen["seed"] = None if config.seed == -1 else config.seed
    return Sampling(**chosen)
